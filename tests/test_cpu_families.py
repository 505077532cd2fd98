"""Which family runs each kernel on the CPU, and what inspect and bench say of it."""

import numpy as np
import pytest

from kit import gaussian, kiln_json, make_model, run, save_model

ON_THE_CPU = ("--device", "cpu")


def convolution(channels, groups):
    image = f"float[1,{channels},5,5]"
    text = f"({image} x) => ({image} y) {{ y = Conv<pads=[1,1,1,1], group={groups}>(x, w) }}"
    return make_model(text, {"w": gaussian(channels, channels // groups, 3, 3)})


def product(kind="float", weights=None):
    return make_model(f"({kind}[8,8] x) => ({kind}[8,8] y) {{ y = MatMul(x, {'w' if weights else 'x'}) }}", weights)


def deep_int8_product(code):
    text = "(int8[2,2049] x) => (int32[2,4] y) { y = MatMulInteger(x, w) }"
    return make_model(text, {"w": np.full((2049, 4), code, np.int8)})


CASES = {  # the model, its family, and the family that refused it with a part of the reason
    "a convolution": (convolution(8, 1), "onednn", None),
    "a depthwise one": (convolution(16, 16), "depthwise", None),
    "a narrow depthwise one": (convolution(8, 8), "onednn", ("depthwise", "16 channels")),
    "a product by weights": (product(weights={"w": gaussian(8, 8)}), "onednn", None),
    "a product of activations": (product(), "sgemm", None),
    "a product in FP64": (product("double"), "plain-product", ("sgemm", "FP32")),
    "deep INT8 with small weights": (deep_int8_product(3), "onednn", None),
    "deep INT8 with large weights": (deep_int8_product(127), "integers", ("onednn", "2^24")),
}


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_names_its_family_and_the_one_that_refused(case, tmp_path):
    model, family, refusal = CASES[case]
    kernels = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), *ON_THE_CPU)["kernels"]
    [kernel] = [kernel for kernel in kernels if kernel["flops"]]
    assert kernel["family"] == family
    assert kernel["tactic"]
    assert bool(kernel.get("refusal")) == bool(refusal)
    if refusal:
        assert kernel["refusal"]["family"] == refusal[0]
        assert refusal[1] in kernel["refusal"]["reason"]


def test_sums_too_large_for_fp32_stay_exact():
    [y] = run(deep_int8_product(127), {"x": np.full((2, 2049), 127, np.int8)}, *ON_THE_CPU).values()
    assert (y == 2049 * 127 * 127).all()


def test_a_knob_turns_a_family_off(tmp_path):
    path = save_model(convolution(16, 16), tmp_path / "model.onnx")
    kernels = kiln_json("inspect", path, *ON_THE_CPU, "--route=-depthwise=library")["kernels"]
    assert "onednn" in [kernel["family"] for kernel in kernels]


def test_a_build_and_a_profile_show_a_plain_family(tmp_path):
    path, engine = save_model(product("double"), tmp_path / "model.onnx"), tmp_path / "model.kiln"
    assert kiln_json("build", path, *ON_THE_CPU, "-o", engine)["plain_share"] == 1
    [kernel] = kiln_json("bench", engine, *ON_THE_CPU, "--profile", "--duration", 0.01, "--warm-up", 0)["profile"]
    assert (kernel["family"], kernel["tactic"]) == ("plain-product", "loops")
