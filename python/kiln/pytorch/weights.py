"""Noticing that a tensor has changed, without reading it at every call.

A tensor's version misses fused optimizers, `.data` and batch normalisation's statistics. PyTorch's copy-on-write mark
misses none of them, since whatever asks for a writable pointer clears it. With no second owner, clearing it copies
nothing. Some readers clear it too, so a checksum then tells whether the values really differ.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ROW = 1021  # a prime, so that the checksum's rows never line up with a tensor's own
markings = 0  # how many storages have been marked


def checksum(tensor: Tensor) -> bytes:
    """Of the sums along the rows and the columns of its bytes, which are taken where the tensor lies."""
    data = tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * ROW)
    parts = [data[whole:]]
    if whole:
        words = data[:whole].view(torch.int64).view(-1, ROW)
        parts += [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8)]
    return hashlib.sha256(torch.cat(parts).cpu().numpy()).digest()


def marking_of(tensor: Tensor) -> int | None:
    """A number that stays the same until something may have written to the tensor. None if that cannot be known."""
    global markings
    storage = tensor.untyped_storage()
    if torch._C._is_cow_tensor(tensor) and hasattr(storage, "kiln_marking"):
        return int(storage.kiln_marking)
    # Memory that NumPy can reach is not resizable, and PyTorch refuses to mark what a file or a process shares.
    if storage.resizable():
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            markings += 1
            storage.kiln_marking = markings
            return markings
    return None


def places_of(tensors: Sequence[Tensor]) -> list[int]:
    """data_ptr() would clear the mark."""
    return [*map(torch._C._data_address, tensors), *map(Tensor.storage_offset, tensors)]


class Watch:
    """Tells whether tensors hold other values than when it last looked. Their shapes and strides must stay."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.stamps: list[Any] = [None] * len(tensors)
        self.checksums = [b""] * len(tensors)
        self.quiet_state: Any = None
        self.has_changed(tensors)

    def has_changed(self, tensors: Sequence[Tensor]) -> bool:
        if self.quiet_state == (markings, places_of(tensors)) and all(map(torch._C._is_cow_tensor, tensors)):
            return False
        before = list(self.checksums)
        for index, tensor in enumerate(tensors):
            marking = marking_of(tensor)
            stamp = marking, tensor.storage_offset()
            if marking is None or stamp != self.stamps[index]:
                self.checksums[index], self.stamps[index] = checksum(tensor), stamp
        self.quiet_state = markings, places_of(tensors)
        return self.checksums != before
