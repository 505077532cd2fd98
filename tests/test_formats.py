"""What users have stored, and what their programs call. The fixtures must never be rebuilt, and the lists only grow."""

import ctypes
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from kit import (
    FIXTURES,
    KILN,
    ROOT,
    SMALL,
    SMALL_DATA,
    assert_close,
    gaussian,
    kiln,
    kiln_json,
    layer,
    pinned,
    referee,
    refusal,
    run,
)

DATA = ["--data", SMALL_DATA, "--device", "cpu", "--max-error", "rel=0.25"]  # two samples need a limit
LINEAR = FIXTURES / "linear"
FAKE = {"LD_LIBRARY_PATH": Path(KILN).parent / "fake_cuda"}
ON_GPU = ["--precision", "fp16", "--shapes", "32x32x64x64", "--device", "cuda", "--max-error", "none", "--effort", 2]


def test_an_engine_of_format_1_still_runs():
    """The fixture is `layer` in FP8 for sm_90a."""
    fixture, batch = FIXTURES / "format-1.kiln", {"x": gaussian(3, 200)}
    assert_close(run(fixture, batch), referee(layer(), batch), 0.06)
    report = kiln_json("inspect", fixture)
    assert (report["target"], report["precision"], report["shapes"]["max"]) == ("sm_90a", "fp8", {"x": [8, 200]})
    assert report["check"]["passed"]


def test_a_recipe_of_format_1_gives_its_mix(tmp_path):
    kiln("build", SMALL, *DATA, "--precision", "auto", "--recipe", FIXTURES / "recipe-1.json", "-o", tmp_path / "e")
    kernels = kiln_json("inspect", tmp_path / "e", "--target", "sm_90a")["kernels"]
    assert [kernel["precision"] for kernel in kernels if kernel["kind"] == "matmul"] == ["int8", "fp8", "fp32"]


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [
        (FIXTURES, [SMALL, *DATA]),
        (LINEAR, [LINEAR / "model.onnx", "--data", LINEAR / "x.npy", "--calibrator", "mse", "--smoothing", 0.65]),
    ],
)
def test_a_calibration_cache_is_used(tmp_path, folder, arguments):
    [fixture] = folder.glob("*.ranges.npz")
    shutil.copy(fixture, tmp_path)
    before = (tmp_path / fixture.name).stat().st_ino
    options = ["--precision", "int8", "--hold-out", 0]  # these ranges are of all the data
    kiln("quantize", *arguments, *options, "-o", tmp_path / "q.onnx", env={"KILN_CACHE_DIR": tmp_path})
    assert [path.stat().st_ino for path in tmp_path.rglob("*.ranges.npz")] == [before]


def test_a_tuning_cache_of_format_1_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    cache = Path(shutil.copy(FIXTURES / "tuning-1.jsonl", tmp_path))
    kiln("tune", SMALL, "--continue", "--cache", cache, "--device", "cpu", "-o", tmp_path / "e")
    _, old, new = map(json.loads, cache.read_text().splitlines())
    assert (old["gpu_time"], new["build_route"]) == (pytest.approx(0.004506), "-fuse=off")


def test_a_timing_cache_of_format_1_is_kept_and_used(tmp_path):
    """A kernel whose text has changed since is timed again, once."""
    cache = Path(shutil.copy(FIXTURES / "timings-1.jsonl", tmp_path))
    contents = [cache.read_text()]
    for _ in range(2):
        kiln("build", SMALL, *ON_GPU, "--timing-cache", cache, "-o", tmp_path / "e", env=FAKE)
        contents.append(cache.read_text())
    assert contents[0].count("\n") > 1
    assert contents[1].startswith(contents[0])
    assert contents[2] == contents[1]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("recipe-1.json", ["build", SMALL, *DATA, "--precision", "auto", "--recipe"]),
        ("tuning-1.jsonl", ["tune", SMALL, "--continue", "--cache"]),
        ("timings-1.jsonl", ["build", SMALL, *ON_GPU, "--timing-cache"]),
    ],
)
def test_a_newer_format_is_refused_with_both_numbers(name, arguments, tmp_path):
    newer = re.sub(r'("kiln_\w+": )1', r"\g<1>7", (FIXTURES / name).read_text())
    (tmp_path / name).write_text(newer)
    assert re.search("format 7.* up to 1", refusal(*arguments, tmp_path / name, "-o", tmp_path / "e", env=FAKE))
    assert (tmp_path / name).read_text() == newer


def test_a_newer_engine_is_refused_with_both_numbers(tmp_path):
    whole, hashed = (
        bytearray((FIXTURES / "format-1.kiln").read_bytes()),
        ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed,
    )
    hashed.restype, hashed.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
    whole[8] = 7
    table = bytes(whole[24 : -(-(24 + 24 * whole[12]) // 64) * 64])
    whole[16:24] = hashed(table, len(table), hashed(bytes(whole), 16, 0)).to_bytes(8, "little")
    (tmp_path / "newer").write_bytes(whole)
    assert re.search("format 7.* up to 1", refusal("inspect", tmp_path / "newer"))


def test_the_exported_symbols_are_pinned():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", Path(KILN).with_name("libkiln.so.0")], text=True)
    assert {line.split()[-1] for line in listing.splitlines() if "__odr_asan" not in line} == pinned("symbols")


def test_the_commands_and_their_options_are_pinned_and_in_the_manual():
    manual = (ROOT / "docs" / "command.md").read_text()
    for command in re.findall(r"^  ([a-z]+)  ", kiln("--help").stdout, re.M):
        options = set(re.findall(r"(?<![\w-])--([a-z][\w-]+)", kiln(command, "--help").stdout))
        assert options == pinned(command)
        assert f"`{command}" in manual
        assert command == "trtexec" or options <= set(re.findall(r"--([a-z-]+)", manual))
