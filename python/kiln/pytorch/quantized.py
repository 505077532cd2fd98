"""kiln.quantize for a module: calibrated once, and then run or compiled any number of ways."""

import copy
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from kiln import jobs
from kiln._options import canonical
from kiln.configs import File
from kiln.errors import Report, UnsupportedError, UsageError
from kiln.pytorch import modelopt
from kiln.pytorch.calls import Calls, grown
from kiln.pytorch.capture import Capture, Partitioning, snapshot
from kiln.pytorch.compiled import save_whole
from kiln.pytorch.examples import as_arguments, first_weight, read_examples
from kiln.pytorch.pipeline import Inference
from kiln.pytorch.signature import Arguments, Signature
from kiln.pytorch.stages import EngineStage

BATCHES_FOR_CHECKS = 8
FLOAT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class QuantizedModule(Inference):
    """It runs in kiln as it is, without gradients. `reports` has what quantizing each partition found."""

    def __init__(self, capture: Capture, reports: list[Report]) -> None:
        truncates, stages = capture.how.truncate_double, capture.stages
        kept = zip(stages, snapshot(stages), strict=True)
        runners = [EngineStage(s.onnx, s.output_types, truncates, None) if s.onnx else eager for s, eager in kept]
        super().__init__(capture.wiring, runners)
        self.capture, self.reports = capture, reports

    def run_stage(self, stage: nn.Module, *tensors: Any) -> Sequence[Any]:
        with torch.no_grad():
            return super().run_stage(stage, *tensors)

    def with_stages(self, parts: Sequence[Path | nn.Module]) -> "QuantizedModule":
        """Each part replaces a stage's ONNX file, or what it runs in PyTorch."""
        return QuantizedModule(copy_with(self.capture, parts), self.reports)

    def export(self, path: File) -> Path:
        """Writes Q/DQ ONNX. Over 2 GB, its weights go in a file beside it, whose name ends in .data."""
        files = [stage.onnx for stage in self.capture.stages]
        if len(files) != 1 or not (source := files[0]):
            raise UnsupportedError("part of the module stays in PyTorch, so it is no single ONNX file")
        if len(list(source.parent.iterdir())) == 1:
            return save_whole(path, lambda draft: shutil.copyfile(source, draft))
        ir.save(ir.load(source), path, external_data=f"{Path(path).name}.data")
        return Path(path)


def copy_with(capture: Capture, parts: Sequence[Path | nn.Module]) -> Capture:
    """It shares no weights with the parts."""
    pairs = zip(capture.stages, parts, strict=True)
    stages = [
        replace(stage, onnx=part) if isinstance(part, Path) else replace(stage, eager=part) for stage, part in pairs
    ]
    copied = copy.copy(capture)
    copied.stages = [
        stage if stage.onnx else replace(stage, eager=own) for stage, own in zip(stages, snapshot(stages), strict=True)
    ]
    return copied


def capture_calls(module: nn.Module, calls: Calls, given: Arguments | None, how: Partitioning) -> Capture:
    """The dynamic axes are those that varied, and those with a range; with no inputs given, the first if it can be."""
    signature, first = calls.signature, next(iter(calls))

    def attempt(wanted: list[list[int]]) -> Capture:
        axes = calls.varying_axes(first, wanted)
        return Capture(module, signature, list(map(grown, first, axes)), axes, how)

    if given:
        examples = read_examples(module, signature, signature.flatten(*given))
        first = [a.to(b) for a, b in zip(first, examples.tensors, strict=True)]
        return attempt(examples.dynamic)
    try:
        return attempt([[0] if tensor.ndim else [] for tensor in first])
    except UnsupportedError:
        return attempt([[] for _ in first])


def quantize_module(
    module: nn.Module,
    recipe: File | Mapping[str, Any] | None = None,
    *,
    forward_loop: Callable[[nn.Module], object] | None = None,
    data: Any = None,
    inputs: Any = None,
    precision: str | None = None,
    **options: Any,
) -> QuantizedModule:
    options = canonical(options)
    data, validate = options.pop("data", data), options.pop("validate", None)
    if modelopt.is_quantized(module):
        raise UsageError("ModelOpt has quantized the module already; give it to kiln.compile, which keeps its scales")
    if (forward_loop is None) == (data is None):
        raise UsageError("calibrating a module takes either forward_loop or data")
    how = Partitioning.take_from(options)
    precision = precision or jobs.precision_of(recipe) or "int8"
    given = None if inputs is None else as_arguments(inputs, None)
    calls = Calls(module, Signature(module, *given) if given else None)
    capture = capture_calls(module, calls.watch(forward_loop) if forward_loop else calls.read(data), given, how)
    capture.record(calls)
    if validate is not None:
        capture.record(Calls(module, calls.signature).read(validate), "validation")
    weight = first_weight(module)
    options = {"rest": FLOAT_NAMES.get(weight.dtype), "device": str(weight.device), "recipe": recipe} | options
    reports: list[Report] = []
    for stage in (stage for stage in capture.stages if stage.onnx):
        assert stage.onnx
        source, output = stage.onnx, capture.folder.new(".onnx")
        stage.onnx = jobs.quantize(
            source,
            output,
            data=stage.data,
            validate=stage.validation,
            precision=precision,
            on_report=reports.append,
            **options,
        )
        shutil.rmtree(source.parent)
        stage.validation = None
        for file in sorted(stage.data.iterdir())[BATCHES_FOR_CHECKS:] if stage.data else ():
            file.unlink()
    return QuantizedModule(copy_with(capture, [stage.onnx or stage.eager for stage in capture.stages]), reports)
