"""The default limits: what they must stop, and what they must let pass."""

import json

import numpy as np
import pytest

from kit import floats, gaussian, ints, kiln, kiln_json, layer, make_model, referee, run, save_batches, save_model


@pytest.fixture
def compare(tmp_path):
    """The check of one model against another, under the limits of 8 bits unless others are given."""
    calls = []

    def check(candidate, reference, batches, *limits, status):
        (folder := tmp_path / str(len(calls))).mkdir()
        calls.append(folder)
        models = [save_model(model, folder / f"{i}.onnx") for i, model in enumerate((candidate, reference))]
        options = [word for limit in limits or ["int8"] for word in ("--max-error", limit)]
        data = save_batches(batches, folder / "data")
        return kiln_json("compare", *models, "--data", data, *options, status=status)["check"]

    return check


def noisy(shape, then="y = Identity(s)", weights=None, result="float[] y"):
    """A candidate that adds the input `e` to the input `x`, and a reference that does not."""
    dims = ",".join(map(str, ["N", *shape]))
    text = f"(float[{dims}] x, float[{dims}] e) => ({result}) {{ m = Mul(e, gain)  s = Add(x, m)  {then} }}"
    models = [make_model(text, {"gain": floats(gain)} | (weights or {})) for gain in (1, 0)]
    for model in models:
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
    return models


def batches_of(x, e, rows=8):
    return [{"x": x[i : i + rows], "e": e[i : i + rows]} for i in range(0, len(x), rows)]


# ---- nrmse ----


def test_nrmse_is_as_defined_and_the_worst_samples_are_named(compare):
    x, e = gaussian(16, 3, 20) + 5 * gaussian(16, 3, 1), gaussian(16, 3, 20, scale=0.01, seed=1)
    e[11] *= 9
    e[2] *= 4
    [output] = compare(*noisy([3, 20]), batches_of(x, e), status=0)["outputs"]
    each = np.sqrt((e**2).mean((1, 2)) / x.var(2).mean(1))
    assert output["nrmse"] == pytest.approx(np.sqrt(np.mean(each**2)), rel=1e-3)
    named = [(sample["file"][-8:], sample["row"], sample["nrmse"]) for sample in output["worst_samples"][:2]]
    assert named == [("0001.npz", 3, pytest.approx(each[11], 1e-3)), ("0000.npz", 2, pytest.approx(each[2], 1e-3))]


@pytest.mark.parametrize(
    ("shape", "offset_shape"),
    [([10], []), ([1], []), ([3], [3]), ([40], [40]), ([40], [32, 1]), ([4, 30], [4, 1]), ([4, 30], [30])],
)
def test_no_offset_hides_an_error(shape, offset_shape, compare):
    signal, e = gaussian(32, *shape), gaussian(32, *shape, seed=1)
    offset = 300 + gaussian(*offset_shape, scale=100, seed=2)
    models = noisy(shape, "y = Add(s, offset)", {"offset": offset})
    assert compare(*models, [{"x": signal, "e": 2 * e}], status=3)["outputs"][0]["rel"] < 0.01
    compare(*models, [{"x": signal, "e": 0.05 * e}], status=0)


@pytest.mark.parametrize(("width", "loud_rows"), [(64, 1), (64, 16), (1, 4)])
def test_loud_samples_hide_no_others(width, loud_rows, compare):
    x, e = gaussian(32, width), gaussian(32, width, seed=1)
    x[:loud_rows] *= 255
    assert compare(*noisy([width]), batches_of(x, e), status=3)["outputs"][0]["rel"] < 0.05


def test_samples_that_are_nearly_copies_pass(compare):
    x = gaussian(1, 64) + gaussian(16, 64, scale=1e-3)
    compare(*noisy([64]), batches_of(x, np.repeat(gaussian(1, 64, scale=0.05, seed=1), 16, 0)), status=0)


