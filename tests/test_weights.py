"""Quantizing weights alone, in blocks."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import kiln as package
import kit
from kit import gaussian, kiln, kiln_json, make_model, referee, refusal, run, save_batches, save_model

DEPTH = 128


def batch(seed):
    """As in a trained network, the inputs vary together, and a few are far stronger than the rest."""
    mixed = gaussian(48, 24, seed=seed) @ gaussian(24, DEPTH, scale=0.2) + gaussian(48, DEPTH, scale=0.2, seed=seed)
    return {"x": mixed * np.where(np.arange(DEPTH) % 29 == 0, 5, 1).astype(np.float32)}


BATCHES, UNSEEN = [batch(seed) for seed in range(8)], batch(100)
WEIGHTS = {"w1": gaussian(DEPTH, 256, scale=0.1), "w2": gaussian(72, 256, scale=0.1), "b": gaussian(72)}


def network(weights=WEIGHTS):
    return make_model(
        """(float[N,128] x) => (float[N,72] y) {
            [up] h = MatMul(x, w1)  a = Relu(h)  [lm_head] y = Gemm<transB=1>(a, w2, b) }""",
        weights,
    )


@pytest.fixture
def lower(tmp_path):
    """Runs quantize, build or repair, and gives the report and the output's path."""

    def call(command, model, *options, batches=BATCHES, status=0):
        call.count += 1
        data = ["--data", save_batches(batches, tmp_path / f"data{call.count}")] if batches else []
        source, output = save_model(model, tmp_path / "model.onnx"), tmp_path / f"out{call.count}"
        return kiln_json(command, source, *data, *options, "-o", output, status=status), output

    call.count = 0
    return call


