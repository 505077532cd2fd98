"""Hugging Face's DynamicCache, with its contents in one of kiln's contexts. It imports transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from kiln.errors import UnsupportedError, UsageError
from kiln.runtime import Context, Engine


class Lease:
    """A context that one cache has to itself. It goes back to the idle ones with its plans."""

    def __init__(self, engine: Engine, idle: list[Context]) -> None:
        self.idle, self.length = idle, 0
        try:
            self.context = idle.pop()
        except IndexError:
            self.context = engine.create_context()
        self.context.reset_state()  # so that setting it needs no second buffer

    def __del__(self) -> None:
        if hasattr(self, "context"):
            self.idle.append(self.context)


def state_names(layer: int) -> tuple[str, str]:
    return f"past.{layer}.key", f"past.{layer}.value"


def named_state(cache: Any) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for number, layer in enumerate(cache.layers):
        state.update(zip(state_names(number), (layer.keys, layer.values), strict=True))
    return state


def empty_state(engine: Engine, batch: int) -> dict[str, Tensor]:
    state = {}
    for port in (each.input for each in engine.states):
        assert port.shape
        state[port.name] = torch.empty(batch, port.shape[1], 0, port.shape[3], dtype=getattr(torch, port.dtype))
    return state


def moving_out(name: str) -> property:
    def read(layer: "ResidentLayer") -> Any:
        return getattr(layer.move_out(), name)

    def write(layer: "ResidentLayer", value: Any) -> None:
        setattr(layer.move_out(), name, value)

    return property(read, write)


class ResidentLayer(DynamicLayer):
    """It knows its length and can be cropped. Whatever touches its tensors makes it a DynamicLayer again."""

    lease: Lease
    number: int
    length: int
    dtype: torch.dtype
    keys: Any = moving_out("keys")
    values: Any = moving_out("values")

    def move_out(self) -> Any:
        arrays = self.lease.context.read_state(*state_names(self.number)).values()
        tensors = [torch.from_numpy(array if array.dtype.kind == "f" else array.astype("float32")) for array in arrays]
        keys, values = (tensor[:, :, : self.length].to(self.device, self.dtype) for tensor in tensors)
        del self.lease, self.number, self.length
        self.__class__ = DynamicLayer  # type: ignore[assignment, unused-ignore]
        self.keys, self.values = keys, values
        return self

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            self.move_out().crop(tokens_to_remove)
        else:
            self.length = max(0, self.length + tokens_to_remove)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.move_out().__reduce_ex__(protocol)


def check_kind(cache: Any) -> None:
    others = {type(layer).__name__ for layer in getattr(cache, "layers", ())} - {"DynamicLayer", "ResidentLayer"}
    if type(cache) is not DynamicCache or others:
        kind = ", ".join(sorted(others)) or type(cache).__name__
        raise UnsupportedError(
            f'kiln.compile takes a DynamicCache of full attention, not {kind}; use torch.compile(backend="kiln")'
        )


def lease_of(cache: Any, idle: list[Context]) -> Lease | None:
    """If all of the cache still lies in one context of that engine."""
    first = cache.layers[0]
    for number, layer in enumerate(cache.layers):
        if not isinstance(layer, ResidentLayer):
            return None
        if (layer.lease, layer.length, layer.number) != (first.lease, first.length, number):
            return None
    lease: Lease = first.lease
    return lease if lease.idle is idle else None


def context_for(cache: Any, batch: int, engine: Engine, idle: list[Context]) -> Lease:
    """A context whose state is what the cache holds."""
    check_kind(cache)
    count = len(engine.states) // 2
    if not cache.layers:
        cache.layers.extend(DynamicLayer() for _ in range(count))
    if len(cache.layers) != count:
        raise UsageError(f"the cache has {len(cache.layers)} layers, and the model {count}")
    length = cache.get_seq_length()
    lease = lease_of(cache, idle) if length else None
    if lease is None:
        lease = Lease(engine, idle)
        lease.context.set_state(named_state(cache) if length else empty_state(engine, batch))
    elif length < lease.length:
        lease.context.truncate_state(length)
    lease.length = length
    return lease


def move_in(cache: Any, lease: Lease, like: Tensor, dtype: torch.dtype) -> None:
    """After a step. The cache drops its own tensors."""
    for number, layer in enumerate(cache.layers):
        layer.__class__ = ResidentLayer
        fields = vars(layer)
        fields.pop("keys", None)
        fields.pop("values", None)
        fields.update(lease=lease, number=number, length=lease.length)
        fields.update(device=like.device, dtype=dtype, is_initialized=True)