@pytest.mark.parametrize("then", ["y = Sigmoid(s)", "p = Sigmoid(s)  y = MaxPool<kernel_shape=[2,2]>(p)"])
def test_a_blank_map_passes_and_one_that_should_be_blank_does_not(then, compare):
    x, e = gaussian(1, 1, 16, 16) - 14, gaussian(1, 1, 16, 16, seed=1)
    assert compare(*noisy([1, 16, 16], then), batches_of(x, e), "fp16", status=0)["outputs"][0]["rel"] > 0.7
    compare(*noisy([1, 16, 16], then), batches_of(x, 8 * e), status=3)


def test_a_few_blank_samples_pass(compare):
    x, e = gaussian(16, 64), gaussian(16, 64, scale=0.02, seed=1)
    x[3], x[9] = -1, 1e-4 * x[9]
    compare(*noisy([64], "y = Relu(s)"), batches_of(x, e), status=0)


def test_a_channel_of_probabilities_collapses_only_in_most_batches(compare):
    x, e = gaussian(8, 40, 64) - 2, np.zeros((8, 40, 64), np.float32)
    x[:, 5] -= 2
    e[0, 5, 7] = 10
    compare(*noisy([40, 64], "y = Sigmoid(s)"), batches_of(x, e, rows=1), status=0)
    e[:, 5] = 0.6
    compare(*noisy([40, 64], "y = Sigmoid(s)"), batches_of(x - 0.3, e, rows=1), status=0)
    e[:, 5] = -10
    assert "channel 5" in compare(*noisy([40, 64], "y = Sigmoid(s)"), batches_of(x, e, rows=1), status=3)["summary"]


def test_a_smooth_map_may_not_ripple(compare):
    ramp = np.broadcast_to(np.linspace(0, 40, 128, dtype=np.float32), (1, 1, 64, 128))
    check = compare(*noisy([1, 64, 128]), batches_of(ramp, gaussian(1, 1, 64, 128, scale=0.3)), status=3)
    assert check["summary"].startswith("ripple")
    compare(*noisy([1, 64, 128]), batches_of(ramp, 0.03 * ramp), status=0)


def test_a_build_with_an_offset_keeps_its_answers(tmp_path):
    weights = {"a": gaussian(64, 64, scale=0.125), "b": gaussian(64, 10, scale=0.125), "offset": floats(290)}
    text = "(float[N,64] x) => (float[N,10] y) { h = MatMul(x, a)  r = Relu(h)  z = MatMul(r, b)  y = Add(z, offset) }"
    model = save_model(make_model(text, weights), tmp_path / "m.onnx")
    data = save_batches([{"x": gaussian(16, 64, seed=i)} for i in range(4)], tmp_path / "data")
    assert "y" in kiln_json("build", model, "--precision", "bf16", "--data", data, "-o", tmp_path / "e")["widened"]
    fresh = {"x": gaussian(500, 64)}
    assert np.mean(run(tmp_path / "e", fresh)["y"].argmax(1) == referee(model, fresh)["y"].argmax(1)) > 0.97


# ---- Scores, embeddings and labels ----


def log_softmax(x):
    x = x.astype(float) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("then", "result"),
    [
        ("logits = MatMul(s, eye)", "float[] logits"),
        ("y = MatMul(s, eye)", "float[] y"),
        ("y = Softmax(s)", "float[] y"),
        ("t = Transpose<perm=[0,2,1]>(s)  y = LogSoftmax<axis=1>(t)", "float[] y"),
    ],
)
def test_scores_are_judged_by_kl(then, result, compare):
    x, e = gaussian(8, 6, 200, scale=3) + gaussian(8, 6, 1, scale=40), gaussian(8, 6, 200, seed=1)
    models = noisy([6, 200], then, {"eye": np.eye(200, dtype=np.float32)}, result)
    [output] = compare(*models, batches_of(x, 0.8 * e), status=3)["outputs"]
    want, got = log_softmax(x), log_softmax(x + 0.8 * e)
    assert output["kind"] == "scores"
    assert output["kl"] == pytest.approx((np.exp(want) * (want - got)).sum(-1).mean(), rel=1e-3)
    assert any(miss.startswith("kl") for miss in output["misses"])
    compare(*models, batches_of(x, 0.1 * e + gaussian(8, 6, 1, scale=2, seed=2)), status=0)


