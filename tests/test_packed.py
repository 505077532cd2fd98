"""Quantized weights stay packed on a GPU. The CPU expands and gathers them alike under -keep-packed=everywhere."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import kit
from kit import gaussian, kiln, kiln_json, make_model, referee, run, save_model
from ranges import FAKE_COMPILER, NO_COMPILER
from test_weights import WEIGHTS, nbits_model, nvfp4, tensorrt_model

EVERYWHERE = ("--route", "-keep-packed=everywhere")
DEPTH = 256
INT4, UINT4 = (helper.tensor_dtype_to_np_dtype(kind) for kind in (TensorProto.INT4, TensorProto.UINT4))


def dequantized(name, shape, axis=0, block=32, codes=INT4, has_zero_points=False):
    """The node that makes a weight, and its initializers."""
    random = np.random.default_rng(list(name.encode()))
    lowest, count = {INT4: (-8, 16), UINT4: (0, 16), np.int8: (-128, 256), np.uint8: (0, 256)}[codes]
    blocks = [-(-extent // block) if i == axis else extent for i, extent in enumerate(shape)]
    stored = {
        f"{name}_codes": (lowest + random.integers(count, size=shape)).astype(codes),
        f"{name}_scales": random.uniform(0.1, 0.3, blocks).astype(np.float32) / count,
    }
    if has_zero_points:
        stored[f"{name}_zeros"] = (lowest + count // 2 + random.integers(-2, 2, blocks)).astype(codes)
    return f"{name} = DequantizeLinear<axis={axis}, block_size={block}>({', '.join(stored)})", stored


def model_of(ports, nodes, weights, stored=None):
    text = f"{ports} {{ {'  '.join(node for node, _ in weights)}  {nodes} }}"
    return make_model(text, {k: v for _, own in weights for k, v in own.items()} | (stored or {}), opset=21)


def plan(path, rows, *options, target="sm_90a", port="x"):
    """The bytes of the weights, and the families of the products."""
    shape = f"{port}:{rows}" + (f"x{DEPTH}" if port == "x" else "")
    report = kiln_json("inspect", path, "--target", target, "--shapes", shape, *options)
    return report["memory"]["optimal"]["weights"], [
        each["family"] for each in report["kernels"] if each["kind"] == "matmul"
    ]


def converted(model, folder, precision="fp16"):
    source, engine = save_model(model, folder / "model.onnx"), folder / f"{precision}.kiln"
    kiln("build", source, "--precision", precision, "--max-error", "none", "--device", "cpu", "-o", engine)
    return engine


def layer(**how):
    return model_of("(float[N,256] x) => (float[N,512] y)", "y = MatMul(x, w)", [dequantized("w", (DEPTH, 512), **how)])


@pytest.mark.parametrize(
    ("how", "bits"),
    [
        ({}, 4.5),
        ({"codes": UINT4, "block": 128, "has_zero_points": True}, 4.25),
        ({"codes": np.int8, "block": 256}, 8.1),
    ],
)
def test_a_gpu_holds_only_the_codes_and_their_scales(tmp_path, how, bits):
    engine, count = converted(layer(**how), tmp_path), DEPTH * 512
    assert plan(engine, 1, "--route", "-keep-packed=off")[0] == 2 * count
    for rows, target in [(1, "sm_75"), (16, "sm_86"), (100, "sm_90a"), (4096, "sm_90a"), (3, "sm_120")]:
        weights, [family] = plan(engine, rows, target=target)
        assert weights <= count * bits / 8 + 4 * 512 + 4096  # with a factor for each column, and an expansion's tables
        assert (family == "packed") == (rows < 4096)
    assert plan(tmp_path / "model.onnx", 1)[0] < count * (bits + 0.8) / 8
    x = {"x": gaussian(5, DEPTH)}
    assert kit.rel(run(engine, x, *EVERYWHERE)["y"], referee(layer(**how), x)["y"]) < 1e-3
    kit.assert_matches_referee(layer(**how), x, *EVERYWHERE)


@kit.unsanitized
def test_every_shape_of_a_range_runs_on_a_gpu_too_small_for_the_expanded_weights(tmp_path):
    """On the driver's stand-in, with no compiler. The weights take 2.4 MB packed, and 8.4 MB in FP16."""
    count, size = 16, 512
    model = model_of(
        f"(float[N,{size}] x0) => (float[N,{size}] x{count})",
        "  ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(count)),
        [dequantized(f"w{i}", (size, size)) for i in range(count)],
    )
    source, engine = save_model(model, tmp_path / "model.onnx"), tmp_path / "model.kiln"
    data = kit.save_batches(
        [{"x0": gaussian(rows, size)} for rows in (1, 9, 17, 40, 192, 193, 200, 2)], tmp_path / "data"
    )
    shapes = ["--min-shapes", f"x0:1x{size}", "--max-shapes", f"x0:200x{size}"]
    options = ["--precision", "fp16", "--max-error", "none", "--target", "sm_90a", *shapes]
    kiln("build", source, *options, "-o", engine, env=FAKE_COMPILER)
    command = ["run", engine, "--device", "cuda", "--data", data, "-o", tmp_path / "out"]
    small_gpu = NO_COMPILER | {"FAKE_CUDA_BYTES": str(7 << 20)}
    assert "memory" in kit.refusal(*command, "--route", "-keep-packed=off", env=small_gpu | FAKE_COMPILER)
    kiln(*command, "--no-compile", env=small_gpu)


