"""Noticing that a tensor has changed, without reading it at every call.

A tensor's version misses fused optimizers, `.data` and batch normalisation's statistics. PyTorch's copy-on-write mark
misses none of them, since whatever asks for a writable pointer clears it. With no second owner, clearing it copies
nothing. Some readers clear it too, so a checksum then tells whether the values really differ.

On a GPU the kernels that change many tensors at once (foreach and fused ones) leave the mark. So each optimizer step
clears it, and for their other callers the first few values of each tensor there are compared at every call.
"""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

ROW = 1021  # a prime, so that the checksum's rows never line up with a tensor's own
GLIMPSE = 64  # elements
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


def clear_marks(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) in (Tensor, torch.nn.Parameter) and parameter.layout == torch.strided:
                parameter.data_ptr()


@functools.cache
def follow_optimizers() -> None:
    register_optimizer_step_post_hook(clear_marks)


def may_change_unmarked(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def first_bytes(tensor: Tensor) -> Tensor:
    """A view of the start of its memory."""
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    return tensor.detach().as_strided((min(GLIMPSE, tensor.numel(), room),), (1,)).view(torch.uint8)


class Glimpse:
    """The first values of the tensors whose marks cannot be trusted, read with one copy for each device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.views: dict[torch.device, list[Tensor]] = {}
        for tensor in filter(may_change_unmarked, tensors):
            self.views.setdefault(tensor.device, []).append(first_bytes(tensor))
        self.seen = self.read()

    def read(self) -> list[bytes]:
        return [torch.cat(views).cpu().numpy().tobytes() for views in self.views.values()]


class Watch:
    """Tells whether tensors hold other values than when it last looked. Their shapes and strides must stay."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.stamps: list[Any] = [None] * len(tensors)
        self.checksums = [b""] * len(tensors)
        self.quiet_state: Any = None
        self.glimpse = Glimpse([])
        follow_optimizers()
        self.has_changed(tensors)

    def has_changed(self, tensors: Sequence[Tensor]) -> bool:
        is_marked = self.quiet_state == (markings, places_of(tensors)) and all(map(torch._C._is_cow_tensor, tensors))
        looks_same = self.glimpse.read() == self.glimpse.seen
        if is_marked and looks_same:
            return False
        self.glimpse = Glimpse(tensors)
        before = list(self.checksums)
        for index, tensor in enumerate(tensors):
            marking = marking_of(tensor)
            stamp = marking, tensor.storage_offset()
            if marking is None or not looks_same or stamp != self.stamps[index]:
                self.checksums[index], self.stamps[index] = checksum(tensor), stamp
        self.quiet_state = markings, places_of(tensors)
        return self.checksums != before