def dequantizers(path):
    """The codes, the scales and the attributes of each."""
    graph = onnx.load(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    return [
        (stored[node.input[0]], numpy_helper.to_array(stored[node.input[1]]), {a.name: a.i for a in node.attribute})
        for node in graph.node
        if node.op_type == "DequantizeLinear"
    ]


def error_of(path, model=None, inputs=UNSEEN):
    return kit.rel(referee(path, inputs)["y"], referee(model or network(), inputs)["y"])


@pytest.mark.parametrize(
    ("kind", "codes", "most"), [("int4", TensorProto.INT4, 0.07), ("int8", TensorProto.INT8, 0.005)]
)
def test_the_file_is_standard_and_judged_on_held_out_data(lower, kind, codes, most):
    report, path = lower("quantize", network(), "--weights", kind)
    onnx.checker.check_model(path, full_check=True)
    assert [(each.data_type, scales.shape, how) for each, scales, how in dequantizers(path)] == [
        (codes, (4, 256), {"axis": 0, "block_size": 32}),
        (codes, (72, 8), {"axis": 1, "block_size": 32}),
    ]
    assert report["weights"] == {"type": kind, "layers": 2}
    assert report["check"]["passed"]
    assert report["check"]["independent"]
    assert error_of(path) < most
    kit.assert_matches_referee(path, UNSEEN)
    assert kit.rel(referee(path, UNSEEN, optimize=True)["y"], referee(path, UNSEEN)["y"]) < 0.03


def test_data_beats_plain_rounding_and_is_needed_unless_a_limit_is_stated(lower, tmp_path):
    _, fitted = lower("quantize", network(), "--weights", "int4")
    report, plain = lower("quantize", network(), "--weights", "int4", "--max-error", "none", batches=None)
    assert error_of(fitted) < 0.5 * error_of(plain)
    assert fitted.stat().st_size == plain.stat().st_size
    assert not report["check"]["passed"]
    codes, scales, _ = dequantizers(plain)[0]
    np.testing.assert_allclose(scales, np.abs(WEIGHTS["w1"]).reshape(4, 32, 256).max(1) / 7, rtol=1e-6)
    assert (numpy_helper.to_array(codes).astype(int) == np.rint(WEIGHTS["w1"] / scales.repeat(32, 0))).all()
    assert "needs --data" in refusal(
        "build", tmp_path / "model.onnx", "--weights", "int4", "-o", tmp_path / "e", status=2
    )


def test_an_engine_stays_packed_and_can_be_refitted(lower, tmp_path):
    report, engine = lower("build", network(), "--weights", "int4", "--device", "cpu")
    assert report["precision"] == "fp16"
    assert engine.stat().st_size < 0.22 * (tmp_path / "model.onnx").stat().st_size
    other = save_model(network(WEIGHTS | {"w1": gaussian(DEPTH, 256, scale=0.1, seed=1)}), tmp_path / "other.onnx")
    refitted = tmp_path / "refitted.kiln"
    kiln("refit", engine, "--from", other, "--data", tmp_path / "data1", "--device", "cpu", "-o", refitted)
    for path, model in [(engine, network()), (refitted, other)]:
        assert 0.01 < kit.rel(run(path, UNSEEN)["y"], referee(model, UNSEEN)["y"]) < 0.07


def test_a_model_in_sixteen_bits_stays_so(lower):
    _, half = lower("autocast", network())
    _, path = lower("quantize", onnx.load(half), "--weights", "int4")
    assert {scales.dtype for _, scales, _ in dequantizers(path)} == {np.dtype(np.float16)}
    assert error_of(path) < 0.07


def test_the_check_widens_what_costs_most_and_refuses_what_cannot_pass(lower):
    alone = [lower("quantize", network(), "--weights", "int4", "--nodes-to-exclude", name)[0] for name in ("up", "lm")]
    both, _ = lower("quantize", network(), "--weights", "int4")
    least, all_of_it = min(each["check"]["outputs"][0]["rel"] for each in alone), both["check"]["outputs"][0]["rel"]
    report, path = lower("quantize", network(), "--weights", "int4", "--max-error", f"rel={(least + all_of_it) / 2}")
    assert len(report["widened"]) == len(dequantizers(path)) == 1
    _, path = lower("quantize", network(), "--weights", "int4", "--max-error", "rel=0.001", status=3)
    assert not path.exists()


def test_compare_holds_four_bits_to_their_own_limits(lower, tmp_path):
    _, path = lower("quantize", network(), "--weights", "int4")
    source, data = tmp_path / "model.onnx", ["--data", tmp_path / "data1"]
    assert kiln_json("compare", path, source, *data) == kiln_json("compare", path, source, *data, "--max-error", "int4")
    ruined = save_model(network(WEIGHTS | {"w1": WEIGHTS["w1"] + gaussian(DEPTH, 256, scale=0.06, seed=2)}), source)
    kiln("compare", path, ruined, *data, status=3)


def test_shared_odd_and_idle_weights(lower):
    """A short last block, a weight with two readers, blocks of zeros, and a branch that no sample takes."""
    model = make_model(
        """(float[N,45] x) => (float[N,45] y) {
            a = MatMul(x, w)  t = Tanh(a)  h = MatMul(t, w)  m = ReduceMax<keepdims=0>(x)  c = Greater(m, limit)
            y = If(c) <then_branch = rare () => (float[N,45] p) { p = MatMul(h, u) },
                       else_branch = usual () => (float[N,45] q) { q = MatMul(h, v) }> }""",
        {name: gaussian(45, 45, scale=0.15, seed=seed) * (np.arange(45) > 2) for seed, name in enumerate("wuv")}
        | {"limit": np.float32(50)},
    )
    batches = [{"x": gaussian(32, 45, seed=seed)} for seed in range(4)]
    report, path = lower("quantize", model, "--weights", "int8", batches=batches)
    assert report["weights"]["layers"] == 4
    assert sum(each.data_type == TensorProto.INT8 for each in onnx.load(path).graph.initializer) == 3
    for x in (gaussian(8, 45, seed=9), np.pad(gaussian(8, 44), [(0, 0), (0, 1)], constant_values=51)):
        assert error_of(path, model, {"x": x}) < 0.03


def test_a_head_that_is_tied_to_the_embeddings_is_not_stored_twice(lower):
    model = make_model(
        """(int64[N] ids) => (float[N,400] y) {
            e = Gather(table, ids)  h = MatMul(e, w)  t = Transpose(table)  [head] y = MatMul(h, t) }""",
        {"table": gaussian(400, 64), "w": gaussian(64, 64, scale=0.01)},
    )
    batches = [{"ids": np.arange(64) + 64 * number} for number in range(4)]
    report, path = lower("quantize", model, "--weights", "int4", batches=batches)
    assert list(report["left_in_float"].values()) == [["head"]]
    assert path.stat().st_size < model.ByteSize()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--weights int4 --precision int8", "one float type"),
        ("--weights int4 --precision auto", "one float type"),
        ("--weights int4 --recover", "without --recover"),
        ("--weights int8 --recipe INT8_DEFAULT_CFG", "weights alone"),
        ("--weights int8 --recipe INT4_AWQ_CFG", "num_bits must be"),
        ("--weights int4 --op-types-to-exclude MatMul,Gemm", "finds no linear layer"),
    ],
)
def test_what_cannot_go_with_it_is_refused(tmp_path, options, words):
    source = save_model(network(), tmp_path / "model.onnx")
    assert words in refusal("build", source, *options.split(), "--max-error", "none", "-o", tmp_path / "e", status=2)


