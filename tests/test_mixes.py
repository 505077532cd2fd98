"""--precision auto, the user's own score, and --recover."""

import json
import shlex
import sys

import numpy as np
import onnx
import pytest

from kit import DEVICE, gaussian, kiln, kiln_json, make_model, referee, rel, run, save_batches, save_model

WIDTH = 512


def rotation(seed):
    return np.linalg.qr(gaussian(WIDTH, WIDTH, seed=seed))[0]


@pytest.fixture
def stack(tmp_path):
    """Five wide layers, of which the third reads small differences on a large offset. Gives a build's arguments."""
    model = make_model(
        f"""(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{
            [a] a = MatMul(x, w0)  f = Max(a, floor)  [b] b = MatMul(f, w1)  g = Max(b, floor)  o = Add(g, offset)
            [delicate] c = MatMul(o, w2)  s = Sub(c, turned)  h = Max(s, floor)  [d] d = MatMul(h, w3)
            i = Max(d, floor)  [e] e = MatMul(i, w4)  j = Max(e, floor)  y = MatMul(j, w0) }}""",
        {f"w{i}": rotation(i) for i in range(5)}
        | {"floor": np.float32(-100)}  # which no value reaches, but it keeps the layers from merging into one
        | {"offset": np.full(WIDTH, 8, np.float32), "turned": np.full(WIDTH, 8, np.float32) @ rotation(2)},
    )
    data = save_batches([{"x": gaussian(512, WIDTH)}], tmp_path / "data")
    return [save_model(model, tmp_path / "model.onnx"), "--data", data, "-o", tmp_path / "engine.kiln"]


AUTO = ["--precision", "auto", "--target", "sm_90a", "--shapes", f"65536x{WIDTH}"]


@pytest.mark.parametrize(("limit", "quantized"), [(0.3, range(5, 7)), (0.04, range(2, 5)), (0.005, [0]), (1e-5, [0])])
def test_auto_goes_as_far_as_the_limit_allows(limit, quantized, stack, tmp_path):
    validation = save_batches([{"x": gaussian(512, WIDTH, seed=1)}], tmp_path / "other")
    report = kiln_json("build", *stack, *AUTO, "--max-error", f"rel={limit}", "--validate", validation)
    assert report["quantized_products"] in quantized
    assert {mix["mix"] for mix in report["mixes"]} >= {"fp32", "fp16", "bf16", "int8", "fp8"}
    chosen = next(mix for mix in report["mixes"] if mix.get("chosen"))
    assert chosen["milliseconds"] <= 1.03 * min(mix["milliseconds"] for mix in report["mixes"] if mix["passed"])
    recipe = json.loads((tmp_path / "engine.kiln.recipe.json").read_text())
    assert ("delicate" in recipe["layers"]) == (limit == 0.3)
    assert (recipe["floats"] == "fp32") == (limit == 1e-5)


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU races close mixes")
@pytest.mark.parametrize("limit", [0.3, 0.04])
@pytest.mark.parametrize("rows", [512, 65536])
def test_auto_on_a_gpu_takes_a_blend_only_if_it_clearly_wins(rows, limit, stack):
    report = kiln_json("build", *stack, *AUTO[:2], "--shapes", f"{rows}x{WIDTH}", "--max-error", f"rel={limit}")
    chosen = next(mix for mix in report["mixes"] if mix.get("chosen"))
    times = {mix["mix"]: mix["milliseconds"] for mix in report["mixes"] if mix["passed"]}
    singles = {name: times[name] for name in times.keys() & {"fp32", "tf32", "fp16", "bf16", "int8", "fp8"}}
    assert chosen["milliseconds"] <= min(singles.values()) * (1 / 0.999 if chosen["mix"] in singles else 0.981)
    assert 0.98**2 * chosen["milliseconds"] <= min(times.values())
    assert report["check"]["passed"]


@pytest.mark.parametrize(
    ("loudest", "quantizes", "is_independent"), [(0, True, True), (3, False, True), (1, False, False)]
)
def test_auto_calibrates_chooses_and_judges_on_different_batches(loudest, quantizes, is_independent, stack, tmp_path):
    """Batch 0 calibrates, 3 chooses, and 1 judges. If that misses, it must choose too."""
    batches = [{"x": gaussian(16, WIDTH, seed=i, scale=4 if i == loudest else 1)} for i in range(4)]
    data = save_batches(batches, tmp_path / "batches")
    report = kiln_json("build", *stack, *AUTO, "--data", data, "--max-error", "rel=0.15")
    assert report["check"]["held_out_samples"] == 16
    assert (report["quantized_products"] > 0, report["check"]["independent"]) == (quantizes, is_independent)