def test_probabilities_may_be_stored_in_bytes(compare):
    text = "(float[N,500] x) => (float[N,500] y) {{ p = Softmax(x)  {} }}"
    rounding = "q = QuantizeLinear(p, step)  y = DequantizeLinear(q, step)"
    models = [make_model(text.format(last), {"step": np.float32(1 / 256)}) for last in (rounding, "y = Identity(p)")]
    assert compare(*models, [{"x": gaussian(8, 500, scale=2)}], status=0)["outputs"][0]["kind"] == "scores"


def test_near_ties_change_no_answer_and_clear_leads_do(compare):
    models = noisy([50], "logits = MatMul(s, eye)", {"eye": np.eye(50, dtype=np.float32)}, "float[] logits")
    x, e = gaussian(32, 50, scale=0.1), np.zeros((32, 50), np.float32)
    x[:, :2], e[:, 1] = [0.5, 0.4999], 0.0002
    [output] = compare(*models, batches_of(x, e), "fp16", status=0)["outputs"]
    assert (output["top1"], output["mismatch"]) == (1, 0)
    x[:, 1], e[:, 1] = 0.4, 0.11
    assert compare(*models, batches_of(x, e), status=3)["summary"].startswith("mismatch")


def test_masked_scores_hide_nothing(compare):
    weights = {"eye": np.eye(40, dtype=np.float32), "mask": np.where(np.arange(40) < 30, 0, -1e9).astype(np.float32)}
    models = noisy([40], "z = MatMul(s, eye)  y = Add(z, mask)", weights)
    compare(*models, batches_of(gaussian(2, 40), gaussian(2, 40, seed=1)), status=3)


def test_embeddings_are_judged_by_cosine(compare):
    models = noisy([64], "y = LpNormalization(s)")
    x, e = gaussian(16, 64), gaussian(16, 64, scale=0.25, seed=1)
    check = compare(*models, batches_of(x, e), status=3)
    cosines = (x * (x + e)).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(x + e, axis=1)
    assert (check["outputs"][0]["kind"], check["summary"][:6]) == ("embedding", "rowcos")
    assert check["outputs"][0]["rowcos"] == pytest.approx(1 - cosines.mean(), rel=1e-3)
    compare(*models, batches_of(x, e / 3), status=0)


def test_a_limit_on_kl_makes_any_output_scores(compare):
    batches = batches_of(gaussian(8, 20), gaussian(8, 20, scale=0.1, seed=1))
    compare(*noisy([20]), batches, "kl=0.001", status=3)
    compare(*noisy([20]), batches, "y:kl=0.01", status=0)


@pytest.mark.parametrize("first", [0, 100000])
def test_labels_are_judged_by_position(first, compare):
    def labeller(shift):
        text = "(float[N,4] x) => (int64[N] y) { z = Neg(x)  i = ArgMax<axis=1, keepdims=0>(z)  y = Gather(names, i) }"
        return make_model(text, {"names": first + np.roll(np.arange(4), shift)})

    [labels, _] = compare(labeller(1), labeller(0), [{"x": gaussian(400, 4)}], status=3)["outputs"]
    assert (labels["kind"], labels["mismatch"], labels["replayed"]["mismatch"]) == ("labels", 1, 1)
    assert labels["agreement"] > 0.9


def test_bytes_that_are_rounded_floats_are_no_labels(compare):
    x = 128 + gaussian(4, 3, 16, scale=40).clip(-100, 100)
    models = noisy([3, 16], "y = Cast<to=2>(s)", result="uint8[] y")
    assert compare(*models, batches_of(x, gaussian(4, 3, 16, seed=1)), status=0)["outputs"][0]["l0"] > 0.5


