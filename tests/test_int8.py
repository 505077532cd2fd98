"""Making INT8 models, running other tools' quantized models, and repairing those."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import kit
from kit import floats, gaussian, ints, kiln, kiln_json, make_model, referee, run, save_batches, save_model

BATCHES = [{"x": gaussian(2, 32, 12, 12, seed=seed)} for seed in range(4)]


def rel(actual, expected):
    return kit.rel(actual["y"], expected["y"])


def weights(**shapes):
    return {
        name: gaussian(*shape, scale=np.prod(shape[1:]) ** -0.5, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def detector():
    """A residual block, a concatenation, a depthwise convolution and a head."""
    return make_model(
        """(float[N,32,12,12] x) => (float[N,8,12,12] y) {
            [first] c = Conv<pads=[1,1,1,1]>(x, w1, b)  a = Relu(c)
            [inner] d = Conv<pads=[1,1,1,1]>(a, w2, b)  s = Sigmoid(d)  t = Mul(d, s)  r = Add(a, t)
            [side] e = Conv(x, w3)  j = Concat<axis=1>(r, e)  [joined] f = Conv(j, w4, b)
            [depthwise] g = Conv<group=32, pads=[1,1,1,1]>(f, w5)  [head] y = Conv(g, w6) }""",
        weights(
            w1=(32, 32, 3, 3),
            w2=(32, 32, 3, 3),
            w3=(32, 32, 1, 1),
            w4=(32, 64, 1, 1),
            w5=(32, 1, 3, 3),
            w6=(8, 32, 1, 1),
        )
        | {"b": gaussian(32, scale=0.2)},
    )


@pytest.fixture
def lower(tmp_path):
    """Runs quantize, build or repair, and gives the report and the output's path."""

    def call(command, model, *options, batches=BATCHES, status=0):
        call.count += 1
        data = ["--data", save_batches(batches, tmp_path / f"data{call.count}")] if batches else []
        precision = [] if command == "repair" else ["--precision", "int8"]
        source, output = save_model(model, tmp_path / "model.onnx"), tmp_path / f"out{call.count}"
        return kiln_json(command, source, *precision, *data, *options, "-o", output, status=status), output

    call.count = 0
    return call


def broken_rules(path):
    return {refusal["rule"] for refusal in kiln_json("inspect", path, "--tensorrt", status=None)["tensorrt"]}


def activation_scale(path):
    graph = onnx.load(path).graph
    name = next(node.input[1] for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] == "x")
    return float(next(numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name))


# ---- Quantizing ----


@pytest.mark.parametrize(
    "options",
    [(), ("--weight-scales", "per-tensor"), ("--store-quantized",), ("--calibrator", "entropy"), ("--asymmetric",)],
)
def test_quantized_files_are_valid_and_close(lower, options):
    report, path = lower("quantize", detector(), *options)
    assert (report["quantized_products"], report["widened"]) == (4, [])
    assert sorted(report["left_in_float"].values()) == [["depthwise"], ["head"]]
    onnx.checker.check_model(path, full_check=True)
    theirs = referee(onnx.load(path), BATCHES[0])
    assert 1e-3 < rel(theirs, referee(detector(), BATCHES[0])) < 0.04
    assert rel(run(path, BATCHES[0]), theirs) < 3e-3
    assert broken_rules(path) == ({"symmetric", "no-uint8"} if "--asymmetric" in options else set())


def test_an_engine_stores_only_int8_between_quantized_layers(lower):
    _, engine = lower("build", detector())
    kernels = [
        (kernel["kind"], kernel["precision"]) for kernel in kiln_json("inspect", engine, "--device", "cpu")["kernels"]
    ]
    assert kernels[0] == ("map", "int8")
    assert sorted(kernels[1:5]) == [("conv", "int8")] * 2 + [("matmul", "int8")] * 2
    assert rel(run(engine, BATCHES[1]), referee(detector(), BATCHES[1])) < 0.04


def linear(weight, **others):
    body = "p = MatMul(x, w)  y = Add(p, b)" if others else "y = MatMul(x, w)"
    return make_model(
        f"(float[N,{len(weight)}] x) => (float[N,{weight.shape[1]}] y) {{ {body} }}", {"w": weight} | others
    )


