"""What kiln.compile gives."""

import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kiln._options import Options
from kiln.configs import File
from kiln.errors import Report, UsageError
from kiln.pytorch.pipeline import Inference, Wiring
from kiln.pytorch.saving import archive
from kiln.pytorch.saving.contents import Contents
from kiln.pytorch.saving.graphs import SavedGraph
from kiln.pytorch.stages import EngineStage
from kiln.runtime import KernelTime, Profiler


def save_whole(path: File, write: Callable[[Path], object]) -> Path:
    """An old file stays until the new one is complete, and keeps its mode. A link is followed."""
    target = Path(path).resolve()
    is_special = target.exists() and not target.is_file()
    with tempfile.TemporaryDirectory(dir=None if is_special else target.parent) as folder:
        write(draft := Path(folder) / "draft")
        if is_special:
            with draft.open("rb") as source, Path(path).open("wb") as pipe:
                shutil.copyfileobj(source, pipe)
            return Path(path)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    return Path(path)


def run_timed(stage: nn.Module, profiler: Profiler, *tensors: Any) -> Sequence[Any]:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    outputs: Sequence[Any] = stage(*tensors)
    milliseconds = (now() - start) * 1e3
    if isinstance(stage, SavedGraph):
        nodes = stage.operations
    else:
        nodes = [node.name for node in stage.graph.nodes if node.op == "call_function"]
    profiler(KernelTime("pytorch", "", tuple(nodes), milliseconds))
    return outputs


class CompiledModule(Inference):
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
        contents = Contents(self.wiring, self._stages, self.report, self.use_cuda_graph)
        return save_whole(path, lambda draft: archive.write(contents, draft))

    def only_engine(self) -> EngineStage:
        if len(self._stages) != 1 or not isinstance(self._stages[0], EngineStage):
            raise UsageError("the module is more than one engine; see its report")
        return self._stages[0]

    def save_engine(self, path: File) -> Path:
        """For the command and the C library."""
        engine = self.only_engine()
        return save_whole(path, lambda draft: shutil.copyfile(engine.path, draft))


def load_module(path: File, map_location: Any, classes: Collection[type], options: Mapping[str, Any]) -> CompiledModule:
    Options(options)
    contents = archive.read(path, map_location, classes)
    for stage in contents.stages:
        if isinstance(stage, EngineStage):
            stage.options = {name: value for name, value in options.items() if name != "device"}
            stage.device = str(options["device"]) if "device" in options else stage.device
    module = CompiledModule(contents.wiring, contents.stages, contents.report)
    module.use_cuda_graph = contents.use_cuda_graph
    return module