def test_modelopts_recipes_choose_the_layers_the_blocks_and_the_method(lower, tmp_path):
    _, awq = lower("quantize", network(), "--recipe", "INT4_AWQ_CFG")
    _, plain = lower("quantize", network(), "--recipe", "INT4_BLOCKWISE_WEIGHT_ONLY_CFG")
    for path in (awq, plain):
        assert [how for _, _, how in dequantizers(path)] == [{"axis": 0, "block_size": 128}]
    assert error_of(awq) < 0.5 * error_of(plain)
    _, path = lower("quantize", network(), "--weights", "int8", "--recipe", "INT8_WEIGHT_ONLY_CFG")
    assert [(scales.shape, how) for _, scales, how in dequantizers(path)] == [((256,), {"axis": 1})]
    assert error_of(path) < 0.01

    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "imports: {format: configs/numerics/int4_per_block}\nalgorithm: {method: awq_clip}\n"
        "quant_cfg:\n- {quantizer_name: 'up.weight_quantizer', cfg: {$import: format, block_sizes: {-1: 64}}}\n"
    )
    _, path = lower("quantize", network(), "--recipe", recipe)
    assert [how for _, _, how in dequantizers(path)] == [{"axis": 0, "block_size": 64}]


def test_python_gives_the_commands_file(lower, tmp_path):
    source, output = tmp_path / "model.onnx", tmp_path / "python.onnx"
    _, path = lower("quantize", network(), "--weights", "int4", "--device", "cpu")
    for config, options in [(None, {"weights": "int4"}), (package.QuantizeConfig(weights="int4"), {})]:
        package.quantize(source, output, config, data=BATCHES, device="cpu", **options)
        assert output.read_bytes() == path.read_bytes()
    recipe = package.load_recipe("INT4_AWQ_CFG")
    assert len(dequantizers(package.quantize(source, output, recipe=recipe, data=BATCHES))) == 1


# ---- Files from other tools ----


def nbits_model():
    """As ONNX Runtime's quantizer writes it, with scales of both signs."""
    blocks = WEIGHTS["w1"].T.reshape(256, 4, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2) / -8
    codes = np.clip(np.rint(blocks / scales) + 8, 0, 15).astype(np.uint8)
    model = make_model(
        """(float[N,128] x) => (float[N,256] y) {
            y = com.microsoft.MatMulNBits<K=128, N=256, bits=4, block_size=32>(x, codes, scales) }""",
        {"codes": codes[..., 0::2] | codes[..., 1::2] << 4, "scales": scales.ravel()},
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def test_repair_keeps_four_bits_packed(lower):
    model = nbits_model()
    report, mended = lower("repair", model)
    assert not report["tensorrt"]
    assert mended.stat().st_size < 1.15 * model.ByteSize()
    assert error_of(mended, model) < 0.04
    _, again = lower("repair", onnx.load(mended))
    assert error_of(again, mended) == 0
    _, engine = lower("build", model, "--device", "cpu")
    assert engine.stat().st_size < 1.3 * model.ByteSize()


FP4, E4M3, E8M0 = (
    helper.tensor_dtype_to_np_dtype(kind)
    for kind in (TensorProto.FLOAT4E2M1, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E8M0)
)


def in_blocks(x, size):
    blocks = x.reshape(len(x), -1, size)
    return blocks, np.abs(blocks).max(2, keepdims=True)


def nvfp4(x, overall):
    """Codes, scales, and what they stand for."""
    blocks, largest = in_blocks(x, 16)
    scales = np.minimum(largest / 6 / overall, 448).astype(E4M3)
    steps = scales.astype(np.float32) * overall
    codes = np.clip(blocks / np.where(steps > 0, steps, 1), -6, 6).astype(FP4)
    return codes.reshape(x.shape), scales[..., 0], (codes.astype(np.float32) * steps).reshape(x.shape)


def mxfp8(x):
    blocks, largest = in_blocks(x, 32)
    exponents = np.ceil(np.log2(np.maximum(largest / 448, 2.0**-127), dtype=np.float64))
    codes = (blocks / 2**exponents).astype(np.float32).astype(E4M3)
    values = (codes.astype(np.float32) * 2**exponents).astype(np.float32)
    return codes.reshape(x.shape), (exponents[..., 0] + 127).astype(np.uint8), values.reshape(x.shape)


def tensorrt_model(nodes, stored, opset=23):
    model = make_model(f"(float[N,128] x) => (float[N,256] y) {{ {nodes}  y = Gemm<transB=1>(a, w) }}", opset=opset)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in stored.items())
    model.opset_import.append(helper.make_opsetid("trt", 1))
    return model


