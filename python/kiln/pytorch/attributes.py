"""What a compiled module keeps of the original besides its computation, for the pipelines that read it."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from kiln.errors import UsageError
from kiln.pytorch.classes import CONSTANTS, RefusedClassError, class_named, is_data_class, name_of_class, state_of
from kiln.pytorch.examples import first_weight

OF_EVERY_MODULE = {*vars(nn.Module()), *dir(nn.Module)}
# These would write a checkpoint that has no weights.
NOT_BORROWED = ("save_pretrained", "push_to_hub")
LARGEST_TENSOR = 4096
DEEPEST = 16


def is_data(value: Any, depth: int = 0) -> bool:
    """It can be copied and saved, and leads to no module or large tensor."""
    if isinstance(value, Tensor):
        return type(value) in (Tensor, nn.Parameter) and value.is_leaf and value.numel() <= LARGEST_TENSOR
    if isinstance(value, CONSTANTS):
        return True
    if type(value) in (list, tuple, set, frozenset) or (isinstance(value, tuple) and hasattr(value, "numel")):
        parts = list(value)
    elif type(value) is dict or is_data_class(type(value)):
        items = value.items() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
        parts = [*items, *state_of(value).values()]
    else:
        return False
    return depth < DEEPEST and all(is_data(part, depth + 1) for part in parts)


class Outline:
    """A module without its weights: its plain attributes, and an outline of each submodule."""

    def __init__(self, class_name: str, values: dict[str, Any]) -> None:
        self._class_name, self._values = class_name, values

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})
        if name not in values:
            raise AttributeError(f"a compiled module keeps no {name} of its submodules; the weights are in the engine")
        return values[name]

    def __iter__(self) -> Iterator["Outline"]:
        return (value for value in self._values.values() if isinstance(value, Outline))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Any:
        return self._values[key] if isinstance(key, str) else list(self)[key]

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise UsageError(
            f"this {self._class_name.rpartition(':')[2]} is inside a compiled module, which runs only as a whole; "
            "compile it on its own, or call the original's"
        )


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in OF_EVERY_MODULE and is_data(value)}


def outline_of(module: nn.Module) -> Outline:
    copies: dict[int, Any] = {}  # so that submodules go on sharing one config

    def outline(part: nn.Module, values: dict[str, Any]) -> Outline:
        children = {
            name: outline(each, plain_attributes(each)) for name, each in part._modules.items() if each is not None
        }
        return Outline(name_of_class(type(part)), copy.deepcopy(values, copies) | children)

    names = [name for name in dir(type(module)) if name not in OF_EVERY_MODULE and not name.startswith("_")]
    inherited = {name: inspect.getattr_static(type(module), name) for name in names}
    inherited |= module._parameters | module._buffers
    config = {"config": module.config} if hasattr(module, "save_pretrained") and hasattr(module, "config") else {}
    weight = first_weight(module)
    values = {name: value for name, value in inherited.items() if is_data(value)} | plain_attributes(module)
    root = outline(module, values | config | {"device": weight.device, "dtype": weight.dtype})
    for value in copies.values():
        if isinstance(value, Tensor):
            value.requires_grad_(False)
    return root


def borrow(outline: Outline, name: str, borrower: nn.Module) -> Any:
    """The original's attribute. A method or a property of its class works on the borrower."""
    if name in outline._values:
        return outline._values[name]
    if not name.startswith("__") and name not in NOT_BORROWED:
        with contextlib.suppress(RefusedClassError):
            kind = class_named(outline._class_name)
            for base in kind.__mro__:
                if name in vars(base):
                    found = vars(base)[name]
                    return found.__get__(borrower, kind) if hasattr(type(found), "__get__") else found
    raise AttributeError(f"the compiled module has no attribute {name!r}")
