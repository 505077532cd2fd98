"""kiln.quantize for a module: calibrated once, and then run or compiled any number of ways."""

import copy
import dataclasses
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln import jobs
from kiln._data import batches_of
from kiln.configs import File
from kiln.errors import Report, UnsupportedError, UsageError
from kiln.pytorch.capture import Capture, Folder, Partitioning, for_inference
from kiln.pytorch.compiled import EngineStage, save_whole
from kiln.pytorch.examples import as_arguments, read_examples
from kiln.pytorch.pipeline import Pipeline
from kiln.pytorch.signature import Signature

BATCHES_FOR_CHECKS = 8
FLOAT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class QuantizedModule(Pipeline):
    """It runs in kiln as it is, without gradients. `reports` has what quantizing each partition found."""

    def __init__(self, capture: Capture, reports: list[Report]) -> None:
        stages = capture.stages
        super().__init__(
            capture.wiring, [EngineStage(s.onnx, s.output_types, None) if s.onnx else s.eager for s in stages]
        )
        self.capture, self.reports = capture, reports

    def with_files(self, files: list[Path | None]) -> "QuantizedModule":
        capture = copy.copy(self.capture)
        capture.stages = [dataclasses.replace(a, onnx=b) for a, b in zip(capture.stages, files, strict=True)]
        return QuantizedModule(capture, self.reports)

    def export(self, path: File) -> Path:
        """Writes Q/DQ ONNX."""
        files = [stage.onnx for stage in self.capture.stages]
        if len(files) != 1 or not (source := files[0]):
            raise UnsupportedError("part of the module stays in PyTorch, so it is no single ONNX file")
        return save_whole(path, lambda draft: shutil.copyfile(source, draft))


class Calls:
    """The arguments of each call that a loop makes on a module, kept on disk."""

    def __init__(self, module: nn.Module, loop: Callable[[nn.Module], object]) -> None:
        self.folder, self.count = Folder(prefix="kiln-"), 0
        self.shapes: list[list[torch.Size]] = []
        with module.register_forward_pre_hook(self.note, with_kwargs=True), for_inference(module):
            loop(module)
        if not self.count:
            raise UsageError("forward_loop never called the module")

    def note(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.count:
            self.signature = Signature(module, args, kwargs)
        self.add(self.signature.flatten(args, kwargs))

    def add(self, tensors: list[Tensor]) -> None:
        torch.save([tensor.clone() for tensor in tensors], Path(self.folder.name) / str(self.count))
        self.shapes.append([tensor.shape for tensor in tensors])
        self.count += 1

    def __iter__(self) -> Iterator[list[Tensor]]:
        return (torch.load(Path(self.folder.name) / str(number)) for number in range(self.count))

    def varying_axes(self) -> list[list[int]]:
        return [
            [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
            for shapes in zip(*self.shapes, strict=True)
        ]


def grown(tensor: Tensor, axes: list[int]) -> Tensor:
    """Tracing would fix an extent of 1."""
    for axis in axes:
        tensor = torch.cat([tensor, tensor], axis) if tensor.shape[axis] == 1 else tensor
    return tensor


def capture_calls(module: nn.Module, calls: Calls, inputs: Any, how: Partitioning) -> Capture:
    """Without `inputs`, the dynamic axes are those that varied, and the first if the module allows it."""
    signature, first, varying = calls.signature, next(iter(calls)), calls.varying_axes()
    if inputs is not None:
        examples = read_examples(module, signature, signature.flatten(*as_arguments(inputs, None)))
        axes = [sorted({*a, *b}) for a, b in zip(examples.dynamic, varying, strict=True)]
        return Capture(module, signature, list(map(grown, first, axes)), axes, how)
    axes = [sorted({0, *each}) if tensor.ndim else [] for tensor, each in zip(first, varying, strict=True)]
    try:
        return Capture(module, signature, list(map(grown, first, axes)), axes, how)
    except UnsupportedError:
        return Capture(module, signature, list(map(grown, first, varying)), varying, how)


def call_on_each(data: Any) -> Callable[[nn.Module], None]:
    """Each batch is a tensor, or all of the module's arguments as a tuple or a mapping."""

    def loop(module: nn.Module) -> None:
        for batch in batches_of(data, 1):
            args, kwargs = as_arguments(batch, None)
            module(*args, **kwargs)

    return loop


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
    if (forward_loop is None) == (data is None):
        raise UsageError("calibrating a module takes either forward_loop or data")
    how = Partitioning.take_from(options)
    precision = precision or jobs.precision_of(recipe) or "int8"
    calls = Calls(module, forward_loop or call_on_each(data))
    capture = capture_calls(module, calls, inputs, how)
    capture.record(calls)
    weight = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))
    options = {"rest": FLOAT_NAMES.get(weight.dtype), "device": str(weight.device), "recipe": recipe} | options
    reports: list[Report] = []
    for stage in (stage for stage in capture.stages if stage.onnx):
        assert stage.onnx
        source, output = stage.onnx, capture.folder.new(".onnx")
        stage.onnx = jobs.quantize(
            source, output, data=stage.data, precision=precision, on_report=reports.append, **options
        )
        shutil.rmtree(source.parent)
        if len(list(output.parent.iterdir())) > 1:
            raise UnsupportedError("the module is over 2 GB; give its precision and data to kiln.compile instead")
        for file in sorted(stage.data.iterdir())[BATCHES_FOR_CHECKS:] if stage.data else ():
            file.unlink()
    return QuantizedModule(capture, reports)
