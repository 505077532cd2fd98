"""The functions for PyTorch modules. Each imports PyTorch only when it is called."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from kiln import jobs
from kiln.configs import BenchConfig, File, QuantizeConfig
from kiln.errors import Report, UsageError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from kiln.pytorch import CompiledModule, QuantizedModule, TrainableModule


def compile(
    module: "nn.Module",
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> "CompiledModule":
    """Gives a module with the same call and outputs, that runs in kiln.

    The inputs are the arguments of one call, with an example tensor or an Input for each tensor. Options are those of
    `build`, such as `precision`, `recipe` and `data`, and Torch-TensorRT's; docs/pytorch.md lists them.
    """
    from kiln import pytorch

    if inputs is not None and arg_inputs is not None:
        raise UsageError("inputs and arg_inputs are two names for one thing; give one")
    compiled: CompiledModule = pytorch.compile_module(
        module, arg_inputs if inputs is None else inputs, kwarg_inputs, options
    )
    return compiled


@overload
def quantize(model: File, output: File, config: QuantizeConfig | None = None, **options: Any) -> Path: ...
@overload
def quantize(
    model: "nn.Module", recipe: File | Mapping[str, Any] | None = None, **options: Any
) -> "QuantizedModule": ...
def quantize(model: Any, *arguments: Any, **options: Any) -> Any:
    """Calibrates, quantizes and checks. A file becomes a Q/DQ ONNX file.

    A module becomes a module that runs, and that `compile` and `fake_quantize` take. It is calibrated on the calls that
    `forward_loop(module)` makes, or on `data`, and is left as it was. The precision is the recipe's, or else int8.
    """
    if jobs.is_path(model):
        return jobs.quantize(model, *arguments, **options)
    from kiln import pytorch

    return pytorch.quantize_module(model, *arguments, **options)


def bench(model: "File | CompiledModule", config: BenchConfig | None = None, **options: Any) -> Report:
    """Measures the latency and the throughput of a file or a compiled module, and with `profile` each kernel."""
    if isinstance(model, (str, os.PathLike)):
        return jobs.bench(model, config, **options)
    from kiln import pytorch

    return pytorch.bench_module(model, config, options)


def load_module(
    path: File, map_location: Any = None, *, classes: Collection[type] = (), **options: Any
) -> "CompiledModule":
    """Opens what a compiled module's save() wrote, and runs no code from the file.

    `classes` are those among its outputs that are not imported yet, or not on the allow-list. Options are `load`'s.
    """
    from kiln import pytorch

    return pytorch.load_module(path, map_location, classes, options)


def fake_quantize(quantized: "QuantizedModule") -> "TrainableModule":
    """Gives a module with the same scales and placement, through which gradients pass."""
    from kiln import pytorch

    return pytorch.TrainableModule(quantized)


def fine_tune(
    student: "TrainableModule",
    batches: Iterable[Any],
    *,
    teacher: "nn.Module | None" = None,
    loss: "Callable[[Any, Any], Tensor] | None" = None,
    epochs: int = 1,
    learning_rate: float = 1e-4,
) -> "TrainableModule":
    """Trains weights and scales in place, towards a teacher's outputs or else on labels by cross-entropy.

    `loss` gets the student's outputs, and the teacher's or else the batch.
    """
    from kiln import pytorch

    pytorch.fine_tune(student, batches, teacher, loss, epochs, learning_rate)
    return student
