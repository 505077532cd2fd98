"""Between a module's own call, with its keywords and structures, and flat lists of tensors."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kiln._data import pick
from kiln.errors import UnsupportedError, UsageError

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Slot:
    """Stands for a tensor among the leaves of a structure."""


class SizeSlot(Slot):
    """Stands for an integer that depends on shapes, and travels as a tensor."""


class Signature:
    """Arguments that are not tensors are fixed at their values in the example."""

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        self.positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.positional += [f"input{index}" for index in range(len(self.positional), len(args))]
        self.defaults = {each.name: each.default for each in parameters if isinstance(each.default, CONSTANTS)}
        self.positional_count = len(args)
        example = self.bind(args, kwargs)
        paths, self.structure = pytree.tree_flatten_with_path(example)
        self.arguments = list(example)
        self.leaves = [leaf if isinstance(leaf, CONSTANTS) else Slot() for _, leaf in paths]
        names = ["_".join(re.findall(r"\w+", pytree.keystr(path))) for path, _ in paths]
        self.names = [name for name, leaf in zip(names, self.leaves, strict=True) if isinstance(leaf, Slot)]
        self.is_plain = self.names == self.arguments
        self.output_leaves: list[Any] = []
        self.output_structure: Any = None
        self.output_names: list[str] = []

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise UsageError(f"the module takes {len(self.positional)} positional argument(s), not {len(args)}")
        return dict(zip(self.positional, args, strict=False), **kwargs)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if self.is_plain and not kwargs and len(args) == self.positional_count == len(self.names):
            return list(args)
        given = self.bind(args, kwargs)
        for name in given.keys() - self.arguments:
            if not isinstance(given[name], CONSTANTS) or given[name] != self.defaults.get(name):
                raise UsageError(f"the module was compiled without the argument {name}")
        try:
            leaves = self.structure.flatten_up_to({name: (self.defaults | given)[name] for name in self.arguments})
        except (KeyError, ValueError) as fault:
            raise UsageError(f"the module was compiled for the arguments {self.arguments}: {fault}") from None
        for leaf, fixed in zip(leaves, self.leaves, strict=True):
            if not isinstance(fixed, Slot) and (not isinstance(leaf, CONSTANTS) or leaf != fixed):
                raise UsageError(f"the module was compiled with the constant {fixed!r}, and is now given {leaf!r}")
        return [leaf for leaf, fixed in zip(leaves, self.leaves, strict=True) if isinstance(fixed, Slot)]

    def flatten_batch(self, batch: Any) -> list[Any]:
        """A batch of data has the arguments that hold tensors, in order or by name."""
        example = self.bind(*self.unflatten([Slot() for _ in self.names]))
        wanted = [name for name, value in example.items() if pytree.tree_any(lambda x: isinstance(x, Slot), value)]
        return self.flatten((), example | dict(zip(wanted, pick(batch, wanted), strict=True)))

    def unflatten(self, tensors: Sequence[Any]) -> Arguments:
        rest = iter(tensors)
        named = self.structure.unflatten([next(rest) if isinstance(leaf, Slot) else leaf for leaf in self.leaves])
        return [named.pop(name) for name in self.positional[: self.positional_count]], named

    def flatten_outputs(self, outputs: Any) -> tuple[Tensor, ...]:
        """Also remembers their structure."""
        paths, self.output_structure = pytree.tree_flatten_with_path(outputs)
        self.output_leaves, self.output_names, tensors = [], [], []
        for path, leaf in paths:
            if not isinstance(leaf, (Tensor, torch.SymInt, *CONSTANTS)):
                raise UnsupportedError(f"the module returns a {type(leaf).__name__}, which is no pytree of tensors")
            is_size = isinstance(leaf, torch.SymInt)
            self.output_leaves.append(SizeSlot() if is_size else Slot() if isinstance(leaf, Tensor) else leaf)
            if isinstance(self.output_leaves[-1], Slot):
                name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
                self.output_names.append(name if name.isidentifier() and name not in self.names else f"output{name}")
                tensors.append(torch.full((), leaf, dtype=torch.int64) if is_size else leaf)
        return tuple(tensors)

    def unflatten_outputs(self, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        return self.output_structure.unflatten(
            [
                int(next(rest)) if isinstance(leaf, SizeSlot) else next(rest) if isinstance(leaf, Slot) else leaf
                for leaf in self.output_leaves
            ]
        )


class Flat(nn.Module):
    """A module as a function from tensors to tensors."""

    def __init__(self, module: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.wrapped = module
        self.flatten_outputs, self.unflatten = signature.flatten_outputs, signature.unflatten

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.unflatten(tensors)
        return self.flatten_outputs(self.wrapped(*args, **kwargs))
