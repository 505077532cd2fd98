"""A small ViT in each of PyTorch's four exports, from FP32 to a checked FP8 engine."""

import itertools
import json

import numpy as np
import onnx
import pytest

from examples import vit
from kit import DEVICE, assert_close, gaussian, kiln, kiln_json, referee, rel, run, run_batches, save_batches

LAYERS = 2
EXPORTS = list(itertools.product(["eager", "sdpa"], ["dynamo", "torchscript"], ["gelu", "gelu_fast"]))
RANGE = [f"--{which}-shapes=pixel_values:{n}x3x32x32" for which, n in (("min", 1), ("opt", 8), ("max", 64))]


def images(batch, seed=0):
    return {"pixel_values": gaussian(batch, 3, 32, 32, seed=seed)}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    return {
        (attention, exporter, activation): vit.export(
            vit.seeded_small(attention, activation, LAYERS),
            folder / f"{attention}-{exporter}-{activation}.onnx",
            exporter,
            32,
        )
        for attention, exporter, activation in EXPORTS
    }


@pytest.fixture(params=EXPORTS, ids="-".join)
def model(request, exports):
    return exports[request.param]


@pytest.fixture(params=["dynamo", "torchscript"])
def eager_model(request, exports):
    return exports["eager", request.param, "gelu"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_batches([images(4, seed) for seed in range(3)], tmp_path_factory.mktemp("data") / "calibration")


def kinds(report):
    return [(kernel["kind"], kernel["precision"]) for kernel in report["kernels"]]


@pytest.mark.parametrize("attention", ["fused", "decomposed"])
def test_matches_the_referee(model, attention):
    batches = [images(1), images(3)]
    for batch, actual in zip(batches, run_batches(model, batches, "--route", f"-attention={attention}"), strict=True):
        assert_close(actual, referee(model, batch))
    blocks = kiln_json("inspect", model, "--route", f"-attention={attention}")["attention"]
    assert [block["fused"] for block in blocks] == [attention == "fused"] * LAYERS
    assert all(block["fused"] or "decomposed" in block["reason"] for block in blocks)


@pytest.mark.parametrize("batch", [1, 5])
def test_every_export_has_the_same_few_kernels(exports, batch):
    plans = [
        kinds(kiln_json("inspect", path, "--shapes", f"pixel_values:{batch}x3x32x32")) for path in exports.values()
    ]
    assert all(plan == plans[0] for plan in plans)
    assert len(plans[0]) <= 7 * LAYERS + 9


def test_the_referee_runs_the_fp8_file(model, data, tmp_path):
    report = kiln_json("quantize", model, "--precision", "fp8", "--data", data, "-o", tmp_path / "fp8.onnx")
    assert (report["quantized_products"], report["widened"]) == (7 * LAYERS + 1, [])
    onnx.checker.check_model(tmp_path / "fp8.onnx", full_check=True)
    exact, theirs = (referee(path, images(4))["logits"] for path in (model, tmp_path / "fp8.onnx"))
    ours = run(tmp_path / "fp8.onnx", images(4))["logits"]
    assert 0.005 < rel(theirs, exact) < 0.15
    assert rel(ours, exact) < 1.25 * rel(theirs, exact)


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.005), ("bf16", 0.04), ("fp8", 0.25)])
def test_one_engine_serves_the_range(model, data, precision, limit, tmp_path):
    engine = tmp_path / "vit.kiln"
    assert kiln_json("build", model, "--precision", precision, "--data", data, *RANGE, "-o", engine)["check"]["passed"]
    plan = kinds(kiln_json("inspect", engine))
    assert plan.count(("attention", precision)) == LAYERS
    assert plan.count(("matmul", precision)) >= 4 * LAYERS + 1
    assert len(plan) <= 7 * LAYERS + 9
    batches = save_batches([images(n) for n in (1, 3, 50, 64)], tmp_path / "batches")
    without_a_compiler = {"KILN_NVRTC": "/nowhere", "KILN_CACHE_DIR": ""}
    kiln("run", engine, "--data", batches, "-o", tmp_path / "out", env=without_a_compiler)
    for file in batches.iterdir():
        assert (
            1e-5
            < rel(np.load(tmp_path / "out" / file.name)["logits"], referee(model, dict(np.load(file)))["logits"])
            < limit
        )


