"""A module that passes tensors through stages, with the call and the outputs of another."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kiln.errors import UsageError
from kiln.pytorch.attributes import Outline, borrow
from kiln.pytorch.gradients import refusing_gradients
from kiln.pytorch.signature import Signature
from kiln.pytorch.switches import trimmed


@dataclass
class Wiring:
    signature: Signature
    bounds: list[list[tuple[int, float]]]
    """The least and the most that tracing allowed, for each axis of each input."""
    inputs: list[str]
    stages: list[tuple[list[str], list[str]]]
    outputs: list[str]
    original: Outline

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


class Forward:
    """Gives `forward` the original's signature, which Hugging Face's pipelines read to choose their keywords."""

    def __get__(self, module: "Pipeline | None", _: type) -> Any:
        if module is None:
            return Pipeline.call
        forward: Any = functools.partial(type(module).call, module)
        forward.__signature__, forward.__name__ = module.wiring.signature.declared, "forward"
        return forward


class Pipeline(nn.Module):
    """An attribute that it lacks is the original's."""

    forward = Forward()

    def __init__(self, wiring: Wiring, runners: Sequence[nn.Module]) -> None:
        super().__init__()
        self.wiring, self.stages = wiring, nn.ModuleList(runners)
        self._stages = list(runners)  # which is far quicker to read than a ModuleList
        self._last_shapes: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_stages" not in vars(self):
                raise
        return borrow(self.wiring.original, name, self)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def run_stage(self, stage: nn.Module, *tensors: Any) -> Sequence[Any]:
        outputs: Sequence[Any] = stage(*tensors)
        return outputs

    def run_stages(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        wiring = self.wiring
        if wiring.stages == [(wiring.inputs, wiring.outputs)]:
            return self.run_stage(self._stages[0], *tensors)
        values = wiring.run([functools.partial(self.run_stage, stage) for stage in self._stages], tensors)
        return [values[name] for name in wiring.outputs]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self.wiring.signature
        tensors = signature.flatten(args, kwargs)
        if (shapes := [getattr(tensor, "shape", None) for tensor in tensors]) != self._last_shapes:
            if not all(isinstance(tensor, Tensor) for tensor in tensors):
                raise UsageError(f"the module was compiled for tensors as {', '.join(signature.names)}")
            self.wiring.check([tensor.shape for tensor in tensors])
            self._last_shapes = shapes
        turned_off = []
        if signature.switches.given or len(args) + len(kwargs) != len(tensors) or not signature.is_plain:
            turned_off = signature.switches.turned_off(signature.bind(args, kwargs))
        outputs = signature.unflatten_outputs(self.run_stages(tensors))
        return trimmed(outputs, turned_off) if turned_off else outputs


class Inference(Pipeline):
    """Its one parameter is empty. Pipelines ask a module's first parameter for its device and its type."""

    def __init__(self, wiring: Wiring, runners: Sequence[nn.Module]) -> None:
        super().__init__(wiring, runners)
        known = wiring.original._values
        device, dtype = known.get("device", torch.device("cpu")), known.get("dtype")
        is_here = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
        empty = torch.empty(0, dtype=dtype, device=device if is_here else "cpu")
        self._parameters["_anchor"] = nn.Parameter(empty, requires_grad=False)
        self.training = False

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype

    def _apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        if (wanted := convert(self._anchor).dtype) != self.dtype:
            raise UsageError(f"the module was compiled in {self.dtype}; convert it to {wanted} before compiling")
        return super()._apply(convert, *args, **kwargs)

    def _save_to_state_dict(self, *_: Any) -> None:
        """The empty parameter is no state."""

    def _load_from_state_dict(self, *args: Any) -> None:
        anchor = self._parameters.pop("_anchor")
        try:
            super()._load_from_state_dict(*args)
        finally:
            self._parameters["_anchor"] = anchor

    def run_stages(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        return refusing_gradients(super().run_stages(tensors), tensors)