def test_a_model_of_one_small_layer_is_still_quantized(lower):
    assert lower("quantize", linear(gaussian(8, 4)), batches=[{"x": gaussian(9, 8)}])[0]["quantized_products"] == 1


def test_stored_weights_take_a_quarter_of_the_room(lower):
    model = linear(gaussian(256, 256))
    _, path = lower("quantize", model, "--store-quantized", batches=[{"x": gaussian(9, 256)}])
    assert path.stat().st_size < 0.3 * model.ByteSize()


def test_calibrators_clip_a_heavy_tail_each_in_its_way(lower):
    x = np.random.default_rng(0).laplace(size=(8192, 32)).astype(np.float32)

    def limit(*options):
        return 127 * activation_scale(
            lower("quantize", linear(gaussian(32, 8)), "--smoothing", 0, *options, batches=[{"x": x}])[1]
        )

    def squared_error(top):
        return np.mean((np.clip(np.rint(x * 127 / top), -127, 127) * top / 127 - x) ** 2)

    assert limit("--calibrator", "max") == pytest.approx(np.abs(x).max())
    assert limit("--percentile", 99.9) == pytest.approx(np.percentile(np.abs(x), 99.9), rel=0.01)
    assert 4 < limit("--calibrator", "entropy") < np.abs(x).max()
    least = min(map(squared_error, np.linspace(5, np.abs(x).max(), 40)))
    assert squared_error(limit("--calibrator", "mse")) < 1.02 * least


def test_by_default_only_convolutions_are_clipped(lower):
    x = np.random.default_rng(0).laplace(size=(8192, 32)).astype(np.float32)
    convolution = make_model("(float[N,32,1] x) => (float[N,8,1] y) { y = Conv(x, w) }", {"w": gaussian(8, 32, 1)})
    of_linear, of_convolution = (
        127 * activation_scale(lower("quantize", model, "--smoothing", 0, batches=[{"x": batch}])[1])
        for model, batch in ((linear(gaussian(32, 8)), x), (convolution, x[..., None]))
    )
    assert of_linear == pytest.approx(np.abs(x).max())
    assert of_convolution < 0.9 * np.abs(x).max()


def test_smoothing_saves_channels_that_are_far_apart(lower):
    sizes = np.geomspace(0.03, 30, 64, dtype=np.float32)
    model, batch = linear(gaussian(64, 32) / sizes[:, None]), {"x": gaussian(512, 64) * sizes}
    plain, smoothed = (
        rel(
            run(lower("quantize", model, "--max-error", "none", *options, batches=[batch])[1], batch),
            referee(model, batch),
        )
        for options in (("--smoothing", 0), ())
    )
    assert smoothed < 0.06 < 0.3 < plain


@pytest.mark.parametrize("is_image", [True, False])
def test_smoothing_is_dropped_where_channels_that_slept_would_be_clipped(is_image, lower):
    """Each channel is faint, but for one sample in twenty, in which it is as loud as any."""

    def batch(rows, seed):
        is_awake = np.random.default_rng(seed).random((rows, 64)) < 0.05
        x = gaussian(rows, 64, seed=seed) * np.where(is_awake, 1, 0.01).astype(np.float32)
        return {"x": x[..., None] if is_image else x}

    convolution = make_model("(float[N,64,1] x) => (float[N,8,1] y) { y = Conv(x, w) }", {"w": gaussian(8, 64, 1)})
    model, fresh = convolution if is_image else linear(gaussian(64, 8)), batch(500, 99)
    batches = [batch(2, seed) for seed in range(16)]
    forced, validated = (
        rel(
            run(lower("quantize", model, "--max-error", "none", *more, batches=batches)[1], fresh),
            referee(model, fresh),
        )
        for more in (("--smoothing", 0.65), ())
    )
    assert validated < 0.12 < 0.25 < forced


