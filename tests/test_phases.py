"""Transposed convolutions, and convolutions of enlarged images, as a small filter for each phase."""

import numpy as np
import pytest

from kit import DEVICE, assert_close, floats, gaussian, kiln_json, make_model, referee, run, save_model

NEAREST = 'Resize<mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric">'


def enlarged(factors, taps, pads):
    return f'e = {NEAREST}(x, "", factors)  c = Conv<pads={pads}>(e, w, b)', (16, 8, *taps), factors


def transposed(attributes, taps):
    return f"c = ConvTranspose<{attributes}>(x, w, b)", (8, 16, *taps), ()


LAYERS = {
    "doubled": ((2, 8, 13, 11), *enlarged((2, 2), (3, 3), [1, 1, 1, 1])),
    "tripled, with uneven pads": ((2, 8, 13, 11), *enlarged((3, 3), (5, 2), [4, 0, 1, 3])),
    "only widened": ((2, 8, 13, 11), *enlarged((1, 2), (3, 4), [0, 2, 1, 0])),
    "a doubled volume": ((1, 8, 7, 6, 9), *enlarged((2, 2, 2), (3, 3, 3), [1] * 6)),
    "transposed": ((2, 8, 7, 9), *transposed("strides=[2, 2], pads=[1, 1, 1, 1]", (4, 4))),
    "transposed unevenly": (
        (1, 8, 7, 9),
        *transposed("strides=[3, 2], pads=[4, 0, 1, 1], output_padding=[2, 1]", (5, 3)),
    ),
    "a transposed volume": ((2, 8, 3, 5, 4), *transposed("strides=[2, 2, 2]", (2, 2, 2))),
}


def layer_model(name, dtype):
    shape, nodes, filters, factors = LAYERS[name]
    element = "float16" if dtype == np.float16 else "float"
    weights = {"w": gaussian(*filters, scale=0.1).astype(dtype), "b": gaussian(16).astype(dtype)}
    if factors:
        weights["factors"] = floats(1, 1, *factors)
    extents = ",".join("?" * len(shape))
    text = f"({element}{list(shape)} x) => ({element}[{extents}] y) {{ {nodes}  y = LeakyRelu(c) }}"
    return make_model(text, weights), {"x": gaussian(*shape).astype(dtype)}


@pytest.mark.parametrize("name", LAYERS)
def test_one_kernel_writes_the_large_image(name, tmp_path):
    model, inputs = layer_model(name, np.float16)
    [y] = referee(*layer_model(name, np.float32)).values()
    kernels = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), "--target", "sm_90a")["kernels"]
    [convolution] = [kernel for kernel in kernels if kernel["kind"] == "conv"]
    assert convolution["shape"] == [y.shape[0], *y.shape[2:], y.shape[1]]
    # Only the layouts of the input and the output are left to other kernels.
    assert [kernel["bytes"] for kernel in kernels if kernel is not convolution] == [4 * inputs["x"].size, 4 * y.size]


@pytest.mark.parametrize("weight, taps", [(1, 4), (2e4, 9)])
def test_taps_are_summed_only_within_the_range_of_fp16(weight, taps, tmp_path):
    text = f"""(float16[2,8,13,11] x) => (float16[2,16,26,22] y) {{
        e = {NEAREST}(x, "", factors)  y = Conv<pads=[1,1,1,1]>(e, w) }}"""
    model = make_model(text, {"w": np.full((16, 8, 3, 3), weight, np.float16), "factors": floats(1, 1, 2, 2)})
    plan = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), "--target", "sm_90a")
    assert plan["flops"] / (2 * 8 * 2 * 16 * 26 * 22) == pytest.approx(taps, rel=0.2)


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU interleaves phases")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype, limit", [(np.float16, 3e-3), (np.float32, 1e-5)])
def test_phases_land_in_their_places(name, dtype, limit):
    [y] = run(*layer_model(name, dtype)).values()
    assert_close({"y": y.astype(np.float32)}, referee(*layer_model(name, np.float32)), limit)
