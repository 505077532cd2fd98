"""An engine has no gradients. A backward pass that reaches one fails, where it would otherwise miss a term."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kiln.errors import KilnError


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(*_: Any) -> None:
        raise KilnError(
            "kiln compiles for inference, and has no gradients. Train with the original module, "
            "or detach() the compiled one's inputs or outputs if nothing before it should learn"
        )


def refusing_gradients(outputs: Sequence[Any], arguments: Iterable[Any]) -> Sequence[Any]:
    """The outputs, tied to every argument that requires a gradient."""
    if not torch.is_grad_enabled():
        return outputs
    sources = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    if not sources:
        return outputs
    tied = iter(NoGradient.apply([each for each in outputs if isinstance(each, Tensor)], *sources))
    return [next(tied) if isinstance(each, Tensor) else each for each in outputs]
