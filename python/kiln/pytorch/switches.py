"""Hugging Face's keywords that choose what a model returns. Its pipelines pass them whether or not the example did."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from kiln.errors import UsageError

# How the names of the outputs that each adds end.
ADDED_BY = {"use_cache": ["cache", "past_key_values"], "output_attentions": ["attentions"]}
ADDED_BY |= {"output_hidden_states": ["hidden_states"]}
NAMES = ("return_dict", *ADDED_BY)


@dataclasses.dataclass
class Switches:
    usual: dict[str, bool] = dataclasses.field(default_factory=dict)
    """What each means when it is None or left out."""
    given: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Those in the example."""

    @classmethod
    def of(cls, module: nn.Module, positional: list[str], kwargs: Mapping[str, Any]) -> "Switches":
        if not hasattr(module, "save_pretrained"):
            return cls()
        parameters, config, usual = inspect.signature(module.forward).parameters, getattr(module, "config", None), {}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name in NAMES:
            if name not in positional and (name in parameters or takes_any):
                default = parameters[name].default if name in parameters else None
                usual[name] = default if isinstance(default, bool) else bool(getattr(config, name, False))
        return cls(usual, {name: kwargs[name] for name in usual if name in kwargs})

    def is_on(self, name: str, arguments: Mapping[str, Any]) -> bool:
        return self.usual[name] if arguments.get(name) is None else bool(arguments[name])

    def turned_off(self, arguments: Mapping[str, Any]) -> list[str]:
        """Those that were on in the example, and are off in this call."""
        changed = [name for name in self.usual if self.is_on(name, arguments) != self.is_on(name, self.given)]
        for name in changed:
            if self.is_on(name, arguments):
                raise UsageError(f"the module was compiled with {name} off; give {name}=True in kwarg_inputs")
        return changed


def trimmed(outputs: Any, turned_off: list[str]) -> Any:
    if not hasattr(outputs, "to_tuple"):
        raise UsageError(f"the module was compiled with {turned_off[0]} on; give {turned_off[0]}=False in kwarg_inputs")
    if endings := tuple(ending for name in turned_off for ending in ADDED_BY.get(name, ())):
        outputs = type(outputs)(**{name: value for name, value in outputs.items() if not name.endswith(endings)})
    return outputs.to_tuple() if "return_dict" in turned_off else outputs
