"""What kiln.compile gives."""

import mmap
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.configs import File
from kiln.errors import Report, UnsupportedError, UsageError
from kiln.pytorch.pipeline import Pipeline, Wiring
from kiln.runtime import Engine, KernelTime, Profiler

FORMAT = 1


def save_whole(path: File, write: Callable[[Path], object]) -> Path:
    """An old file stays until the new one is complete."""
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        write(draft := Path(folder) / "draft")
        return draft.replace(path)


class EngineStage(nn.Module):
    """Runs on `device`, or else wherever its inputs are."""

    def __init__(self, path: Path, output_types: list[torch.dtype], truncates: bool, device: str | None) -> None:
        super().__init__()
        with path.open("rb") as file:  # a mapping outlasts the file's name, and needs no memory of its own
            self.contents: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.output_types, self.truncates, self.device = output_types, truncates, device
        self.engines: dict[Any, Engine] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"contents": bytes(self.contents), "engines": {}}

    def engine_for(self, tensors: Sequence[Tensor]) -> Engine:
        place = self.device or max([tensor.get_device() for tensor in tensors], default=-1)
        if place not in self.engines:
            device = self.device or ("cpu" if place == -1 else f"cuda:{place}")
            self.engines[place] = Engine(bytes(self.contents), device=device)
        return self.engines[place]

    def forward(self, *tensors: Tensor, graph: bool = True, profiler: Profiler | None = None) -> list[Tensor]:
        engine = self.engine_for(tensors)
        if self.truncates:
            tensors = tuple(tensor.float() if tensor.dtype is torch.float64 else tensor for tensor in tensors)
        outputs = list(engine.context.run(tensors, graph=graph, profiler=profiler).values())
        if self.truncates or not tensors:
            return [torch.as_tensor(a, dtype=b) for a, b in zip(outputs, self.output_types, strict=True)]
        return outputs


def run_timed(stage: nn.Module, profiler: Profiler, *tensors: Any) -> Sequence[Any]:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    outputs: Sequence[Any] = stage(*tensors)
    nodes = tuple(node.name for node in stage.graph.nodes if node.op == "call_function")
    profiler(KernelTime("pytorch", "", nodes, (now() - start) * 1e3))
    return outputs


class CompiledModule(Pipeline):
    """For inference only. `report` has an entry for each partition, and `use_cuda_graph` may change at any time."""

    def __init__(self, wiring: Wiring, runners: Sequence[nn.Module], report: Report) -> None:
        super().__init__(wiring, runners)
        self.report, self.use_cuda_graph = report, True
        self._profiler: Profiler | None = None

    def enable_profiling(self, callback: Profiler = print) -> None:
        """Each call then times every kernel on its own, and hands it to `callback`."""
        self._profiler = callback

    def disable_profiling(self) -> None:
        self._profiler = None

    def run_stage(self, stage: nn.Module, *tensors: Any) -> Sequence[Any]:
        if isinstance(stage, EngineStage):
            return stage.forward(*tensors, graph=self.use_cuda_graph, profiler=self._profiler)
        with torch.no_grad():
            return run_timed(stage, self._profiler, *tensors) if self._profiler else super().run_stage(stage, *tensors)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_profiler": None}

    def save(self, path: File) -> Path:
        """For `kiln.load_module`, which needs neither the original nor its class."""
        return save_whole(path, lambda draft: torch.save({"kiln_module": FORMAT, "module": self}, draft))

    def save_engine(self, path: File) -> Path:
        """For the command and the C library."""
        if len(self.stages) != 1 or not isinstance(self.stages[0], EngineStage):
            raise UsageError("the module is more than one engine; see its report")
        return save_whole(path, lambda draft: draft.write_bytes(self.stages[0].contents))


def load_module(path: File, map_location: Any = None) -> CompiledModule:
    saved = torch.load(path, map_location, weights_only=False)
    if not isinstance(saved, dict) or "kiln_module" not in saved:
        raise UsageError(f"{path} was not written by a compiled module's save()")
    if saved["kiln_module"] > FORMAT:
        raise UnsupportedError(f"{path} has format {saved['kiln_module']}, and this kiln reads up to {FORMAT}")
    return saved["module"]  # type: ignore[no-any-return]
