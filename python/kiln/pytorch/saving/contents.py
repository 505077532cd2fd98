"""What a file holds, in any format, and the reading of its archive's members."""

import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor, nn

from kiln.errors import Report
from kiln.pytorch.pipeline import Wiring

CHUNK = 1 << 24


@dataclass
class Contents:
    wiring: Wiring
    stages: Sequence[nn.Module]
    report: Report
    use_cuda_graph: bool


def unpacked(source: IO[bytes]) -> IO[bytes]:
    """A private copy, which outlives the saved file."""
    file = tempfile.TemporaryFile(prefix="kiln-")  # noqa: SIM115 (its stage keeps it open)
    shutil.copyfileobj(source, file, CHUNK)
    file.flush()
    return file


class Storages:
    """Each is read once, so that tensors which shared memory still do."""

    def __init__(self, archive: zipfile.ZipFile, map_location: Any) -> None:
        self.archive, self.restore = archive, torch.serialization._get_restore_location(map_location)
        self.read: dict[str, Any] = {}

    def tensor(self, member: str, device: str, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Tensor:
        if member not in self.read:
            data = torch.empty(self.archive.getinfo(member).file_size, dtype=torch.uint8)
            with self.archive.open(member) as source:
                for start in range(0, len(data), CHUNK):
                    data[start : start + CHUNK].numpy()[:] = memoryview(source.read(CHUNK))
            self.read[member] = self.restore(data.untyped_storage(), device)
        storage = self.read[member]
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage).as_strided(shape, strides, offset)
