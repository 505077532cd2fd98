"""Hugging Face's keywords that choose what a model returns. Its pipelines pass them whether or not the example did."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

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
    mask_type: torch.dtype | None = None
    """That of the example's attention_mask."""

    @classmethod
    def of(cls, module: nn.Module, positional: list[str], example: Mapping[str, Any]) -> "Switches":
        if not hasattr(module, "save_pretrained"):
            return cls()
        parameters, config, usual = inspect.signature(module.forward).parameters, getattr(module, "config", None), {}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name in NAMES:
            if name not in positional and (name in parameters or takes_any):
                default = parameters[name].default if name in parameters else None
                usual[name] = default if isinstance(default, bool) else bool(getattr(config, name, False))
        mask = example.get("attention_mask")
        mask_type = None if mask is None else mask.dtype or next(module.parameters()).dtype  # as for any Input
        return cls(usual, {name: example[name] for name in usual if name in example}, mask_type)

    def with_mask_as_compiled(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """For tokens, no mask means a mask of ones. generate() passes either for the other."""
        tokens, mask = arguments.get("input_ids"), arguments.get("attention_mask")
        if not self.usual or not isinstance(tokens, Tensor):
            return arguments
        if mask is None and self.mask_type:
            return arguments | {"attention_mask": torch.ones_like(tokens, dtype=self.mask_type)}
        if isinstance(mask, Tensor) and not self.mask_type and mask.shape == tokens.shape and (mask == 1).all():
            return arguments | {"attention_mask": None}
        return arguments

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
