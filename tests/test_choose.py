"""kiln choose: the table of precisions, and the choice among them."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

from kit import (
    DEVICE,
    KILN,
    gaussian,
    kiln,
    kiln_json,
    make_model,
    referee,
    refusal,
    rel,
    run_batches,
    save_batches,
    save_model,
)

BRIEFLY = ["--duration", "0.01"]
# The estimates for a GPU are the same in every run, and at this size each narrower type is clearly faster.
ESTIMATED = ["--target", "sm_90a", "--opt-shapes", "x:8192x512"]


def network(width):
    text = (
        f"(float[N,{width}] x) => (float[N,{width}] y) {{ a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)  d = Relu(c)"
    )
    weights = {name: gaussian(width, width, scale=width**-0.5, seed=seed) for seed, name in enumerate("uvw")}
    return make_model(text + "  y = MatMul(d, w) }", weights)


def prepared(folder, width, count=8, name="m.onnx"):
    batches = [{"x": gaussian(4, width, seed=seed)} for seed in range(count)]
    return [save_model(network(width), folder / name), "--data", save_batches(batches, folder / "data")]


def by_name(report):
    return {row["name"]: row for row in report["precisions"]}


def test_every_precision_is_measured_on_the_same_held_out_samples(tmp_path):
    model, _, data = given = prepared(tmp_path, 64)
    report = kiln_json("choose", *given, *BRIEFLY)
    rows = by_name(report)
    assert list(rows) == ["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int8-weights", "int4-weights"]
    assert (rows["tf32"]["outcome"] == "skipped") == (DEVICE == "cpu")
    assert (report["samples"], report["is_estimate"]) == ({"count": 8, "from": "held out"}, False)
    errors = [rows[name]["errors"]["rel"] for name in ("fp32", "fp16", "bf16", "int8", "int4-weights")]
    assert errors == sorted(errors)
    assert rows["fp32"]["memory"]["weights"] == 3 * 64 * 64 * 4

    passing = [row for row in rows.values() if row["outcome"] == "passed"]
    fastest = min(row["milliseconds"] for row in passing)
    best = min((row for row in passing if row["milliseconds"] <= 1.1 * fastest), key=lambda row: row["errors"]["nrmse"])
    assert [row for row in rows.values() if row.get("chosen")] == [best]
    assert (report["choice"], report["command"]) == (best["name"], best["command"])

    # FP16's own check takes all eight files, but its row has the two that INT8 was judged by.
    held_out = [dict(np.load(data / f"{number:04}.npz")) for number in (1, 4)]
    kiln("build", *given, "--precision", "fp16", "-o", tmp_path / "e")
    outputs = [each["y"] for each in run_batches(tmp_path / "e", held_out)]
    exact = [referee(model, each)["y"] for each in held_out]
    assert rows["fp16"]["errors"]["rel"] == pytest.approx(rel(outputs, exact), rel=0.005)


def test_the_command_builds_what_its_row_measured(tmp_path):
    given = prepared(tmp_path, 64, name="it's a model.onnx")
    report = kiln_json("choose", *given, *BRIEFLY, "--precisions", "int8,int4-weights", "--max-error", "rel=0.5")
    assert len(report["precisions"]) == 2
    for row in report["precisions"]:
        assert "--duration" not in row["command"]
        line = shlex.quote(KILN) + row["command"].removeprefix("kiln") + " --json --quiet"
        built = json.loads(subprocess.check_output(line, shell=True, cwd=tmp_path))
        assert built["check"]["outputs"][0]["rel"] == pytest.approx(row["errors"]["rel"], rel=0.01)
        assert (tmp_path / "it's a model.kiln").exists()


def test_a_limit_moves_the_choice_and_estimates_are_called_so(tmp_path):
    given = [*prepared(tmp_path, 512), *ESTIMATED, "--precisions", "fp32,fp16,bf16"]
    report = kiln_json("choose", *given)
    rows = by_name(report)
    assert (report["choice"], report["is_estimate"], report["limits"]) == ("fp16", True, "default")
    assert rows["bf16"]["milliseconds"] == pytest.approx(rows["fp16"]["milliseconds"], rel=0.05)
    assert rows["fp16"]["memory"]["weights"] == rows["fp32"]["memory"]["weights"] / 2

    shown = kiln("choose", *given, "--max-error", "rel=1e-5").stdout
    assert "Estimated ms" in shown
    assert "Nothing ran on a GPU" in shown
    assert "\n* fp32 " in shown
    assert '\nfp16, missed: rel of "y"' in shown
    assert "--precision fp32 " in shown.split("Ship fp32.")[1]


def test_the_users_score_has_a_column_and_decides(tmp_path):
    model, _, data = given = prepared(tmp_path, 64)
    np.save(tmp_path / "exact.npy", [referee(model, dict(np.load(file)))["y"] for file in sorted(data.iterdir())][:3])
    validation = save_batches([dict(np.load(file)) for file in sorted(data.iterdir())[:3]], tmp_path / "validation")
    (tmp_path / "score.py").write_text(
        "import glob, sys, numpy\n"
        "given = numpy.array([numpy.load(file)['y'] for file in sorted(glob.glob(sys.argv[1] + '/*'))])\n"
        f"print(100 - 100 * abs(given - numpy.load({str(tmp_path / 'exact.npy')!r})).mean())"
    )
    scoring = ["--score", f"{sys.executable} {tmp_path / 'score.py'}", "--max-drop", "0.1", "--validate", validation]
    report = kiln_json("choose", *given, *BRIEFLY, *scoring, "--precisions", "fp16,int8")
    half, codes = report["precisions"]
    assert report["reference_score"] > half["score"] > 99.9 > codes["score"] > 90
    assert (report["choice"], codes["outcome"]) == ("fp16", "missed")
    assert report["samples"] == {"count": 12, "from": "validate"}


def test_what_does_not_suit_is_skipped_with_a_reason(tmp_path):
    model = make_model("(float[1,32,8,8] x) => (float[1,32,8,8] y) { y = Conv(x, w) }", {"w": gaussian(32, 32, 1, 1)})
    data = save_batches([{"x": gaussian(1, 32, 8, 8)}], tmp_path / "data")
    report = kiln_json("choose", save_model(model, tmp_path / "m.onnx"), "--data", data, "--target", "sm_75")
    reasons = {name: row["summary"] for name, row in by_name(report).items() if row["outcome"] == "skipped"}
    assert set(by_name(report)) - set(reasons) == {"fp32", "fp16"}
    assert "at least 8 samples" in reasons["int8"]
    assert "no tensor cores" in reasons["fp8"]
    assert "convolutions" in reasons["int4-weights"]
    assert report["samples"] == {"count": 1, "from": "data"}


def test_wrong_usage_and_a_table_with_no_pass(tmp_path):
    model, *data = prepared(tmp_path, 64)
    assert "needs --data" in refusal("choose", model, status=2)
    assert "one of" in refusal("choose", model, *data, "--precisions", "fp16,fp12", status=2)
    assert "nothing" in refusal("choose", model, *data, "--max-error", "nothing:rel=1", status=2)
    assert "would overwrite" in refusal("choose", model, *data, "--report", model, status=2)
    kiln("build", model, "-o", tmp_path / "e")
    assert "is an engine" in refusal("choose", tmp_path / "e", *data, status=2)
    report = kiln_json("choose", model, *data, *BRIEFLY, "--precisions", "bf16", "--max-error", "rel=1e-6", status=3)
    assert (report["choice"], report["precisions"][0]["outcome"]) == (None, "missed")
