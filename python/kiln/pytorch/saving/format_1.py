"""Format 1 is the whole module as torch.save pickles it.

Unpickling it here imports and calls nothing: each name in it becomes a stub that notes what the pickle does to it.
The stubs on the allow-list are then turned into today's objects, and any other is an error.
"""

import enum
import inspect
import io
import pickle
import zipfile
from collections import namedtuple
from collections.abc import Collection
from typing import IO, Any, ClassVar

import torch

from kiln.errors import UsageError
from kiln.pytorch.attributes import Outline
from kiln.pytorch.classes import RefusedClassError, class_named, make_object
from kiln.pytorch.pipeline import Wiring
from kiln.pytorch.saving.contents import Contents, Storages, unpacked
from kiln.pytorch.saving.graphs import SavedGraph
from kiln.pytorch.saving.values import dtype_named, make_tree, member_of
from kiln.pytorch.signature import NumberSlot, Record, Signature, Slot
from kiln.pytorch.stages import EngineStage

RENAMED = {"builtins:long": "builtins:int", "builtins:unicode": "builtins:str"}  # the pickle has Python 2's names
MARKS = {"kiln.pytorch.signature:Record": Record, "collections:namedtuple": namedtuple}
STORAGE_TYPES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64"}
STORAGE_TYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool"}
STORAGE_TYPES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
# Names that the reader knows, or that belong to state which a compiled module does not need.
KNOWN = "kiln.pytorch. torch._utils:_rebuild_ torch._tensor:_rebuild_ torch.utils._pytree: torch.fx.".split()
KNOWN += "_codecs:encode builtins:getattr builtins:frozenset inspect:_empty torch:device".split()


