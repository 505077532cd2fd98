"""INT8 inside loops, in grouped transposed convolutions, and with other tools' zero points."""

import numpy as np
import onnx
import pytest

import kit
from kit import gaussian, kiln_json, make_model, referee, run, save_model
from test_int8 import BATCHES, lower, rel  # noqa: F401


def product_types(path, *options):
    kernels = kiln_json("inspect", path, *options)["kernels"]
    return [kernel["precision"] for kernel in kernels if kernel["kind"] in ("conv", "matmul")]


# ---- Loops ----

STEP = "a = MatMul(h, w)  t = Tanh(a)  b = MatMul(t, u)"
TURN = "body = turn (int64 i, bool on, float[N,64] h) => (bool again, float[M,64] next)"
LOOPS = {
    "counted": f"y = Loop<{TURN} {{ again = Identity(on)  {STEP}  next = Add(b, h) }}>(three, yes, x)",
    "by data": f"y = Loop<{TURN} {{ again = Identity(on)  {STEP}  next = Add(b, h) }}>(turns, yes, x)",
    "growing": f"""y = Loop<{TURN} {{ again = Identity(on)  {STEP}  next = Concat<axis=0>(h, b) }}>(turns, yes, x)""",
    "nested": f"""y = Loop<body = outer (int64 j, bool go, float[N,64] g) => (bool more, float[N,64] last) {{
        more = Identity(go)  odd = Greater(j, zero)
        last = If(odd) <else_branch = skip () => (float[N,64] same) {{ same = Identity(g) }},
            then_branch = work () => (float[N,64] done) {{
                done = Loop<{TURN} {{ again = Identity(on)  {STEP}  next = Add(b, h) }}>(turns, yes, g) }}>
        }}>(turns, yes, x)""",
    "scan": f"""first = ReduceMean<axes=[0], keepdims=0>(x)  state, y = Scan<num_scan_inputs=1,
        body = turn (float[64] before, float[64] row) => (float[64] b, float[64] out) {{
            h = Add(before, row)  {STEP}  out = Identity(b) }}>(first, x)""",
}


def looping(name):
    return make_model(
        f"(float[N,64] x, int64 turns) => (float[M,64] y) {{ {LOOPS[name]} }}",
        {"w": gaussian(64, 64, scale=0.1), "u": gaussian(64, 64, scale=0.1, seed=1)}
        | {"three": np.int64(3), "zero": np.int64(0), "yes": np.array(True)},
    )


def turns(*counts, rows=24):
    return [{"x": gaussian(rows, 64, seed=seed), "turns": np.array(count)} for seed, count in enumerate(counts)]


@pytest.mark.parametrize(("name", "precision"), [*((name, "int8") for name in LOOPS), ("by data", "fp8")])
def test_layers_in_loops_are_quantized(name, precision, lower):  # noqa: F811
    model, batches = looping(name), turns(3, 2, 0, 3)
    report, path = lower("quantize", model, "--precision", precision, batches=batches)
    onnx.checker.check_model(path, full_check=True)
    assert report["quantized_products"] == 2
    assert 1e-3 < rel(referee(path, batches[0]), referee(model, batches[0])) < (0.04 if precision == "int8" else 0.08)
    _, engine = lower("build", model, "--precision", precision, batches=batches)
    assert set(product_types(engine)) == {precision}
    assert rel(run(engine, batches[0]), referee(model, batches[0])) < (0.04 if precision == "int8" else 0.08)


def test_a_scale_in_a_loop_covers_the_largest_value_of_any_turn(lower):  # noqa: F811
    """One element in a million, in an early turn, which no sample of the rows would find."""
    batches = turns(*[2] * 4, rows=4000)
    for batch in batches:
        batch["x"][1234, 5] = 40
    model = make_model(
        f"""(float[N,64] x, int64 turns) => (float[N,64] y) {{
            y = Loop<{TURN} {{ again = Identity(on)  a = MatMul(h, w)  next = Tanh(a) }}>(turns, yes, x) }}""",
        {"w": gaussian(64, 64, scale=0.1), "yes": np.array(True)},
    )
    _, path = lower("quantize", model, "--smoothing", "0", "--max-error", "none", batches=batches)
    [scale] = [each for each in onnx.load(path).graph.initializer if each.name.startswith("h/scale")]
    assert onnx.numpy_helper.to_array(scale) == pytest.approx(40 / 127)


