"""kiln.bench for a compiled module."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kiln import jobs
from kiln._data import batches_of
from kiln._options import canonical
from kiln.configs import BenchConfig
from kiln.errors import Report, UsageError
from kiln.pytorch.compiled import CompiledModule
from kiln.pytorch.stages import EngineStage

PERCENTILES = {"median": 50, "min": 0, "max": 100, "p90": 90, "p95": 95, "p99": 99}


def tensors_for(module: CompiledModule, data: Any, device: str) -> list[Tensor]:
    signature = module.wiring.signature
    if data is not None:
        batch = signature.flatten_batch(next(batches_of(data, len(signature.names))))
        return [torch.as_tensor(each, device=device) for each in batch]
    if "inputs" not in module.report:
        raise UsageError("the module does not say what its inputs are; give a batch as data")
    ones = [torch.ones(each["shape"], dtype=getattr(torch, each["dtype"])) for each in module.report["inputs"]]
    return [(torch.rand(x.shape).to(x.dtype) if x.is_floating_point() else x).to(device) for x in ones]


def time_calls(module: CompiledModule, settings: dict[str, Any]) -> Report:
    """Whole calls, each waited for. The module's buffers are put back afterwards."""
    if others := sorted(settings.keys() - {"data", "device", "warm_up", "duration", "iterations"}):
        raise UsageError(f"a module with parts in PyTorch is timed as a whole, without {', '.join(others)}")
    tensors = tensors_for(module, settings.get("data"), settings["device"])
    state = [(tensor, tensor.clone()) for tensor in module.buffers()]

    def run_for(seconds: float, least: int) -> list[float]:
        times, end = list[float](), time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < end:
            start = time.perf_counter()
            module.run_stages(tensors)
            if settings["device"] != "cpu":
                torch.cuda.synchronize(settings["device"])
            times.append(time.perf_counter() - start)
        return times

    with torch.no_grad():
        try:
            run_for(settings.get("warm_up", 1), 1)
            times = np.array(run_for(settings.get("duration", 2), settings.get("iterations", 1)))
        finally:
            for tensor, before in state:
                tensor.copy_(before)
    rate, batch = 1 / float(times.mean()), len(tensors[0]) if tensors and tensors[0].ndim else 1
    latency = {name: float(np.percentile(times, at)) * 1e3 for name, at in PERCENTILES.items()}
    return {
        "device": settings["device"],
        "shapes": {name: list(x.shape) for name, x in zip(module.wiring.signature.names, tensors, strict=True)},
        "latency_ms": {"mean": 1e3 / rate} | latency,
        "throughput": {"batches_per_second": rate, "samples_per_second": rate * batch},
        "runs": len(times),
        "seconds": float(times.sum()),
    }


def bench_module(module: Any, config: BenchConfig | None, options: dict[str, Any]) -> Report:
    if not isinstance(module, CompiledModule):
        raise UsageError(f"kiln.bench takes a file or what kiln.compile gave, not {type(module).__name__}")
    engines = [stage for stage in module.stages if isinstance(stage, EngineStage)]
    given = {name: value for name, value in canonical(config.to_dict() if config else {}).items() if value is not False}
    settings = {"device": (engines and engines[0].device) or module.device} | given | canonical(options)
    settings["device"] = str(settings["device"])
    if len(module.stages) > 1 or not engines:
        return time_calls(module, settings)
    if "data" in settings and not jobs.is_path(settings["data"]):
        by_name = dict(zip(module.wiring.inputs, tensors_for(module, settings["data"], "cpu"), strict=True))
        settings["data"] = [[by_name[name] for name in module.wiring.stages[0][0]]]
    return jobs.bench(engines[0].path, None, **engines[0].options | settings)