def test_scales_too_small_for_fp16_lose_nothing(tmp_path):
    node, stored = dequantized("w", (DEPTH, 512), codes=np.int8)
    stored["w_scales"] *= 1e-4
    model = model_of("(float[N,256] x) => (float[N,512] y)", "y = MatMul(x, w)", [(node, stored)])
    engine, x = converted(model, tmp_path, "fp16"), {"x": gaussian(5, DEPTH, scale=1000)}
    assert kit.rel(run(engine, x, *EVERYWHERE)["y"], referee(model, x)["y"]) < 1e-3


@pytest.mark.parametrize(
    ("value_format", "families"), [({}, 1), ({"has_zero_points": True}, 1), ({"codes": np.int8}, 2)]
)
def test_q_k_and_v_are_merged_if_they_can_stay_packed(tmp_path, value_format, families):
    model = model_of(
        "(float[N,256] x) => (float[N,72] y)",
        "q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  t = Transpose(k)  s = MatMul(q, t)  y = MatMul(s, v)",
        [
            dequantized("wq", (DEPTH, 100)),
            dequantized("wk", (DEPTH, 100)),
            dequantized("wv", (DEPTH, 72), **value_format),
        ],
    )
    weights, found = plan(converted(model, tmp_path), 4)
    assert found.count("packed") == families
    assert weights < DEPTH * 272
    kit.assert_matches_referee(model, {"x": gaussian(4, DEPTH)}, *EVERYWHERE)


def test_embeddings_and_their_tied_head_share_one_packed_table(tmp_path):
    model = model_of(
        "(int64[N] ids) => (float[N,500] y)",
        "e = Gather(table, ids)  h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t)",
        [dequantized("table", (500, DEPTH), axis=1, codes=UINT4, has_zero_points=True)],
    )
    engine, ids = converted(model, tmp_path), {"ids": kit.ints(0, 499, -1, 17, 24)}
    weights, families = plan(engine, 5, port="ids")
    assert families == ["packed"]
    assert weights < 0.75 * 500 * DEPTH
    kit.assert_matches_referee(model, ids, *EVERYWHERE)
    assert kit.rel(run(engine, ids, *EVERYWHERE)["y"], referee(model, ids)["y"]) < 1e-3