def test_auto_leaves_more_room_where_few_batches_hold_the_error(stack, tmp_path):
    shares = []
    for rows in [128] * 8, [512] * 2 + [1] * 6:
        batches = [{"x": gaussian(count, WIDTH, seed=i)} for i, count in enumerate(rows)]
        data = save_batches(batches, tmp_path / f"batches{rows[0]}")
        report = kiln_json("build", *stack, *AUTO, "--data", data, "--max-error", "rel=0.06", "--hold-out", 0)
        assert report["quantized_products"] > 0
        shares.append(next(mix["share_of_limit"] for mix in report["mixes"] if mix.get("chosen")))
    assert shares[1] < 0.36 < shares[0] <= 0.75


def test_auto_warns_of_a_choice_with_no_room(stack):
    mixes = kiln_json("build", *stack, *AUTO, "--max-error", "rel=0.005")["mixes"]
    error = next(mix["rel"] for mix in mixes if mix["mix"] == "fp16")
    for share, warns in (0.9, True), (0.6, False):
        assert ("narrowly" in kiln("build", *stack, *AUTO, "--max-error", f"rel={error / share}").stderr) == warns


def test_a_saved_mix_builds_the_same_engine_with_no_search(stack, tmp_path):
    options = [*stack, *AUTO, "--max-error", "rel=0.04"]
    kiln("build", *options, "--save-recipe", tmp_path / "mix.json")
    first = (tmp_path / "engine.kiln").read_bytes()
    assert "mixes" not in kiln_json("build", *options, "--recipe", tmp_path / "mix.json")
    assert (tmp_path / "engine.kiln").read_bytes() == first
    (tmp_path / "mix.json").write_text('{"kiln_recipe": 1, "floats": "fp16", "layers": {"absent": "int8"}}')
    assert "absent" in kiln("build", *options, "--recipe", tmp_path / "mix.json", status=2).stderr


def test_a_saved_mix_may_name_attention_that_does_not_fuse(tmp_path):
    """An earlier release saved this mix. The probabilities are an output, so no fused kernel can take the block."""
    model = make_model(
        """(float[N,128,128] x) => (float[N,128,128] y, float[N,128,128] p) {
            [q] q = MatMul(x, u)  [k] k = MatMul(x, v)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)
            [weights] p = Softmax(s)  o = MatMul(p, x)  [out] y = MatMul(o, v) }""",
        {"u": gaussian(128, 128, scale=0.02), "v": gaussian(128, 128, scale=0.02, seed=1)},
    )
    layers = dict.fromkeys(["q", "k", "weights", "out"], "fp8")
    mix = {"kiln_recipe": 1, "floats": "fp16", "tf32": False, "layers": layers, "widened": []}
    (tmp_path / "mix.json").write_text(json.dumps(mix))
    data = save_batches([{"x": gaussian(8, 128, 128)}], tmp_path / "data")
    options = ["--data", data, "--precision", "auto", "--recipe", tmp_path / "mix.json", "--max-error", "rel=0.1"]
    done = kiln("build", save_model(model, tmp_path / "m.onnx"), *options, "-o", tmp_path / "engine", "--json")
    report = json.loads(done.stdout)
    assert (report["quantized_products"], report["check"]["passed"]) == (3, True)
    assert '"weights" in fp8, which it cannot take' in done.stderr


def test_a_layer_that_gains_nothing_stays_wide(stack, tmp_path):
    text = f"(float[N,{WIDTH}] x) => (float[N,2] y) {{ h = MatMul(x, w)  y = MatMul(h, v) }}"
    save_model(make_model(text, {"w": gaussian(WIDTH, 32), "v": gaussian(32, 2)}), stack[0])
    report = kiln_json("build", *stack, *AUTO[:4], "--shapes", f"1x{WIDTH}", "--max-error", "rel=0.5")
    assert any(mix["passed"] and mix["quantized_layers"] for mix in report["mixes"])
    assert report["quantized_products"] == 0


def test_auto_heeds_its_time_limit_and_needs_data(stack):
    done = kiln("build", *stack, *AUTO, "--time-limit", "1e-6", "--json")
    assert "time limit" in done.stderr
    assert len(json.loads(done.stdout)["mixes"]) == 1
    assert "--data" in kiln("build", stack[0], *stack[3:], *AUTO, status=2).stderr


# ---- Scores ----


@pytest.fixture
def scorer(stack, tmp_path):
    """A command that prints 100 less the error in percent, and logs the files that it saw."""
    np.save(tmp_path / "truth.npy", referee(stack[0], {"x": gaussian(512, WIDTH)})["y"])
    (tmp_path / "score.py").write_text(
        f"""import pathlib, sys, numpy as np
truth, files = np.load({str(tmp_path / "truth.npy")!r}), sorted(pathlib.Path(sys.argv[1]).iterdir())
print(*(file.name for file in files), file=open({str(tmp_path / "seen")!r}, "a"))
print("mAP50 on 1 file:", 100 - 100 * np.linalg.norm(np.load(files[0])["y"] - truth) / np.linalg.norm(truth))"""
    )
    return shlex.join([sys.executable, str(tmp_path / "score.py")])


