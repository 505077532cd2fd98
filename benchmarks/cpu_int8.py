"""Times INT8 on the CPU beside ONNX Runtime, by processor time on one thread, which other work disturbs least.

python -m benchmarks.cpu_int8 MODEL DATA FOLDER

MODEL is in FP32. DATA is an .npz file of one batch, which calibrates it and is timed. FOLDER keeps the quantized forms.
ONEDNN_MAX_CPU_ISA=AVX2 takes VNNI away from kiln, but not from ONNX Runtime.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnxruntime import quantization

import kiln
from benchmarks import command
from benchmarks.models import session_for

TURNS, RUNS = 5, 5


class OneBatch:
    def __init__(self, data: Path) -> None:
        self.batches = iter([dict(np.load(data))])

    def get_next(self) -> object:
        return next(self.batches, None)


def dynamic(model: Path, _: Path, output: Path) -> None:
    quantization.quantize_dynamic(model, output, op_types_to_quantize=["MatMul", "Conv"])


def qdq(model: Path, data: Path, output: Path) -> None:
    """UINT8 activations with zero points. A transformer's sums stay in FP32, since its mask would drown them."""
    is_convolutional = len(next(iter(np.load(data).values())).shape) > 2
    quantization.quantize_static(
        model,
        output,
        OneBatch(data),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=None if is_convolutional else ["MatMul"],
    )


def symmetric(model: Path, data: Path, output: Path) -> None:
    command.kiln(
        "quantize", model, "--data", data, "--precision", "int8", "--max-error", "none", "--device", "cpu", "-o", output
    )


def milliseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(RUNS):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return float(np.median(times)) * 1e3


def compare(path: Path, data: Path) -> None:
    """The best median of each side, over turns taken alternately."""
    inputs = dict(np.load(data))
    engine, session = kiln.load(path, device="cpu", threads=1), session_for(path, threads=1)
    sides = (lambda: engine.run(inputs), lambda: session.run(None, inputs))
    ours, theirs = np.min([[milliseconds(side) for side in sides] for _ in range(TURNS)], axis=0)
    print(f"| {path.stem} | {ours:.1f} ms | {theirs:.1f} ms | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "folder"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for form in (dynamic, qdq, symmetric):
        quantized = arguments.folder / f"{arguments.model.stem}-{form.__name__}.onnx"
        if not quantized.exists():
            form(arguments.model, arguments.data, quantized)
        compare(quantized, arguments.data)