def assert_runs_as(lower, model, activations, weights):
    x = UNSEEN["x"].copy()
    x[0, :32], x[1, 0] = 0, 56  # a block of zeros, and one whose scale is exactly a power of two
    _, engine = lower("build", model, "--device", "cpu", batches=None)
    for each in (model, engine):
        assert kit.rel(run(each, {"x": x})["y"], activations(x) @ weights.T) < 1e-5


def test_nvfp4_runs_as_modelopt_exports_it(lower):
    codes, scales, weights = nvfp4(WEIGHTS["w1"].T, np.float32(2e-4))
    model = tensorrt_model(
        """q, s = trt.TRT_FP4DynamicQuantize<axis=-1, block_size=16, scale_type=17>(x, overall)
        t = DequantizeLinear(s, overall)  a = DequantizeLinear<axis=-1, block_size=16>(q, t)
        u = DequantizeLinear(scales, own)  w = DequantizeLinear<axis=-1, block_size=16>(codes, u)""",
        {"codes": codes, "scales": scales, "own": np.float32(2e-4), "overall": np.float32(0.01)},
    )
    model.graph.input.append(helper.make_tensor_value_info("codes", TensorProto.FLOAT4E2M1, codes.shape))
    model.graph.value_info.append(helper.make_tensor_value_info("q", TensorProto.FLOAT4E2M1, None))
    assert_runs_as(lower, model, lambda x: nvfp4(x, np.float32(0.01))[2], weights)


def test_mxfp8_runs_in_modelopts_form_and_the_standard_one(lower):
    codes, exponents, weights = mxfp8(WEIGHTS["w1"].T)
    dequantize = "trt.TRT_MXFP8DequantizeLinear<axis=-1, block_size=32, output_dtype=1>"
    model = tensorrt_model(
        f"""q, s = trt.TRT_MXFP8DynamicQuantize<axis=-1, block_size=32, output_dtype=17>(x)
        a = {dequantize}(q, s)  w = {dequantize}(codes, scales)""",
        {"codes": codes, "scales": exponents},
        opset=20,
    )
    assert_runs_as(lower, model, lambda x: mxfp8(x)[2], weights)
    nodes = "a = Identity(x)  w = DequantizeLinear<axis=1, block_size=32, output_dtype=1>(codes, scales)"
    model = tensorrt_model(nodes, {"codes": codes, "scales": exponents.view(E8M0)}, opset=24)
    assert_runs_as(lower, model, lambda x: x, weights)


def test_fp4_is_refused_where_a_wider_type_would_change_the_result(tmp_path):
    model = tensorrt_model(
        "q = QuantizeLinear(x, one, zero)  a = DequantizeLinear(q, one)",
        {"one": np.float32(1), "zero": np.zeros((), FP4), "w": WEIGHTS["w1"].T},
    )
    assert "only DequantizeLinear and Cast" in refusal("inspect", save_model(model, tmp_path / "model.onnx"))
