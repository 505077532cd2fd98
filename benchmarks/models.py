"""Runs ONNX models in kiln and in ONNX Runtime, and compares their outputs, and on request their time and memory.

python -m benchmarks.models [--device cuda] [--time] [--networks FOLDER [--seeded]] [MODEL[@SHAPES]...]

SHAPES is as for --shapes, and may be repeated: yolo.onnx@images:1x3x416x416@images:2x3x320x320.
An .npz file in its place gives the inputs themselves.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks import networks
from benchmarks.command import kiln
from benchmarks.networks import Arrays
from examples.shell import KILN

THREADS = 2
ROUNDS = 3  # taken in turn; the best median of each side counts, since other work on the machine only adds time
onnxruntime.set_default_logger_severity(4)


def session_for(path: Path, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def smooth_inputs(path: Path, shapes: str) -> Arrays:
    """Floats are a smooth pattern from 0 to 1, the same in each input but for a shift, and integers are 320."""
    given = {
        name: tuple(map(int, dims.split("x"))) for name, dims in (s.rsplit(":", 1) for s in shapes.split(",") if s)
    }
    inputs: Arrays = {}
    for shift, port in enumerate(session_for(path).get_inputs()):
        shape = given.get(port.name) or tuple(extent if isinstance(extent, int) else 1 for extent in port.shape)
        if "float" not in port.type:
            inputs[port.name] = np.full(shape, 320)
            continue
        noise = np.random.default_rng(0).standard_normal(shape).cumsum(-1).cumsum(-2)
        inputs[port.name] = np.roll(np.sin(noise / 30) / 2 + 0.5, 3 * shift, -1).astype(np.float32)
    return inputs


def peak_megabytes(command: list[str]) -> float:
    done = subprocess.run(["/usr/bin/time", "-f", "%M", *command], capture_output=True, text=True, check=True)
    return int(done.stderr.split()[-1]) / 1024


def referee_milliseconds(path: Path, inputs: Arrays) -> float:
    session, times = session_for(path, THREADS), list[float]()
    while sum(times) < 3:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return float(np.median(times[len(times) // 3 :])) * 1e3


def compare_costs(path: Path, inputs: Arrays, data: Path) -> str:
    """ONNX Runtime's memory leaves out what Python and NumPy take before the model is loaded."""
    shapes = ",".join(f"{name}:{'x'.join(map(str, array.shape))}" for name, array in inputs.items())
    on_cpu = ["--device", "cpu", "--threads", str(THREADS), "--quiet"]
    bench = ["bench", path, "--shapes", shapes, *on_cpu]
    rounds = [(kiln(*bench)["latency_ms"]["median"], referee_milliseconds(path, inputs)) for _ in range(ROUNDS)]
    ours, theirs = np.min(rounds, axis=0)
    script = f"""import numpy, onnxruntime as o
s = o.SessionOptions(); s.intra_op_num_threads = {THREADS}
o.InferenceSession({str(path)!r}, s).run(None, dict(numpy.load({str(data)!r})))"""
    our_peak = peak_megabytes([KILN, "run", str(path), "--data", str(data), "-o", str(data.parent / "out"), *on_cpu])
    their_peak = peak_megabytes([sys.executable, "-c", script]) - peak_megabytes([sys.executable, "-c", "import numpy"])
    return f" | {ours:.1f} ms | {theirs:.1f} ms | {ours / theirs:.2f} | {our_peak:.0f} MB | {their_peak:.0f} MB"


def error_of(actual: Any, expected: Any) -> str:
    size = float(np.linalg.norm(expected))
    distance = float(np.linalg.norm(actual.astype(float) - expected))
    return f"{distance / size:.1e}" if size else f"{distance:.1e} from all zeros, which calls for other inputs"


def compare(path: Path, inputs: Arrays, device: str, times: bool) -> None:
    session = session_for(path)
    expected = dict(zip((port.name for port in session.get_outputs()), session.run(None, inputs), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.npz")
        np.savez(data, allow_pickle=False, **inputs)
        kiln("run", path, "--data", data, "-o", f"{folder}/out", "--device", device)
        actual = np.load(f"{folder}/out/data.npz")
        errors = [error_of(actual[name], want) for name, want in expected.items()]
        shape = "x".join(map(str, next(iter(inputs.values())).shape))
        print(
            f"| {path.stem} | {shape} | {', '.join(errors)}{compare_costs(path, inputs, data) if times else ''} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time", action="store_true", help=f"on the CPU, with {THREADS} threads")
    parser.add_argument("--networks", type=Path, help="a folder for the models of benchmarks.networks")
    parser.add_argument("--seeded", action="store_true")
    arguments = parser.parse_args()
    for model in arguments.models:
        file, *variants = model.split("@")
        for variant in variants or [""]:
            given = dict(np.load(variant)) if variant.endswith(".npz") else smooth_inputs(Path(file), variant)
            compare(Path(file), given, arguments.device, arguments.time)
    for name, network in networks.NETWORKS.items() if arguments.networks else ():
        for batch in network.batches():
            compare(
                networks.export(name, arguments.networks, arguments.seeded), batch, arguments.device, arguments.time
            )
