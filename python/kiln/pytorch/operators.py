"""ONNX operators in PyTorch, as its exporter writes them, so that a quantized graph can be trained.

Each takes its node's inputs and attributes. An attribute that it does not name is an error. Floats are all FP32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

Ints = list[int]


def torch_type(onnx_type: int) -> torch.dtype:
    name = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx_type)).name
    return torch.float32 if "float" in name else getattr(torch, name)


def along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - axis % x.ndim - 1)) if values.numel() > 1 else values.reshape(())


def quantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1, *, codes: torch.dtype) -> Tensor:
    """Gradients pass straight through the rounding, and stop at the ends of the range."""
    limits = torch.finfo(codes) if codes.is_floating_point else torch.iinfo(codes)
    zero = along(zero, x, axis)
    exact = (x / along(scale, x, axis)).clamp(limits.min - zero, limits.max - zero)
    rounded = exact.detach().to(codes).float() if codes.is_floating_point else exact.detach().round()
    return rounded + zero + (exact - exact.detach())


def dequantize(codes: Tensor, scale: Tensor, zero: Tensor, axis: int = 1) -> Tensor:
    return (codes - along(zero, codes, axis)) * along(scale, codes, axis)


def padded(x: Tensor, pads: Ints | None, value: float = 0, mode: str = "constant") -> Tensor:
    half = len(pads or ()) // 2
    pairs = [each for axis in reversed(range(half)) for each in (pads[axis], pads[half + axis])] if pads else []
    while pairs[-2:] == [0, 0]:
        del pairs[-2:]
    return F.pad(x, pairs, mode, value if mode == "constant" else None) if pairs else x


def only(given: dict[str, Any], **allowed: Any) -> None:
    for name, value in given.items():
        if name != "kernel_shape" and value != allowed.get(name):
            raise NotImplementedError(f"{name} is {value}")


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    x = padded(x, given.pop("pads", None))
    steps = given.pop("strides", 1), 0, given.pop("dilations", 1), given.pop("group", 1)
    only(given, auto_pad="NOTSET")
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, *steps)


def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    pads = given.get("pads", [0, 0] * (x.ndim - 2))[: x.ndim - 2]
    steps = given.pop("strides", 1), pads, given.pop("output_padding", 0), given.pop("group", 1)
    dilations = given.pop("dilations", 1)
    only(given, auto_pad="NOTSET", pads=pads * 2)
    return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weight, bias, *steps, dilations)


def pool(kind: str, x: Tensor, kernel_shape: Ints, strides: Any = 1, ceil_mode: int = 0, **given: Any) -> Tensor:
    rank = x.ndim - 2
    pads = given.get("pads", [0, 0] * rank)[:rank]
    own = {"dilation": given.pop("dilations", 1)} if kind == "max" else {}
    own |= {"count_include_pad": bool(given.pop("count_include_pad", 0))} if kind == "avg" else {}
    only(given, auto_pad="NOTSET", pads=pads * 2, storage_order=0, dilations=[1] * rank)
    return getattr(F, f"{kind}_pool{rank}d")(x, kernel_shape, strides, pads, ceil_mode=bool(ceil_mode), **own)


def gemm(
    a: Tensor, b: Tensor, c: Any = 0, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    return alpha * ((a.T if transA else a) @ (b.T if transB else b)) + beta * c


def resize(
    x: Tensor, _: None = None, scales: Any = None, sizes: Any = None, mode: str = "nearest", **given: Any
) -> Tensor:
    corners = given.get("coordinate_transformation_mode") == "align_corners"
    coordinates = "asymmetric" if mode == "nearest" else "align_corners" if corners else "pytorch_half_pixel"
    if mode == "linear" and given.get("coordinate_transformation_mode") == "half_pixel":
        coordinates = "half_pixel"
    usual = {"antialias": 0, "exclude_outside": 0, "extrapolation_value": 0, "keep_aspect_ratio_policy": "stretch"}
    only(given, **usual, coordinate_transformation_mode=coordinates, nearest_mode="floor", cubic_coeff_a=-0.75)
    wanted = {"scale_factor": scales.tolist()[2:]} if sizes is None else {"size": sizes.tolist()[2:]}
    name = mode if mode == "nearest" else ("", "bi", "tri")[x.ndim - 3] + mode
    return F.interpolate(x, **wanted, mode=name, align_corners=None if mode == "nearest" else corners)


def reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Tensor | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else axes.reshape(-1).tolist()
        return (
            x
            if noop_with_empty_axes and not chosen
            else function(x, dim=chosen or list(range(x.ndim)), keepdim=bool(keepdims))
        )

    return reduce


def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = index if axes is None else int(axes[index])
        kept = range(x.shape[axis])[start : end : 1 if steps is None else int(steps[index])]
        x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def split(x: Tensor, sizes: Tensor | None = None, axis: int = 0, num_outputs: int = 1) -> tuple[Tensor, ...]:
    return tuple(x.split(math.ceil(x.shape[axis] / num_outputs) if sizes is None else sizes.tolist(), axis))


def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(axis % (x.ndim + axes.numel()) for axis in axes.reshape(-1).tolist()):
        x = x.unsqueeze(axis)
    return x


def reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())])


def pad(x: Tensor, pads: Tensor, value: Any = 0, mode: str = "constant") -> Tensor:
    return padded(x, pads.tolist(), float(value or 0), {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


SAME_IN_PYTORCH = "Abs Add Ceil Cos Erf Exp Floor Greater IsNaN Less Log"
SAME_IN_PYTORCH += " MatMul Mul Neg Reciprocal Relu Sigmoid Sin Sqrt Sub Tanh Where"
OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(torch, name.lower()) for name in SAME_IN_PYTORCH.split()}
OPERATORS |= {
    "And": torch.logical_and,
    "AveragePool": functools.partial(pool, "avg"),
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, momentum=0, training_mode=0: (
        F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    ),
    "Cast": lambda x, to, saturate=1: x.to(torch_type(to)),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Clip": lambda x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "ConstantOfShape": lambda shape, value=0: (
        torch.as_tensor(value).to(shape.device).reshape(()).expand(shape.tolist())
    ),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "CumSum": lambda x, axis, **given: only(given, exclusive=0, reverse=0) or x.cumsum(int(axis)),  # type: ignore[func-returns-value]
    "DequantizeLinear": dequantize,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "GatherND": lambda x, indices, **given: only(given, batch_dims=0) or x[indices.unbind(-1)],  # type: ignore[func-returns-value]
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, bias, epsilon),
    "LayerNormalization": lambda x, scale, bias=None, axis=-1, epsilon=1e-5, stash_type=1: F.layer_norm(
        x, x.shape[axis:], scale, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Max": folded(torch.maximum),
    "MaxPool": functools.partial(pool, "max"),
    "Min": folded(torch.minimum),
    "Mod": lambda a, b, fmod=0: (torch.fmod if fmod else torch.remainder)(a, b),
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pad": pad,
    "Pow": lambda x, exponent: x.pow(exponent).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "QuantizeLinear": quantize,
    "Range": lambda start, end, step: torch.arange(start, end, step, dtype=start.dtype, device=start.device),
    "ReduceL2": reduction(torch.linalg.vector_norm),
    "ReduceMax": reduction(torch.amax),
    "ReduceMean": reduction(torch.mean),
    "ReduceMin": reduction(torch.amin),
    "ReduceSum": reduction(torch.sum),
    "Reshape": reshape,
    "Resize": resize,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device),
    "Slice": slice_,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": F.softplus,
    "Split": split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.reshape(-1).tolist()),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, perm: x.permute(perm),
    "Trilu": lambda x, k=0, upper=1: (torch.triu if upper else torch.tril)(x, int(k)),
    "Unsqueeze": unsqueeze,
}
