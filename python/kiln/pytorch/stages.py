"""One engine, as a stage of a module."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from kiln.runtime import Engine, Profiler


class EngineStage(nn.Module):
    """Runs on `device`, or else wherever its inputs are.

    Its model is an open file, which outlasts its name and needs no memory, or the path of ONNX with external data.
    """

    def __init__(
        self, model: IO[bytes] | Path, output_types: list[torch.dtype], truncates: bool, device: str | None
    ) -> None:
        super().__init__()
        self.model, self.output_types, self.truncates, self.device = model, output_types, truncates, device
        self.options: dict[str, Any] = {}
        self.engines: dict[Any, Engine] = {}

    def __del__(self) -> None:
        if hasattr(model := vars(self).get("model"), "close"):
            model.close()  # type: ignore[union-attr]

    @property
    def path(self) -> Path:
        return self.model if isinstance(self.model, Path) else Path(f"/proc/self/fd/{self.model.fileno()}")

    def __getstate__(self) -> dict[str, Any]:
        model = self.model if isinstance(self.model, Path) else self.path.read_bytes()
        return self.__dict__ | {"model": model, "engines": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state["model"], bytes):
            self.model = tempfile.TemporaryFile(prefix="kiln-")  # noqa: SIM115
            self.path.write_bytes(state["model"])

    def engine_for(self, tensors: Sequence[Tensor]) -> Engine:
        place = self.device or max([tensor.get_device() for tensor in tensors], default=-1)
        if place not in self.engines:
            device = self.device or ("cpu" if place == -1 else f"cuda:{place}")
            self.engines[place] = Engine(self.path, device=device, **self.options)
        return self.engines[place]

    def forward(self, *tensors: Tensor, graph: bool = True, profiler: Profiler | None = None) -> list[Tensor]:
        engine = self.engine_for(tensors)
        if self.truncates:
            tensors = tuple(tensor.float() if tensor.dtype is torch.float64 else tensor for tensor in tensors)
        outputs = list(engine.context.run(tensors, graph=graph, profiler=profiler).values())
        if self.truncates or not tensors:
            return [torch.as_tensor(a, dtype=b) for a, b in zip(outputs, self.output_types, strict=True)]
        return outputs