def test_a_loop_that_never_turns_stays_in_float(lower):  # noqa: F811
    report, _ = lower("quantize", looping("by data"), batches=turns(0, 0, 0, 0))
    assert (report["quantized_products"], len(report["left_in_float"])) == (0, 1)


def test_convolutions_in_a_loop_are_smoothed_by_channel(lower):  # noqa: F811
    spread = np.geomspace(0.01, 1, 32, dtype="f4")[:, None, None]
    model = make_model(
        """(float[N,32,12,12] x) => (float[N,32,12,12] y) {
            y = Loop<body = turn (int64 i, bool on, float[N,32,12,12] h) => (bool again, float[N,32,12,12] next) {
                again = Identity(on)  s = Mul(h, spread)  c = Conv<pads=[1,1,1,1]>(s, w)  next = Tanh(c)
            }>(two, yes, x) }""",
        {"w": gaussian(32, 32, 3, 3, scale=0.05) / spread, "spread": spread, "two": np.int64(2), "yes": np.array(True)},
    )
    smoothed, plain = (lower("quantize", model, *more)[1] for more in ([], ["--smoothing", "0", "--max-error", "none"]))
    errors = [rel(referee(path, BATCHES[0]), referee(model, BATCHES[0])) for path in (smoothed, plain)]
    assert errors[0] < min(0.04, errors[1] / 3)


def test_weights_alone_are_quantized_in_loops_too(tmp_path):
    source, data = save_model(looping("by data"), tmp_path / "model.onnx"), tmp_path / "data"
    kit.save_batches(turns(3, 2, 1, 3), data)
    report = kiln_json("quantize", source, "--weights", "int8", "--data", data, "-o", tmp_path / "out")
    assert report["weights"]["layers"] == 2


# ---- Transposed convolutions in groups ----


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 0), (3, 2, 1)])
def test_grouped_transposed_convolutions_run_in_8_bits(size, stride, pad, precision, lower):  # noqa: F811
    model = make_model(
        f"""(float[N,32,12,12] x) => (float[N,8,H,W] y) {{
            j = Concat<axis=1>(x, x)  m = Mul(j, gains)
            u = ConvTranspose<group=2, strides=[{stride},{stride}], pads=[{pad},{pad},{pad},{pad}]>(m, w, b)
            r = Relu(u)  y = Conv(r, v) }}""",
        {"w": gaussian(64, 24, size, size, scale=0.1), "b": gaussian(48, scale=0.1), "v": gaussian(8, 48, 1, 1)}
        | {"gains": np.geomspace(0.3, 1, 64, dtype="f4")[:, None, None]},
    )
    _, engine = lower("build", model, "--precision", precision)
    assert product_types(engine, "--target", "sm_90a")[0] == precision
    assert 1e-3 < rel(run(engine, BATCHES[0]), referee(model, BATCHES[0])) < (0.03 if precision == "int8" else 0.08)
    _, path = lower("quantize", model, "--precision", precision)
    assert rel(run(path, BATCHES[0]), referee(onnx.load(path), BATCHES[0])) < 0.01


# ---- Zero points. With scales of 1, a result is its sum, which FP32 holds exactly. ----

LAYERS = {
    "padded": ("Conv<pads=[1,2,1,0], strides=[2,1]>", (2, 16, 7, 6), (24, 16, 3, 3), 0),
    "grouped": ("Conv<group=2, pads=[1,1,1,1]>", (1, 64, 5, 5), (16, 32, 3, 3), 0),
    "transposed": ("ConvTranspose<strides=[2,2], pads=[1,1,1,1]>", (1, 16, 5, 4), (16, 8, 3, 3), 1),
    "transposed in groups": ("ConvTranspose<group=2, strides=[2,2]>", (1, 160, 3, 3), (160, 8, 3, 3), 1),
    "linear": ("MatMul", (2, 5, 200), (200, 24), 1),
}


