"""Blocks that need few trips through memory: how many kernels each takes, and its result."""

import numpy as np
import pytest

import random_blocks
from kit import (
    assert_matches_referee,
    floats,
    gaussian,
    ints,
    kiln,
    kiln_json,
    make_model,
    referee,
    rel,
    run,
    save_model,
)
from random_blocks import TO_PIXELS, TO_PLANES
from ranges import FAKE_COMPILER


@pytest.fixture
def kinds_of(tmp_path):
    """Checks a model on random inputs, and gives the kinds of its kernels on a GPU."""

    def check(text, weights, opset=18):
        model = make_model(text, weights, opset=opset)
        shapes = {port.name: [d.dim_value for d in port.type.tensor_type.shape.dim] for port in model.graph.input}
        inputs = {name: gaussian(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
        assert_matches_referee(model, inputs)
        plan = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), "--target", "sm_90a")
        check.flops = plan["flops"]
        return [kernel["kind"] for kernel in plan["kernels"]]

    return check


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_random_blocks(first):
    random_blocks.check(range(first, first + 20))


def test_a_small_group_norm_is_one_kernel_as_pytorch_exports_it(kinds_of):
    text = f"""(float[2,9,7,40] x) => (float[2,9,7,40] y) {{
        a = {TO_PLANES}(x)  b = Reshape(a, groups)  c = InstanceNormalization(b, ones, zeros)  d = Reshape(c, image)
        e = Mul(d, gain)  f = Add(e, bias)  s = Sigmoid(f)  g = Mul(f, s)  y = {TO_PIXELS}(g) }}"""
    weights = {"groups": ints(2, 4, -1), "image": ints(2, 40, 9, 7), "ones": floats(1, 1, 1, 1)}
    weights |= {"zeros": floats(0, 0, 0, 0), "gain": gaussian(40, 1, 1), "bias": gaussian(40, 1, 1, seed=1)}
    assert kinds_of(text, weights) == ["reduce"]


@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
def test_a_bilinear_enlargement_is_one_pass(transform, kinds_of):
    text = f"""(float[2,9,7,8] x) => (float[2,19,23,8] y) {{ a = {TO_PLANES}(x)
        b = Resize<mode="linear", coordinate_transformation_mode="{transform}">(a, , , sizes)  y = {TO_PIXELS}(b) }}"""
    assert kinds_of(text, {"sizes": ints(2, 8, 19, 23)}) == ["map"]


@pytest.mark.parametrize("mode, factor", [("nearest", 2), ("linear", 2), ("linear", 8), ("cubic", 4)])
def test_a_layer_goes_before_an_enlargement(mode, factor, kinds_of):
    low = 24 // factor
    text = f"""(float[2,{low},{low},16] x, float[2,24,24,8] skip) => (float[2,24,24,12] y) {{
        a = {TO_PLANES}(x)  b = {TO_PLANES}(skip)  up = Resize<mode="{mode}">(a, , scales)
        both = Concat<axis=1>(b, up)  c = Conv(both, w, bias)  d = Relu(c)  y = {TO_PIXELS}(d) }}"""
    kinds = kinds_of(text, {"scales": floats(1, 1, factor, factor), "w": gaussian(12, 24, 1, 1), "bias": gaussian(12)})
    assert kinds_of.flops == 2 * 2 * 12 * (low * low * 16 + 24 * 24 * 8)
    assert mode != "nearest" or kinds == ["matmul", "matmul"]


@pytest.mark.parametrize("between, count", [(48, 1), (2, 2)])
def test_two_layers_are_one_unless_they_are_a_bottleneck(between, count, kinds_of):
    text = "(float[3,40,16] x) => (float[3,40,24] y) { a = MatMul(x, v)  b = Add(a, bias)  y = MatMul(b, w) }"
    weights = {"v": gaussian(16, between), "bias": gaussian(between), "w": gaussian(between, 24)}
    assert kinds_of(text, weights) == ["matmul"] * count


def test_chained_weights_too_small_for_fp16_keep_their_digits():
    text = "(float16[64,16] x) => (float16[64,16] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    weights = {name: gaussian(16, 16, scale=2e-4, seed=seed).astype(np.float16) for seed, name in enumerate("vw")}
    x = gaussian(64, 16, scale=8000).astype(np.float16)
    assert_matches_referee(make_model(text, weights), {"x": x}, limit=2e-3)


