"""Batches from Python, saved one at a time so that the library can read them as often as it needs."""

import itertools
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from kiln._frameworks import ML_DTYPES
from kiln.errors import UsageError


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or isinstance(value, np.generic)


def to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    """Types that .npy files lack become FP32, which holds them exactly."""
    is_narrow = str(getattr(tensor, "dtype", "")).removeprefix("torch.") in ML_DTYPES
    if hasattr(tensor, "detach"):
        tensor = (tensor.float() if is_narrow else tensor).detach().cpu()
    elif hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray):
        tensor = np.from_dlpack(tensor, device="cpu")
    array = np.asarray(tensor, np.float32 if is_narrow else None)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"a batch holds {type(tensor).__name__} of {array.dtype}, where numbers are expected")
    return array


def batches_of(data: Any, input_count: int) -> Iterator[Any]:
    """A tensor, a mapping, or a tuple with a tensor for each of several inputs is one batch."""
    is_one_tuple = isinstance(data, tuple) and len(data) == input_count > 1 and all(map(is_tensor, data))
    if hasattr(data, "get_next"):
        return itertools.takewhile(bool, (data.get_next() for _ in itertools.count()))
    if is_tensor(data) or isinstance(data, Mapping) or is_one_tuple:
        return iter([data])
    if not isinstance(data, Iterable):
        raise UsageError(f"data is a path, an iterable of batches or a reader with get_next(), not {data!r}")
    return iter(data)


def is_call(batch: Any) -> bool:
    """It has the form (args, kwargs)."""
    is_pair = isinstance(batch, (list, tuple)) and len(batch) == 2
    return is_pair and isinstance(batch[0], (list, tuple)) and isinstance(batch[1], Mapping)


def pick(batch: Any, names: Sequence[str]) -> list[Any]:
    """A value for each name. Whatever else the batch has, such as labels, is left out."""
    if is_call(batch) and all(map(is_tensor, batch[0])):
        batch = {**dict(zip(names, batch[0], strict=False)), **batch[1]}
    if isinstance(batch, Mapping):
        if missing := [name for name in names if name not in batch]:
            raise UsageError(f"a batch lacks {missing}; it has {list(batch)}")
        return [batch[name] for name in names]
    values = list(batch) if isinstance(batch, (list, tuple)) else [batch]
    if len(values) < len(names):
        raise UsageError(f"a batch has {len(values)} tensor(s), and the inputs are {list(names)}")
    return values[: len(names)]


def write_archive(file: Path | IO[bytes], names: Sequence[str], tensors: Sequence[Any]) -> None:
    """As np.savez, which keeps two names for itself."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in zip(names, tensors, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, to_numpy(tensor))


def save_batch(folder: Path, number: int, names: Sequence[str], tensors: Sequence[Any]) -> None:
    folder.mkdir(exist_ok=True)
    write_archive(folder / f"{number:08}.npz", names, tensors)


def spool(data: Any, names: Sequence[str], folder: Path, states: Sequence[str] = ()) -> Path:
    """A batch that is a mapping may give some of the `states` too."""
    for number, batch in enumerate(batches_of(data, len(names))):
        given = [*names, *(name for name in states if isinstance(batch, Mapping) and name in batch)]
        save_batch(folder, number, given, pick(batch, given))
    if not folder.exists():
        raise UsageError("the data has no batches; an iterator that was read before is empty")
    return folder
