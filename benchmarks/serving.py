"""What the plug-ins cost: python -m benchmarks.serving provider|triton

`provider` times a call through ONNX Runtime beside kiln's own. `triton` serves BERT-base to many clients, checks every
answer against ONNX Runtime's, and watches how busy the GPU is.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

import kiln
from benchmarks import command, triton_server

HAS_GPU = bool(kiln.doctor()["gpus"])
MOST_ERROR = 1e-2

# ---- The provider ----


def microseconds(calls: dict[str, Callable[[], object]], turns: int = 20, repeats: int = 200) -> dict[str, float]:
    """The median time of each call. They take turns, so that drift touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


def write_layer(path: Path) -> Path:
    """So small that a call's time is nearly all overhead."""
    text = """<ir_version: 8, opset_import: ["" : 17]>
        layer (float[8,64] x) => (float[8,64] y) { p = MatMul(x, w)  y = Relu(p) }"""
    model = onnx.parser.parse_model(text)
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    return path


def calls_on_gpu_buffers(model: Path) -> dict[str, Callable[[], object]]:
    import torch

    stream, x, y = torch.cuda.Stream(), torch.ones(8, 64, device="cuda"), torch.zeros(8, 64, device="cuda")
    torch.cuda.synchronize()
    session = onnxruntime.InferenceSession(model, kiln.session_options(user_compute_stream=stream.cuda_stream))
    binding, queued = session.io_binding(), onnxruntime.RunOptions()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
    kept = (stream, x, y)  # a binding holds only addresses
    return {
        "provider, GPU buffers": lambda: (session.run_with_iobinding(binding), kept),
        "provider, GPU buffers, only queued": lambda: session.run_with_iobinding(binding, queued),
    }


def time_provider(folder: Path) -> None:
    model, inputs = write_layer(folder / "layer.onnx"), {"x": np.ones((8, 64), np.float32)}
    session = onnxruntime.InferenceSession(model, kiln.session_options(engine_cache=folder))
    session.run(None, inputs)
    [path] = folder.glob("*.kiln")
    engine = kiln.load(path)
    calls: dict[str, Callable[[], object]] = {
        "kiln's Python package, NumPy arrays": lambda: engine(**inputs),
        "provider, NumPy arrays": lambda: session.run(None, inputs),
    }
    if HAS_GPU:
        calls |= calls_on_gpu_buffers(model)
    print(f"ONNX Runtime {onnxruntime.__version__} on {engine.device}")
    print(f"| the engine alone, by kiln bench | {command.latency(path, '--duration=0.5') * 1e3:.1f} us |")
    for name, median in microseconds(calls).items():
        print(f"| {name} | {median:.1f} us |")


# ---- Triton ----


def distance(a: NDArray[Any], b: NDArray[Any]) -> float:
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def ask_until(address: str, row: NDArray[Any], output: str, answer: NDArray[Any], end: float) -> list[float]:
    """One client, which waits for each answer. Returns their errors."""
    grpc, inputs, errors = triton_server.client_module(), triton_server.as_inputs({"x": row}), []
    with grpc.InferenceServerClient(address) as client:
        while time.monotonic() < end:
            result = client.infer("bert", inputs, outputs=[grpc.InferRequestedOutput(output)], client_timeout=60)
            errors.append(distance(result.as_numpy(output), answer))
    return errors


def run_clients(address: str, rows: NDArray[Any], output: str, answers: NDArray[Any], end: float) -> list[float]:
    with ThreadPoolExecutor(len(rows)) as pool:
        each = pool.map(lambda row, answer: ask_until(address, row[None], output, answer[None], end), rows, answers)
        return [error for errors in each for error in errors]


def gpu_busy(seconds: float) -> list[int]:
    """The driver's samples of the share of time in which a kernel was running, in percent."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watcher:
        time.sleep(seconds)
        watcher.terminate()
        return [int(word) for word in watcher.communicate()[0].split()]


def prepare_bert(folder: Path, repository: Path, clients: int) -> tuple[NDArray[Any], str, NDArray[Any]]:
    """Builds the engine. Returns a row for each client, the name of the pooled output, and the right answers."""
    from benchmarks import subjects

    subjects.export("bert-base", folder)
    model, rows = folder / "bert-base.onnx", np.random.default_rng(0).integers(30000, size=(clients, 128))
    (repository / "bert" / "1").mkdir(parents=True)
    (repository / "bert" / "config.pbtxt").write_text('backend: "kiln"\n')
    options = ["--precision=fp16", f"--data={model.with_suffix('.npy')}", "--effort=0", "--min-shapes=x:1x128"]
    command.kiln("build", model, *options, "--max-shapes=x:32x128", "-o", repository / "bert" / "1" / "model.kiln")
    referee = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    output = referee.get_outputs()[-1].name
    [answers] = referee.run([output], {"x": rows})
    nearest = min(distance(a, b) for i, a in enumerate(answers) for b in answers[:i])
    if nearest < 3 * MOST_ERROR:
        raise SystemExit("the clients' answers are too alike to show that none got another's")
    return rows, output, answers


def load_triton(folder: Path, repository: Path, clients: int, processes: int, seconds: float) -> None:
    rows, output, answers = prepare_bert(folder, repository, clients)
    settling = 6  # seconds in which the clients start, and each size of batch is planned
    with (
        triton_server.serve(repository) as address,
        ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool,
    ):
        end = time.monotonic() + settling + seconds + 1
        work = [
            pool.submit(run_clients, address, rows[i::processes], output, answers[i::processes], end)
            for i in range(processes)
        ]
        client = triton_server.client_module().InferenceServerClient(address)
        time.sleep(settling)
        [before], start = client.get_inference_statistics("bert").model_stats, time.monotonic()
        busy = gpu_busy(seconds) if HAS_GPU else []
        time.sleep(max(0, start + seconds - time.monotonic()))
        [after], span = client.get_inference_statistics("bert").model_stats, time.monotonic() - start
        errors = [error for each in work for error in each.result()]
    served, batches = after.inference_count - before.inference_count, after.execution_count - before.execution_count
    wrong = sum(not error <= MOST_ERROR for error in errors)
    print(f"{clients} clients: {served / span:.0f} requests a second, in batches of {served / batches:.1f}")
    print(f"{wrong} of {len(errors)} answers are wrong; the largest error is {max(errors):.2g}")
    if busy:
        print(f"The GPU was {statistics.mean(busy):.1f}% busy, and at least {min(busy)}%, in {len(busy)} samples")
    if wrong:
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["provider", "triton"])
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="where the exported model is kept")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--processes", type=int, default=8, help="among which the clients are shared")
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.subject == "provider":
            time_provider(Path(name))
        else:
            repository = Path(name) / "models"
            load_triton(arguments.folder, repository, arguments.clients, arguments.processes, arguments.seconds)