def test_the_users_score_is_the_limit(stack, scorer):
    report = kiln_json("build", *stack, "--precision", "int8", "--score", scorer, "--max-drop", 3)
    assert "delicate" in report["widened"]
    assert report["check"]["score"]["reference"] == pytest.approx(100, abs=0.01)
    assert 97 <= report["check"]["score"]["candidate"] < 99.9


def test_with_validation_data_the_score_only_judges(stack, scorer, tmp_path):
    np.savez(tmp_path / "other.npz", x=gaussian(512, WIDTH))
    options = ["--precision", "int8", "--score", scorer, "--max-drop", 3, "--validate", tmp_path / "other.npz"]
    assert "the score goes" in kiln("build", *stack, *options, status=3).stderr
    assert (tmp_path / "seen").read_text().split() == ["other.npz"] * 2


@pytest.mark.parametrize(("command", "message"), [("false", "status 1"), ("echo none; true", "no number")])
def test_a_score_that_fails_fails_the_job(command, message, stack):
    assert message in kiln("build", *stack, "--score", command, "--max-drop", 1, status=1).stderr
    assert "go together" in kiln("build", *stack, "--score", command, status=2).stderr


# ---- Recovery ----


def correlated(seed):
    """Neighbouring channels and pixels have much in common, as in a trained network."""
    mixed = np.einsum("nchw,cd->ndhw", gaussian(4, 6, 16, 16, seed=seed), gaussian(6, 32))
    return {"x": (np.cumsum(mixed, 3) / 3 + gaussian(4, 32, 16, 16, scale=0.05, seed=seed)).astype(np.float32)}


@pytest.mark.parametrize("command", ["quantize", "build"])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_recovery_lowers_the_error_on_other_data(command, precision, tmp_path):
    shapes = {"w1": (48, 32, 3, 2), "w2": (48, 12, 3, 3), "w3": (48, 40), "w4": (24, 40), "b1": (48,), "b3": (40,)}
    model = make_model(
        """(float[4,32,16,16] x) => (float[M,24] y) {
            a = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w1, b1)  r = Relu(a)
            b = Conv<group=4, pads=[1,1,1,1]>(r, w2)  t = Transpose<perm=[0,2,3,1]>(b)  c = MatMul(t, w3)
            d = Add(b3, c)  f = Flatten<axis=3>(d)  y = Gemm<transB=1>(f, w4) }""",
        {name: gaussian(*shape, scale=0.1) for name, shape in shapes.items()},
    )
    options = [save_model(model, tmp_path / "m.onnx"), "--precision", precision]
    options += ["--data", save_batches(map(correlated, range(8)), tmp_path / "data")]
    errors, counts = [], []
    for more in [], ["--recover"]:
        counts.append(kiln_json(command, *options, *more, "-o", tmp_path / "out")["quantized_products"])
        errors.append(rel(run(tmp_path / "out", correlated(99))["y"], referee(model, correlated(99))["y"]))
    assert errors[1] < 0.95 * errors[0]
    assert counts[0] == counts[1] > 0
    if command == "quantize":
        onnx.checker.check_model(onnx.load(tmp_path / "out"), full_check=True)
        kiln("inspect", tmp_path / "out", "--tensorrt")


def test_recovery_leaves_shared_weights_shared(tmp_path):
    text = """(float[4,32,16,16] x) => (float[4,32,16,16] y) {
        [first] a = Conv(x, v)  r = Relu(a)  [turn1] b = Conv(r, w)  t = Tanh(b)  [turn2] y = Conv(t, w) }"""
    weights = {name: gaussian(32, 32, 1, 1, scale=0.1, seed=seed) for seed, name in enumerate("vw")}
    options = [save_model(make_model(text, weights), tmp_path / "m.onnx"), "--precision", "fp8", "--recover"]
    options += ["--data", save_batches(map(correlated, range(16)), tmp_path / "data")]
    kiln("quantize", *options, "-o", tmp_path / "out")
    names = [tensor.name for tensor in onnx.load(tmp_path / "out").graph.initializer]
    assert {name.partition("/")[0] for name in names if "recovered" in name} == {"first"}


def test_recovery_does_not_stand_in_for_widening(tmp_path):
    """Recovery could meet this limit alone, but only as far as its data is like what comes later."""
    text = "(float[4,32,16,16] x) => (float[4,32,16,16] y) { a = Conv(x, v)  r = Relu(a)  y = Conv(r, w) }"
    model = make_model(text, {name: gaussian(32, 32, 1, 1, seed=seed) for seed, name in enumerate("vw")})
    options = ["quantize", save_model(model, tmp_path / "m.onnx"), "--precision", "fp8", "-o", tmp_path / "out"]
    options += ["--data", save_batches(map(correlated, range(16)), tmp_path / "data")]
    plain, recovered = (
        kiln_json(*options, "--max-error", "rel=1", *more)["check"]["outputs"][0]["rel"] for more in ([], ["--recover"])
    )
    assert recovered < 0.85 * plain
    limit = ["--max-error", f"rel={0.93 * plain}"]
    assert kiln_json(*options, *limit, "--recover")["widened"] == kiln_json(*options, *limit)["widened"] != []