def test_bias_correction_keeps_the_means(lower):
    model, batch = linear(gaussian(64, 32), b=gaussian(32)), {"x": gaussian(4096, 64, scale=0.1) + 3}
    kept, corrected = (
        np.abs(
            (run(lower("quantize", model, *options, batches=[batch])[1], batch)["y"] - referee(model, batch)["y"]).mean(
                0
            )
        ).max()
        for options in (("--keep-biases",), ())
    )
    assert corrected < kept / 100


def test_calibration_is_cached_by_model_data_and_settings(tmp_path):
    def quantize(*options, scale=1, seed=0):
        source = save_model(linear(gaussian(32, 8, seed=seed)), tmp_path / "model.onnx")
        np.save(tmp_path / "x.npy", gaussian(64, 32, scale=scale))
        arguments = [source, "--precision", "int8", "--data", tmp_path / "x.npy", "-o", tmp_path / "out.onnx", *options]
        said = kiln("quantize", *arguments, env={"KILN_CACHE_DIR": str(tmp_path / "cache")}).stderr
        return "calibration comes from" in said, (tmp_path / "out.onnx").read_bytes()

    was_cached, first = quantize()
    assert not was_cached and quantize() == (True, first)
    next((tmp_path / "cache").glob("*.npz")).write_bytes(b"damaged")
    assert quantize() == (False, first)
    assert not any(cached for cached, _ in (quantize(scale=2), quantize(seed=1), quantize("--smoothing", 0.3)))


def test_int8_options_need_int8(tmp_path):
    source = save_model(detector(), tmp_path / "model.onnx")
    assert (
        "--smoothing"
        in kiln("build", source, "--precision", "fp8", "--smoothing", 1, "-o", tmp_path / "out", status=2).stderr
    )


@pytest.mark.parametrize("depth", [1024, 1027, 6001])
def test_integer_sums_are_exact_where_floats_would_round(depth):
    w = np.full((depth, 3), (-128, 127, 1), np.int8)
    x = np.full((2, depth), 127, np.int8)
    x[1] = -128
    model = make_model(f"(int8[2,{depth}] x) => (int32[2,3] y) {{ y = MatMulInteger(x, w) }}", {"w": w})
    np.testing.assert_array_equal(run(model, {"x": x})["y"], x.astype(int) @ w.astype(int))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 0), (4, 2, 1), (3, 2, 1), (3, 1, 1)])
def test_transposed_convolutions_run_in_8_bits(size, stride, pad, precision, lower):
    model = make_model(
        f"""(float[N,32,12,12] x) => (float[N,8,H,W] y) {{
            [up] u = ConvTranspose<strides=[{stride},{stride}], pads=[{pad},{pad},{pad},{pad}]>(x, w, b)
            r = Relu(u)  y = Conv(r, v) }}""",
        {"w": gaussian(32, 48, size, size) * np.geomspace(0.01, 1, 48, dtype="f4")[:, None, None]}
        | {"b": gaussian(48, scale=0.1), "v": gaussian(8, 48, 1, 1)},
    )
    _, engine = lower("build", model, "--precision", precision)
    kernels = [kernel for kernel in kiln_json("inspect", engine)["kernels"] if kernel["kind"] in ("conv", "matmul")]
    assert (kernels[0]["precision"], "up" in kernels[0]["nodes"]) == (precision, True)
    assert 1e-3 < rel(run(engine, BATCHES[0]), referee(model, BATCHES[0])) < (0.03 if precision == "int8" else 0.08)
    _, path = lower("quantize", model, "--precision", precision)
    assert rel(run(path, BATCHES[0]), referee(onnx.load(path), BATCHES[0])) < 0.01
    assert not broken_rules(path)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("padding", [0, np.nan])
def test_nan_in_padding_that_is_masked_sets_no_scale(padding, precision, lower):
    model = make_model(
        """(float[N,64] sums, float[N,1] counts) => (float[N,64] y) {
            mean = Div(sums, counts)  h = MatMul(mean, w)  t = Tanh(h)  k = MatMul(t, w)
            real = Greater(counts, zero)  y = Where(real, k, zero) }""",
        {"w": gaussian(64, 64, scale=0.1), "zero": floats(0)},
    )
    counts = np.float32(np.arange(64) % 3)[:, None]
    batch = {"sums": np.where(counts > 0, gaussian(64, 64), np.float32(padding)), "counts": counts}
    report, path = lower("build", model, "--precision", precision, batches=[batch])
    assert report["quantized_products"] > 0 and not report["widened"]
    assert 1e-3 < rel(run(path, batch), referee(model, batch)) < 0.08


