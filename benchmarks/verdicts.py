"""The accuracy check's verdicts beside task scores, on trained models that are built well and badly.

python -m benchmarks.verdicts DATA FOLDER [TASK ...] [--ways NAME,...] [--mend]

DATA has the photos and models that docs/accuracy.md lists. FOLDER keeps exports, engines and outputs between runs.
Each engine is built with no limit, then scored and judged by `kiln compare` on other samples. With --mend, one that
misses is built again under the default limits, as a user would build it.
"""

import argparse
import json
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.command import kiln
from benchmarks.networks import Arrays
from benchmarks.tasks import TASKS, Array, Task
from examples.shell import KILN

CHECK_MISSED = 3


@dataclass(frozen=True)
class Way:
    options: str
    spoil: Callable[[Array], Array] | None = None  # what happens to the float inputs that calibrate


WAYS = {
    "fp16": Way("--precision fp16"),
    "bf16": Way("--precision bf16"),
    "int8": Way("--precision int8"),
    "fp8": Way("--precision fp8"),
    "int8-plain": Way("--precision int8 --calibrator max --smoothing 0 --keep-biases --weight-scales per-tensor"),
    "int8-clipped": Way("--precision int8 --percentile 95"),
    "int8-noise": Way("--precision int8", lambda x: np.random.default_rng(0).uniform(-1, 1, x.shape).astype(x.dtype)),
}
# The slow models take fewer ways, and tokens have no noise.
FEWER_WAYS = {
    "resnet-18-no-mean": "int8,fp8,int8-plain",
    "vit-base": "fp8",
    "deim-atto": "fp16,int8,fp8,int8-noise",
    "distilgpt2": "fp16,bf16,int8,fp8,int8-plain",
    "minilm": "fp16,bf16,int8,fp8,int8-clipped",
    "raft-small": "fp16,int8,fp8",
}


def save(samples: list[Arrays], folder: Path, spoil: Callable[[Array], Array] | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        arrays = {name: spoil(x) if spoil and x.dtype.kind == "f" else x for name, x in sample.items()}
        np.savez(folder / f"{number:03}.npz", allow_pickle=False, **arrays)
    return folder


def judged(*arguments: object) -> Any:
    """The report of a command that may miss its check."""
    done = subprocess.run([KILN, *map(str, arguments), "--json", "--quiet"], capture_output=True, text=True)
    if done.returncode not in (0, CHECK_MISSED):
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def score_of(task: Task, model: Path, test: Path, outputs: Path) -> float:
    if not outputs.exists():
        kiln("run", model, "--data", test, "-o", outputs)
    return task.score([dict(np.load(file)) for file in sorted(outputs.iterdir())])


def mended(task: Task, build: list[object], test: Path, engine: Path) -> str:
    report = judged(*build, "-o", engine)
    if not report["check"]["passed"]:
        return "stopped"
    shutil.rmtree(engine.with_suffix(""), ignore_errors=True)
    return f"{len(report['widened'])} widened: {score_of(task, engine, test, engine.with_suffix('')):.3g}"


def measure(name: str, task: Task, ways: list[str], folder: Path, mends: bool) -> None:
    test = save(task.test, folder / "test")
    exact = score_of(task, task.model, test, folder / "fp32")
    for way in ways:
        data, engine = save(task.calibration, folder / f"{way}-data", WAYS[way].spoil), folder / f"{way}.kiln"
        build: list[object] = ["build", task.model, *WAYS[way].options.split(), "--data", data]
        if not engine.exists():
            kiln(*build, "--max-error", "none", "-o", engine)
        score = score_of(task, engine, test, folder / way)
        check = judged("compare", engine, task.model, "--data", test)["check"]
        verdict = "passed" if check["passed"] else "missed"
        cells = [name, way, f"{task.score_name} {exact:.3g} → {score:.3g}", verdict, check["summary"]]
        if mends and not check["passed"]:
            cells.append(mended(task, build, test, folder / f"{way}-mended.kiln"))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--ways", help=", ".join(WAYS))
    parser.add_argument("--mend", action="store_true")
    options = parser.parse_intermixed_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for chosen in options.tasks:
        subject = TASKS[chosen](options.data, options.folder)
        names = options.ways or FEWER_WAYS.get(chosen, ",".join(WAYS))
        measure(chosen, subject, names.split(","), options.folder / chosen, options.mend)
