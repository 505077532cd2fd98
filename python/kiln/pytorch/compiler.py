"""kiln.compile: building an engine for each of a module's stages."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from kiln import jobs
from kiln._options import Options, canonical
from kiln.errors import Report, UsageError
from kiln.pytorch.calls import Calls, grown
from kiln.pytorch.capture import Capture, Partitioning, Stage, snapshot
from kiln.pytorch.compiled import CompiledModule
from kiln.pytorch.examples import Examples, as_arguments, read_examples
from kiln.pytorch.quantized import QuantizedModule
from kiln.pytorch.signature import Signature
from kiln.pytorch.stages import EngineStage
from kiln.pytorch.training import TrainableModule

logger = logging.getLogger("kiln")

TORCH_TENSORRT_NAMES = {
    "build_route": "route",
    "tune_build_routes": "routes",
    "tune_build_route_file": "routes_file",
    "tuning_search": "search",
    "tuning_timeout_s": "time_limit",
    "tuning_cache_file": "cache",
    "tuning_continue": "continue",
    "tuning_dry_run": "dry_run",
    "accuracy_atol": "atol",
    "accuracy_rtol": "rtol",
    "optimization_level": "effort",
    "timing_cache_path": "timing_cache",
    "workspace_size": "max_workspace",
}
FOR_TUNING = ("routes", "routes_file", "search", "cache", "continue", "dry_run")


def translate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Into the command's options, which are checked at once."""
    settings = {TORCH_TENSORRT_NAMES.get(name, name): value for name, value in canonical(options).items()}
    settings = {name: value for name, value in settings.items() if not isinstance(value, str) or value}
    if settings.get("time_limit", 0) < 0:
        del settings["time_limit"]
    metric = settings.pop("accuracy_algorithm", "l0").lower()
    if "accuracy_threshold" in settings:
        settings["max_error"] = {metric: settings.pop("accuracy_threshold")}
    if settings.pop("decompose_attention", False):
        settings["route"] = f"{settings.get('route', '')} -attention=decomposed"
    if "device" in settings:
        settings["device"] = str(settings["device"])
    if "validate" in settings or "reference" in settings:
        raise UsageError("validate and reference go with kiln.build, and not with a module")
    Options({name: value for name, value in settings.items() if name not in ("data", "recipe")})
    return settings


def build_stage(capture: Capture, stage: Stage, examples: Examples, settings: dict[str, Any]) -> tuple[Path, Report]:
    assert stage.onnx
    is_tuned = any(settings.get(name) for name in FOR_TUNING)
    settings = settings | {"data": stage.data}
    has_range = any(low != high for low, _, high in examples.ranges)
    for index, name in enumerate(("min_shapes", "opt_shapes", "max_shapes") if has_range else ("shapes",)):
        settings[name] = capture.shapes_at(stage, [shapes[index] for shapes in examples.ranges]) or None
    entry: Report = {}
    if "cache" in settings:
        key = hashlib.sha256(stage.onnx.read_bytes()).hexdigest()[:16]
        settings["cache"] = entry["tuning_cache"] = str(Path(settings["cache"]).with_suffix(f".{key}.jsonl"))
        settings["continue"] = bool(settings.get("continue")) and Path(settings["cache"]).exists()
    if settings.pop("dry_run", False):
        entry["routes"], is_tuned = jobs.list_routes(stage.onnx, **settings), False
        logger.info("A sweep would try:\n%s", "\n".join(entry["routes"]))
    job = jobs.tune if is_tuned else jobs.build
    settings = {name: value for name, value in settings.items() if is_tuned or name not in FOR_TUNING}
    engine = job(stage.onnx, capture.folder.new(".kiln"), on_report=entry.update, **settings)
    # The report outlasts the folder that the job wrote to.
    entry["output"] = None
    if "recipe" in entry and not settings.get("save_recipe"):
        entry["recipe"] = json.loads(Path(entry["recipe"]).read_text())
    return engine, entry


def build_module(capture: Capture, examples: Examples, settings: dict[str, Any]) -> CompiledModule:
    for index in (0, 2):
        capture.wiring.check([shapes[index] for shapes in examples.ranges])
    place = next((str(tensor.device) for tensor in examples.tensors if tensor.is_cuda), "cpu")
    runners, partitions = [], []
    for stage, eager in zip(capture.stages, snapshot(capture.stages), strict=True):
        partitions.append({"runs_in": "kiln" if stage.onnx else "pytorch", "operators": stage.operators})
        if stage.onnx:
            engine, entry = build_stage(capture, stage, examples, {"device": place} | settings)
            truncates, device = capture.how.truncate_double, settings.get("device")
            runners.append(EngineStage(engine.open("rb"), stage.output_types, truncates, device))
            engine.unlink()
        else:
            entry = {"reasons": stage.reasons}
            runners.append(eager)
        partitions[-1] |= entry
    return CompiledModule(capture.wiring, runners, {"partitions": partitions, "state": capture.state})


def compile_examples(
    module: nn.Module, signature: Signature, examples: Examples, options: dict[str, Any]
) -> CompiledModule:
    how, settings = Partitioning.take_from(options), translate(options)
    data = settings.pop("data", None)
    calls = None if data is None else Calls(module, signature).read(data)
    axes = calls.varying_axes(examples.tensors, examples.dynamic) if calls else examples.dynamic
    capture = Capture(module, signature, list(map(grown, examples.tensors, axes)), axes, how)
    if calls or examples.are_real:
        if not calls and (settings.get("precision") in ("int8", "fp8", "auto") or "recipe" in settings):
            logger.warning("there is no data, so the example inputs alone calibrate the module")
        capture.record(calls or [examples.tensors])
    return build_module(capture, examples, settings)


def compile_quantized(module: QuantizedModule, given: list[Any] | None, options: dict[str, Any]) -> CompiledModule:
    capture = module.capture
    Partitioning.take_from(options)  # that was done when it was quantized
    settings = translate(options)
    if "data" in settings or "recipe" in settings or settings.get("precision") in ("int8", "fp8", "auto"):
        raise UsageError("the module is quantized already; precision may only be a float type, for the rest of it")
    examples = read_examples(capture.module, capture.wiring.signature, given or capture.examples)
    return build_module(capture, examples, settings)


def compile_module(
    module: nn.Module, inputs: Any, kwarg_inputs: Mapping[str, Any] | None, options: dict[str, Any]
) -> CompiledModule:
    if not isinstance(module, nn.Module):
        raise UsageError(f"kiln.compile takes a PyTorch module, not {type(module).__name__}; files go to kiln.build")
    use_cuda_graph = options.pop("use_cuda_graph", True)
    args, kwargs = as_arguments(inputs, kwarg_inputs)
    if isinstance(module, (QuantizedModule, TrainableModule)):
        given = module.wiring.signature.flatten(args, kwargs) if args or kwargs else None
        compiled = compile_quantized(module.freeze() if isinstance(module, TrainableModule) else module, given, options)
    elif args or kwargs:
        signature = Signature(module, args, kwargs)
        examples = read_examples(module, signature, signature.flatten(args, kwargs))
        compiled = compile_examples(module, signature, examples, options)
    else:
        raise UsageError("kiln.compile needs inputs: example tensors, or an Input for each")
    compiled.use_cuda_graph = use_cuda_graph
    return compiled
