"""ModelOpt's quantizers as QuantizeLinear and DequantizeLinear, with ModelOpt's scales. ModelOpt is never imported."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

logger = logging.getLogger("kiln")
LARGEST_CODES = {"int8": 127.0, "uint8": 255.0, "float8_e4m3fn": 448.0}
ONNX_TYPES = {"int8": ir.DataType.INT8, "uint8": ir.DataType.UINT8, "float8_e4m3fn": ir.DataType.FLOAT8E4M3FN}
ONNX_TYPES |= {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16, "float32": ir.DataType.FLOAT}
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
SMALLEST = 2.0**-24  # FP16's smallest number. For integers, ModelOpt takes a smaller range for zero.


@torch.library.custom_op("kiln::round_trip", mutates_args=())  # type: ignore[untyped-decorator]
def round_trip(x: Tensor, scale: Tensor, axis: int, codes: str, floats: str) -> Tensor:
    """Quantizes to `codes`, and dequantizes to `floats`. The scale is FP32: a number, or a vector along the axis."""
    dtype = getattr(torch, codes)
    scale = scale.reshape(-1, *[1] * (x.ndim - axis - 1)) if scale.ndim else scale
    steps = x.float() / scale
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    steps = (steps if dtype.is_floating_point else steps.round()).clamp(limits.min, limits.max)
    return (steps.to(dtype).float() * scale).to(getattr(torch, floats)).contiguous()


round_trip.register_fake(lambda x, scale, axis, codes, floats: x.new_empty(x.shape, dtype=getattr(torch, floats)))


def round_trip_in_onnx(x, scale, axis: int, codes: str, floats: str):  # type: ignore[no-untyped-def]
    """Quantizing keeps the FP32 scale, so that a 16-bit module gets the codes that ModelOpt gave it.

    The exporter takes the parameters that have annotations for attributes.
    """
    zero = op.Constant(value=ir.tensor(np.zeros(tuple(scale.shape), ONNX_TYPES[codes].numpy())))
    quantized = op.QuantizeLinear(op.Cast(x, to=ir.DataType.FLOAT), scale, zero, axis=axis)
    return op.DequantizeLinear(quantized, op.Cast(scale, to=ONNX_TYPES[floats]), zero, axis=axis)


TRANSLATIONS = {torch.ops.kiln.round_trip.default: round_trip_in_onnx}


def codes_for(num_bits: Any, is_unsigned: bool) -> str | None:
    if num_bits == 8:
        return "uint8" if is_unsigned else "int8"
    return "float8_e4m3fn" if num_bits in ((4, 3), [4, 3]) else None


def fake_quantized(x: Tensor, amax: Tensor, codes: Any, is_narrow: bool, half: torch.dtype | None) -> Tensor:
    """`amax` is the magnitude of the largest code, and broadcasts against x. `half` is what FP32 will be lowered to.

    A product runs in 8 bits only if its operands are dequantized straight to its own type.
    """
    amax, floats = amax.detach().float(), x.dtype if x.dtype in HALVES.values() else half or torch.float32
    amax = torch.where(amax > 1e-36, amax, 1.0) if codes == "float8_e4m3fn" else amax.clamp(min=SMALLEST)
    if is_narrow and codes == "int8":  # it has no code of -128
        x = torch.maximum(x, -amax.to(x.dtype))
    scale = amax / LARGEST_CODES[codes]
    axes = [axis for axis, extent in enumerate(amax.shape) if not isinstance(extent, int) or extent > 1]
    if len(axes) > 1 or not isinstance(amax.numel(), int):
        return (round_trip(x / scale, scale.new_ones(()), 0, codes, "float32") * scale).to(x.dtype)
    if floats is torch.float16:  # a scale that FP16 cannot come within 0.4% of becomes the next that it holds
        scale = torch.where(scale < 128 * SMALLEST, (scale / SMALLEST).ceil() * SMALLEST, scale)
    axis = x.ndim - amax.ndim + axes[0] if axes else 0
    return round_trip(x, scale.reshape(-1 if axes else ()), axis, codes, str(floats).removeprefix("torch.")).to(x.dtype)


def stand_in(quantizer: Any, half: torch.dtype | None, x: Tensor) -> Tensor:
    if quantizer.pre_quant_scale is not None:  # SmoothQuant's
        x = x * quantizer.pre_quant_scale
    if not is_active(quantizer):
        return x
    if getattr(quantizer, "_use_constant_amax", False):
        amax = x.new_full((), LARGEST_CODES["float8_e4m3fn"])
    elif hasattr(quantizer, "_amax"):
        amax = quantizer._amax.to(x.device)
    else:  # a dynamic quantizer takes each call's own
        kept = [quantizer.axis] if isinstance(quantizer.axis, int) else quantizer.axis or []
        amax = x.abs().amax([axis for axis in range(x.ndim) if not {axis, axis - x.ndim} & {*kept}], keepdim=True)
    return fake_quantized(x, amax, codes_for(quantizer.num_bits, quantizer.unsigned), quantizer.narrow_range, half)


def is_active(quantizer: Any) -> bool:
    return bool(quantizer.is_enabled and quantizer._if_quant)


def obstacle(quantizer: Any) -> str | None:
    """Why a quantizer is more than a QuantizeLinear and a DequantizeLinear."""
    if getattr(quantizer, "rotate_is_enabled", False):
        return "it rotates its input"
    if not is_active(quantizer):
        return None
    if codes_for(quantizer.num_bits, quantizer.unsigned) is None:
        return f"its num_bits is {quantizer.num_bits}, and neither 8 nor (4, 3)"
    if quantizer.block_sizes is not None:
        return "it has a scale for each block"
    if getattr(quantizer, "bias", None) is not None or getattr(quantizer, "backend", None) is not None:
        return "it has a bias, or a back end of its own"
    return None if quantizer.fake_quant else "its weight was compressed"


def quantizers_in(module: nn.Module) -> dict[str, Any]:
    return {
        path: each
        for path, each in module.named_modules()
        if any(
            kind.__name__ == "TensorQuantizer" and kind.__module__.startswith("modelopt.")
            for kind in type(each).__mro__
        )
    }


def exported_quantizers(module: nn.Module) -> list[torch.fx.Node]:
    """torch.export turns each into one operator of ModelOpt's."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else []
    return [node for node in nodes if str(node.target) == "tensorrt.quantize_op.default"]