@pytest.mark.parametrize("command", ["quantize", "build"])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_layers_in_the_branches_that_the_data_takes_are_quantized(command, precision, lower):
    def layers(name, source):
        return f"""{name} () => (float[N,32,12,12] {name}2) {{
            [{name}] {name}1 = Conv({source}, w)  {name}2 = Relu({name}1) }}"""

    model = make_model(
        f"""(float[N,32,12,12] x, bool outer, bool inner) => (float[N,32,12,12] y) {{
            loud = Mul(x, gain)
            z = If<then_branch = {layers("a", "loud")}, else_branch = e () => (float[N,32,12,12] nested) {{
                nested = If<then_branch = {layers("b", "x")}, else_branch = {layers("never", "x")}>(inner) }}>(outer)
            y = Conv(z, w) }}""",
        weights(w=(32, 32, 1, 1)) | {"gain": floats(2)},
    )
    batches = [batch | {"outer": np.array(i < 2), "inner": np.array(True)} for i, batch in enumerate(BATCHES)]
    report, path = lower(command, model, "--precision", precision, batches=batches)
    assert report["left_in_float"]["no calibration sample takes its branch"] == ["never"]
    assert report["product_types"][precision] == (2 if precision == "int8" else 3)
    for batch in (*batches[1:3], batches[2] | {"inner": np.array(False)}):
        assert rel(run(path, batch), referee(model, batch)) < 0.08
    if command == "quantize":
        onnx.checker.check_model(path, full_check=True)
        assert rel(run(path, batches[2]), referee(onnx.load(path), batches[2])) < 0.01


# ---- Other tools' files ----


def classifier():
    """With every operator that ONNX Runtime has a quantized form of."""
    return make_model(
        """(float[N,32,12,12] x) => (float[N,10] y) {
            c = Conv<pads=[1,1,1,1]>(x, w1, b)  a = Relu(c)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
            d = Conv(p, w2)  u = Clip(d, zero, six)  s = Sigmoid(u)  m = Mul(u, s)  r = Add(m, p)
            l = LeakyRelu<alpha=0.2>(r)  j = Concat<axis=1>(l, p)  v = AveragePool<kernel_shape=[2,2]>(j)
            g = GlobalAveragePool(v)  f = Reshape(g, flat)  h = Gemm<transB=1>(f, w3, e)  o = MatMul(h, w4)
            y = Softmax(o) }""",
        weights(w1=(32, 32, 3, 3), w3=(32, 64))
        | {
            "w2": gaussian(32, 32, 1, 1),
            "w4": gaussian(32, 10, scale=0.1),
            "b": gaussian(32, scale=0.2),
            "flat": ints(0, -1),
        }
        | {"e": gaussian(32, scale=0.3), "zero": floats(0)[0], "six": floats(6)[0]},
    )


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def foreign(folder, batches=BATCHES, dynamic=False, **settings):
    if dynamic:
        quantization.quantize_dynamic(classifier(), folder / "foreign.onnx", weight_type=QuantType.QUInt8)
    else:
        quantization.quantize_static(classifier(), folder / "foreign.onnx", Reader(batches), **settings)
    return onnx.load(folder / "foreign.onnx")


UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
FORMS = {
    "int8": ({"per_channel": True}, {"symmetric", "float-bias"}),
    "uint8": (UNSIGNED | {"per_channel": True}, {"symmetric", "float-bias", "no-uint8"}),
    "qoperator": (UNSIGNED | {"quant_format": QuantFormat.QOperator}, {"symmetric", "no-qoperator", "no-uint8"}),
    "dynamic": ({"dynamic": True}, {"no-dynamic"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_foreign_files_run_are_flagged_and_are_repaired(form, tmp_path, lower):
    settings, rules = FORMS[form]
    model = foreign(tmp_path, **settings)
    assert rel(run(model, BATCHES[0]), referee(model, BATCHES[0])) < 0.02
    assert "Fix: " in kiln("inspect", tmp_path / "foreign.onnx", "--tensorrt", status=3).stdout
    assert broken_rules(tmp_path / "foreign.onnx") == rules
    report, path = lower("repair", model)
    onnx.checker.check_model(path, full_check=True)
    assert report["quantized_products"] == 3 and not broken_rules(path)
    assert rel(referee(onnx.load(path), BATCHES[0]), referee(classifier(), BATCHES[0])) < 0.03


@pytest.mark.parametrize("form", FORMS)
def test_foreign_files_are_multiplied_in_int8_with_no_repair(form, tmp_path):
    foreign(tmp_path, **FORMS[form][0])
    for device in ("--target", "sm_90a"), ("--target", "sm_75"), ("--device", "cpu"):
        kernels = kiln_json("inspect", tmp_path / "foreign.onnx", *device)["kernels"]
        products = [kernel for kernel in kernels if kernel["kind"] in ("conv", "matmul")]
        assert {kernel["precision"] for kernel in products} == {"int8"}
        assert not any(kernel["family"].startswith("plain") for kernel in products)


@pytest.mark.parametrize("settings", [{}, {"quant_format": QuantFormat.QOperator}])
def test_exact_repairs_need_no_data(settings, tmp_path, lower):
    model = foreign(
        tmp_path, extra_options={"ActivationSymmetric": True}, op_types_to_quantize=["Conv", "Gemm"], **settings
    )
    report, path = lower("repair", model, batches=None)
    assert broken_rules(tmp_path / "foreign.onnx") and report["tensorrt"] == []
    assert rel(referee(onnx.load(path), BATCHES[0]), referee(model, BATCHES[0])) < 2e-3


def test_uint8_around_128_becomes_int8_and_other_zero_points_are_reported(lower):
    def round_trip(zero):
        return make_model(
            "(float[9] x) => (float[9] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }",
            {"s": floats(0.01)[0], "z": np.uint8(zero)},
        )

    batch = {"x": np.linspace(-2, 2, 9, dtype=np.float32)}
    repaired = onnx.load(lower("repair", round_trip(128), batches=None)[1])
    assert TensorProto.UINT8 not in {tensor.data_type for tensor in repaired.graph.initializer}
    assert rel(referee(repaired, batch), referee(round_trip(128), batch)) == 0
    report, _ = lower("repair", round_trip(7), batches=None, status=3)
    assert {refusal["rule"] for refusal in report["tensorrt"]} == {"symmetric", "no-uint8"}


@pytest.mark.parametrize(("scale", "fault"), [(1, None), (0.05, "clips"), (30, "wastes")])
def test_bad_calibration_is_named_from_the_input_on(scale, fault, tmp_path):
    foreign(tmp_path, [{"x": batch["x"] * scale} for batch in BATCHES])
    files = tmp_path / "foreign.onnx", save_model(classifier(), tmp_path / "float.onnx")
    found = kiln_json("compare", *files, "--data", save_batches(BATCHES, tmp_path / "data"), status=None)["bad_scales"]
    assert [(item["tensor"], item["fault"]) for item in found[:1]] == ([("x", fault)] if fault else [])


@pytest.mark.parametrize("is_noise", [False, True])
def test_noise_as_calibration_data_gets_a_warning(is_noise, tmp_path):
    model = make_model("(float[1,3,32,32] x) => (float[1,8,30,30] y) { y = Conv(x, w) }", weights(w=(8, 3, 3, 3)))
    noise = gaussian(1, 3, 32, 32)
    np.save(tmp_path / "x.npy", noise if is_noise else noise.cumsum(2).cumsum(3))
    source = save_model(model, tmp_path / "model.onnx")
    options = ["--precision", "int8", "--data", tmp_path / "x.npy", "--max-error", "none"]
    said = kiln("quantize", source, *options, "-o", tmp_path / "out").stderr
    assert ("looks like noise" in said) == is_noise


# ---- More forms, and what is said of slow ones ----


@pytest.mark.parametrize(("bits", "has_zero_points", "depth"), [(4, False, 64), (4, True, 80), (8, True, 64)])
def test_weights_of_few_bits_run_as_in_onnx_runtime(bits, has_zero_points, depth):
    random, blocks = np.random.default_rng(0), -(-depth // 32)
    constants = {
        "codes": random.integers(0, 256, (6, blocks, 32 * bits // 8), np.uint8),
        "scales": random.uniform(0.5, 2, 6 * blocks).astype(np.float32),
        "zeros": random.integers(0, 256, (6, -(-blocks * bits // 8)), np.uint8),
    }
    model = make_model(
        f"""(float[3,{depth}] x) => (float[3,6] y) {{ y = com.microsoft.MatMulNBits
            <K={depth}, N=6, bits={bits}, block_size=32>(x, codes, scales {", zeros" * has_zero_points}) }}""",
        constants,
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    kit.assert_matches_referee(model, {"x": gaussian(3, depth)})


def test_layers_that_fit_no_8_bit_kernel_are_named(tmp_path, lower):
    model = make_model(
        """(float[4,32] x) => (float[4,32] y) {
            q = QuantizeLinear(x, steps)  a = DequantizeLinear(q, steps)  w = DequantizeLinear(codes, step)
            y = MatMul(a, w) }""",
        {"steps": np.linspace(0.1, 1, 32, dtype="f4"), "step": floats(0.1), "codes": np.eye(32, dtype=np.int8)},
    )
    path = save_model(model, tmp_path / "uneven.onnx")
    assert "fit no 8-bit kernel" in kiln("inspect", path, "--target", "sm_90a").stderr
    assert "fit no 8-bit kernel" not in kiln("inspect", lower("quantize", detector())[1]).stderr


def test_a_layer_whose_input_has_rare_outliers_is_left_in_float_unless_a_saved_mix_names_it(tmp_path, lower):
    model = make_model(
        """(float[N,32] x) => (float[N,32] y) {
            [first] a = MatMul(x, w)  p = Pow(a, ninth)  [uneven] b = MatMul(p, w)  t = Tanh(b)  y = MatMul(t, w) }""",
        {"w": gaussian(32, 32, scale=0.1), "ninth": floats(9)},
    )
    report, _ = lower("quantize", model, batches=[{"x": gaussian(60000, 32)}])
    assert report["left_in_float"]["its input is too uneven for one scale"] == ["uneven"]
    assert report["quantized_products"] == 1
    recipe = tmp_path / "mix.json"
    recipe.write_text('{"kiln_recipe": 1, "floats": "fp32", "layers": {"first": "int8", "uneven": "int8"}}')
    options = ["--precision", "auto", "--recipe", recipe, "--max-error", "none"]
    assert lower("build", model, *options, batches=[{"x": gaussian(60000, 32)}])[0]["quantized_products"] == 2


@pytest.mark.parametrize(
    "middle",
    [
        "m = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)",
        "m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)",
        'm = Resize<mode="nearest">(r, , twice)',
    ],
)
def test_images_are_quantized_before_they_are_pooled_or_enlarged(middle, lower):
    model = make_model(
        f"""(float[2,32,12,12] x) => (float[2,8,H,W] y) {{
            a = Conv<pads=[1,1,1,1]>(x, w1)  r = Relu(a)  [mover] {middle}  b = Conv(m, w2)  y = Conv(b, w3) }}""",
        weights(w1=(32, 32, 3, 3), w2=(32, 32, 1, 1), w3=(8, 32, 1, 1)) | {"twice": floats(1, 1, 2, 2)},
    )
    _, engine = lower("build", model)
    kernels = kiln_json("inspect", engine)["kernels"]
    moved = [kernel for kernel in kernels if kernel["kind"] == "map" and "mover" in kernel["nodes"]]
    assert {kernel["precision"] for kernel in moved} == {"int8"}
    plain = run(engine, BATCHES[0], "--route", "-quantize-pieces=off -fold-factors=off")
    assert rel(run(engine, BATCHES[0]), plain) < 0.005
