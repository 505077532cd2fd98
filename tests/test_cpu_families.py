"""Which family runs each kernel on the CPU, and what inspect and bench say of it."""

import itertools
import math
import platform

import numpy as np
import pytest

from kit import assert_close, floats, gaussian, kiln_json, make_model, run, run_batches, save_model

ON_THE_CPU = ("--device", "cpu")
HAS_BYTES = platform.machine() == "x86_64"


def convolution(channels, groups):
    image = f"float[1,{channels},5,5]"
    text = f"({image} x) => ({image} y) {{ y = Conv<pads=[1,1,1,1], group={groups}>(x, w) }}"
    return make_model(text, {"w": gaussian(channels, channels // groups, 3, 3)})


def product(kind="float", weights=None):
    return make_model(f"({kind}[8,8] x) => ({kind}[8,8] y) {{ y = MatMul(x, {'w' if weights else 'x'}) }}", weights)


def deep_int8_product(code):
    text = "(int8[2,2049] x) => (int32[2,4] y) { y = MatMulInteger(x, w) }"
    return make_model(text, {"w": np.full((2049, 4), code, np.int8)})


def grouped_int8_convolution():
    text = "(int8[1,8,5,5] x) => (int32[1,8,3,3] y) { y = ConvInteger<group=2>(x, w) }"
    return make_model(text, {"w": np.ones((8, 4, 3, 3), np.int8)})


CASES = {  # the model, its family, and the family that refused it with a part of the reason
    "a convolution": (convolution(8, 1), "onednn", None),
    "a depthwise one": (convolution(16, 16), "depthwise", None),
    "a narrow depthwise one": (convolution(8, 8), "onednn", ("depthwise", "16 channels")),
    "a product by weights": (product(weights={"w": gaussian(8, 8)}), "onednn", None),
    "a product of activations": (product(), "sgemm", None),
    "a product in FP64": (product("double"), "plain-product", ("sgemm", "FP32")),
    "deep INT8 with small weights": (deep_int8_product(3), "onednn-int8", None),
    "INT8 in groups": (grouped_int8_convolution(), "onednn", ("onednn-int8", "groups")),
    "deep INT8 with large weights": (deep_int8_product(127), "integers", ("onednn", "2^24")),
}


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_names_its_family_and_the_one_that_refused(case, tmp_path):
    model, family, refusal = CASES[case]
    if "INT8" in case and not HAS_BYTES:
        pytest.skip("onednn-int8 needs x86-64")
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


# ---- INT8 is exact with every instruction set. The referee is NumPy, since ONNX Runtime saturates without VNNI. ----

# oneDNN takes the best that the processor has, up to the one named.
INSTRUCTION_SETS = ["SSE41", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI", "ALL"]
LAYERS = {  # the shapes of the input and of the weights, and a convolution's stride, dilation and padding
    "product": ((2, 37, 130), (130, 250), None),
    "row": ((1, 67), (67, 5), None),
    "deep": ((3, 1023), (1023, 17), None),  # 255 * 128 * 1023 is past 2^24
    "padded": ((2, 20, 9, 11), (24, 20, 3, 3), (1, 1, 1)),
    "stem": ((1, 3, 17, 17), (8, 3, 5, 5), (2, 1, 2)),
    "dilated": ((1, 16, 19), (7, 16, 3), (2, 2, 3)),
    "volume": ((1, 5, 4, 5, 6), (6, 5, 2, 2, 2), (1, 1, 1)),
}
FORMS = {  # whether it is Q/DQ, the input's type and zero point, and the weights'
    "symmetric": (True, np.int8, 0, np.int8, 0),
    "qdq": (True, np.uint8, 37, np.int8, 0),
    "qdq_from_zero": (True, np.uint8, 0, np.int8, 0),
    "qdq_both": (True, np.int8, -100, np.uint8, 201),
    "integer": (False, np.uint8, 250, np.int8, 0),
}


def codes(signed, kind):
    return (signed + (128 if kind == np.uint8 else 0)).astype(kind)


def extreme_weights(shape, is_convolution):
    """Random, but for a column of -128 and one of 127."""
    weights = np.random.default_rng(1).integers(-128, 128, shape)
    columns = weights if is_convolution else weights.T
    columns[0], columns[1] = -128, 127
    return weights


def extreme_inputs(shape):
    """With no outliers, with a few, and with too many to add one by one."""
    random = np.random.default_rng(2)
    few = random.random(shape) < 0.02
    ends = random.choice([-128, 127], shape)
    inputs = [np.full(shape, 127), np.full(shape, -128), random.integers(0, 128, shape)]
    inputs += [np.where(few, -128, 127), np.where(few, 127, -128), np.where(few, ends, random.integers(-50, 50, shape))]
    return [*inputs, ends, random.integers(-128, 128, shape)]


def exact_sums(x, w, steps):
    if not steps:
        return x @ w
    stride, dilation, pad = steps
    axes = tuple(range(2, x.ndim))
    x = np.pad(x, [(0, 0), (0, 0)] + [(pad, pad)] * len(axes))
    windows = np.lib.stride_tricks.sliding_window_view(x, [(taps - 1) * dilation + 1 for taps in w.shape[2:]], axes)
    windows = windows[(..., *[slice(None, None, stride)] * len(axes), *[slice(None, None, dilation)] * len(axes))]
    return np.moveaxis(np.tensordot(windows, w, ([1, *range(x.ndim, windows.ndim)], [1, *axes])), -1, 1)


def layer_text(name, is_qdq, steps, rank):
    attributes = ""
    if steps:
        stride, dilation, pad = ([step] * (rank - 2) for step in steps)
        attributes = f"<strides={stride}, dilations={dilation}, pads={pad + pad}>"
    operator = "Conv" if steps else "MatMul"
    if not is_qdq:
        return f"y_{name} = {operator}Integer{attributes}(x_{name}, w_{name}, xz_{name}, wz_{name})"
    return f"""a_{name} = DequantizeLinear(x_{name}, half, xz_{name})
               b_{name} = DequantizeLinear(w_{name}, two, wz_{name})
               y_{name} = {operator}{attributes}(a_{name}, b_{name})"""


@pytest.fixture(scope="module")
def int8_layers():
    """One model with each layer in each form, its batches, and the right results."""
    inputs, outputs, nodes, constants = [], [], [], {"half": np.float32(0.5), "two": np.float32(2)}
    batches, results = ([{} for _ in extreme_inputs(1)] for _ in range(2))
    for layer, form in itertools.product(LAYERS, FORMS):
        (x_shape, w_shape, steps), (is_qdq, x_type, x_zero, w_type, w_zero) = LAYERS[layer], FORMS[form]
        name, w = f"{layer}_{form}", codes(extreme_weights(w_shape, steps), w_type)
        constants |= {f"w_{name}": w, f"xz_{name}": x_type(x_zero), f"wz_{name}": w_type(w_zero)}
        for batch, result, signed in zip(batches, results, extreme_inputs(x_shape), strict=True):
            x = batch[f"x_{name}"] = codes(signed, x_type)
            sums = exact_sums(x.astype(float) - x_zero, w.astype(float) - w_zero, steps)
            result[f"y_{name}"] = sums.astype(np.float32 if is_qdq else np.int32)
        inputs.append(f"{x.dtype}{list(x_shape)} x_{name}")
        outputs.append(f"{'float' if is_qdq else 'int32'}{list(sums.shape)} y_{name}")
        nodes.append(layer_text(name, is_qdq, steps, len(x_shape)))
    text = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    return make_model(text, constants), batches, results


@pytest.mark.skipif(not HAS_BYTES, reason="onednn-int8 needs x86-64")
class TestBytes:
    def test_every_form_runs_in_8_bits(self, int8_layers, tmp_path):
        kernels = kiln_json("inspect", save_model(int8_layers[0], tmp_path / "model.onnx"), *ON_THE_CPU)["kernels"]
        assert {kernel["family"] for kernel in kernels if kernel["flops"]} == {"onednn-int8"}

    @pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
    def test_extreme_codes_sum_exactly(self, int8_layers, instruction_set, monkeypatch):
        model, batches, results = int8_layers
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", instruction_set)
        for actual, expected in zip(run_batches(model, batches, *ON_THE_CPU, "--threads", 2), results, strict=True):
            assert_close(actual, expected, limit=0)


@pytest.mark.parametrize("kind", [np.int8, np.uint8])
@pytest.mark.parametrize("source", ["Identity(x)", "Sub(x, least)"])
def test_quantizers_round_to_even_and_saturate_in_maps_and_after_reductions(kind, source):
    """Scales and zero points vary along the rows, and the codes are stored in order, transposed, and as floats."""
    name = np.dtype(kind).name
    text = f"""(float[3,600] x) => ({name}[3,600] q, {name}[600,3] t, float[3,600] y) {{
        least = ReduceMin<axes=[1]>(x)  s = {source}
        q = QuantizeLinear(s, scales, zeros)  y = DequantizeLinear(q, scales, zeros)
        n = Neg(s)  p = QuantizeLinear(n, scales, zeros)  t = Transpose(p) }}"""
    random = np.random.default_rng(0)
    scales, zeros = random.choice(floats(0.5, 1, 2), 600), codes(random.integers(-128, 128, 600), kind)
    x = (random.integers(-600, 600, (3, 600)) / 4).astype(np.float32)
    x[0, :2] = np.inf, 1e30
    s = x - x.min(1, keepdims=True) if "least" in source else x
    q, p = (np.clip(np.rint(v / scales) + zeros, np.iinfo(kind).min, np.iinfo(kind).max) for v in (s, -s))
    actual = run(make_model(text, {"scales": scales, "zeros": zeros}), {"x": x}, *ON_THE_CPU)
    assert_close(actual, {"q": q.astype(kind), "t": p.T.astype(kind), "y": (q - zeros) * scales}, limit=0)


def test_erf_is_right_to_the_last_bits_and_ends_at_one():
    x = np.concatenate([np.linspace(-6, 6, 20001), np.geomspace(1e-30, 1e30, 200), [np.inf, -np.inf, np.nan]])
    x = x.astype(np.float32)
    y = run(make_model("(float[N] x) => (float[N] y) { y = Erf(x) }"), {"x": x}, *ON_THE_CPU)["y"]
    np.testing.assert_allclose(y, [math.erf(value) for value in x], rtol=5e-7)
    assert (np.abs(y[np.abs(x) > 3.92]) == 1).all()
    assert np.nanmax(np.abs(y)) == 1
