"""The command line itself, and the library behind it."""

import pytest

from kit import gaussian, kiln, kiln_json, make_model, save_model


@pytest.fixture
def model(tmp_path):
    text = "(float[N,64] x) => (float[N,32] y) { p = MatMul(x, w)  y = Softmax(p) }"
    return save_model(make_model(text, {"w": gaussian(64, 32)}), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("frobnicate MODEL", "no command"),
        ("build MODEL", "-o is missing"),
        ("build MODEL -o OUT --precision fp7", "fp32|fp16|bf16|fp8"),
        ("build MODEL -o OUT --max-error nope:rel=1", '"nope"'),
        ("build MODEL -o OUT --precision fp8 --recipe nope", "huggingface/vit/ptq/fp8"),
        ("build MODEL -o OUT --min-shapes x:4x64 --max-shapes x:2x64", "must rise"),
        ("quantize MODEL -o OUT --precision fp16", "needs --precision"),
        ("bench MODEL --shapes z:1x64", 'are "x"'),
        ("bench MODEL --shapes x:1xx", "not a shape"),
        ("bench MODEL --route -colour=red", "attention"),
        ("run MODEL -o OUT", "needs --data"),
    ],
)
def test_wrong_usage(arguments, words, model, tmp_path):
    assert (
        words
        in kiln(
            *({"MODEL": model, "OUT": tmp_path / "out"}.get(word, word) for word in arguments.split()), status=2
        ).stderr
    )
    assert not (tmp_path / "out").exists()


def test_messages_have_levels(model, tmp_path):
    command = ["build", "--precision", "fp16", model, "-o", tmp_path / "model.kiln"]
    assert "Device: " in kiln(*command).stderr
    assert [line.split(":")[1] for line in kiln(*command, "--log-level", "warning").stderr.splitlines()] == [" warning"]
    assert kiln(*command, "--quiet").stderr == ""


def test_bench_reports_every_manner_and_kernel(model):
    report = kiln_json("bench", model, "--shapes", "x:16x64", "--profile", "--warm-up", 0, "--duration", 0.05)
    for manner in (report, report["without_graph"], report["with_transfers"]):
        times = manner["latency_ms"]
        assert 0 < times["min"] <= times["median"] <= times["p90"] <= times["p95"] <= times["p99"] <= times["max"]
        assert manner["throughput"]["samples_per_second"] == pytest.approx(16e3 / times["mean"])
    assert [(row["kind"], row["nodes"], row["flops"]) for row in report["profile"]] == [
        ("matmul", ["p"], 2 * 16 * 64 * 32),
        ("reduce", ["y"], 0),
    ]
    assert sum(row["share"] for row in report["profile"]) == pytest.approx(1)
    assert "P99" in kiln("bench", model, "--profile", "--warm-up", 0, "--duration", 0).stdout.upper()


def test_inspect_shows_what_is_in_a_model(model):
    report = kiln_json("inspect", model, "--shapes", "x:3x64")
    assert report["inputs"] == [{"name": "x", "type": "fp32", "shape": ["N", 64]}]
    assert (report["operators"], report["parameters"], report["flops"]) == (
        {"MatMul": 1, "Softmax": 1},
        64 * 32,
        2 * 3 * 64 * 32,
    )
    assert "y: fp32[N, 32]" in kiln("inspect", model).stdout


def test_a_missing_compiler_says_how_to_get_one(model, tmp_path):
    done = kiln(
        "build",
        model,
        "--target",
        "sm_90a",
        "-o",
        tmp_path / "model.kiln",
        status=1,
        env={"KILN_NVRTC": "/nowhere", "KILN_CACHE_DIR": ""},
    )
    assert "pip install nvidia-cuda-nvrtc" in done.stderr
