"""Which data may judge a lowered model, and what is refused or kept wide where the data says too little."""

import json
import sys

import numpy as np
import onnx
import pytest

from kit import (
    assert_close,
    gaussian,
    kiln,
    kiln_json,
    make_model,
    referee,
    refusal,
    rel,
    run,
    save_batches,
    save_model,
    unsanitized,
)

LAYERS = "a = MatMul(x, w)  r = Relu(a)  b = MatMul(r, v)  y = MatMul(b, w)"
WEIGHTS = {"w": gaussian(32, 32, scale=0.2), "v": gaussian(32, 32, scale=0.2, seed=1)}


def network(rows="N"):
    return make_model(f"(float[{rows},32] x) => (float[{rows},32] y) {{ {LAYERS} }}", WEIGHTS)


def rows(*counts):
    return [{"x": gaussian(count, 32, seed=seed)} for seed, count in enumerate(counts)]


@pytest.fixture
def lower(tmp_path):
    """Gives the report, or for status 2 the message. The output is tmp_path / "out"."""

    def call(model, batches, *options, command="build", precision="fp8", status=0):
        call.count += 1
        data = ["--data", save_batches(batches, tmp_path / f"data{call.count}")] if batches else []
        words = [command, save_model(model, tmp_path / "m.onnx"), "--precision", precision, *data, *options]
        words += ["-o", tmp_path / "out"]
        return refusal(*words, status=2) if status == 2 else kiln_json(*words, status=status)

    call.count = 0
    return call


def input_scale(path):
    scales = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    return float(onnx.numpy_helper.to_array(scales["x/scale"]))


# ---- Holding out ----


