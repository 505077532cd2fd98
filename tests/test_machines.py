"""Machines that lack something, played by a stand-in for the driver. Its kernels compute nothing."""

import json
from pathlib import Path

import pytest

from kit import FIXTURES, KILN, SMALL, gaussian, kiln, make_model, refusal, save_batches, save_model

FAKE = {"LD_LIBRARY_PATH": Path(KILN).parent / "fake_cuda"}
BARE = FAKE | {"KILN_NVRTC": "/nowhere", "KILN_CACHE_DIR": "/proc/read-only"}
BRIEF = ["--device", "cuda", "--warm-up", 0, "--duration", 0]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("machines") / "small.kiln"
    kiln("build", SMALL, "--target", "sm_90a", "--min-shapes", "1x32x4x4", "--max-shapes", "4x32x4x4", "-o", path)
    return path


@pytest.mark.parametrize(
    ("machine", "options", "words"),
    [
        ({"FAKE_CUDA_VERSION": "11080"}, [], "is for CUDA 11.8"),
        ({"FAKE_CUDA_CAPABILITY": "70"}, [], "Turing"),
        ({"FAKE_CUDA_BYTES": "100"}, [], "GPU memory"),
        ({"FAKE_CUDA_CAPABILITY": "86"}, [], "NVRTC"),
        ({}, ["--ignore-kernels"], "NVRTC"),
        ({"FAKE_CUDA_CAPABILITY": "86"}, ["--no-compile"], "--no-compile"),
        ({}, ["--device", "cuda:2"], "2 GPU"),
        ({}, ["--shapes", "x:1x31x4x4"], "[N, 32, H, W]"),
    ],
)
def test_each_lack_has_its_own_message(machine, options, words, engine):
    assert words in refusal("bench", engine, *BRIEF, *options, env=BARE | machine)


def test_an_engine_for_this_gpu_needs_no_compiler_and_no_cache(engine):
    options = [*BRIEF, "--device", "cuda:1", "--no-compile", "--shapes", "3x32x4x4", "--streams", 2, "--json"]
    assert json.loads(kiln("bench", engine, *options, env=BARE).stdout)["device"].startswith("cuda:1")


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_measuring_a_deep_model_keeps_few_of_its_tensors(precision, tmp_path):
    depth, x = 32, gaussian(16384, 64)
    layers = " ".join(f"p{i} = MatMul(x{i}, w)  x{i + 1} = Tanh(p{i})" for i in range(depth))
    model = make_model(f"(float[N,64] x0) => (float[N,64] x{depth}) {{ {layers} }}", {"w": gaussian(64, 64)})
    files = [save_model(model, tmp_path / "deep.onnx"), "--data", save_batches([{"x0": x}], tmp_path / "data")]
    options = ["--precision", precision, "--max-error", "none", "--device", "cuda", "--effort", 0]
    kiln("build", *files, *options, "-o", tmp_path / "deep.kiln", env=FAKE | {"FAKE_CUDA_BYTES": str(16 * x.nbytes)})


def test_fp8_on_an_older_gpu_says_that_it_is_fp16():
    done = kiln("bench", FIXTURES / "format-1.kiln", *BRIEF, env=FAKE | {"FAKE_CUDA_CAPABILITY": "86"})
    assert "FP16" in done.stderr


def test_the_doctor_says_what_is_there_and_what_is_not(tmp_path):
    def examine(env):
        return json.loads(kiln("doctor", "--json", env=env).stdout)

    well, ill = examine(FAKE | {"KILN_CACHE_DIR": tmp_path}), examine(BARE | {"FAKE_CUDA_VERSION": "11080"})
    assert (len(well["gpus"]), well["cache"]) == (2, {"folder": str(tmp_path)})
    assert "problem" not in json.dumps(well)
    assert [name for name, part in ill.items() if "problem" in part] == ["driver", "nvrtc", "cache"]
    assert "CUDA 11.8" in kiln("doctor", env=BARE | {"FAKE_CUDA_VERSION": "11080"}).stdout


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="there is a driver")
def test_no_driver():
    assert "no NVIDIA driver" in refusal("bench", SMALL, *BRIEF)
