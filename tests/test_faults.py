"""Damaged files, failed calls and signals: a clear error, and nothing lost."""

import itertools
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mutants
import random_graphs
from kit import FIXTURES, KILN, ROOT, SCALE, SMALL, SMALL_DATA, kiln, refusal, unsanitized

BUILD = Path(KILN).parent
INT8 = ["--precision", "int8", "--data", SMALL_DATA, "--max-error", "none", "--device", "cpu", "--threads", "1"]


def limited(limit, *arguments):
    command = ["bash", "-c", f'ulimit {limit}; exec "$@"', "-", KILN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)


def damage(contents, random):
    damaged, kind = bytearray(contents), random.integers(4)
    at = random.integers(min(len(contents), random.choice([200, 1500, 1 << 30])))
    if kind == 0:
        del damaged[at:]
    elif kind == 1:
        del damaged[at]
    elif kind == 2:
        damaged[at] ^= 1 << random.integers(8)
    else:
        damaged[at : at + 4] = bytes(255 if byte != 255 else 0 for byte in damaged[at : at + 4])
    return damaged


@unsanitized
def test_damaged_files_give_a_result_or_an_error_in_bounded_time_and_memory(tmp_path):
    random = np.random.default_rng(0)
    kiln("build", SMALL, *INT8, "-o", tmp_path / "small.kiln")
    np.savez_compressed(tmp_path / "small.npz", x=np.load(SMALL_DATA))
    for seed in range(25 * SCALE):
        model, inputs = random_graphs.make([seed])[:2]
        (tmp_path / "random.onnx").write_bytes(model.SerializeToString())
        np.savez(tmp_path / "random.npz", **inputs)
        for files, victim in (
            ([tmp_path / "random.onnx", tmp_path / "random.npz"], 0),
            ([SMALL, SMALL_DATA], 0),
            ([tmp_path / "small.kiln", SMALL_DATA], 0),
            ([SMALL, SMALL_DATA if seed % 2 else tmp_path / "small.npz"], 1),
        ):
            for is_damaged in (False, True)[seed > 1 :]:
                if is_damaged:
                    whole, files[victim] = files[victim].read_bytes(), tmp_path / f"damaged{files[victim].suffix}"
                    files[victim].write_bytes(damage(whole, random))
                done = limited(
                    "-v 4194304", "run", files[0], "--data", files[1], "-o", tmp_path / "out", "--device", "cpu"
                )
                allowed = (0,) if not is_damaged else (1,) if files[0].suffix == ".kiln" else (0, 1)
                assert done.returncode in allowed, (seed, files, done.stderr)
                assert ("kiln: error: " in done.stderr) == (done.returncode == 1)
                assert "internal" not in done.stderr


@unsanitized
@pytest.mark.parametrize("kind", ["allocation", "write"])
def test_each_call_of_a_build_fails_in_turn(kind, tmp_path):
    def attempt(number):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "engine").write_text("old")
        log = tmp_path / f"{number}.log"
        env = {"LD_PRELOAD": BUILD / "libfaults.so", "FAULT_KIND": kind, "FAULT_AT": str(number), "FAULT_LOG": log}
        done = kiln("build", SMALL, *INT8, "-o", folder / "engine", env=env | {"KILN_CACHE_DIR": ""}, status=None)
        assert done.returncode in (0, 1), (number, done.stderr)
        calls, left = map(int, log.read_text().split())
        assert (left, os.listdir(folder)) == (0, ["engine"]), number  # noqa: PTH208
        return done, calls, (folder / "engine").read_bytes()

    _, calls, good = attempt(0)
    numbers = range(1, calls + 1, 1 if kind == "write" or SCALE > 1 else 11)
    with ThreadPoolExecutor(2) as pool:
        for number, (done, _, written) in zip(numbers, pool.map(attempt, numbers), strict=True):
            assert written == (b"old" if done.returncode else good), (number, done.stderr)
            assert not done.returncode or ("memory" if kind == "allocation" else "No space") in done.stderr, number
    print(f"{len(numbers)} of {calls} calls failed in turn")


@unsanitized
def test_a_build_that_runs_out_of_memory_anywhere_says_so(tmp_path, monkeypatch):
    """This reaches OpenMP and oneDNN too, which would end the process."""
    monkeypatch.setenv("OMP_NUM_THREADS", "4")

    def attempt(kilobytes):
        (engine := tmp_path / str(kilobytes)).write_text("old")
        done = limited(f"-v {kilobytes}", "build", SMALL, *INT8[:-1], 4, "-o", engine)
        is_clear = done.returncode == 1 and "kiln: error: " in done.stderr and "memory" in done.stderr
        assert done.returncode == 0 or (is_clear and engine.read_text() == "old"), (kilobytes, done.stderr)
        return done.returncode

    least = next(size for size in range(20_000, 1 << 20, 2000) if not limited(f"-v {size}", "--version").returncode)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(attempt, range(least, least + 200_000, 2000 // SCALE))) == {0, 1}


def test_a_file_that_cannot_grow_leaves_the_old_one(tmp_path):
    (tmp_path / "engine").write_text("old")
    done = limited("-f 1", "build", SMALL, "--device", "cpu", "-o", tmp_path / "engine")
    assert (done.returncode, "too large" in done.stderr) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_old_output_and_nothing_else(number, tmp_path):
    (tmp_path / "engine").write_text("old")
    command = [KILN, "build", SMALL, "--device", "cpu", "--time", "86400", "-o", tmp_path / "engine"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Device" in line)
        process.send_signal(number)
        assert process.wait() != 0
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_no_output_overwrites_an_input(tmp_path):
    model, data = (Path(shutil.copy(each, tmp_path)) for each in (SMALL, SMALL_DATA))
    (tmp_path / "link").symlink_to(model)
    for output in (model, data, tmp_path / "link"):
        assert "overwrite" in refusal("autocast", model, "--data", data, "-o", output, status=2)
    assert "overwrite" in refusal("compare", model, SMALL, "--report", model, status=2)
    assert (model.read_bytes(), data.read_bytes()) == (SMALL.read_bytes(), SMALL_DATA.read_bytes())


def test_damaged_caches_are_rebuilt(tmp_path):
    def build():
        env = {"KILN_CACHE_DIR": tmp_path / "cache"}
        kiln("build", SMALL, *INT8[:6], "--target", "sm_86", "--effort", 0, "-o", tmp_path / "engine", env=env)
        return (tmp_path / "engine").read_bytes()

    good, random = build(), np.random.default_rng(0)
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert len(files) > 2
    for path in files:
        path.write_bytes(damage(path.read_bytes(), random))
    assert build() == good


@pytest.mark.parametrize("target", sorted(path.stem for path in (ROOT / "tests" / "fuzz").glob("fuzz_*.c")))
def test_what_fuzzing_found_stays_mended(target):
    files = itertools.chain(FIXTURES.rglob("*.*"), (ROOT / "tests" / "fuzz" / "findings").glob(f"{target}-*"))
    done = subprocess.run([BUILD / target, *files], cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]


def test_node_tests_with_odd_attributes_shapes_and_constants_end_nothing():
    assert [(seed, words) for seed, _, words in mutants.failures(range(2000 * SCALE))] == []
