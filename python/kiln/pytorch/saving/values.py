"""Python's values as JSON. What JSON lacks is an object of one key, which names its kind."""

import enum
import math
from collections import defaultdict, namedtuple
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kiln.errors import UnsupportedError, UsageError
from kiln.pytorch.attributes import Outline, is_data
from kiln.pytorch.classes import RefusedClassError, class_named, is_named_tuple, make_object, name_of_class, state_of
from kiln.pytorch.saving.graphs import SavedGraph
from kiln.pytorch.signature import NumberSlot, Record, Slot

SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
# Stand for kiln's own classes and for PyTorch's mark of a named tuple, so that they may move.
MARKS = {"slot": Slot, "number_slot": NumberSlot, "record": Record, "named_tuple": namedtuple}


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise UsageError(f"it names the type {name}, which this PyTorch lacks")
    return dtype


def make_tree(kind: Any, context: Any, children: list[Any]) -> Any:
    """PyTorch calls the classes in a node's context, so each must be one that the node is meant to make."""
    if kind is None:
        return pytree.tree_structure(0)
    if kind not in pytree.SUPPORTED_NODES:
        raise UsageError(f"it needs {kind} to be a node of PyTorch's pytrees; import what registers that first")
    for named in (leaf for leaf in pytree.tree_leaves(context) if isinstance(leaf, type)):
        is_meant = named is kind or (kind is namedtuple and is_named_tuple(named))
        is_meant |= kind is defaultdict and named.__module__ == "builtins"
        if not is_meant and not (kind is Record and not issubclass(named, torch.nn.Module)):
            raise RefusedClassError(f"it would call {named.__qualname__} to make an output")
    return pytree.TreeSpec(kind, context, children)


class Encoder:
    """Tensors and objects go in tables, so that what is shared stays shared."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        for name, kind in MARKS.items():
            if value is kind or type(value) is kind:
                return {"mark" if value is kind else "marker": name}
        for name, kind in SEQUENCES.items():
            if type(value) is kind:
                return {name: list(map(self, value))}
        match value:
            case enum.Enum():
                return {"enum": [name_of_class(type(value)), self(value.value)]}
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | int() | float() | str():
                return value
            case list():
                return list(map(self, value))
            case dict() if type(value) is dict:
                return {"dict": [[self(key), self(item)] for key, item in value.items()]}
            case torch.dtype():
                return {"dtype": str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": str(value)}
            case type():
                return {"class": name_of_class(value)}
            case pytree.TreeSpec():
                children = value.children() if hasattr(value, "children") else value.children_specs  # PyTorch 2.9
                return {"tree": self([value.type, value.context, list(children)])}
            case SavedGraph():
                return {"graph": [value.code, self(value.members())]}
            case Outline():
                kept = {
                    name: each for name, each in value._values.items() if isinstance(each, Outline) or is_data(each)
                }
                return {"outline": [value._class_name, {name: self(each) for name, each in kept.items()}]}
        if id(value) not in self.seen:
            self.seen[id(value)] = value, self.add_to_table(value)
        return self.seen[id(value)][1]

    def add_to_table(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return {"tensor": len(self.tensors) - 1}
        if not is_data(value):
            raise UnsupportedError(f"the module holds a {type(value).__name__}, which kiln cannot save")
        items = value.items() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
        self.objects.append(self([type(value), state_of(value), list(items)]))
        return {"object": len(self.objects) - 1}


class Decoder:
    def __init__(self, tensor_at: Callable[[int], Tensor], objects: list[Any], trusted: Collection[type]) -> None:
        self.tensor_at, self.objects, self.trusted = tensor_at, objects, trusted
        self.made: dict[int, Any] = {}

    def __call__(self, encoded: Any) -> Any:
        if not isinstance(encoded, dict):
            return list(map(self, encoded)) if isinstance(encoded, list) else encoded
        ((tag, content),) = encoded.items()
        match tag:
            case "mark":
                return MARKS[content]
            case "marker":
                return {"slot": Slot, "number_slot": NumberSlot}[content]()
            case "enum":
                return member_of(class_named(content[0], self.trusted), self(content[1]))
            case "float":
                return float(content)
            case "dict":
                return dict(self(content))
            case "dtype":
                return dtype_named(content)
            case "device":
                return torch.device(content)
            case "class":
                return class_named(content, self.trusted)
            case "tree":
                return make_tree(*self(content))
            case "graph":
                return SavedGraph(*self(content))
            case "outline":
                return Outline(content[0], self.those_at_hand(content[1]))
            case "tensor":
                return self.tensor_at(content)
            case "object":
                if content not in self.made:
                    self.made[content] = make_object(*self(self.objects[content]))
                return self.made[content]
        return SEQUENCES[tag](self(content))

    def those_at_hand(self, encoded: dict[str, Any]) -> dict[str, Any]:
        """Without the values whose classes are missing, since the module runs without them."""
        values = {}
        for name, each in encoded.items():
            try:
                values[name] = self(each)
            except RefusedClassError:
                continue
        return values


def member_of(kind: Any, value: Any) -> enum.Enum:
    if not issubclass(kind, enum.Enum):
        raise RefusedClassError(f"it would call {kind.__qualname__}, which is not on the allow-list")
    member: enum.Enum = kind(value)
    return member
