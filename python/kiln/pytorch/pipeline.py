"""A module that passes tensors through stages, with the call and the outputs of another."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from kiln.errors import UsageError
from kiln.pytorch.signature import Signature


@dataclass
class Wiring:
    signature: Signature
    bounds: list[list[tuple[int, float]]]
    """The least and the most that tracing allowed, for each axis of each input."""
    inputs: list[str]
    stages: list[tuple[list[str], list[str]]]
    outputs: list[str]
    config: Any = None
    """That of a Hugging Face model."""

    def check(self, shapes: Sequence[Sequence[int]]) -> None:
        for name, shape, bounds in zip(self.signature.names, shapes, self.bounds, strict=True):
            if len(shape) != len(bounds) or not all(a <= n <= b for n, (a, b) in zip(shape, bounds, strict=True)):
                allowed = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in bounds)
                raise UsageError(
                    f"{name} cannot be {list(shape)}: the module was traced for [{allowed}]. "
                    "An axis is dynamic if an Input gives it a range, and the module allows that"
                )

    def run(self, runners: Sequence[Callable[..., Sequence[Any]]], tensors: Sequence[Tensor]) -> dict[str, Any]:
        """As far as there are runners. It gives what is still to be read."""
        values = dict(zip(self.inputs, tensors, strict=True))
        for index, (runner, (inputs, outputs)) in enumerate(zip(runners, self.stages, strict=False)):
            values.update(zip(outputs, runner(*[values[name] for name in inputs]), strict=True))
            if later := self.stages[index + 1 :]:
                needed = set(self.outputs).union(*(names for names, _ in later))
                values = {name: value for name, value in values.items() if name in needed}
        return values


class Pipeline(nn.Module):
    def __init__(self, wiring: Wiring, runners: Sequence[nn.Module]) -> None:
        super().__init__()
        self.wiring, self.stages = wiring, nn.ModuleList(runners)
        self._stages = list(runners)  # which is far quicker to read than a ModuleList
        self._last_shapes: list[Any] | None = None
        if wiring.config is not None:
            self.config = wiring.config

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def run_stage(self, stage: nn.Module, *tensors: Any) -> Sequence[Any]:
        outputs: Sequence[Any] = stage(*tensors)
        return outputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        wiring = self.wiring
        tensors = wiring.signature.flatten(args, kwargs)
        if (shapes := [getattr(tensor, "shape", None) for tensor in tensors]) != self._last_shapes:
            if not all(isinstance(tensor, Tensor) for tensor in tensors):
                raise UsageError(f"the module was compiled for tensors as {', '.join(wiring.signature.names)}")
            wiring.check([tensor.shape for tensor in tensors])
            self._last_shapes = shapes
        if wiring.stages == [(wiring.inputs, wiring.outputs)]:
            return wiring.signature.unflatten_outputs(self.run_stage(self._stages[0], *tensors))
        values = wiring.run([functools.partial(self.run_stage, stage) for stage in self._stages], tensors)
        return wiring.signature.unflatten_outputs([values[name] for name in wiring.outputs])