@pytest.mark.parametrize(
    ("counts", "is_static"), [([1] * 8, False), ([2] * 4, True), ([8], False), ([19], False), ([1, 1, 1, 29], False)]
)
def test_the_samples_that_judge_set_no_scale(counts, is_static, lower, tmp_path):
    """Each sample in turn is the loudest. Those that leave the scale alone are the ones that the error is of."""
    model, total, held_out = network(counts[0] if is_static else "N"), sum(counts), []
    x = gaussian(total, 32).clip(-2, 2)
    for loud in range(total):
        louder = x.copy()
        louder[loud, 0] = 3
        batches = [{"x": part} for part in np.split(louder, np.cumsum(counts)[:-1])]
        check = lower(model, batches, "--max-error", "none", command="quantize")["check"]
        if input_scale(tmp_path / "out") < 2.5 / 448:
            held_out.append(loud)
    assert check["independent"]
    assert check["held_out_samples"] == len(held_out) == total - check["calibration_samples"]
    assert 0.2 <= len(held_out) / total <= 0.3
    parts = [{"x": part} for part in np.split(louder[held_out], len(held_out) // counts[0] if is_static else 1)]
    actual, expected = ([referee(source, part)["y"] for part in parts] for source in (tmp_path / "out", model))
    assert check["outputs"][0]["rel"] == pytest.approx(rel(actual, expected), rel=0.02)


def mixing_rows():
    text = f"(float[N,32] t) => (float[N,32] y) {{ m = ReduceMean<axes=[0]>(t)  x = Sub(t, m)  {LAYERS} }}"
    return make_model(text, WEIGHTS), [{"t": gaussian(64, 32)}]


def branching(*flags):
    text = f"""(float[4,32] t, bool loud) => (float[4,32] y) {{
        x = If<then_branch = p () => (float[4,32] u) {{ u = Mul(t, gain) }},
               else_branch = q () => (float[4,32] n) {{ n = Neg(t) }}>(loud)  {LAYERS} }}"""
    batches = [{"t": gaussian(4, 32, seed=seed), "loud": np.array(bool(flag))} for seed, flag in enumerate(flags)]
    return make_model(text, WEIGHTS | {"gain": np.float32(30)}), batches


@pytest.mark.parametrize(
    ("model", "batches", "options", "reason"),
    [
        (network(64), rows(64), [], "too few different batches"),
        (network(8), rows(8) * 8, [], "too few different batches"),
        (*mixing_rows(), [], "too few different batches"),
        (network(), rows(64), ["--min-shapes", "32x32", "--max-shapes", "64x32"], "too few different batches"),
        (*branching(0, 1, 0, 0, 0, 0), [], "branch"),
        (network(), rows(3), ["--max-error", "rel=0.5"], "too few samples"),
        (network(), rows(*[2] * 8), ["--hold-out", 0], "no data was held out"),
    ],
)
def test_data_that_cannot_be_split_all_calibrates_and_the_check_says_so(model, batches, options, reason, lower):
    check = lower(model, batches, *options)["check"]
    assert (check["passed"], check["independent"], check["batches"]) == (True, False, len(batches))
    assert reason in check["why_not_independent"]


def test_a_rare_branch_both_calibrates_and_judges(lower):
    report = lower(*branching(0, 1, 0, 0, 1, 0, 0, 0))
    assert (report["check"]["independent"], report["widened"]) == (True, [])


def test_validation_is_the_independent_check_unless_it_is_the_same_data(lower, tmp_path):
    batches = rows(*[2] * 12)
    for other, is_independent in (batches[8:], True), (batches[:4], False):
        validation = save_batches(other, tmp_path / str(is_independent))
        check = lower(network(), batches[:8], "--validate", validation)["check"]
        assert (check["independent"], check["calibration_samples"]) == (is_independent, 16)


def test_a_miss_on_held_out_samples_is_mended_and_then_is_not_independent(lower, tmp_path):
    text = """(float[N,32] x, float[N,32] z) => (float[N,32] y) {
        [steady] a = MatMul(x, w)  [varied] b = MatMul(z, v)  y = Add(a, b) }"""
    model = make_model(text, WEIGHTS)
    batches = [batch | {"z": gaussian(4, 32, seed=9 + i)} for i, batch in enumerate(rows(*[4] * 8))]
    batches[1]["z"] *= 20
    report = lower(model, batches)
    assert (report["widened"], report["check"]["passed"], report["check"]["independent"]) == (["varied"], True, False)
    assert rel(run(tmp_path / "out", batches[1])["y"], referee(model, batches[1])["y"]) < 0.05


@pytest.mark.parametrize("faults", [{0: 3, 2: 7}, {0: 3, 2: 7, 5: 11, 10: 15}])
def test_a_search_on_a_few_batches_finds_faults_that_only_others_show(lower, faults):
    """Each fault is a batch in which one layer's input has an offset that its weights cancel."""
    ports = [", ".join(f"float[4,32] {letter}{i}" for i in range(16)) for letter in "xy"]
    nodes = " ".join(f"[layer{i}] y{i} = MatMul(x{i}, w)" for i in range(16))
    model = make_model(f"({ports[0]}) => ({ports[1]}) {{ {nodes} }}", {"w": WEIGHTS["w"] - WEIGHTS["w"].mean(0)})
    batches = [{f"x{i}": gaussian(4, 32, seed=16 * number + i) for i in range(16)} for number in range(24)]
    for number, layer in faults.items():
        batches[number][f"x{layer}"] += 1000 / layer
    report = lower(model, batches, "--max-error", "rel=0.1", command="quantize")
    assert report["widened"] == [f"layer{layer}" for layer in faults.values()]
    assert (report["check"]["independent"], report["before_widening"][:3]) == (True, "rel")


def test_floats_are_judged_on_all_the_data_until_they_must_be_widened(lower):
    batches = rows(*[4] * 8)
    plain = lower(network(), batches, precision="fp16")["check"]
    assert (plain["independent"], plain["batches"]) == (True, 8)
    text = f"(float[N,32] t) => (float[N,32] y) {{ c = MatMul(t, v)  u = Add(c, big)  x = Sub(u, big)  {LAYERS} }}"
    model = make_model(text, WEIGHTS | {"big": np.float32(900)})
    report = lower(model, [{"t": batch["x"]} for batch in batches], command="autocast", precision="fp16")
    assert report["widened"]
    assert (report["check"]["independent"], report["check"]["held_out_samples"]) == (True, 8)


@pytest.mark.parametrize("command", ["build", "tune"])
def test_a_score_sees_only_the_validation_data(command, lower, tmp_path):
    np.savez(tmp_path / "labelled.npz", x=gaussian(8, 32, seed=50))
    (tmp_path / "score.py").write_text("import os, sys\nassert os.listdir(sys.argv[1]) == ['labelled.npz']\nprint(7)")
    options = ["--score", f"{sys.executable} {tmp_path / 'score.py'}", "--max-drop", 1]
    options += ["--validate", tmp_path / "labelled.npz"]
    options += ["--routes", "-fuse=[on|off]", "--trial-time", 0.01, "--duration", 0.01] * (command == "tune")
    report = lower(network(), rows(8), *options, command=command)
    assert report["check"]["score"]["candidate"] == 7
    assert not any(trial["error_message"] for trial in report.get("trials", []))


# ---- Too little data ----


@pytest.mark.parametrize("command", ["build", "quantize", "tune"])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_eight_bits_need_eight_samples_or_a_limit(command, precision, lower, tmp_path):
    assert "need --data" in lower(network(), None, command=command, precision=precision, status=2)
    assert "the data has 7" in lower(network(), rows(3, 4), command=command, precision=precision, status=2)
    assert not (tmp_path / "out").exists()
    if command != "tune":
        lower(network(), rows(4, 4), command=command, precision=precision)
        lower(network(), rows(1), "--max-error", "none", command=command, precision=precision)


@pytest.mark.parametrize("batches", [rows(1) * 12, [{"x": np.zeros((64, 32), np.float32)}]])
def test_copies_of_a_sample_count_once(batches, lower):
    assert "the data has 1, not counting repeats" in lower(network(), batches, status=2)


def test_a_vector_is_one_sample(lower):
    model = make_model(f"(float[32] x) => (float[32] y) {{ {LAYERS} }}", WEIGHTS)
    assert "the data has 1" in lower(model, [{"x": gaussian(32)}], status=2)


def test_auto_tries_eight_bits_only_on_enough_data(lower):
    for count, tries in (7, False), (8, True):
        mixes = lower(network(), rows(count), "--target", "sm_90a", precision="auto")["mixes"]
        assert any(mix["quantized_layers"] for mix in mixes) == tries


def test_placeholder_scales_can_be_timed_but_not_used(lower, tmp_path):
    engine, batch = tmp_path / "out", rows(2)[0]
    report = lower(network(), None, "--max-error", "none")
    assert (report["placeholder_scales"], report["check"]["passed"]) == (True, False)
    assert kiln_json("inspect", engine)["placeholder_scales"]
    kiln("bench", engine, "--warm-up", 0, "--duration", 0.01)
    np.save(tmp_path / "x.npy", batch["x"])
    assert "placeholder" in refusal("run", engine, "--data", tmp_path / "x.npy", "-o", tmp_path / "results")
    run(engine, batch, "--allow-placeholder-scales")


@unsanitized
def test_the_library_refuses_as_the_command_does(tmp_path):
    import kiln as package  # which loads the library

    model, engine = save_model(network(), tmp_path / "m.onnx"), tmp_path / "out"
    with pytest.raises(package.UsageError, match="at least 8"):
        package.build(model, engine, precision="int8", data=rows(7))
    package.build(model, engine, precision="int8", max_error="none")
    with pytest.raises(package.KilnError, match="placeholder"):
        package.load(engine)
    package.load(engine, allow_placeholder_scales=True)


def test_the_mark_follows_the_scales_through_onnx_until_they_are_replaced(lower, tmp_path):
    lower(network(), None, "--max-error", "none", command="quantize", precision="int8")
    data = ["--data", save_batches(rows(8), tmp_path / "real")]
    assert kiln_json("build", tmp_path / "out", *data, "-o", tmp_path / "engine")["placeholder_scales"]
    assert "placeholder_scales" not in kiln_json("repair", tmp_path / "out", *data, "-o", tmp_path / "mended.onnx")


def test_trtexec_times_eight_bits_with_no_data_and_marks_the_engine(tmp_path):
    flags = [f"--onnx={save_model(network(), tmp_path / 'm.onnx')}", f"--saveEngine={tmp_path / 'e'}", "--int8"]
    assert "PASSED" in kiln("trtexec", *flags, "--warmUp=0", "--duration=0.01", "--device=cpu").stdout
    assert kiln_json("inspect", tmp_path / "e")["placeholder_scales"]


@pytest.mark.parametrize("weights", [gaussian(32, 32, scale=300), np.full((32, 32), 60, np.float32)])
def test_sixteen_bits_with_no_data_are_not_checked_and_do_not_overflow(weights, lower, tmp_path):
    text = """(float[1,32] x) => (float[1,32] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, v)  y = MatMul(c, v) }"""
    model = make_model(text, {"w": weights, "v": gaussian(32, 32, scale=1e-3)})
    check = lower(model, None, precision="fp16")["check"]
    assert (check["passed"], check["outcome"]) == (False, "not checked")
    assert "not checked" in kiln("build", tmp_path / "m.onnx", "--precision", "fp16", "-o", tmp_path / "out").stdout
    for x in gaussian(1, 32), np.ones((1, 32), np.float32):
        assert rel(run(tmp_path / "out", {"x": x})["y"], referee(model, {"x": x})["y"]) < 0.01


LOUD = "[loud] a = MatMul(x, w)  b = MatMul(a, w)  p = MatMul(b, v)"
BRANCHES = (
    f"then_branch = t () => (float[4,32] p) {{ {LOUD} }}",
    "else_branch = e () => (float[4,32] q) { q = MatMul(x, w) }",
)
TURN = "body = turn (int64 i, bool on) => (bool again, float[4,32] r)"
NESTED = {
    "then": f"y = If<{', '.join(BRANCHES)}>(flag)",
    "else": f"other = Not(flag)  y = If<{', '.join(BRANCHES)}>(other)",
    "loop": f"y = Loop<{TURN} {{ again = Identity(on)  {LOUD}  r = Neg(p) }}>(two, yes)",
    "both": f"y = Loop<{TURN} {{ again = Identity(on)  r = If<{', '.join(BRANCHES)}>(flag) }}>(two, yes)",
    "scan": f"""y = Scan<num_scan_inputs=1, scan_output_axes=[1], body = s (float[32] row) => (float[4,32] r) {{
        {LOUD}  r = Add(p, row) }}>(x)""",
}


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("kind", NESTED)
def test_what_would_overflow_in_a_nested_graph_stays_wide(kind, has_data, lower, tmp_path):
    result = "float[4,32]" if kind in ("then", "else") else "float[T,4,32]"
    weights = {"w": gaussian(32, 32, scale=300), "v": gaussian(32, 32, scale=1e-3), "two": 2, "yes": True}
    model = make_model(f"(float[4,32] x, bool flag) => ({result} y) {{ {NESTED[kind]} }}", weights)
    batches = [{"x": gaussian(4, 32), "flag": np.array(flag)} for flag in (False, True)]
    assert lower(model, batches * has_data, precision="fp16")["widened"] == []
    for batch in batches:
        assert rel(run(tmp_path / "out", batch)["y"], referee(model, batch)["y"]) < 0.01


def test_a_choice_is_widened_with_the_scores_that_it_reads(lower, tmp_path):
    text = f"(float[N,32] x) => (int64[N] label) {{ {LAYERS}  z = Add(y, big)  label = ArgMax<axis=1, keepdims=0>(z) }}"
    model, batch = make_model(text, WEIGHTS | {"big": np.float32(900)}), rows(200)[0]
    assert lower(model, rows(64), precision="bf16")["product_types"] == {"bf16": 3}
    assert np.mean(run(tmp_path / "out", batch)["label"] == referee(model, batch)["label"]) > 0.95


# ---- The limit ----


@pytest.mark.parametrize(
    "stored",
    [
        "u = DequantizeLinear(codes, step)",
        "q = QuantizeLinear(w, step, zero)  u = DequantizeLinear(q, step, zero)",
        "h = Cast<to=16>(w)  u = Cast<to=1>(h)",
    ],
)
def test_a_narrow_weight_excuses_no_error_of_fp16(stored, lower, tmp_path):
    text = f"""(float[8,32] x, float[8,32] z) => (float[8,32] y) {{
        p = MatMul(x, w)  n = MatMul(z, w)  d = Sub(n, p)  {stored}  k = MatMul(d, u)  y = MatMul(k, w) }}"""
    codes = gaussian(32, 32, scale=30).clip(-127, 127).astype(np.int8)
    model = make_model(text, WEIGHTS | {"codes": codes, "step": np.float32(0.008), "zero": np.int8(0)})
    batch = {"x": gaussian(8, 32), "z": gaussian(8, 32) + gaussian(8, 32, scale=0.02, seed=1)}
    assert lower(model, [batch], precision="fp16")["widened"]
    assert rel(run(tmp_path / "out", batch)["y"], referee(model, batch)["y"]) < 0.005


def test_a_quantized_model_keeps_its_limit_when_its_floats_are_lowered(lower, tmp_path):
    lower(network(), rows(16), command="quantize")
    assert lower(onnx.load(tmp_path / "out"), rows(16), precision="bf16")["widened"] == []


# ---- The declared range ----

GRAM = "a = MatMul(x, w)  r = Relu(a)  t = Transpose<perm={}>(r)  [sum] g = MatMul(t, r)  y = MatMul(g, v)"
SUMS = {
    "rows": (f"(float[N,32] x) => (float[32,32] y) {{ {GRAM.format([1, 0])} }}", (8, 32), (4096, 32)),
    "length": (f"(float[N,T,32] x) => (float[N,32,32] y) {{ {GRAM.format([0, 2, 1])} }}", (2, 8, 32), (2, 4096, 32)),
    "branch": (
        f"""(float[N,32] x) => (float[32,32] z) {{ n = Size(x)  any = Cast<to=9>(n)
            z = If<then_branch = t () => (float[32,32] y) {{ {GRAM.format([1, 0])} }},
                   else_branch = e () => (float[32,32] q) {{ q = Neg(v) }}>(any) }}""",
        (8, 32),
        (4096, 32),
    ),
}


@pytest.mark.parametrize("axis", SUMS)
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.01), ("fp8", 0.05)])
def test_a_sum_is_right_at_the_largest_declared_shape(axis, precision, limit, lower, tmp_path):
    text, short, long = SUMS[axis]
    model = make_model(text, {"w": gaussian(32, 32), "v": gaussian(32, 32, scale=0.01)})
    batches = [{"x": gaussian(*short, scale=2, seed=seed)} for seed in range(8)]
    assert "fp32" not in lower(model, batches, precision=precision)["product_types"]
    shapes = ["--min-shapes", "x".join(map(str, short)), "--max-shapes", "x".join(map(str, long))]
    report = lower(model, batches, *shapes, precision=precision)
    assert "sum" in report["kept_in_fp32"]["its values are too large"]
    assert report["product_types"][precision] == 1
    batch = {"x": gaussian(*long, scale=2)}
    assert_close(run(tmp_path / "out", batch), referee(model, batch), limit)


