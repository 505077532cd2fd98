"""Quantization-aware training. The module is kiln's own Q/DQ graph, so what is trained is what is built."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kiln.configs import File
from kiln.errors import UnsupportedError, UsageError
from kiln.pytorch.capture import snapshot
from kiln.pytorch.operators import OPERATORS, torch_type
from kiln.pytorch.pipeline import Pipeline
from kiln.pytorch.quantized import QuantizedModule

logger = logging.getLogger("kiln")
CODES = {TensorProto.INT8: torch.int8, TensorProto.UINT8: torch.uint8, TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn}
# Which of each operator's constant inputs are learned. A weight reaches its layer through Q and DQ.
WEIGHTS = dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "BatchNormalization"), (1, 2))
WEIGHTS |= {"MatMul": (0, 1), "QuantizeLinear": (0, 0)}


def to_tensor(proto: Any) -> Tensor:
    dtype = torch_type(proto.data_type)
    return torch.from_numpy(
        numpy_helper.to_array(proto).astype(np.float32 if dtype.is_floating_point else str(dtype)[6:])
    )


def attribute_value(attribute: Any) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else to_tensor(value) if isinstance(value, TensorProto) else value


def learned_names(graph: Any) -> set[str]:
    products = {node.output[0] for node in graph.node if node.op_type == "MatMul"}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    names = {node.input[i] for node in graph.node for i in WEIGHTS.get(node.op_type, ()) if i < len(node.input)}
    names |= {name for node in graph.node if node.op_type == "Add" and products & {*node.input} for name in node.input}
    return {
        n
        for n in names
        if n in constants and constants[n].dims and torch_type(constants[n].data_type).is_floating_point
    }


class FakeQuantized(nn.Module):
    """One ONNX graph in FP32. Each scale is its calibrated value times the exponential of a parameter."""

    def __init__(self, path: Path, output_types: list[torch.dtype]) -> None:
        super().__init__()
        self.path, self.output_types = path, output_types
        graph = onnx.load(path).graph
        if lacking := sorted({node.op_type for node in graph.node} - OPERATORS.keys() - {"Constant"}):
            raise UnsupportedError(
                f"kiln cannot train through {', '.join(lacking)}; keep them in PyTorch with torch_executed_ops"
            )
        self.inputs, self.outputs = [each.name for each in graph.input], [each.name for each in graph.output]
        types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        self.nodes = [
            (node.op_type, [*node.input], [*node.output], {each.name: attribute_value(each) for each in node.attribute})
            for node in graph.node
        ]
        for operator, inputs, _, attributes in self.nodes:
            attributes |= {"codes": CODES[types[inputs[2]]]} if operator == "QuantizeLinear" else {}
        learned, scales = learned_names(graph), {n.input[1] for n in graph.node if n.op_type == "QuantizeLinear"}
        self.names = [tensor.name for tensor in graph.initializer]
        self.constants = nn.ParameterList(nn.Parameter(to_tensor(t), t.name in learned) for t in graph.initializer)
        self.scale_names = [name for name in self.names if name in scales]
        self.log_scales = nn.ParameterList(
            torch.zeros_like(constant)
            for name, constant in zip(self.names, self.constants, strict=True)
            if name in scales
        )

    def current_constants(self) -> dict[str, Tensor]:
        values = dict(zip(self.names, self.constants, strict=True))
        return values | {
            name: values[name] * log.exp() for name, log in zip(self.scale_names, self.log_scales, strict=True)
        }

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        values: dict[str, Any] = self.current_constants() | {"": None}
        values |= {
            name: x.float() if x.is_floating_point() else x for name, x in zip(self.inputs, tensors, strict=True)
        }
        for operator, inputs, outputs, attributes in self.nodes:
            if operator == "Constant":
                values[outputs[0]] = torch.as_tensor(*attributes.values(), device=tensors[0].device)
                continue
            try:
                results = OPERATORS[operator](*[values[name] for name in inputs], **attributes)
            except (TypeError, NotImplementedError) as fault:
                raise UnsupportedError(f"kiln cannot train through this {operator}: {fault}") from fault
            values.update(zip(outputs, results if isinstance(results, tuple) else [results], strict=False))
        return [values[name].to(dtype) for name, dtype in zip(self.outputs, self.output_types, strict=True)]

    def write(self, path: Path) -> Path:
        model, values = onnx.load(self.path), self.current_constants()
        for tensor in (
            tensor
            for tensor in model.graph.initializer
            if values[tensor.name].requires_grad or tensor.name in self.scale_names
        ):
            array = values[tensor.name].detach().cpu().numpy().astype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        onnx.save(model, path)
        return path


class TrainableModule(Pipeline):
    """A quantized module as fake quantization, for any optimizer. Its parameters are its own."""

    def __init__(self, quantized: QuantizedModule) -> None:
        if not isinstance(quantized, QuantizedModule):
            raise UsageError("give it what kiln.quantize returned for the module")
        stages = quantized.capture.stages
        kept = zip(stages, snapshot(stages), strict=True)
        super().__init__(
            quantized.wiring, [FakeQuantized(s.onnx, s.output_types) if s.onnx else own for s, own in kept]
        )
        self.with_stages = quantized.with_stages
        self.folder = quantized.capture.folder
        self.to(quantized.capture.examples[0].device)

    def graphs(self) -> list[FakeQuantized]:
        return [stage for stage in self.stages if isinstance(stage, FakeQuantized)]

    def freeze(self) -> QuantizedModule:
        """With the weights and the scales as they are now."""
        return self.with_stages(
            [s.write(self.folder.new(".onnx")) if isinstance(s, FakeQuantized) else s for s in self.stages]
        )

    def export(self, path: File) -> Path:
        """Writes Q/DQ ONNX."""
        return self.freeze().export(path)


def float_outputs(outputs: Any) -> list[Tensor]:
    return [leaf.float() for leaf in pytree.tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def distillation_loss(outputs: Any, taught: Any) -> Tensor:
    """The relative squared error, so that outputs of any size count alike."""
    ours, theirs = float_outputs(outputs), float_outputs(taught)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        raise UsageError("the teacher's outputs have other shapes than the student's; give a loss")
    return sum((a - b).square().mean() / b.square().mean().clamp(1e-20) for a, b in zip(ours, theirs, strict=True))


def label_loss(outputs: Any, batch: Any, input_count: int) -> Tensor:
    named = batch if isinstance(batch, Mapping) else {}
    is_labelled = isinstance(batch, (list, tuple)) and len(batch) > input_count
    labels = batch[-1] if is_labelled else named.get("labels", named.get("label"))
    if labels is None:
        raise UsageError('without a teacher or a loss, a batch needs labels: last in its tuple, or as "labels"')
    logits = float_outputs(outputs)[0]
    return F.cross_entropy(logits, torch.as_tensor(labels, device=logits.device))


def fine_tune(
    student: TrainableModule,
    batches: Iterable[Any],
    teacher: nn.Module | None,
    loss: Callable[[Any, Any], Tensor] | None,
    epochs: int,
    learning_rate: float,
) -> None:
    batches = list(batches) if isinstance(batches, Iterator) or not hasattr(batches, "__len__") else batches
    weights = [each for graph in student.graphs() for each in graph.constants if each.requires_grad]
    scales = [each for graph in student.graphs() for each in graph.log_scales]
    if not weights or not len(batches):  # type: ignore[arg-type]
        raise UsageError("there are no weights to train, or no batches")
    # A scale's parameter is its logarithm, whose useful steps are longer than a weight's.
    optimizer = torch.optim.Adam([{"params": weights}, {"params": scales, "lr": 10 * learning_rate}], learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))  # type: ignore[arg-type]
    signature, device = student.wiring.signature, weights[0].device
    for epoch in range(epochs):
        values = []
        for batch in batches:
            args, kwargs = signature.unflatten(
                [torch.as_tensor(x, device=device) for x in signature.flatten_batch(batch)]
            )
            with torch.no_grad():
                taught = teacher(*args, **kwargs) if teacher else None
            with torch.enable_grad():
                outputs = student(*args, **kwargs)
                if loss:
                    value = loss(outputs, taught if teacher else batch)
                else:
                    value = (
                        distillation_loss(outputs, taught)
                        if teacher
                        else label_loss(outputs, batch, len(signature.names))
                    )
                optimizer.zero_grad()
                value.backward()
            optimizer.step()
            schedule.step()
            values.append(value.item())
        logger.info("Epoch %d of %d: the mean loss is %.4g", epoch + 1, epochs, np.mean(values))
