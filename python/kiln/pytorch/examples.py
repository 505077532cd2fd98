"""From what the user gives as inputs to tensors that can be traced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kiln.errors import UsageError
from kiln.inputs import Input
from kiln.pytorch.signature import Arguments, Signature


@dataclass
class Examples:
    tensors: list[Tensor]
    dynamic: list[list[int]]
    ranges: list[tuple[tuple[int, ...], ...]]
    are_real: bool


def as_input(value: Any) -> Any:
    """Torch-TensorRT's Input as kiln's."""
    if type(value).__name__ != "Input" or not type(value).__module__.startswith("torch_tensorrt"):
        return value
    dtype = value.dtype.to(torch.dtype) if value._explicit_set_dtype else None
    return Input(**value.shape, dtype=dtype) if isinstance(value.shape, Mapping) else Input(value.shape, dtype=dtype)


def as_arguments(inputs: Any, kwarg_inputs: Mapping[str, Any] | None) -> Arguments:
    inputs, kwarg_inputs = pytree.tree_map(as_input, (inputs, kwarg_inputs))
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(kwarg_inputs or {})}
    return inputs if isinstance(inputs, (list, tuple)) else () if inputs is None else (inputs,), kwarg_inputs or {}


def first_weight(module: nn.Module) -> Tensor:
    """For its device and its type."""
    return next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))


def invent(module: nn.Module, wanted: Input) -> Tensor:
    """Tracing would fix an extent of 0 or 1, and needs no large one."""
    weight = first_weight(module)
    low, usual, high = wanted.range
    shape = [b if a == c else max(b, 2) for a, b, c in zip(low, usual, high, strict=True)]
    dtype, values = wanted.dtype or weight.dtype, torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return (values if dtype.is_floating_point else torch.ones(shape)).to(weight.device, dtype)


def read_examples(module: nn.Module, signature: Signature, given: Sequence[Any]) -> Examples:
    for name, each in zip(signature.names, given, strict=True):
        if not isinstance(each, (Tensor, Input)):
            raise UsageError(f"{name} is a {type(each).__name__}; give a tensor, an Input or a constant")
    ranges = [each.range if isinstance(each, Input) else (tuple(each.shape),) * 3 for each in given]
    return Examples(
        [invent(module, each) if isinstance(each, Input) else each for each in given],
        [[axis for axis in range(len(low)) if low[axis] != high[axis]] for low, _, high in ranges],
        ranges,
        all(isinstance(each, Tensor) for each in given),
    )
