"""Between a module's own call, with its keywords and structures, and flat lists of tensors."""

import dataclasses
import functools
import inspect
import itertools
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kiln._data import is_call, pick
from kiln.errors import UnsupportedError, UsageError
from kiln.pytorch.classes import CONSTANTS, state_of
from kiln.pytorch.switches import Switches

NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Slot:
    """Stands for a tensor among the leaves of a structure."""


class NumberSlot(Slot):
    """Stands for a number that depends on the inputs, and travels as a tensor."""


class Record:
    """An object that is no more than its attributes, such as a dataclass or a decoder's cache, as a pytree's node."""

    def __init__(self, value: Any) -> None:
        self.kind, self.fields = type(value), with_records(state_of(value))

    @staticmethod
    def fits(value: Any) -> bool:
        kind: Any = type(value)
        has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
        is_plain = has_attributes and kind.__new__ is object.__new__ and kind not in NUMBERS
        return is_plain or dataclasses.is_dataclass(kind)


def restore(values: Iterable[Any], context: Any) -> Any:
    kind, names = context
    value = object.__new__(kind)
    for name, field in zip(names, values, strict=True):
        object.__setattr__(value, name, field)
    return value


def with_records(tree: Any) -> Any:
    return pytree.tree_map_only(Record.fits, Record, tree) if pytree.tree_any(Record.fits, tree) else tree


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.fields.values()), (record.kind, list(record.fields))),
    restore,
    flatten_with_keys_fn=lambda record: (
        [(pytree.GetAttrKey(name), value) for name, value in record.fields.items()],
        (record.kind, list(record.fields)),
    ),
)


class Mould:
    """Makes more of one of Hugging Face's outputs, whose constructor takes as long as the rest of a call."""

    def __init__(self, kind: Any, keys: list[str], attributes: list[str]) -> None:
        self.kind, self.keys, self.blank = kind, keys, dict.fromkeys(attributes)

    @staticmethod
    def fits(value: Any) -> bool:
        """It holds tensors alone, each both as an item and as an attribute."""
        return (
            isinstance(value, OrderedDict)
            and dataclasses.is_dataclass(value)
            and list(value) == [name for name, field in vars(value).items() if field is not None]
            and all(isinstance(item, Tensor) and item is vars(value)[name] for name, item in value.items())
        )

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        value = OrderedDict.__new__(self.kind)
        (fields := vars(value)).update(self.blank)
        for key, tensor in zip(self.keys, tensors, strict=True):
            fields[key] = tensor
            OrderedDict.__setitem__(value, key, tensor)
        return value


