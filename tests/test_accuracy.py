"""Lowering precision, and the check that judges it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from kit import (
    element_types,
    floats,
    gaussian,
    ints,
    kiln,
    kiln_json,
    make_model,
    referee,
    rel,
    run,
    save_batches,
    save_model,
)


@pytest.fixture
def files(tmp_path):
    """Saves models and batches, and gives their paths, the data's last."""

    def save(*models, batches):
        paths = [save_model(model, tmp_path / f"{number}.onnx") for number, model in enumerate(models)]
        return *paths, save_batches(batches, tmp_path / "data")

    return save


def scaled(factors, offset=0.0):
    return make_model(
        "(float[N,4,5] x) => (float[N,4,5] y) { m = Mul(x, f)  y = Add(m, o) }",
        {"f": floats(*factors)[:, None], "o": floats(offset)},
    )


def test_metrics_are_as_defined(files):
    batches = [{"x": gaussian(n, 4, 5)} for n in (2, 3)]
    candidate, reference, data = files(scaled([1, 1, 1, -0.5]), scaled([1, 1, 1, 1]), batches=batches)
    [measured] = kiln_json("compare", candidate, reference, "--data", data, "--max-error", "none")["check"]["outputs"]
    a, r = (
        np.concatenate([referee(model, batch)["y"] for batch in batches]).astype(float)
        for model in (candidate, reference)
    )
    expected = {
        "rel": rel(a, r),
        "l0": np.mean(abs(a - r) > 1e-5 + 1e-5 * abs(r)),
        "l1": np.mean(abs(a - r)),
        "l2": np.mean((a - r) ** 2),
        "linf": abs(a - r).max(),
        "cos": 1 - (a * r).sum() / np.linalg.norm(a) / np.linalg.norm(r),
        "top1": np.mean(a.argmax(-1) != r.argmax(-1)),
    }
    assert {metric: measured[metric] for metric in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("candidate", "reason"), [(scaled([1, 1, 0.1, 1]), "channel 2"), (scaled([1, 1, 1, 1], np.nan), "not finite")]
)
def test_collapse_and_nan_fail_under_any_limit_but_none(candidate, reason, files):
    candidate, reference, data = files(candidate, scaled([1, 1, 1, 1]), batches=[{"x": gaussian(2, 4, 5)}])
    assert reason in kiln("compare", candidate, reference, "--data", data, "--max-error", "top1=1", status=3).stderr
    kiln("compare", candidate, reference, "--data", data, "--max-error", "none")


def test_each_part_of_an_output_is_judged(files):
    def detector(gain):
        return make_model(
            """(float[1,4,6] x) => (float[1,6,8] y) { boxes = Mul(x, size)  s = Sigmoid(x)  scores = Mul(s, gain)
                both = Concat<axis=1>(boxes, scores)  y = Transpose<perm=[0,2,1]>(both) }""",
            {"size": floats(640), "gain": floats(gain)},
        )

    candidate, reference, data = files(detector(0.6), detector(1), batches=[{"x": gaussian(1, 4, 6)}])
    [output] = kiln_json("compare", candidate, reference, "--data", data, "--max-error", "rel=0.25", status=3)["check"][
        "outputs"
    ]
    assert (output["worst_part"], output["rel"]) == ("scores", pytest.approx(0.4))
    assert output["cos"] < 1e-6


def test_what_enters_a_choice_is_judged(files, tmp_path):
    model = make_model(
        "(float[8,64] x) => (int64[8,20] i) { s = MatMul(x, w)  v, i = TopK(s, k) }",
        {"w": gaussian(64, 4000), "k": ints(20)},
    )
    model, data = files(model, batches=[{"x": gaussian(8, 64)}])
    report = kiln_json("build", model, "--precision", "fp8", "--data", data, "-o", tmp_path / "top.kiln")
    indices, scores = report["check"]["outputs"]
    assert indices["rel"] > 0.25 > scores["rel"] > 0.01
    assert 0.8 < indices["agreement"] < 1


def test_saved_outputs_can_be_the_reference(files, tmp_path):
    close, exact, data = files(scaled([1, 1, 1, 1.01]), scaled([1, 1, 1, 1]), batches=[{"x": gaussian(2, 4, 5)}])
    kiln("run", exact, "--data", data, "-o", tmp_path / "saved")
    assert kiln_json("compare", exact, tmp_path / "saved", "--data", data)["check"]["outputs"][0]["rel"] == 0
    kiln("compare", close, tmp_path / "saved", "--data", data, "--max-error", "y:linf=0.001", status=3)


def two_branches():
    """Nearly all of the result, and so of its error, comes through `loud`."""
    weights = {"a": gaussian(64, 64, scale=0.1), "b": gaussian(64, 64, scale=0.001, seed=1)}
    return make_model(
        "(float[N,64] x) => (float[N,64] y) { loud = MatMul(x, a)  quiet = MatMul(x, b)  y = Add(loud, quiet) }",
        weights,
    )


def test_the_costliest_layer_is_widened(files, tmp_path):
    model, data = files(two_branches(), batches=[{"x": gaussian(32, 64)}])
    report = kiln_json(
        "quantize", model, "--precision", "fp8", "--data", data, "--max-error", "rel=0.01", "-o", tmp_path / "q.onnx"
    )
    assert (report["widened"], report["quantized_products"]) == (["loud"], 1)
    fresh = {"x": gaussian(32, 64, seed=5)}
    assert rel(referee(tmp_path / "q.onnx", fresh)["y"], referee(model, fresh)["y"]) < 0.01


