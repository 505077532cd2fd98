"""What a sweep gains on a second, independent timing, and what a second build with other weights costs.

python -m benchmarks.tuning [NETWORK:PRECISION:BATCH ...] [--OPTION=VALUE of kiln tune ...]
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks import subjects
from benchmarks.command import kiln, latencies_in_turn
from benchmarks.speed import Case
from examples.shell import KILN

USUAL = "vit-l:fp8:1 vit-l:fp8:128 yolox-l:int8:1 yolox-l:int8:32"


def with_other_weights(model: Path) -> Path:
    changed = onnx.load(model)
    for tensor in changed.graph.initializer:
        if len(tensor.dims) > 1 and tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.raw_data = np.frombuffer(tensor.raw_data, np.float32)[::-1].tobytes() or tensor.raw_data
    onnx.save(changed, other := model.with_suffix(".other.onnx"))
    return other


def second_build(model: Path, options: list[str]) -> str:
    other = with_other_weights(model)
    command = [KILN, "build", str(other), *options, "--log-level=debug", f"--output={other}.kiln"]
    start = time.perf_counter()
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr.lower()
    return f"{time.perf_counter() - start:.0f} s, {log.count('compiled ')} compiled, {log.count(': timed ')} timed"


def row_for(case: Case, folder: Path, sweep: list[str]) -> str:
    subjects.export(case.network, folder)
    model, engines = folder / f"{case.network}.onnx", [folder / "default.kiln", folder / "tuned.kiln"]
    kiln("build", model, *case.options(model), "-o", engines[0])
    second = second_build(model, case.options(model))
    tuned = kiln("tune", model, *case.options(model), *sweep, "-o", engines[1])
    before, after = map(statistics.median, latencies_in_turn(engines, "--warm-up=0.3", "--duration=0.7"))
    changes = " ".join(knob for knob in tuned["route"].split() if knob not in tuned["default_build_route"].split())
    figures = f"{len(tuned['trials'])} | {changes or 'the default'} | {before:.3f} | {after:.3f} | {second}"
    return f"| {case.network} | {case.precision.upper()} | {case.batch} | {figures} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=USUAL.split())
    parser.add_argument("--folder", type=Path, help="where the ONNX files are kept from run to run")
    arguments, for_tune = parser.parse_known_args()
    print(
        "| Network | Precision | Batch | Trials | Winner | Default, ms | Tuned, ms | Second build |\n"
        + "|---" * 8
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for text in arguments.cases:
            print(row_for(Case.parse(text), arguments.folder or Path(scratch), for_tune), flush=True)