def test_one_huge_weight_in_each_chained_layer_costs_the_others_no_digits():
    text = "(float16[64,16] x) => (float16[64,16] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    v, w = (gaussian(16, 16, scale=0.01, seed=seed).astype(np.float16) for seed in range(2))
    v[:, 0], w[1] = 0, 0  # so the huge ones never reach the result
    w[0], v[:, 1] = 0, 0
    v[0, 0], w[1, 1] = 100, 100
    inputs = {"x": gaussian(64, 16).astype(np.float16)}
    assert_matches_referee(make_model(text, {"v": v, "w": w}), inputs, limit=2e-3)


@pytest.mark.parametrize("gate", ["Sigmoid", "HardSigmoid"])
def test_squeeze_and_excite_scales_the_weights(gate, tmp_path):
    text = f"""(float[3,15,13,16] x, float[3,16,1,1] s) => (float[3,15,13,8] y) {{
        a = {TO_PLANES}(x)  g = {gate}(s)  b = Mul(g, a)  c = Conv(b, w)  y = {TO_PIXELS}(c) }}"""
    model = make_model(text, {"w": gaussian(8, 16, 1, 1)})
    assert_matches_referee(model, {"x": gaussian(3, 15, 13, 16), "s": gaussian(3, 16, 1, 1)})
    kernels = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), "--target", "sm_90a")["kernels"]
    assert max(np.prod(kernel["shape"]) for kernel in kernels if kernel["kind"] == "map") == 3 * 8 * 16


def test_a_layer_with_one_output_joins_the_softmax_before_it(kinds_of):
    text = "(float[1100,16] x) => (float[1100,1] y) { p = Softmax(x)  y = MatMul(p, w) }"
    assert kinds_of(text, {"w": gaussian(16, 1)}) == ["reduce"]


ROLL = """top = Slice(n, three, end, one)  bottom = Slice(n, zero, three, one)  down = Concat<axis=1>(top, bottom)
    left = Slice(down, three, end, two)  right = Slice(down, zero, three, two)  moved = Concat<axis=2>(left, right)"""


@pytest.mark.parametrize("move, side", [(ROLL, 8), ("moved = Pad(n, pads)", 6)], ids=["rolled", "padded"])
def test_windows_are_addresses_in_the_norm_before_them(move, side, kinds_of):
    text = f"""(float[2,{side},{side},24] x) => (float[8,16,24] y) {{ n = LayerNormalization(x, gain, bias)  {move}
        a = Reshape(moved, grid)  b = Transpose<perm=[0,1,3,2,4,5]>(a)  y = Reshape(b, windows) }}"""
    weights = {"zero": ints(0), "one": ints(1), "two": ints(2), "three": ints(3), "end": ints(99)}
    weights |= {"pads": ints(0, 0, 0, 0, 0, 2, 2, 0), "grid": ints(2, 2, 4, 2, 4, 24), "windows": ints(8, 16, 24)}
    assert kinds_of(text, weights | {"gain": gaussian(24), "bias": gaussian(24, seed=1)}) == ["reduce"]


def test_halves_that_are_joined_again_are_not_copied(kinds_of):
    text = """(float[50,8] x) => (float[50,24] y) { a = MatMul(x, v)  b, c = Split<axis=1, num_outputs=2>(a)
        d = MatMul(c, w)  y = Concat<axis=1>(b, c, d) }"""
    assert kinds_of(text, {"v": gaussian(8, 16), "w": gaussian(8, 8)}) == ["matmul", "matmul"]


def test_a_convolution_stores_a_residual_and_its_activation(kinds_of):
    conv = "Conv<pads=[1,1]>"
    text = f"""(float[2,8,30] x) => (float[2,8,30] y) {{
        a = {conv}(x, w)  b = LeakyRelu(a)  c = {conv}(b, w)  y = Add(a, c) }}"""
    assert kinds_of(text, {"w": gaussian(8, 8, 3)}) == ["conv", "conv"]


def halves(*shape, **how):
    return gaussian(*shape, **how).astype(np.float16)


