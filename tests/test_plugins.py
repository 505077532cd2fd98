"""Custom operators."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from kit import (
    DEVICE,
    KILN,
    assert_close,
    floats,
    gaussian,
    kiln,
    kiln_json,
    make_model,
    refusal,
    run,
    run_batches,
    save_batches,
    save_model,
    unsanitized,
)

LIMITER, AWKWARD = (Path(KILN).with_name(f"lib{name}.so").resolve() for name in ("limiter", "awkward"))
W, X = gaussian(40, 40, scale=0.2), gaussian(6, 40)


def custom_model(text, weights=None):
    model = make_model(text, weights)
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 3) for domain in ("example", "test"))
    return model


MODEL = custom_model(
    """(float[N,40] x) => (float[N,40] y, float[N] peaks) {
    v = example.Limiter<limit=0.4>(w)  p = MatMul(x, v)  q = Transpose(p)  a = example.Limiter<limit=0.5>(q)
    b = example.Limiter<limit=1.5>(q)  s = Sub(b, a)  t = Transpose(s)
    u, peaks = example.Limiter(t)  y = MatMul(u, w) }""",
    {"w": W},
)


def expected_of(x):
    def limited(rows, limit):
        return rows * np.minimum(1, limit / np.maximum(np.abs(rows).max(1, keepdims=True), 1e-30))

    q = (x @ limited(W, 0.4)).T
    t = (limited(q, 1.5) - limited(q, 0.5)).T
    return {"y": limited(t, 1) @ W, "peaks": np.abs(t).max(1)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(MODEL, "model.onnx")
    save_batches([{"x": X}], tmp_path / "data")
    return tmp_path


def test_the_example_runs_at_any_shape():
    batches = [{"x": gaussian(rows, 40)} for rows in (1, 70)]
    for actual, batch in zip(run_batches(MODEL, batches, "--plugin", LIMITER), batches, strict=True):
        assert_close(actual, expected_of(batch["x"]))


def test_an_engine_names_its_operators_and_never_loads_their_library(folder):
    shutil.copy(LIMITER, "mine.so")
    report = kiln_json("build", "model.onnx", "--plugin=mine.so", "--precision=fp16", "--data=data", "-o", "m.kiln")
    assert report["check"]["passed"]
    message = refusal("run", "m.kiln", "--data=data", "-o", "out")
    assert "example.Limiter" in message and "--plugin" in message
    assert_close(run("m.kiln", {"x": X}, "--plugin", LIMITER, "--plugin", AWKWARD), expected_of(X), 0.01)


def test_a_sweep_passes_the_library_on_and_its_cache_does_not(folder):
    quickly = ["--duration=0.01", "--trial-time=0.01", "--device", DEVICE, "--cache=sweep.jsonl", "-o", "m.kiln"]
    kiln("tune", "model.onnx", "--plugin", LIMITER, "--data=data", "--routes=-fuse=[on|off]", *quickly)
    assert "example.Limiter" in refusal("tune", "--continue", *quickly)
    kiln("tune", "--continue", "--plugin", LIMITER, *quickly)


@unsanitized
def test_python_builds_and_loads_with_a_plug_in(folder):
    import kiln as package  # which loads the library

    package.autocast("model.onnx", "half.onnx", data=[{"x": X}], plugin=LIMITER, device=DEVICE)
    assert {(entry.domain, entry.version) for entry in onnx.load("half.onnx").opset_import} >= {("example", 3)}
    assert_close(package.load("half.onnx", plugin=[LIMITER], device=DEVICE)(X), expected_of(X), 0.01)
    with pytest.raises(package.UnsupportedError, match=r"example\.Limiter"):
        package.load("half.onnx", device=DEVICE)


SIGNS = custom_model("""(float[N] x) => (bool[N] negative, int16[N] whole, float[N] twice, int64 count) {
    a, b, same = test.Signs(x)  negative, whole, twice, count = test.Signs(x, same) }""")


def test_outputs_of_several_types_and_empty_tensors():
    batches = [{"x": gaussian(count, scale=100)} for count in (37, 0, 1)]
    for actual, batch in zip(run_batches(SIGNS, batches, "--plugin", AWKWARD), batches, strict=True):
        twice = 2 * batch["x"]
        count = np.array(len(twice) + 1)
        assert_close(
            actual, {"negative": twice < 0, "whole": twice.astype(np.int16), "twice": twice, "count": count}, 0
        )


@pytest.mark.parametrize(("model", "library"), [(MODEL, LIMITER), (SIGNS, AWKWARD)], ids=["example", "awkward"])
def test_kernels_compile_for_a_gpu(model, library, folder):
    kiln(
        "build",
        save_model(model, "m.onnx"),
        "--plugin",
        library,
        "--target=sm_90a",
        "--debug-dir=debug",
        "-o",
        "m.kiln",
    )
    plans = [json.loads(path.read_text()) for path in Path("debug").rglob("plan.json")]
    assert any(kernel.get("family") == "custom" for plan in plans for kernel in plan["kernels"])


def test_a_shape_may_follow_a_constant_and_failures_name_the_node(folder):
    def head(count):
        text = f"(float[3] x, int64 given) => (float[K] y) {{ y = Head(x, {count}) }}"
        return save_model(custom_model(text, {"two": np.array(2)}), "head.onnx")

    options = ["--plugin", AWKWARD, "--device", "cpu"]
    inputs = {"x": floats(1, 2, -3), "given": np.array(2)}
    assert_close(run(head("two"), inputs, "--plugin", AWKWARD, "--device", "cpu"), {"y": floats(1, 2)}, 0)
    np.savez("bad.npz", x=floats(1, -2, 3), given=np.array(2))
    assert '"y" (Head): element 1 is negative' in refusal("run", head("two"), *options, "--data=bad.npz", "-o", "out")
    assert '"y" (Head): its count must be' in refusal("run", head("given"), *options, "--data=bad.npz", "-o", "out")
    np.savez("good.npz", **inputs)
    for_gpu = ["--plugin", AWKWARD, "--target=sm_90a", "--data=good.npz", "-o", "head.kiln"]
    assert "no kernel for the GPU" in refusal("build", head("two"), *for_gpu)


def test_a_wrong_library_is_named(folder):
    shutil.copy(LIMITER, "copy.so")
    command = ["run", "model.onnx", "--data=data", "-o", "out"]
    assert "--plugin absent.so: it cannot be loaded" in refusal(*command, "--plugin=absent.so")
    assert "not a kiln plug-in" in refusal(*command, "--plugin", Path(KILN).with_name("libkiln.so.0"), status=2)
    assert "Limiter is defined by" in refusal(*command, "--plugin", LIMITER, "--plugin=copy.so", status=2)