# ---- Choices ----

CHOOSERS = {
    "TopK": "top, at = TopK(score, k)",
    "ArgMax": "at = ArgMax(score)",
    "threshold": "over = Greater(score, bar)  places = NonZero(over)  at = Reshape(places, flat)",
    "NMS": """row = Reshape(score, one_class)
        triples = NonMaxSuppression(boxes, row, most, overlap)  at = Gather<axis=1>(triples, two)""",
}


def detector(chooser, gain=1, blur=0, overlap=0.3):
    """Its head lies behind its choice, and gives small scores beside large boxes."""
    corners = np.abs(gaussian(1, 60, 2))
    text = f"""(float[60,32] x) => (float[K,8] y) {{
        z = MatMul(x, w)  score = Sigmoid(z)  {chooser}  kept = Gather(x, at)
        large = MatMul(kept, box_head)  small = MatMul(kept, head)  y = Concat<axis=1>(large, small) }}"""
    weights = {
        "w": gaussian(32, scale=0.2) + gaussian(32, scale=0.2 * blur, seed=1),
        "box_head": gaussian(32, 4, scale=100),
        "head": gain * gaussian(32, 4, scale=0.1, seed=1),
        "boxes": np.concatenate([corners, corners + 1], 2),
        "k": ints(12),
        "most": ints(60),
        "bar": floats(0.6),
        "overlap": floats(overlap),
        "flat": ints(-1),
        "one_class": ints(1, 1, -1),
        "two": np.int64(2),
    }
    return make_model(text, weights)


SCENES = [{"x": gaussian(60, 32, seed=i)} for i in range(12)]


@pytest.mark.parametrize("chooser", CHOOSERS.values(), ids=CHOOSERS)
def test_layers_behind_a_choice_are_judged_and_reordering_is_not(chooser, compare):
    y = compare(detector(chooser, blur=0.15), detector(chooser), SCENES, status=0)["outputs"][0]
    assert y["replayed"]["rel"] < 1e-6
    assert y["rel"] is None or y["rel"] > 0.25
    for limit in ("int8", "rel=0.25"):
        check = compare(detector(chooser, gain=0), detector(chooser), SCENES, limit, status=3)
        assert '"small" with the reference\'s choices' in check["summary"]


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (detector("top, at = TopK<largest=0>(score, k)"), detector(CHOOSERS["TopK"])),
        (detector("at = ArgMin(score)"), detector(CHOOSERS["ArgMax"])),
        (detector(CHOOSERS["threshold"].replace("Greater", "Less")), detector(CHOOSERS["threshold"])),
        (detector(CHOOSERS["NMS"], overlap=0.5), detector(CHOOSERS["NMS"])),
    ],
    ids=CHOOSERS,
)
def test_the_choice_itself_is_judged(wrong, right, compare):
    check = compare(wrong, right, SCENES, "fp16", status=3)
    assert "picks worse" in check["summary"]
    assert check["choices"][0]["misses"]


def test_kept_scores_are_judged_by_their_size(compare):
    models = noisy([2000], "p = Sigmoid(s)  y, at = TopK(p, k)", {"k": ints(50)}, "float[] y, int64[] at")
    x, e = gaussian(8, 2000), gaussian(8, 2000, scale=0.15, seed=1)
    assert compare(*models, batches_of(x, e), status=0)["outputs"][0]["replayed"]["nrmse"] < 0.03


@pytest.mark.parametrize(("name", "status"), [("boxes", 3), ("features", 0)])
def test_boxes_have_a_tighter_limit(name, status, compare):
    then = f"m1 = ReduceMax<axes=[1], keepdims=0>(x)  top, at = TopK(m1, k)  {name} = Gather(s, at)"
    models = noisy([4], then, {"k": ints(20)}, f"float[] {name}")
    compare(*models, batches_of(gaussian(50, 4), gaussian(50, 4, scale=0.18, seed=1), rows=50), status=status)


