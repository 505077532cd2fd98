"""A flat module as an exported program, and that as ONNX."""

import ast
import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from kiln import jobs
from kiln.errors import KilnError, UnsupportedError
from kiln.pytorch.modelopt import TRANSLATIONS

OPSET = 20
Axes = Sequence[Sequence[int]]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn of their own insides."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def first_line(fault: BaseException) -> str:
    while fault.__cause__:
        fault = fault.__cause__
    return str(fault).strip().partition("\n")[0] or type(fault).__name__


def trace(module: nn.Module, examples: Sequence[Tensor], dynamic: Axes) -> Any:
    """An axis stays dynamic where the module allows it."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in dynamic)
    is_variadic = not isinstance(module, torch.fx.GraphModule)
    distinct = tuple(example.detach().clone() for example in examples)  # the same tensor twice would become one input
    try:
        with quietly():
            dynamic_shapes = ((shapes,) if is_variadic else shapes) if any(shapes) else None
            exported = torch.export.export(module, distinct, dynamic_shapes=dynamic_shapes, strict=False)
        exported._guards_code = []  # they reach no engine, and PyTorch 2.9 cannot run some of its own
        return exported
    except KilnError:
        raise
    except Exception as fault:
        advice = 'torch.compile(backend="kiln") takes modules whose control flow depends on data'
        raise UnsupportedError(f"torch.export cannot trace the module: {first_line(fault)} ({advice})") from fault


def name_after_modules(graph: Any) -> None:
    """Recipes, pins and reports then speak of the user's modules."""
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        path = scopes[-2].removeprefix("wrapped").lstrip(".") if len(scopes) > 1 else ""
        node.name = f"{path}/{node.name}"
        node.metadata_props.clear()


def truncate_doubles(graph: Any) -> None:
    def narrowed(tensor: Any) -> Any:
        is_double = tensor.dtype == ir.DataType.DOUBLE
        return ir.tensor(tensor.numpy().astype("float32"), name=tensor.name) if is_double else tensor

    values = [*graph.inputs, *graph.initializers.values()]
    for node in graph.all_nodes():
        values += node.outputs
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, narrowed(attribute.value))
            elif name in ("to", "stash_type") and attribute.value == ir.DataType.DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
    for value in values:
        if value.const_value is not None:
            value.const_value = narrowed(value.const_value)
        if value.dtype == ir.DataType.DOUBLE:
            value.dtype = ir.DataType.FLOAT


def example_values(exported: Any) -> tuple[list[Any], list[Any]]:
    """The fake tensors of the user's inputs, and of the outputs."""
    values = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    signature = exported.graph_signature
    return [values[name] for name in signature.user_inputs], [values[name] for name in signature.user_outputs]


def write_onnx(exported: Any, inputs: list[str], outputs: list[str], path: Path, truncate_double: bool) -> None:
    """Raises UnsupportedError unless kiln can plan the result."""
    fake_inputs, fake_outputs = example_values(exported)
    if any(tensor.is_complex() for tensor in fake_inputs + fake_outputs):
        raise UnsupportedError("kiln has no complex numbers")
    try:
        with quietly():
            program = torch.onnx.export(
                exported,
                input_names=inputs,
                output_names=outputs,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
                custom_translation_table=TRANSLATIONS,
            )
    except torch.onnx.OnnxExporterError as fault:
        raise UnsupportedError(f"PyTorch cannot export it to ONNX: {first_line(fault)}") from fault
    signature = program.exported_program.graph_signature
    if signature.buffers_to_mutate or signature.parameters_to_mutate or signature.user_inputs_to_mutate:
        raise UnsupportedError("it changes an input, a buffer or a parameter in place")
    name_after_modules(program.model.graph)
    if truncate_double:
        truncate_doubles(program.model.graph)
    program.save(path, external_data=True)
    shapes = {name: tensor.shape for name, tensor in zip(inputs, exported.example_inputs[0], strict=True)}
    try:
        jobs.inspect(path, device="cpu", shapes=shapes or None)
    except KilnError as fault:
        raise UnsupportedError(str(fault).removeprefix(f"{path}: ")) from fault
