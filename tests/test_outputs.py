"""What kiln writes replaces nothing that it read, and respects what is already at that name."""

import json
import os
import shutil
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from kit import KILN, gaussian, kiln, layer, refusal, save_batches

PLUGIN = Path(KILN).with_name("liblimiter.so")
SWEEP = "tune m.onnx --routes=-fuse=[on|off] --trial-time 0.01 --duration 0.01 --device cpu"
TRTEXEC = "trtexec --onnx=m.onnx --warmUp=0 --duration=0 --device=cpu"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("m", "reference"):
        onnx.save(layer(), f"{name}.onnx", save_as_external_data=True, location=f"{name}.weights")
    for name in ("data", "held"):
        save_batches([{"x": gaussian(8, 200, seed=seed)} for seed in range(2)], Path(name))
    kiln("run", "m.onnx", "--data", "data", "-o", "saved")
    gaussian(1, 200).tofile("x.bin")
    for name in ("config.json", "e.recipe.json", "e.iter0", "sweep.bak", "plan.json"):
        Path(name).write_text('{"threads": 1}')
    Path("sweep").write_text("old")
    Path("routes").write_text("-fuse=[on|off]")
    Path("recipe.json").write_text(json.dumps({"quant_cfg": {"*t_quantizer": {"num_bits": 8}}}))
    Path("soft").symlink_to("data/0001.npz")
    Path("hard").hardlink_to("m.weights")
    Path("linked").mkdir()
    Path("linked/0000.npz").symlink_to("../data/0001.npz")


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("build m.onnx --data data -o data/0001.npz", "data/0001.npz"),
        ("build m.onnx --data data -o soft", "data/0001.npz"),
        ("build m.onnx -o hard", "hard"),
        ("autocast m.onnx --data data --validate held -o held/0001.npz", "held/0001.npz"),
        ("build m.onnx --data x:x.bin -o x.bin", "x.bin"),
        ("build m.onnx --config config.json -o config.json", "config.json"),
        ("quantize m.onnx --precision int8 --data data --recipe recipe.json -o recipe.json", "recipe.json"),
        ("build m.onnx --data data --reference reference.onnx -o reference.weights", "reference.weights"),
        ("build m.onnx --data data --reference saved -o saved/0001.npz", "saved/0001.npz"),
        ("build m.onnx --data data --timing-cache data/0000.npz -o e", "data/0000.npz"),
        ("build m.onnx --data data --precision auto --config e.recipe.json -o e", "e.recipe.json"),
        ("build m.onnx --config plan.json --debug-dir . -o e", "plan.json"),
        ("compare m.onnx saved --data data --report saved/0000.npz", "saved/0000.npz"),
        ("run m.onnx --data data -o data", "data/0000.npz"),
        ("run m.onnx --data data -o linked", "data/0001.npz"),
        ("tune m.onnx --routes-file routes --cache routes -o e", "routes"),
        (f"{SWEEP} --config sweep.bak --cache sweep -o e", "sweep.bak"),
        (f"{SWEEP} --config e.iter0 --keep-engines -o e", "e.iter0"),
        (f"{TRTEXEC} --exportTimes=m.weights", "m.weights"),
        (f"{TRTEXEC} --loadInputs=x:x.bin --exportOutput=x.bin", "x.bin"),
    ],
)
def test_no_output_replaces_an_input(command, victim):
    before = Path(victim).read_bytes()
    assert "would overwrite the input" in kiln(*command.split(), status=1 if command.startswith("run") else 2).stderr
    assert Path(victim).read_bytes() == before
    assert not list(Path().rglob("*.partial"))


def test_no_output_replaces_a_plugin():
    plugin = Path(shutil.copy(PLUGIN, "plugin.so"))
    assert "would overwrite the input" in refusal("build", "m.onnx", "--plugin", "./plugin.so", "-o", plugin, status=2)
    assert plugin.read_bytes() == PLUGIN.read_bytes()


def test_two_outputs_need_two_places():
    Path("link").symlink_to("new")
    for page in ("./new", "link"):
        assert "two outputs" in refusal("build", "m.onnx", "-o", "new", "--report", page, status=2)


def test_a_new_file_among_the_data_can_be_written_again():
    for _ in range(2):
        kiln("build", "m.onnx", "--data", "data", "-o", "data/engine.kiln")


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("build m.onnx -o out/0000.npz", "out/0000.npz"),
        ("run m.onnx --data data -o out", "out/0000.npz"),
        (f"{SWEEP} --cache out/cache -o e", "out/cache"),
        (f"{TRTEXEC} --exportTimes=out/times", "out/times"),
    ],
)
def test_a_link_is_followed_and_its_target_keeps_its_mode(command, output):
    Path("out").mkdir()
    Path(output).symlink_to("../target")
    kiln(*command.split())  # the link leads to nothing yet
    Path("target").write_text("old")
    Path("target").chmod(0o640)
    kiln(*command.split())
    assert Path(output).is_symlink()
    assert Path("target").stat().st_size > len("old")
    assert {stat.S_IMODE(path.stat().st_mode) for path in [Path("target"), *Path("out").glob("*.bak")]} == {0o640}


@pytest.mark.parametrize("command", ["build m.onnx -o {}/0000.npz", "run m.onnx --data data -o {}"])
def test_a_pipe_is_written_to(command):
    for folder in ("piped", "plain"):
        Path(folder).mkdir()
    os.mkfifo("piped/0000.npz")
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(kiln, *command.format("piped").split())
        received = subprocess.run(["cat", "piped/0000.npz"], capture_output=True, timeout=30, check=True).stdout
        writer.result()
    kiln(*command.format("plain").split())
    assert Path("piped/0000.npz").is_fifo()
    if command.startswith("run"):
        Path("received.npz").write_bytes(received)
        np.testing.assert_array_equal(np.load("received.npz")["y"], np.load("plain/0000.npz")["y"])
    else:
        assert received == Path("plain/0000.npz").read_bytes()


def test_a_model_sent_to_standard_output_has_no_report_after_it():
    kiln("autocast", "m.onnx", "--device", "cpu", "-o", "plain.onnx")
    with Path("piped.onnx").open("wb") as stream:
        subprocess.run([KILN, "autocast", "m.onnx", "--device", "cpu", "-o", "/dev/fd/1"], stdout=stream, check=True)
    assert Path("piped.onnx").read_bytes() == Path("plain.onnx").read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_removes_the_files_that_were_not_finished(number):
    for index in range(2, 2000):
        Path(f"data/{index:04}.npz").hardlink_to("data/0000.npz")
    Path("out").mkdir()
    command = [shutil.which("env"), "--default-signal", KILN, "run", "m.onnx", "--data", "data", "-o", "out", "-q"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(Path("out").iterdir()):
            pass
        process.send_signal(number)
        assert process.wait() == 1
    assert not any(Path("out").iterdir())


def test_nothing_is_written_from_a_model_that_was_saved_again_meanwhile():
    onnx.save(layer(), "saved.onnx")
    np.save("rows.npy", gaussian(2, 200))
    Path("score.sh").write_text("cp saved.onnx copy; cp copy saved.onnx; echo 1")
    words = ["build", "saved.onnx", "--data", "rows.npy", "--score", "sh score.sh", "--max-drop", 1, "-o", "new.kiln"]
    assert "saved.onnx changed" in refusal(*words)
    assert not Path("new.kiln").exists()