def test_choices_are_replayed_in_a_file_that_renamed_everything(compare):
    renamed = CHOOSERS["TopK"].replace("top, at", "best, where") + "  at = Identity(where)"
    check = compare(detector(renamed, blur=0.15), detector(CHOOSERS["TopK"]), SCENES, status=0)
    assert [output.get("choice") for output in check["outputs"]] == ["follows", "enters"]


@pytest.mark.parametrize("chooser", CHOOSERS.values(), ids=CHOOSERS)
def test_a_sound_build_with_a_choice_widens_nothing(chooser, tmp_path):
    model, data = save_model(detector(chooser), tmp_path / "m.onnx"), save_batches(SCENES, tmp_path / "data")
    report = kiln_json("build", model, "--precision", "bf16", "--data", data, "-o", tmp_path / "e")
    assert report["widened"] == []
    assert 0 < report["check"]["outputs"][0]["replayed"]["nrmse"] < 0.02


# ---- Ill-conditioned models, and other tools' files ----


@pytest.mark.parametrize(("frequency", "is_ill_conditioned"), [(1e5, True), (30, False)])
def test_an_ill_conditioned_model_is_called_that(frequency, is_ill_conditioned, tmp_path):
    text = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  y = Sin(h) }"
    model = save_model(make_model(text, {"w": gaussian(32, 32, scale=frequency / 32)}), tmp_path / "m.onnx")
    other = save_model(make_model(text, {"w": gaussian(32, 32, seed=1)}), tmp_path / "other.onnx")
    data = save_batches([{"x": gaussian(16, 32)}], tmp_path / "data")
    for command in (["compare", other, model], ["build", other, "--reference", model, "-o", tmp_path / "e"]):
        assert ("ill-conditioned" in kiln(*command, "--data", data, status=3).stderr) == is_ill_conditioned


def quantized_elsewhere(weight, steps, input_step):
    text = """(float[N,32] x) => (float[N,32] y) {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)  w = DequantizeLinear(codes, steps)
        h = MatMul(d, w)  y = Mul(h, gains) }"""
    weights = {"codes": np.round(weight / steps).astype(np.int8), "steps": steps, "zero": np.int8(0)}
    return make_model(text, weights | {"step": np.float32(input_step), "gains": 1 / abs(weight).max(0)})


@pytest.mark.parametrize(
    ("per_channel", "input_step", "compared", "repaired"), [(True, 1, 0, 0), (True, 1 / 127, 3, 0), (False, 1, 3, 3)]
)
def test_compare_and_repair_judge_other_tools_files(per_channel, input_step, compared, repaired, tmp_path):
    """A step of 1/127 is what calibration on noise gives. One scale for these weights rounds most of them to zero."""
    weight = gaussian(32, 32) * np.geomspace(1, 1e-4, 32, dtype=np.float32)
    steps = abs(weight).max(0 if per_channel else None) / np.float32(127)
    foreign = save_model(quantized_elsewhere(weight, steps, input_step), tmp_path / "foreign.onnx")
    text = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  y = Mul(h, gains) }"
    exact = save_model(make_model(text, {"w": weight, "gains": 1 / abs(weight).max(0)}), tmp_path / "exact.onnx")
    data = save_batches([{"x": gaussian(16, 32, scale=30, seed=i)} for i in range(4)], tmp_path / "data")
    kiln("compare", foreign, exact, "--data", data, status=compared)
    done = kiln("repair", foreign, "--data", data, "-o", tmp_path / "mended.onnx", status=repaired)
    if repaired:
        assert "too coarse" in done.stderr
        assert not (tmp_path / "mended.onnx").exists()
    else:
        kiln("compare", tmp_path / "mended.onnx", exact, "--data", data)