def test_a_range_too_large_to_run_is_extrapolated_and_a_plain_batch_costs_nothing(lower):
    weights, batches = {"w": gaussian(32, 32, scale=0.004), "v": gaussian(32, 32, scale=0.1)}, rows(8)
    shapes = ["--min-shapes", "1x32", "--max-shapes", f"{1 << 27}x32"]
    report = lower(make_model(SUMS["rows"][0], weights), batches, *shapes, command="autocast", precision="fp16")
    assert "sum" in report["kept_in_fp32"]["its values are too large"]
    assert lower(network(), batches, *shapes, command="autocast", precision="fp16")["kept_in_fp32"] == {}


# ---- Recipes ----


def test_a_rule_that_had_no_effect_is_reported(tmp_path):
    fp8 = {"num_bits": [4, 3]}
    rules = {"default": {"enable": False}, "a.in*": {"enable": False}, "*t_quantizer": fp8, "y.*": fp8, "gone.*": fp8}
    (tmp_path / "recipe.json").write_text(json.dumps({"quant_cfg": rules | {"a.output*": {"enable": False}}}))
    words = [save_model(network(), tmp_path / "m.onnx"), "--data", save_batches(rows(8), tmp_path / "data")]
    words += ["--precision", "fp8", "--recipe", tmp_path / "recipe.json", "--nodes-to-exclude", "y"]
    said = kiln("quantize", *words, "-o", tmp_path / "q.onnx").stderr
    idle = {line.split('"')[1]: line for line in said.splitlines() if "the rule" in line}
    assert idle.keys() == {"a.in*", "y.*", "gone.*"}
    assert "pinned" in idle["y.*"] and "matches nothing" in idle["gone.*"] and "overrule" in idle["a.in*"]