def test_a_missed_limit_leaves_the_output_alone(files, tmp_path):
    model, data = files(two_branches(), batches=[{"x": gaussian(32, 64)}])
    (output := tmp_path / "model.kiln").write_text("earlier")
    assert not kiln_json(
        "build", model, "--precision", "fp8", "--data", data, "--max-error", "rel=1e-6", "-o", output, status=3
    )["check"]["passed"]
    np.save(tmp_path / "larger.npy", gaussian(32, 64, scale=30))
    kiln(
        "build",
        model,
        "--precision",
        "fp8",
        "--data",
        data,
        "--validate",
        tmp_path / "larger.npy",
        "-o",
        output,
        status=3,
    )
    assert output.read_text() == "earlier"
    assert not list(tmp_path.glob("*.partial"))


def test_invented_inputs_fail_only_the_users_own_limits(tmp_path):
    model = make_model(
        "(float[4,64] x) => (float[4,64] y) { m = Mul(x, w)  y = MatMul(m, v) }",
        {"w": floats(6), "v": gaussian(64, 64)},
    )
    command = [
        "build",
        save_model(model, tmp_path / "model.onnx"),
        "--precision",
        "fp16",
        "-o",
        tmp_path / "model.kiln",
    ]
    assert "unverified" in kiln(*command).stderr
    assert kiln_json(*command)["check"]["verified"] is False
    kiln(*command, "--max-error", "rel=1e-9", status=3)


@pytest.mark.parametrize(("size", "epsilon"), [(150, 1e-5), (2e-5, 1e-12)])
def test_norms_are_summed_in_fp32(size, epsilon, files, tmp_path):
    model = make_model(
        """(float[8,256] x) => (float[8,64] y) {
            q = Pow(x, two)  v = ReduceMean<axes=[-1]>(q)  e = Add(v, epsilon)  s = Sqrt(e)  n = Div(x, s)
            y = MatMul(n, w) }""",
        {"two": floats(2), "epsilon": floats(epsilon), "w": gaussian(256, 64, scale=0.06)},
    )
    model, data = files(model, batches=[batch := {"x": gaussian(8, 256, scale=size)}])
    assert (
        kiln_json(
            "build", model, "--precision", "fp16", "--data", data, "--route", "-fuse=off", "-o", tmp_path / "half.kiln"
        )["widened"]
        == []
    )
    assert 1e-5 < rel(run(tmp_path / "half.kiln", batch)["y"], referee(model, batch)["y"]) < 0.005


@pytest.mark.parametrize(("rest", "number"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)])
def test_the_rest_is_typed_and_the_file_is_valid(rest, number, files, tmp_path):
    model = make_model(
        """(float[4,64] x, int64[4,1] mask, bool first) => (float[4,64] h, float[4,64] y, float[4,1] kept) {
            kept = Cast<to=1>(mask)  m = Mul(x, kept)  h = MatMul(m, w)  c = Clip<min=-1.0>(h)
            y = If<then_branch = a () => (float[4,64] p) { p = MatMul(c, w) },
                   else_branch = b () => (float[4,64] q) { q = Identity(c) }>(first) }""",
        {"w": gaussian(64, 64, scale=0.1)},
        opset=10,
    )
    model, data = files(
        model,
        batches=[
            {"x": gaussian(4, 64), "mask": ints(1, 1, 0, 1)[:, None], "first": np.array(flag)} for flag in (True, False)
        ],
    )
    kiln("quantize", model, "--precision", "fp8", "--rest", rest, "--data", data, "-o", tmp_path / "q.onnx")
    onnx.checker.check_model(written := onnx.load(tmp_path / "q.onnx"), full_check=True)
    types = element_types(written)
    assert [types[name] for name in ("m", "c", "x", "h", "y", "kept")] == [number] * 2 + [TensorProto.FLOAT] * 4
    assert written.opset_import[0].version == 19


def test_tensorrts_fp8_operators_are_read():
    model = make_model(
        "(float[5] x) => (float[5] y) { q = trt.TRT_FP8QuantizeLinear(x, s)  y = trt.TRT_FP8DequantizeLinear(q, s) }",
        {"s": np.float32(0.5)},
    )
    model.opset_import.add(domain="trt", version=1)
    np.testing.assert_array_equal(run(model, {"x": floats(0, 1.06, -1.07, 100, 1000)})["y"], [0, 1, -1.125, 96, 224])


def test_calibration_takes_the_largest_of_all_batches(files, tmp_path):
    batches = [{"x": gaussian(n, 64, scale=scale)} for n, scale in ((2, 1), (5, 3), (1, 2))]
    model, data = files(two_branches(), batches=batches)
    kiln("quantize", model, "--precision", "fp8", "--data", data, "--hold-out", 0, "-o", tmp_path / "q.onnx")
    scales = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(tmp_path / "q.onnx").graph.initializer
    }
    assert scales["x/scale"] == pytest.approx(abs(batches[1]["x"]).max() / 448)
    assert scales["a/scale"] == pytest.approx(abs(scales["a"]).max(0) / 448)