SUPPRESSION = "kept = NonMaxSuppression(corners, scores, most, half, half)  at = Gather<axis=1>(kept, two)"
POSTPROCESSING = {
    "If": f"""n = Size(x)  any = Cast<to=9>(n)
        picks = If<then_branch = t () => (int64[K] at) {{ {SUPPRESSION} }},
                   else_branch = e () => (int64[K] empty) {{ empty = Identity(none) }}>(any)""",
    "Loop": f"""picks = Loop<body = b (int64 i, bool on, int64[J] held) => (bool again, int64[K] more) {{
        again = Identity(on)  {SUPPRESSION}  more = Concat<axis=0>(held, at) }}>(two, yes, none)""",
}


@pytest.mark.parametrize("owner", POSTPROCESSING)
def test_suppression_in_a_nested_graph_fails_only_a_ruined_detector(owner, tmp_path):
    text = f"""(float[1,60,16] x) => (float[K,4] boxes) {{
        raw = MatMul(x, wb)  corners = Abs(raw)  l = MatMul(x, ws)  p = Sigmoid(l)  scores = Transpose<perm=[0,2,1]>(p)
        {POSTPROCESSING[owner]}  flat = Squeeze(corners, zero)  boxes = Gather(flat, picks) }}"""
    weights = {"wb": gaussian(16, 4), "ws": gaussian(16, 1, scale=0.3), "most": ints(100), "half": floats(0.5)}
    weights |= {"two": 2, "none": ints(), "zero": ints(0), "yes": True}
    model = save_model(make_model(text, weights), tmp_path / "m.onnx")
    data = ["--data", save_batches([{"x": gaussian(1, 60, 16, seed=i)} for i in range(16)], tmp_path / "data")]
    for precision in "bf16", "int8":
        report = kiln_json("build", model, "--precision", precision, *data, "-o", tmp_path / "e")
        assert (report["widened"], report["product_types"]) == ([], {precision: 2})
    for change in {"wb": weights["wb"] * 0.9}, {"ws": weights["ws"] * 0}, {"most": ints(3)}:
        ruined = save_model(make_model(text, weights | change), tmp_path / "ruined.onnx")
        kiln("compare", ruined, model, *data, "--max-error", "int8", status=3)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_engine_does_not_name_the_datas_files(precision, tmp_path):
    model = save_model(layer(), tmp_path / "m.onnx")
    for name in ("patients", "others"):
        data = save_batches([{"x": gaussian(4, 200, seed=seed)} for seed in range(8)], tmp_path / name)
        options = ["--precision", precision, "--data", data, "--validate", data, "--device", "cpu"]
        report = kiln_json("build", model, *options, "-o", tmp_path / f"{name}.kiln")
        assert name in json.dumps(report["check"])
    assert (tmp_path / "patients.kiln").read_bytes() == (tmp_path / "others.kiln").read_bytes()


@pytest.mark.parametrize(("gain", "offset"), [(500, 0), (1, 1000)])
@pytest.mark.parametrize("shape", [(8, 64), (2, 4, 64)])
def test_loud_columns_and_biases_hide_no_column_that_is_stuck(shape, gain, offset, tmp_path):
    sizes = ",".join(map(str, shape[:-1]))
    text = f"(float[{sizes},64] x) => (float[{sizes},12] y) {{ a = MatMul(x, w)  y = Add(a, b) }}"
    w, b = gaussian(64, 12) * np.repeat(floats(gain, 1, 1), 4), gaussian(12, scale=offset)
    reference = save_model(make_model(text, {"w": w, "b": b}), tmp_path / "m.onnx")
    data = save_batches([{"x": gaussian(*shape, seed=i)} for i in range(8)], tmp_path / "data")
    for change, status in (1 + gaussian(64, 12, scale=0.1), 0), (np.repeat(floats(1, 0, 0), 4), 3):
        other = save_model(make_model(text, {"w": w * change, "b": b}), tmp_path / "other.onnx")
        kiln("compare", other, reference, "--data", data, "--max-error", "int8", status=status)