class Stub:
    """What calling the name, or making an object of it, would have given."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    items: list[tuple[Any, Any]]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Stub":
        stub = super().__new__(cls)
        stub.arguments, stub.items = arguments, []
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.stubs: list[type[Stub]] = []

    def find_class(self, module: str, name: str) -> type[Stub]:
        full = f"{module.replace('__builtin__', 'builtins')}:{name}"
        self.stubs.append(type("Stub", (Stub,), {"name": RENAMED.get(full, full)}))
        return self.stubs[-1]

    def persistent_load(self, identity: Any) -> Any:
        return identity


def state_in(stub: Any, name: str) -> dict[str, Any]:
    if getattr(stub, "name", None) != name:
        raise UsageError(f"it has {getattr(stub, 'name', type(stub).__name__)} where {name} belongs")
    state: dict[str, Any] = stub.state
    return state


class Reader:
    def __init__(self, folder: str, storages: Storages, trusted: Collection[type]) -> None:
        self.folder, self.storages, self.trusted = folder, storages, trusted

    def value(self, saved: Any) -> Any:
        if isinstance(saved, Stub):
            return self.made_by(saved)
        if isinstance(saved, type) and issubclass(saved, Stub):
            return self.named(saved.name)
        if isinstance(saved, dict):
            return {self.value(key): self.value(item) for key, item in saved.items()}
        return type(saved)(map(self.value, saved)) if isinstance(saved, (list, tuple)) else saved

    def named(self, name: str) -> Any:
        if name.startswith("torch:") and isinstance(vars(torch).get(name.removeprefix("torch:")), torch.dtype):
            return dtype_named(name.removeprefix("torch:"))
        return MARKS.get(name) or class_named(name, self.trusted)

    def made_by(self, stub: Stub) -> Any:
        arguments = stub.arguments
        match stub.name:
            case "kiln.pytorch.signature:Slot":
                return Slot()
            case "kiln.pytorch.signature:NumberSlot":
                return NumberSlot()
            case "kiln.pytorch.signature:Mould":
                return self.value([stub.state["kind"], stub.state["keys"], list(stub.state["blank"])])
            case "torch.utils._pytree:treespec_leaf" | "torch.utils._pytree:LeafSpec":
                return make_tree(None, None, [])
            case "torch.utils._pytree:TreeSpec":  # its state is a list, or in older PyTorch a dict in the same order
                fields = list(stub.state.values()) if isinstance(stub.state, dict) else stub.state
                return make_tree(*self.value(fields[:3]))
            case "torch._utils:_rebuild_tensor_v2" | "torch._utils:_rebuild_tensor_v3":
                return self.tensor(*arguments)
            case "torch._utils:_rebuild_parameter" | "torch._utils:_rebuild_parameter_with_state":
                return self.value(arguments[0])
            case "torch._tensor:_rebuild_from_type_v2":
                return self.value(arguments[0](*arguments[2]))
            case "builtins:set" | "builtins:frozenset":
                return set(self.value(arguments[0]))
            case "builtins:getattr":  # a class inside another
                return self.named(nested_name(stub))
            case "torch:device":
                return torch.device(*self.value(arguments))
            case "torch:Size":
                return torch.Size(*self.value(arguments))
        kind = self.named(stub.name)
        if issubclass(kind, enum.Enum):
            return member_of(kind, self.value(arguments[0]))
        if arguments and not issubclass(kind, tuple):
            raise RefusedClassError(f"it would call {stub.name}, which is not on the allow-list")
        in_dict, in_slots = stub.state if isinstance(stub.state, tuple) else (stub.state, {})
        return make_object(kind, self.value((in_dict or {}) | in_slots), self.value(arguments or stub.items))

    def tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> torch.Tensor:
        _, kind, key, device, _ = storage
        typed = STORAGE_TYPES.get(kind.name.removeprefix("torch:").removesuffix("Storage"))
        dtype = self.value(rest[2]) if len(rest) > 2 and isinstance(rest[2], type) else dtype_named(str(typed))
        return self.storages.tensor(f"{self.folder}/data/{key}", device, dtype, offset, shape, strides)

    def members(self, state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """A graph's tensors and nested graphs, by path."""
        found = {}
        for name, each in (state | state["_parameters"] | state["_buffers"] | state["_modules"]).items():
            if not isinstance(each, Stub):
                continue
            if each.name == "torch.fx.graph_module:reduce_graph_module":
                found[prefix + name] = self.graph(each)
            elif name in state["_modules"]:
                found |= self.members(each.state, f"{prefix}{name}.")
            elif ":_rebuild_" in each.name:
                found[prefix + name] = self.value(each)
        return found

    def graph(self, stub: Stub) -> SavedGraph:
        state, _imports = stub.arguments
        return SavedGraph(state["_code"], self.members(state))

    def stage(self, stub: Stub) -> Any:
        if stub.name == "torch.fx.graph_module:reduce_graph_module":
            return self.graph(stub)
        state = state_in(stub, "kiln.pytorch.compiled:EngineStage")
        engine = unpacked(io.BytesIO(state["contents"].arguments[0].encode("latin1")))
        return EngineStage(engine, *self.value([state["output_types"], state["truncates"], state["device"]]))

    def wiring(self, stub: Stub) -> Wiring:
        state = dict(state_in(stub, "kiln.pytorch.pipeline:Wiring"))
        fields = dict(state_in(state.pop("signature"), "kiln.pytorch.signature:Signature"))
        fields["defaults"] = {a: b for a, b in fields["defaults"].items() if getattr(b, "name", "") != "inspect:_empty"}
        fields = self.value(fields)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [(name, int(kind)) for name in fields["positional"]] + [
            ("kwargs", int(inspect.Parameter.VAR_KEYWORD))
        ]
        signature = Signature.from_data({"parameters": parameters, "switches": [{}, {}], "mould": None} | fields)
        config = self.value(state.pop("config", None))
        return Wiring(
            signature, **self.value(state), original=Outline("", {} if config is None else {"config": config})
        )


def nested_name(stub: Any) -> str:
    if isinstance(stub, type):
        return str(stub.name)  # type: ignore[attr-defined]
    return f"{nested_name(stub.arguments[0])}.{stub.arguments[1]}"


def read(archive: zipfile.ZipFile, storages: Storages, trusted: Collection[type]) -> Contents:
    folder = archive.namelist()[0].partition("/")[0]
    with archive.open(f"{folder}/data.pkl") as file:
        unpickler = Unpickler(file)
        saved = unpickler.load()
    if not isinstance(saved, dict) or saved.get("kiln_module") != 1:
        raise UsageError("it was not written by a compiled module's save()")
    reader = Reader(folder, storages, trusted)
    for name in (stub.name for stub in unpickler.stubs):
        if not name.startswith(tuple(KNOWN)) and not name.endswith("Storage"):
            reader.named(name)
    state = state_in(saved["module"], "kiln.pytorch.compiled:CompiledModule")
    stages = list(map(reader.stage, state["_stages"]))
    return Contents(reader.wiring(state["wiring"]), stages, reader.value(state["report"]), state["use_cuda_graph"])