def random_codes(kind, *shape, seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(kind).min, np.iinfo(kind).max + 1, shape).astype(kind)


def assert_exact_in_int8(model, inputs, tmp_path):
    assert set(product_types(save_model(model, tmp_path / "model.onnx"), "--target", "sm_90a")) == {"int8"}
    np.testing.assert_array_equal(run(model, inputs)["y"], referee(model, inputs)["y"])


@pytest.mark.parametrize("kind", [np.uint8, np.int8])
@pytest.mark.parametrize("name", LAYERS)
def test_sums_with_zero_points_are_exact(name, kind, tmp_path):
    operator, image, weight, axis = LAYERS[name]
    model = make_model(
        f"""(float{list(image)} x) => (float[{",".join("ABCD"[: len(image)])}] y) {{
            q = QuantizeLinear(x, one, zero)  a = DequantizeLinear(q, one, zero)
            w = DequantizeLinear<axis={axis}>(codes, ones, zeros)  y = {operator}(a, w) }}""",
        {"codes": random_codes(kind, *weight), "zeros": random_codes(kind, weight[axis], seed=1)}
        | {"one": np.float32(1), "ones": np.ones(weight[axis], "f4"), "zero": kind(77)},
    )
    assert_exact_in_int8(model, {"x": np.round(gaussian(*image, scale=200)) / 2}, tmp_path)


def test_two_activations_with_zero_points_are_multiplied_in_int8(tmp_path):
    model = make_model(
        """(uint8[3,9,40] a, uint8[3,40,11] b) => (float[3,9,11] y) {
            p = DequantizeLinear(a, one, low)  q = DequantizeLinear(b, one, high)  y = MatMul(p, q) }""",
        {"one": np.float32(1), "low": np.uint8(3), "high": np.uint8(200)},
    )
    assert_exact_in_int8(
        model, {"a": random_codes(np.uint8, 3, 9, 40), "b": random_codes(np.uint8, 3, 40, 11)}, tmp_path
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_dynamic_quantization_pads_with_its_zero_point(groups, tmp_path):
    model = make_model(
        f"""(float[2,32,6,6] x) => (int32[2,16,6,6] y) {{
            q, s, z = DynamicQuantizeLinear(x)
            y = ConvInteger<group={groups}, pads=[1,1,1,1]>(q, codes, z, zero) }}""",
        {"codes": random_codes(np.uint8, 16, 32 // groups, 3, 3), "zero": np.uint8(90)},
    )
    x = np.clip(np.round(gaussian(2, 32, 6, 6, scale=100)), -55, 200)
    assert_exact_in_int8(model, {"x": x}, tmp_path)


def test_uint8_activations_are_stored_once_as_int8(tmp_path):
    """The codes are pooled, joined and given out as they are, and also multiplied and dequantized.

    The weights have 7 bits, since without VNNI the referee's sums saturate.
    """
    model = make_model(
        """(float[1,32,8,8] x) => (uint8[1,64,4,4] joined, float[1,32,4,4] y) {
            q = QuantizeLinear(x, step, zero)  p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(q)
            c = QLinearConv<pads=[1,1,1,1]>(p, step, zero, codes, step, none, coarse, zero)
            joined = Concat<axis=1>(c, p)  d = DequantizeLinear(c, coarse, zero)  e = DequantizeLinear(p, step)
            y = Add(d, e) }""",
        {"codes": random_codes(np.int8, 32, 32, 3, 3) // 2, "none": np.int8(0), "zero": np.uint8(101)}
        | {"step": np.float32(1 / 32), "coarse": np.float32(1)},
    )
    kit.assert_matches_referee(model, {"x": gaussian(1, 32, 8, 8, scale=2)}, limit=0)
    kernels = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), "--target", "sm_90a")["kernels"]
    assert sum(kernel["precision"] == "uint8" for kernel in kernels) <= 1