def is_quantized(module: nn.Module) -> bool:
    return bool(exported_quantizers(module)) or any(map(is_active, quantizers_in(module).values()))


def retarget(node: torch.fx.Node, target: Any, args: Any, kwargs: Any) -> None:
    node.target, node.args, node.kwargs = target, args, kwargs


@contextlib.contextmanager
def exportable(module: nn.Module, precision: str | None) -> Iterator[None]:
    """Meanwhile, each of the module's quantizers calls kiln's operator. `precision` is that of the build."""
    quantizers, nodes, half = quantizers_in(module), exported_quantizers(module), HALVES.get(precision or "")
    obstacles = {path: why for path, quantizer in quantizers.items() if (why := obstacle(quantizer))}
    if obstacles:
        path, why = next(iter(obstacles.items()))
        logger.warning("%d of ModelOpt's quantizers stay as they are; %s does because %s", len(obstacles), path, why)
    with contextlib.ExitStack() as undo:
        for quantizer in (each for path, each in quantizers.items() if path not in obstacles):
            undo.enter_context(mock.patch.object(quantizer, "forward", functools.partial(stand_in, quantizer, half)))
        if nodes:
            undo.callback(module.recompile)
        for node in nodes:
            x, amax, bits, exponent_bits, is_unsigned, is_narrow, *_ = node.args
            codes = codes_for((exponent_bits, bits - exponent_bits - 1) if exponent_bits else bits, is_unsigned)
            if codes is not None and amax is not None:
                undo.callback(retarget, node, node.target, node.args, node.kwargs)
                retarget(node, fake_quantized, (x, amax, codes, is_narrow, half), {})
        if nodes:
            module.recompile()
        yield
