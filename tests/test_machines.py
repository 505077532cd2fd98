"""Machines that lack something, played by a stand-in for the driver. Its kernels compute nothing."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kit import DEVICE, FIXTURES, KILN, SMALL, gaussian, kiln, make_model, refusal, save_batches, save_model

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
    assert [gpu["kernel"] for gpu in well["gpus"]] == [{"is_right": False}] * 2  # they ran, and computed nothing
    assert [name for name, part in ill.items() if "problem" in part] == ["driver", "nvrtc", "cache"]
    assert "CUDA 11.8" in kiln("doctor", env=BARE | {"FAKE_CUDA_VERSION": "11080"}).stdout


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
def test_the_doctor_runs_a_kernel():
    assert json.loads(kiln("doctor", "--json").stdout)["gpus"][0]["kernel"] == {"is_right": True}


@pytest.fixture
def nvidia():
    """Where pip has put NVRTC 12.4, and PyTorch's 13."""
    return Path(importlib.util.find_spec("nvidia.cuda_nvrtc").submodule_search_locations[0]).parent


def examine_nvrtc(driver, capability, **env):
    machine = {"FAKE_CUDA_VERSION": driver, "FAKE_CUDA_CAPABILITY": capability, "KILN_NVRTC": "", "KILN_NVRTC_PATH": ""}
    return json.loads(kiln("doctor", "--json", env=FAKE | machine | env).stdout)["nvrtc"]


@pytest.mark.parametrize(("driver", "capability", "major"), [("12040", "86", "12"), ("13000", "120", "13")])
def test_nvrtc_is_found_and_suits_the_driver_and_the_gpu(driver, capability, major, nvidia, tmp_path):
    """NVRTC 12.4 does not know sm_120, and a driver for CUDA 12 loads nothing of NVRTC 13's."""
    (packages := tmp_path / "a [venv]" / "lib" / "python3.10" / "site-packages").mkdir(parents=True)
    (packages / "nvidia").symlink_to(nvidia)
    (programs := tmp_path / "a [venv]" / "bin").mkdir()
    found = examine_nvrtc(driver, capability, PATH=programs)
    assert (found["version"].split(".")[0], found.get("problem")) == (major, None)
    other = nvidia / ("cu13" if major == "12" else "cuda_nvrtc") / "lib"
    assert examine_nvrtc(driver, capability, PATH=programs, KILN_NVRTC_PATH=other) == found
    refused = examine_nvrtc(driver, capability, KILN_NVRTC=next(other.glob("libnvrtc.so.1?")))["problem"]
    assert {"12": "nvidia-cuda-nvrtc-cu12~=12.4.0", "13": "nvidia-cuda-nvrtc~=13.0.0"}[major] in refused


def test_nvrtc_finds_its_builtins_with_no_run_path(nvidia, tmp_path):
    """As pip's 13.0 has none."""
    folder = nvidia / "cuda_nvrtc" / "lib"
    library = shutil.copy(folder / "libnvrtc.so.12", tmp_path)
    subprocess.run([Path(sys.executable).with_name("patchelf"), "--remove-rpath", library], check=True)
    for builtins in folder.glob("libnvrtc-builtins.so.*"):
        (tmp_path / builtins.name).symlink_to(builtins)
    assert examine_nvrtc("12040", "86", KILN_NVRTC=library) == {"version": "12.4", "path": library}


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="there is a driver")
def test_no_driver():
    assert "no NVIDIA driver" in refusal("bench", SMALL, *BRIEF)
