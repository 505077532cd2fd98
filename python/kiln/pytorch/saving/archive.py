"""Format 2: a zip archive of module.json, each engine as its own file, and the memory of the tensors in PyTorch."""

import functools
import json
import shutil
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from kiln.configs import File
from kiln.errors import KilnError, UnsupportedError, UsageError
from kiln.pytorch.pipeline import Wiring
from kiln.pytorch.saving import format_1
from kiln.pytorch.saving.contents import CHUNK, Contents, Storages, unpacked
from kiln.pytorch.saving.graphs import SavedGraph
from kiln.pytorch.saving.values import Decoder, Encoder, dtype_named
from kiln.pytorch.signature import Signature
from kiln.pytorch.stages import EngineStage

FORMAT = 2
INDEX = "module.json"
WIRING = ("bounds", "inputs", "stages", "outputs", "original")


def write_tensors(archive: zipfile.ZipFile, tensors: list[torch.Tensor]) -> list[Any]:
    members: dict[Any, str] = {}
    entries = []
    for tensor in (each.resolve_conj().resolve_neg() for each in tensors):
        storage = tensor.untyped_storage()
        if storage not in members:
            members[storage] = f"storage{len(members)}"
            with archive.open(members[storage], "w", force_zip64=True) as member:
                member.write(torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy().data)
        place = [members[storage], str(tensor.device), str(tensor.dtype).removeprefix("torch.")]
        entries.append([*place, tensor.storage_offset(), list(tensor.shape), tensor.stride()])
    return entries


def write(contents: Contents, path: Path) -> None:
    encode, stages = Encoder(), []
    with zipfile.ZipFile(path, "w") as archive:
        for index, stage in enumerate(contents.stages):
            if isinstance(stage, EngineStage):
                name = f"stage{index}.kiln"
                with stage.path.open("rb") as source, archive.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member, CHUNK)
                stages.append({"engine": name, "settings": encode([stage.output_types, stage.truncates, stage.device])})
            else:
                stages.append(encode(SavedGraph.of(stage)))  # which fails now, if it could not be read later
        signature = contents.wiring.signature.to_data()
        index_file = {
            "kiln_module": FORMAT,
            "defaults": {name: encode(value) for name, value in signature.pop("defaults").items()},
            "signature": {name: encode(value) for name, value in signature.items()},
            "wiring": {name: encode(getattr(contents.wiring, name)) for name in WIRING},
            "stages": stages,
            "report": contents.report,
            "use_cuda_graph": contents.use_cuda_graph,
        }
        index_file |= {"objects": encode.objects, "tensors": write_tensors(archive, encode.tensors)}
        archive.writestr(zipfile.ZipInfo(INDEX), json.dumps(index_file))


def read_current(archive: zipfile.ZipFile, storages: Storages, trusted: Collection[type]) -> Contents:
    saved = json.loads(archive.read(INDEX))
    if saved["kiln_module"] > FORMAT:
        raise UnsupportedError(f"it has format {saved['kiln_module']}, and this kiln reads up to {FORMAT}")

    @functools.cache
    def tensor_at(index: int) -> torch.Tensor:
        member, device, dtype, *layout = saved["tensors"][index]
        return storages.tensor(member, device, dtype_named(dtype), *layout)

    def read_stage(stage: dict[str, Any]) -> Any:
        if "engine" not in stage:
            return decode(stage)
        with archive.open(stage["engine"]) as member:
            return EngineStage(unpacked(member), *decode(stage["settings"]))

    decode = Decoder(tensor_at, saved["objects"], trusted)
    fields = {name: decode(value) for name, value in saved["signature"].items()}
    signature = Signature.from_data(fields | {"defaults": decode.those_at_hand(saved["defaults"])})
    wiring = Wiring(signature, **{name: decode(saved["wiring"][name]) for name in WIRING})
    return Contents(wiring, list(map(read_stage, saved["stages"])), saved["report"], saved["use_cuda_graph"])


def read(path: File, map_location: Any, trusted: Collection[type]) -> Contents:
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                reader = read_current if INDEX in archive.namelist() else format_1.read
                return reader(archive, Storages(archive, map_location), trusted)
        except KilnError as fault:
            kind = UnsupportedError if isinstance(fault, UnsupportedError) else UsageError
            raise kind(f"{path}: {fault}") from fault
        except (OSError, MemoryError):
            raise
        except Exception as fault:  # a damaged file can break any assumption of the readers
            raise UsageError(
                f"{path} is damaged, or was not written by a compiled module's save(): {fault!r}"
            ) from fault