def normalized_block(shift=0.0, outlier=1.0, spread=1.0, gain=1.0):
    """A layer, a norm and a layer in FP16, and the exact result."""
    text = """(float16[N,64] x) => (float16[N,48] y) { a = MatMul(x, v)  b = Add(a, shift)
        n = LayerNormalization<epsilon=1e-12>(b, gain, bias)  c = MatMul(n, w)  y = Add(c, last) }"""
    weights = {"v": halves(64, 96, scale=spread / 8), "shift": np.full(96, shift, np.float16), "last": halves(48)}
    weights |= {"gain": halves(96, scale=gain), "bias": halves(96, seed=1, scale=gain), "w": halves(96, 48, scale=0.1)}
    weights["v"][:, 5] *= np.float16(outlier)
    weights["gain"][5] /= np.float16(outlier)
    x, wide = halves(40, 64), {name: array.astype(np.float64) for name, array in weights.items()}
    b = x @ wide["v"] + wide["shift"]
    n = (b - b.mean(1, keepdims=True)) / np.sqrt(b.var(1, keepdims=True) + 1e-12)
    return make_model(text, weights), x, (n * wide["gain"] + wide["bias"]) @ wide["w"] + wide["last"]


@pytest.mark.parametrize(
    "how", [{}, {"shift": 60}, {"outlier": 500}, {"shift": 3, "spread": 0}, {"spread": 0}, {"gain": 1e-4}], ids=str
)
def test_a_folded_norm_is_about_as_accurate_as_a_kernel_of_its_own(how):
    model, x, exact = normalized_block(**how)
    folded, apart = (rel(run(model, {"x": x}, f"--route=-fold-norms={on}")["y"], exact) for on in ["on", "off"])
    assert folded < (2 if "shift" in how else 1.25) * apart


@pytest.mark.parametrize("target, kinds", [("sm_90a", ["matmul"] * 2), ("sm_86", ["matmul", "reduce", "matmul"])])
def test_a_folded_norm_stores_at_most_its_statistics(target, kinds, tmp_path):
    path = save_model(normalized_block()[0], tmp_path / "model.onnx")
    kernels = kiln_json("inspect", path, "--target", target, "--shapes", "x:400x64")["kernels"]
    assert [kernel["kind"] for kernel in kernels] == kinds
    assert all(kernel["precision"] == "fp32" for kernel in kernels if kernel["kind"] == "reduce")


def test_the_halves_of_a_layer_are_quantized_in_its_epilogue(tmp_path):
    text = """(float[N,32,6,5] x) => (float[N,32,6,5] y) { a = Conv(x, first)  s = Sigmoid(a)  b = Mul(a, s)
        c, d = Split<axis=1, num_outputs=2>(b)  e = Conv(d, second)  f = Add(d, e)  g = Concat<axis=1>(c, d, f)
        h = Conv(g, third)  i = Relu(h)  y = Conv(i, second) }"""
    shapes = {"first": (64, 32), "second": (32, 32), "third": (32, 96)}
    model = make_model(text, {name: gaussian(*shape, 1, 1, scale=0.2) for name, shape in shapes.items()}, opset=18)
    inputs, engine = {"x": gaussian(8, 32, 6, 5)}, tmp_path / "model.kiln"
    np.savez(tmp_path / "data.npz", **inputs)
    lowering = ["--precision", "int8", "--data", tmp_path / "data.npz", "--max-error", "none"]
    kiln("build", save_model(model, tmp_path / "model.onnx"), *lowering, "-o", engine)
    kinds = [kernel["kind"] for kernel in kiln_json("inspect", engine, "--target", "sm_90a")["kernels"]]
    assert kinds[kinds.index("matmul") :][:4] == ["matmul"] * 4
    assert rel(run(engine, inputs)["y"], referee(model, inputs)["y"]) < 0.04


def test_a_folded_norm_leaves_the_activation_after_it_quick(tmp_path):
    text = """(float16[64,64] x) => (float16[64,64] y) {
        a = MatMul(x, w)  n = LayerNormalization(a, gain)  b = MatMul(n, w)  y = Gelu(b) }"""
    path = save_model(make_model(text, {"w": halves(64, 64), "gain": halves(64)}, opset=20), tmp_path / "model.onnx")
    options = ["--target", "sm_90a", "--debug-dir", tmp_path / "steps", "-o", tmp_path / "model.kiln"]
    kiln("build", path, *options, env=FAKE_COMPILER)
    [code] = [text for file in (tmp_path / "steps").rglob("*.cu") if "scalar::erf" in (text := file.read_text())]
    assert ".total()" in code and "APPROXIMATE = 1" in code