@pytest.mark.parametrize("codes", [INT4, UINT4])
def test_onnx_runtimes_quantized_embeddings_take_four_bits(tmp_path, codes):
    _, stored = dequantized("table", (500, DEPTH), axis=1, codes=codes, has_zero_points=codes == UINT4)
    names = list(stored)
    model = make_model(
        f"""(int64[N] ids) => (float[N,256] y) {{
            y = com.microsoft.GatherBlockQuantized<block_size=32>({names[0]}, ids, {", ".join(names[1:])}) }}""",
        stored,
        opset=21,
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert plan(save_model(model, tmp_path / "model.onnx"), 5, port="ids")[0] < 0.75 * 500 * DEPTH
    kit.assert_matches_referee(model, {"ids": kit.ints(0, 499, -1, 17, 24)}, *EVERYWHERE)


def test_a_norm_before_and_a_gate_after_leave_the_weights_packed(tmp_path):
    model = model_of(
        "(float[N,256] x) => (float[N,256] y)",
        """n = LayerNormalization(x, gain, shift)  g = MatMul(n, gate)  u = MatMul(n, up)  s = Sigmoid(g)
        a = Mul(g, s)  h = Mul(a, u)  d = MatMul(h, down)  r = Add(x, d)
        m = LayerNormalization(r, gain, shift)  y = MatMul(m, last)""",
        [dequantized(name, (DEPTH, DEPTH)) for name in ("gate", "up", "down", "last")],
        {"gain": 1 + gaussian(DEPTH, scale=0.1), "shift": gaussian(DEPTH, scale=0.1)},
    )
    engine = converted(model, tmp_path)
    for rows in (1, 64, 8192):
        assert plan(engine, rows)[0] < 0.65 * 4 * DEPTH * DEPTH
    assert plan(engine, 1)[1] == ["packed"] * 3


def test_other_spellings_and_stacks_of_weights(tmp_path):
    """Blocks as an axis of their own, as PyTorch's quantizers export them; and a matrix for each of several experts."""
    _, stored = dequantized("w", (300, 8, 32), axis=2, codes=np.int8)
    spelled = make_model(
        """(float[N,256] x) => (float[N,300] y) {
            c = Cast<to=1>(w_codes)  s = Mul(w_scales, c)  w = Reshape(s, matrix)  y = Gemm<transB=1>(x, w) }""",
        stored | {"matrix": kit.ints(300, DEPTH)},
    )
    experts = model_of(
        "(float[N,256] x) => (float[3,N,100] y)", "y = MatMul(x, w)", [dequantized("w", (3, DEPTH, 100), axis=1)]
    )
    for model in (spelled, experts):
        x = {"x": gaussian(3, DEPTH)}
        kit.assert_matches_referee(model, x, *EVERYWHERE)
        engine = converted(model, tmp_path)
        assert plan(engine, 3)[0] < 1.2 * 300 * DEPTH
        assert kit.rel(run(engine, x, *EVERYWHERE)["y"], referee(model, x)["y"]) < 1e-3


def test_other_tools_four_bit_files_take_four_bits(tmp_path):
    codes, scales, weights = nvfp4(WEIGHTS["w1"].T, np.float32(2e-4))
    fp4 = tensorrt_model(
        "a = Identity(x)  u = DequantizeLinear(scales, own)  w = DequantizeLinear<axis=-1, block_size=16>(codes, u)",
        {"codes": codes, "scales": scales, "own": np.float32(2e-4)},
    )
    x = {"x": gaussian(2, 128)}
    for model, expected in [(fp4, x["x"] @ weights.T), (nbits_model(), referee(nbits_model(), x)["y"])]:
        engine = converted(model, tmp_path)
        report = kiln_json("inspect", engine, "--target", "sm_90a", "--shapes", "x:2x128")
        assert "packed" in [each["family"] for each in report["kernels"]]
        assert max(report["memory"]["optimal"]["weights"], engine.stat().st_size) < 0.75 * codes.size
        assert kit.rel(run(engine, x, *EVERYWHERE)["y"], expected) < 1e-3
