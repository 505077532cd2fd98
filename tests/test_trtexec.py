"""Scripts written for trtexec."""

import json
import re

import numpy as np
import pytest

from kit import DEVICE, SMALL, SMALL_DATA, kiln, kiln_json, referee

BRIEF = ["--warmUp=0", "--duration=0", "--shapes=x:2x32x2x2", f"--device={DEVICE}"]


@pytest.fixture
def raw(tmp_path):
    """The flags that give an input and its right output."""
    np.load(SMALL_DATA).tofile(tmp_path / "x.bin")
    referee(SMALL, {"x": np.load(SMALL_DATA)})["y"].tofile(tmp_path / "y.bin")
    return f"--loadInputs='x':{tmp_path / 'x.bin'}", f"--loadRefOutputs=y:{tmp_path / 'y.bin'}"


def test_building_loading_and_exporting(raw, tmp_path):
    engine, shapes = tmp_path / "model.trt", ["--minShapes=x:1x32x2x2", "--maxShapes=x:4x32x2x2"]
    built = kiln("trtexec", f"--onnx={SMALL}", "--fp16", *shapes, *BRIEF, f"--saveEngine={engine}", "--skipInference")
    assert "Throughput" not in built.stdout
    described = kiln_json("inspect", engine)
    assert (described["precision"], described["shapes"]["max"]) == ("fp16", {"x": [4, 32, 2, 2]})

    exports = [f"--export{name}={tmp_path / name}" for name in ("Output", "Times", "Profile", "LayerInfo")]
    shown = kiln(
        "trtexec", f"--loadEngine={engine}", raw[0], *BRIEF, "--iterations=20", "--percentile=50", *exports
    ).stdout
    for line in ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"):
        assert re.search(rf"\[I\] {line}: min = .* ms, median = .* ms, percentile\(50%\) = \S+ ms\n", shown)
    assert float(re.search(r"Throughput: (\S+) qps", shown)[1]) > 0
    assert shown.splitlines()[-1].startswith("&&&& PASSED")
    output, times, profile, layers = (json.loads((tmp_path / e.split("/")[-1]).read_text()) for e in exports)
    assert (output[0]["name"], output[0]["dimensions"]) == ("y", "2x8")
    np.testing.assert_allclose(output[0]["values"], np.fromfile(tmp_path / "y.bin", np.float32), atol=0.01)
    assert len(times) >= 20
    assert sum(row["percentage"] for row in profile[1:]) == pytest.approx(100)
    assert [row["name"] for row in profile[1:]] == [row["Name"] for row in layers["Layers"]]


def test_a_sweep_is_gated_by_raw_references(raw, tmp_path):
    cache = f"--tuningCacheFile={tmp_path / 'cache'}"
    sweep = [
        f"--onnx={SMALL}",
        *BRIEF,
        *raw,
        "--tuneBuildRoutes=-fuse=[on|off]",
        f"--saveEngine={tmp_path / 'e'}",
        cache,
    ]
    sweep += ["--accuracyAlgorithm=lInf", "--accuracyThreshold=0.01", "--trial-time=0.01", "--skipInference"]
    assert "[1]:-fuse=off" in kiln("trtexec", *sweep, "--dryRun").stdout
    kiln("trtexec", *sweep)
    kiln("trtexec", "--continue", cache, "--skipInference")
    header, *rows = map(json.loads, (tmp_path / "cache").read_text().splitlines())
    assert (header["accuracy_algorithm"], [row["crash"] for row in rows]) == ("LInf", [False, False])
    np.ones(16, np.float32).tofile(tmp_path / "y.bin")
    assert "&&&& FAILED" in kiln("trtexec", *sweep, status=3).stdout


def test_flags_without_meaning_warn_and_wrong_ones_fail(raw, tmp_path):
    assert "--useDLACore has no meaning here" in kiln("trtexec", f"--onnx={SMALL}", *BRIEF, "--useDLACore=0").stderr
    assert "--fp61" in kiln("trtexec", f"--onnx={SMALL}", "--fp61", status=2).stderr
    assert len(json.loads(kiln("trtexec", "--helpBuildRoute=fuse").stdout)["tuner_options"]) == 1
    (tmp_path / "x.bin").write_bytes(bytes(10))
    assert "10 bytes" in kiln("trtexec", f"--onnx={SMALL}", *BRIEF, raw[0], status=1).stderr