def flatten_with_paths(tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """As PyTorch's own, which refuses containers that give their parts no keys, as the outputs of diffusers do."""

    def walk(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
        node = pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
        if node is None:
            yield path, value
            return
        if node.flatten_with_keys_fn:
            parts = node.flatten_with_keys_fn(value)[0]
        else:
            keys = map(pytree.MappingKey, value if isinstance(value, Mapping) else itertools.count())
            parts = zip(keys, node.flatten_fn(value)[0], strict=False)
        for key, part in parts:
            yield from walk(part, (*path, key))

    return list(walk(tree, ())), pytree.tree_structure(tree)


def shape_of_tree(tree: Any) -> list[int]:
    """The depth of each leaf."""
    return [len(path) for path, _ in flatten_with_paths(tree)[0]]


def name_of(path: Any) -> str:
    return "_".join(re.findall(r"\w+", pytree.keystr(path)))


class Signature:
    """Arguments that are not tensors are fixed at their values in the example."""

    # What a saved module holds of it, besides the mould and the switches.
    SAVED = "parameters positional defaults positional_count structure arguments leaves names".split()
    SAVED += "output_leaves output_structure output_names".split()

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        self.parameters = [(each.name, int(each.kind)) for each in parameters]
        self.positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.positional += [f"input{index}" for index in range(len(self.positional), len(args))]
        self.defaults = {each.name: each.default for each in parameters if isinstance(each.default, CONSTANTS)}
        self.defaults = {name: value for name, value in self.defaults.items() if value is not inspect.Parameter.empty}
        self.positional_count = len(args)
        self.switches = Switches.of(module, self.positional[: len(args)], self.bind(args, kwargs))
        example = {name: value for name, value in self.bind(args, kwargs).items() if name not in self.switches.usual}
        paths, self.structure = flatten_with_paths(example)
        self.arguments = list(example)
        self.leaves = [leaf if isinstance(leaf, CONSTANTS) else Slot() for _, leaf in paths]
        names = [name_of(path) for path, _ in paths]
        self.names = [name for name, leaf in zip(names, self.leaves, strict=True) if isinstance(leaf, Slot)]
        self.is_plain = self.names == self.arguments
        self.output_leaves: list[Any] = []
        self.output_structure: Any = None
        self.output_names: list[str] = []
        self.mould: Mould | None = None

    def to_data(self) -> dict[str, Any]:
        mould = [self.mould.kind, self.mould.keys, list(self.mould.blank)] if self.mould else None
        switches = [self.switches.usual, self.switches.given, self.switches.mask_type]
        return {name: getattr(self, name) for name in self.SAVED} | {"mould": mould, "switches": switches}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Signature":
        signature = cls.__new__(cls)
        vars(signature).update({name: data[name] for name in cls.SAVED})
        signature.mould = Mould(*data["mould"]) if data["mould"] else None
        signature.switches, signature.is_plain = Switches(*data["switches"]), signature.names == signature.arguments
        return signature

    @functools.cached_property
    def declared(self) -> inspect.Signature:
        """As the original's forward declares it. A default that is no constant shows as None."""
        parameters: list[inspect.Parameter] = []
        for name, kind in self.parameters:
            is_variadic = kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
            default = self.defaults.get(name)
            follows_a_default = any(each.default is not each.empty for each in parameters)
            if is_variadic or (name not in self.defaults and not follows_a_default):
                default = inspect.Parameter.empty
            parameters.append(inspect.Parameter(name, kind, default=default))  # type: ignore[arg-type]
        return inspect.Signature(parameters)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise UsageError(f"the module takes {len(self.positional)} positional argument(s), not {len(args)}")
        return dict(zip(self.positional, args, strict=False), **kwargs)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        tensors = [*args, *kwargs.values()]
        if self.is_plain and len(tensors) == len(self.names) and [*self.positional[: len(args)], *kwargs] == self.names:
            return tensors
        given = self.switches.with_mask_as_compiled(self.bind(args, kwargs))
        for name in given.keys() - self.arguments - self.switches.usual.keys():
            if not isinstance(given[name], CONSTANTS) or given[name] != self.defaults.get(name):
                raise UsageError(f"the module was compiled without the argument {name}; give it in kwarg_inputs")
        try:
            leaves = self.structure.flatten_up_to({name: (self.defaults | given)[name] for name in self.arguments})
        except (KeyError, ValueError) as fault:
            raise UsageError(f"the module was compiled for the arguments {self.arguments}: {fault}") from None
        for leaf, fixed in zip(leaves, self.leaves, strict=True):
            if not isinstance(fixed, Slot) and (not isinstance(leaf, CONSTANTS) or leaf != fixed):
                raise UsageError(f"the module was compiled with the constant {fixed!r}, and is now given {leaf!r}")
        return [leaf for leaf, fixed in zip(leaves, self.leaves, strict=True) if isinstance(fixed, Slot)]

    def flatten_batch(self, batch: Any) -> list[Any]:
        """A batch of data has the arguments that hold tensors, in order, by name, or as (args, kwargs)."""
        example = self.bind(*self.unflatten([Slot() for _ in self.names]))
        wanted = [name for name, value in example.items() if pytree.tree_any(lambda x: isinstance(x, Slot), value)]
        if is_call(batch):
            is_first_argument = shape_of_tree(batch[0]) == shape_of_tree(example[wanted[0]])
            batch = dict(zip(wanted, batch, strict=False)) if is_first_argument else self.bind(*batch)
        return self.flatten((), example | dict(zip(wanted, pick(batch, wanted), strict=True)))

    def unflatten(self, tensors: Sequence[Any]) -> Arguments:
        rest = iter(tensors)
        named = self.structure.unflatten([next(rest) if isinstance(leaf, Slot) else leaf for leaf in self.leaves])
        return [named.pop(name) for name in self.positional[: self.positional_count]], named | self.switches.given

    def flatten_outputs(self, outputs: Any) -> tuple[Tensor, ...]:
        """Also remembers their structure."""
        paths, self.output_structure = flatten_with_paths(with_records(outputs))
        self.output_leaves, self.output_names, tensors = [], [], []
        for path, leaf in paths:
            if isinstance(leaf, CONSTANTS):
                self.output_leaves.append(leaf)
                continue
            if not isinstance(leaf, (Tensor, *NUMBERS)):
                where = f" as {pytree.keystr(path)}" if path else ""
                raise UnsupportedError(
                    f"the module returns a {type(leaf).__name__}{where}, which is no tensor or constant"
                )
            name, dtype = name_of(path), NUMBERS.get(type(leaf))
            self.output_leaves.append(NumberSlot() if dtype else Slot())
            self.output_names.append(name if name.isidentifier() and name not in self.names else f"output{name}")
            tensors.append(torch.scalar_tensor(leaf, dtype=dtype) if dtype else leaf)
        self.mould = Mould(type(outputs), list(outputs), list(vars(outputs))) if Mould.fits(outputs) else None
        return tuple(tensors)

    def unflatten_outputs(self, tensors: Sequence[Tensor]) -> Any:
        if self.mould:
            return self.mould.fill(tensors)
        rest = iter(tensors)
        return self.output_structure.unflatten(
            [
                next(rest) if type(leaf) is Slot else next(rest).item() if type(leaf) is NumberSlot else leaf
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
