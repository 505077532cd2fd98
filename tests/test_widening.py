"""What keeps an FP16 engine accurate without taking it off the tensor cores."""

import numpy as np
import pytest

import kit
from kit import gaussian, kiln, kiln_json, make_model, referee, run, save_model

LAYERS = {
    "Conv": ("y = Conv(x, ones, bias)", (1, 16, 4, 4), (16, 16, 1, 1)),
    "Gemm": ("y = Gemm(x, ones, bias)", (4, 16), (16, 16)),
    "BatchNormalization": (
        "c = Conv(x, ones)  y = BatchNormalization(c, gain, none, mean, gain)",
        (1, 16, 4, 4),
        (16, 16, 1, 1),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_engine_does_not_round_a_bias_that_cancels_a_large_mean(name, tmp_path):
    """The sums are whole numbers near 1,600. FP16 would move a bias of that size by up to a half."""
    nodes, shape, weight = LAYERS[name]
    mean = 1600 + gaussian(16)
    stored = {"ones": np.ones(weight, "f4"), "bias": -mean, "mean": mean, "gain": np.ones(16, "f4"), "none": 0 * mean}
    model = make_model(f"(float{list(shape)} x) => (float{list(shape)} y) {{ {nodes} }}", stored)
    source, engine = save_model(model, tmp_path / "model.onnx"), tmp_path / "model.kiln"
    kiln("build", source, "--precision", "fp16", "--max-error", "none", "-o", engine)
    x = {"x": 100 + np.round(gaussian(*shape))}
    assert kit.rel(run(engine, x)["y"], referee(model, x)["y"]) < 1e-3


def test_fp32_layers_among_narrow_ones_run_on_tensor_cores(tmp_path):
    model = make_model(
        "(float[1,32,20,20] x) => (float[1,32,20,20] y) { [wide] a = Conv<pads=[1,1,1,1]>(x, w)  y = Conv(a, v) }",
        {"w": gaussian(32, 32, 3, 3, scale=0.05), "v": gaussian(32, 32, 1, 1, scale=0.2)},
    )
    source, engine = save_model(model, tmp_path / "model.onnx"), tmp_path / "model.kiln"
    kiln("build", source, "--precision", "fp16", "--nodes-to-exclude", "wide", "--device", "cpu", "-o", engine)

    def family(path, target, *options):
        kernels = kiln_json("inspect", path, "--target", target, *options)["kernels"]
        [wide] = [kernel for kernel in kernels if kernel["kind"] == "conv"]
        assert wide["precision"] == "fp32"
        return wide["family"]

    assert family(engine, "sm_90a") == family(engine, "sm_86") == "mma"
    assert family(source, "sm_90a", "--route", "-split-fp32=always") == "mma"
    assert family(engine, "sm_75") == family(source, "sm_90a") == "plain-product"
    assert family(engine, "sm_90a", "--route", "-split-fp32=off") == "plain-product"
