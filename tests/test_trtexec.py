"""Scripts written for trtexec."""

import json
import re
import signal
import subprocess

import numpy as np
import pytest

from kit import DEVICE, KILN, SMALL, SMALL_DATA, gaussian, kiln, kiln_json, make_model, referee, save_model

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


def test_tensorrts_timing_cache_and_memory_pool_stop_nothing(tmp_path):
    (cache := tmp_path / "timing.cache").write_bytes(contents := bytes(range(256)))
    flags = [f"--timingCacheFile={cache}", "--memPoolSize=workspace:1B", "--decomposableAttentions=*", "--iterations=0"]
    assert "left as it is" in kiln("trtexec", f"--onnx={SMALL}", *BRIEF, *flags).stderr
    assert cache.read_bytes() == contents


def test_wildcards_and_files_for_only_some_inputs(tmp_path):
    text = """(float[N,3] in_a, float[N,3] in_b, float[M] other) => (float[N,3] y, float[M] z) {
        y = Sub(in_a, in_b)  z = Neg(other) }"""
    model, exported = save_model(make_model(text), tmp_path / "m.onnx"), tmp_path / "out.json"
    for seed in range(2):
        gaussian(2, 3, seed=seed).tofile(tmp_path / f"{seed}.bin")
    flags = [f"--onnx={model}", *BRIEF, "--shapes=other:5,*:2x3", f"--exportOutput={exported}"]
    for precision in ([], ["--int8"]):
        done = kiln("trtexec", *flags, *precision, f"--loadInputs='in_*':{tmp_path}/0.bin,in_b:{tmp_path}/1.bin")
        assert "lacks some inputs" in done.stderr
        y, z = json.loads(exported.read_text())
        np.testing.assert_allclose(y["values"], (gaussian(2, 3) - gaussian(2, 3, seed=1)).ravel(), atol=1e-6)
        assert len(set(z["values"])) == 5
    slip = kiln("trtexec", *flags, f"--loadInputs=in_a:{tmp_path}/0.bin,in_c:{tmp_path}/1.bin", status=2)
    assert "in_c" in slip.stderr
    assert '"x*"' in kiln("trtexec", f"--onnx={model}", "--shapes=x*:2x3", status=2).stderr


def test_a_duration_of_minus_one_runs_until_it_is_stopped():
    command = [KILN, "trtexec", f"--onnx={SMALL}", *BRIEF, "--duration=-1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "until it is stopped" in line)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.send_signal(signal.SIGINT)
        assert "PASSED" in process.communicate()[0]
