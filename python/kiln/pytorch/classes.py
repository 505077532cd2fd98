"""The allow-list of classes that a saved module may name. Their objects are made without running a constructor."""

import dataclasses
import enum
import functools
import importlib
import re
import site
import sys
import sysconfig
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from kiln.errors import UsageError

CONSTANTS = (type(None), bool, int, float, str, type, enum.Enum, torch.dtype, torch.device)
BUILT_IN = (bool, int, float, str, list, tuple, dict, set, OrderedDict, defaultdict, deque, torch.Size, torch.Tensor)
# The only modules that a file can cause to be imported. They define Hugging Face's outputs, caches and configs.
IMPORTABLE = re.compile(
    r"transformers\.(modeling_outputs|cache_utils|(generation\.)?configuration_utils"
    r"|models\.[a-z]\w*\.(modeling|configuration)_\w+)|diffusers\.(configuration_utils|models(\.[a-z]\w*)+)"
)
HUGGING_FACE_BASES = {"transformers.cache_utils", "transformers.configuration_utils", "diffusers.configuration_utils"}
HUGGING_FACE_BASES |= {"transformers.generation.configuration_utils"}


class RefusedClassError(UsageError):
    """It is not on the allow-list, or is not defined here."""


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_named_tuple(kind: Any) -> bool:
    is_tuple = isinstance(kind, type) and issubclass(kind, tuple)
    return is_tuple and (hasattr(kind, "_fields") or kind.__module__ == "torch.return_types")


@functools.cache
def is_the_programs_own(module_name: str) -> bool:
    """It belongs neither to Python nor to an installed package."""
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    file = getattr(sys.modules.get(module_name), "__file__", None)
    is_library = not file or file.startswith(installed) or "site-packages" in file or module_name.startswith("kiln.")
    return module_name == "__main__" or not is_library


def is_data_class(kind: type) -> bool:
    """Its objects are no more than their attributes and items, and nothing happens when one is dropped."""
    if hasattr(kind, "__del__") or issubclass(kind, nn.Module):
        return False
    if kind is OrderedDict or is_named_tuple(kind):
        return True
    is_known = dataclasses.is_dataclass(kind) or any(base.__module__ in HUGGING_FACE_BASES for base in kind.__mro__)
    is_plain = kind.__new__ is object.__new__ or issubclass(kind, dict)  # type: ignore[comparison-overlap]
    return is_plain and (is_known or is_the_programs_own(kind.__module__))


def class_named(name: str, trusted: Collection[type] = ()) -> type:
    for kind in (*trusted, *BUILT_IN, type(None)):
        if name_of_class(kind) == name:
            return kind
    module_name, _, path = name.partition(":")
    if IMPORTABLE.fullmatch(module_name):
        try:
            importlib.import_module(module_name)
        except ImportError as fault:
            raise RefusedClassError(f"it needs {module_name}.{path}, which cannot be imported: {fault}") from fault
    found: Any = sys.modules.get(module_name)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # getattr() could run a package's lazy imports
    if found is None:
        raise RefusedClassError(f"it needs {module_name}.{path}; import that first, or give it in classes=[...]")
    if not isinstance(found, type) or not (is_data_class(found) or issubclass(found, (enum.Enum, nn.Module))):
        advice = "; if you trust that class, give it in classes=[...]" if isinstance(found, type) else ""
        raise RefusedClassError(f"it names {module_name}.{path}, which is not on the allow-list{advice}")
    return found


def state_of(value: Any) -> dict[str, Any]:
    """Its attributes, those in slots included."""
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member).__name__ == "member_descriptor" and hasattr(value, name)
    ]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def make_object(kind: Any, state: Mapping[str, Any], items: Iterable[Any] = ()) -> Any:
    """`items` are a tuple's elements, or a mapping's pairs."""
    if issubclass(kind, nn.Module) or (kind in BUILT_IN and kind is not OrderedDict):
        raise RefusedClassError(f"it holds a {kind.__qualname__} where only plain data may stand")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    base: Any = next(each for each in (OrderedDict, dict, object) if issubclass(kind, each))
    value = base.__new__(kind)
    for key, item in items:
        base.__setitem__(value, key, item)
    for name, field in state.items():
        if type(getattr(kind, name, None)).__name__ == "member_descriptor":
            object.__setattr__(value, name, field)
        else:
            vars(value)[name] = field  # past any property
    return value
