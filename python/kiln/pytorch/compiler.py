"""kiln.compile: building an engine for each of a module's stages."""

import copy
import hashlib
import json
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kiln import jobs
from kiln.errors import Report, UsageError
from kiln.jobs import logging_at
from kiln.pytorch import modelopt
from kiln.pytorch.calls import Calls, grown
from kiln.pytorch.capture import Capture, Partitioning, Stage, snapshot
from kiln.pytorch.compiled import CompiledModule
from kiln.pytorch.examples import Examples, as_arguments, read_examples
from kiln.pytorch.keywords import translate
from kiln.pytorch.quantized import QuantizedModule
from kiln.pytorch.reports import without_files
from kiln.pytorch.signature import Signature
from kiln.pytorch.stages import EngineStage
from kiln.pytorch.training import TrainableModule

logger = logging.getLogger("kiln")

FOR_TUNING = ("routes", "routes_file", "search", "cache", "continue", "dry_run")


def build_stage(capture: Capture, stage: Stage, examples: Examples, settings: dict[str, Any]) -> tuple[Path, Report]:
    assert stage.onnx
    is_tuned = any(settings.get(name) for name in FOR_TUNING)
    settings = settings | {"data": stage.data, "validate": stage.validation}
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
    if "recipe" in entry and not settings.get("save_recipe"):
        entry["recipe"] = json.loads(Path(entry["recipe"]).read_text())
    return engine, without_files(entry)


def build_module(capture: Capture, examples: Examples, settings: dict[str, Any]) -> CompiledModule:
    for index in (0, 2):
        capture.wiring.check([shapes[index] for shapes in examples.ranges])
    place = next((str(tensor.device) for tensor in examples.tensors if tensor.is_cuda), "cpu")
    use_cuda_graph = settings.pop("use_cuda_graph", True)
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
    inputs = [
        {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(usual)}
        for name, tensor, (_, usual, _) in zip(
            capture.wiring.signature.names, examples.tensors, examples.ranges, strict=True
        )
    ]
    compiled = CompiledModule(
        capture.wiring, runners, {"partitions": partitions, "inputs": inputs, "state": capture.state}
    )
    compiled.use_cuda_graph = use_cuda_graph
    return compiled


def allow_calibration_on_examples(settings: Mapping[str, Any]) -> None:
    """Examples are usually random numbers, so scales from them would pass the check and ruin the module."""
    if settings.get("precision") not in ("int8", "fp8", "auto") and "recipe" not in settings:
        return
    if "max_error" not in settings and "score" not in settings:
        raise UsageError("8 bits need real samples in data=; the example inputs calibrate only with your own max_error")
    logger.warning("there is no data, so the example inputs alone calibrate the module")


def compile_examples(
    module: nn.Module, signature: Signature, examples: Examples, options: Mapping[str, Any]
) -> CompiledModule:
    settings = translate(options, modelopt.is_quantized(module))
    how = Partitioning.take_from(settings)
    calls = {
        name: Calls(module, signature).read(settings.pop(name)) for name in ("data", "validate") if name in settings
    }
    axes = examples.dynamic
    for each in calls.values():
        axes = each.varying_axes(examples.tensors, axes)
    with logging_at(settings.pop("log_level", None)):
        with modelopt.exportable(module, settings.get("precision")):
            capture = Capture(module, signature, list(map(grown, examples.tensors, axes)), axes, how)
        if "data" in calls:
            capture.record(calls["data"])
        elif examples.are_real:
            allow_calibration_on_examples(settings)
            capture.record([examples.tensors])
        if "validate" in calls:
            capture.record(calls["validate"], "validation")
        return build_module(capture, examples, settings)


def compile_quantized(module: QuantizedModule, given: list[Any] | None, options: dict[str, Any]) -> CompiledModule:
    capture, settings = copy.copy(module.capture), translate(options, is_quantized=True)
    Partitioning.take_from(settings)  # that was done when it was quantized
    if "data" in settings:
        raise UsageError("the module is quantized already, and needs no data; to check it on more, give validate")
    if "validate" in settings:
        capture.stages = list(map(copy.copy, capture.stages))
        capture.record(Calls(capture.module, capture.wiring.signature).read(settings.pop("validate")), "validation")
    examples = read_examples(capture.module, capture.wiring.signature, given or capture.examples)
    with logging_at(settings.pop("log_level", None)):
        return build_module(capture, examples, settings)


def is_cache(value: Any) -> bool:
    """Hugging Face's."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def compile_module(module: Any, inputs: Any, kwarg_inputs: Mapping[str, Any] | None, options: dict[str, Any]) -> Any:
    front_end = options.pop("ir", "default")
    if front_end not in ("default", "dynamo", "torch_compile"):
        raise UsageError(f'kiln has no ir={front_end!r}; give the module as it was written, and "dynamo" or no ir')
    if isinstance(module, torch.export.ExportedProgram):
        if inputs is None and kwarg_inputs is None:
            inputs, kwarg_inputs = module.example_inputs
        module = module.module(check_guards=False)
    if not isinstance(module, nn.Module):
        raise UsageError(f"kiln.compile takes a PyTorch module, not {type(module).__name__}; files go to kiln.build")
    if front_end == "torch_compile":
        return torch.compile(module, backend="kiln", options=options)
    args, kwargs = as_arguments(inputs, kwarg_inputs)
    if isinstance(module, (QuantizedModule, TrainableModule)):
        given = module.wiring.signature.flatten(args, kwargs) if args or kwargs else None
        return compile_quantized(module.freeze() if isinstance(module, TrainableModule) else module, given, options)
    if not args and not kwargs:
        raise UsageError("kiln.compile needs inputs: example tensors, or an Input for each")
    if any(map(is_cache, [*args, *kwargs.values()])):
        from kiln.pytorch.decoders import compile_decoder

        return compile_decoder(module, args, kwargs, options)
    signature = Signature(module, args, kwargs)
    return compile_examples(
        module, signature, read_examples(module, signature, signature.flatten(args, kwargs)), options
    )