def test_an_fp16_export(data, tmp_path):
    model = vit.export(vit.seeded_small("sdpa", "gelu").half(), tmp_path / "half.onnx", image_size=32)
    kiln("build", model, "--precision", "fp8", "--data", data, "-o", tmp_path / "half.kiln")
    assert kinds(kiln_json("inspect", tmp_path / "half.kiln")).count(("attention", "fp8")) == LAYERS
    half = {"pixel_values": images(2)["pixel_values"].astype(np.float16)}
    assert_close(run(model, half), referee(model, half), 0.005)


@pytest.mark.parametrize("target", ["sm_90a", "sm_86"])
def test_builds_for_a_gpu_that_is_not_here(exports, data, target, tmp_path):
    model, engine = exports[EXPORTS[0]], tmp_path / "vit.kiln"
    kiln(
        "build",
        model,
        "--precision",
        "fp8",
        "--data",
        data,
        "--target",
        target,
        "--debug-dir",
        tmp_path / "debug",
        "-o",
        engine,
    )
    assert kiln_json("inspect", engine)["target"] == target
    assert engine.read_bytes().count(b"\x7fELF") == len(texts := list((tmp_path / "debug").glob("*.cu"))) > 5
    assert not any("layer" in text.read_text() for text in texts)
    assert json.loads((tmp_path / "debug" / "plan.json").read_text())["kernels"]
    assert rel(run(engine, images(2))["logits"], referee(model, images(2))["logits"]) < 0.15


def scales(path):
    """The number of scales of each DequantizeLinear."""
    graph = onnx.load(path).graph
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in graph.initializer}
    return [sizes[node.input[1]] for node in graph.node if node.op_type == "DequantizeLinear"]


def test_the_built_in_recipe(eager_model, data, tmp_path):
    options = ["--precision", "fp8", "--recipe", "huggingface/vit/ptq/fp8", "--data", data]
    report = kiln_json("quantize", eager_model, *options, "-o", tmp_path / "fp8.onnx")
    assert report["quantized_products"] == report["products"]
    weights, inputs, attention, norms = 6 * LAYERS + 2, 4 * LAYERS + 2, 4 * LAYERS, 2 * LAYERS + 1
    assert scales(tmp_path / "fp8.onnx") == [1] * (weights + inputs + attention + norms)
    kiln("build", eager_model, *options, "-o", tmp_path / "vit.kiln")
    assert kinds(kiln_json("inspect", tmp_path / "vit.kiln")).count(("attention", "fp8")) == LAYERS


def test_a_recipe_of_wildcards(eager_model, data, tmp_path):
    rules = {
        "*weight_quantizer": {"num_bits": [4, 3], "axis": 0},
        "*[qk]_bmm_quantizer": {"num_bits": [4, 3], "axis": None},
        "*.1.*": {"enable": False},
        "vit.embeddings.*": {"enable": False},
        "classifier.weight_quantizer": {"num_bits": [4, 3], "axis": None},
        "*lm_head*": {"enable": False},
        "default": {"enable": False},
    }
    (tmp_path / "recipe.json").write_text(json.dumps({"algorithm": "max", "quant_cfg": rules}))
    done = kiln(
        "quantize",
        eager_model,
        "--precision",
        "fp8",
        "--recipe",
        tmp_path / "recipe.json",
        "--data",
        data,
        "-o",
        tmp_path / "fp8.onnx",
    )
    assert sorted(scales(tmp_path / "fp8.onnx")) == [1, 1, 1, 64, 64, 64, 64, 64, 256]
    assert [line for line in done.stderr.splitlines() if "matches nothing" in line and "lm_head" not in line] == []
    assert "lm_head" in done.stderr


def test_a_static_export_takes_other_batches(tmp_path):
    for exporter in ("dynamo", "torchscript"):
        path = vit.export(vit.seeded_small("eager", "gelu"), tmp_path / f"{exporter}.onnx", exporter, 32, fixed_batch=1)
        actual = run(path, images(3), "--shapes", "pixel_values:3x3x32x32")["logits"]
        expected = [referee(path, {"pixel_values": row[None]})["logits"] for row in images(3)["pixel_values"]]
        assert rel(actual, np.concatenate(expected)) < 1e-4


@pytest.mark.skipif(DEVICE == "cpu", reason="compares a GPU with the CPU")
def test_the_gpu_is_as_accurate_as_the_cpu(eager_model, data, tmp_path):
    kiln("build", eager_model, "--precision", "fp8", "--data", data, "-o", tmp_path / "vit.kiln")
    exact = referee(eager_model, images(64))["logits"]
    on_gpu, on_cpu = (
        rel(run(tmp_path / "vit.kiln", images(64), "--device", d)["logits"], exact) for d in (DEVICE, "cpu")
    )
    assert on_gpu <= 1.25 * on_cpu
