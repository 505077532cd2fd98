"""NVIDIA's own parser as the referee of inspect --tensorrt. It needs no GPU: pip install tensorrt-rtx."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

from kit import gaussian, kiln, kiln_json, make_model, save_batches, save_model
from test_int8 import BATCHES, broken_rules, detector, foreign

tensorrt = pytest.importorskip("tensorrt_rtx")


def refusal(path):
    """The parser's first complaint, or None."""
    logger = tensorrt.Logger(tensorrt.Logger.INTERNAL_ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network()
    parser = tensorrt.OnnxParser(network, logger)
    return None if parser.parse_from_file(str(path)) else parser.get_error(0).desc()


@pytest.mark.parametrize(
    "options",
    [
        ["int8"],
        ["int8", "--store-quantized"],
        ["int8", "--rest", "fp16"],
        ["int8", "--recover"],
        ["fp8", "--rest", "bf16"],
    ],
)
def test_it_parses_what_kiln_writes(options, tmp_path):
    data, model = save_batches(BATCHES, tmp_path / "data"), save_model(detector(), tmp_path / "model.onnx")
    kiln("quantize", model, "--data", data, "--precision", *options, "-o", tmp_path / "out.onnx")
    assert refusal(tmp_path / "out.onnx") is None


@pytest.mark.parametrize(
    "settings",
    [{}, {"activation_type": QuantType.QUInt8}, {"quant_format": QuantFormat.QOperator}, {"dynamic": True}],
)
def test_it_refuses_foreign_files_until_they_are_repaired(settings, tmp_path):
    path = save_model(foreign(tmp_path, **settings), tmp_path / "theirs.onnx")
    assert refusal(path)
    kiln("repair", path, "--data", save_batches(BATCHES, tmp_path / "data"), "-o", tmp_path / "out.onnx")
    assert refusal(tmp_path / "out.onnx") is None


@pytest.mark.parametrize(
    ("rule", "scale", "zero"),
    [
        ("symmetric", np.float32(0.1), np.int8(3)),
        ("no-uint8", np.float32(0.1), np.uint8(0)),
        ("positive-scales", np.float32(-0.1), np.int8(0)),
        ("float-bias", np.float32(0.1), np.int32(0)),
    ],
)
def test_it_confirms_rules_and_their_messages(rule, scale, zero, tmp_path):
    model = make_model(
        "(float[4,8] x) => (float[4,8] y) { w = DequantizeLinear(codes, scale, zero)  y = MatMul(x, w) }",
        {"codes": np.abs(gaussian(8, 8)).astype(zero.dtype), "scale": scale, "zero": zero},
        opset=21,
    )
    path = save_model(model, tmp_path / "model.onnx")
    assert broken_rules(path) == {rule}
    assert kiln_json("inspect", path, "--tensorrt", status=3)["tensorrt"][0]["message"].split(" (")[0] in refusal(path)
