"""Times 21 kinds of network in kiln and in PyTorch on one GPU, and prints the table.

python -m benchmarks.zoo.survey [NETWORK[:PRECISION] ...] [--write PAGE]

It needs timm, torchvision, diffusers and ultralytics. The last is under the AGPL, and only supplies one network.
Networks are exported and built side by side. Everything that is timed then has the GPU to itself.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.command import kiln
from benchmarks.zoo import peer
from benchmarks.zoo.networks import ZOO, seeded

START, END = "<!-- benchmarks.zoo -->", "<!-- end -->"
USUAL = [*ZOO, "dit-xl:fp8", "bert-large:fp8", "yolo11-s:int8"]
NEEDS_TRACING = {"bilstm", "rt-detr", "sam-b"}  # PyTorch's newer exporter fails on these
HEADINGS = ["Network", "Precision", "PyTorch, ms", "kiln, ms", "Times as fast", "Kernels", "`rel` from FP32"]


@dataclass(frozen=True)
class Result:
    network: str
    precision: str
    milliseconds: float
    kernels: int
    error: float


@torch.no_grad()  # type: ignore[untyped-decorator]
def export(name: str, folder: Path) -> None:
    """Writes the model, its inputs, and its first output as PyTorch gives it in FP32, unless they are there."""
    if (folder / "model.onnx").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.allow_tf32 = False
    model, inputs = seeded(name)
    data, outputs = {f"x{i}": x.cpu().numpy() for i, x in enumerate(inputs)}, model(*inputs)
    np.savez(folder / "data.npz", **data)
    np.save(folder / "expected.npy", (outputs[0] if isinstance(outputs, tuple | list) else outputs).cpu().numpy())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(data), "output_names": ["y0"]}
        torch.onnx.export(
            model, inputs, folder / "model.onnx", verbose=False, dynamo=name not in NEEDS_TRACING, **names
        )


def lowering(folder: Path, precision: str) -> list[str]:
    """Seeded weights amplify rounding as trained ones do not, so no limit may widen their layers."""
    return [str(folder / "model.onnx"), f"--precision={precision}", f"--data={folder / 'data.npz'}", "--max-error=none"]


def prepare(name: str, precisions: list[str], folder: Path) -> None:
    export(name, folder)
    for precision in precisions:
        engine = folder / f"{precision}.kiln"
        kiln("build", *lowering(folder, precision), "-o", engine)
        kiln("run", engine, f"--data={folder / 'data.npz'}", "-o", folder / precision)


def measure(name: str, precision: str, folder: Path, seconds: float) -> Result:
    options = f"--data={folder / 'data.npz'}", f"--warm-up={seconds / 2}", f"--duration={seconds}", "--profile"
    timing = kiln("bench", folder / f"{precision}.kiln", *options)
    (folder / f"{precision}.json").write_text(json.dumps(timing))
    expected, actual = np.load(folder / "expected.npy"), np.load(folder / precision / "data.npz")["y0"]
    error = np.linalg.norm(actual.astype("f8").reshape(expected.shape) - expected) / np.linalg.norm(expected)
    return Result(name, precision, timing["latency_ms"]["median"], len(timing["profile"]), float(error))


def time_peers(names: list[str]) -> dict[str, float]:
    context, connections = multiprocessing.get_context("spawn"), {}
    for name in names:
        connections[name], theirs = context.Pipe()
        context.Process(target=peer.serve, args=(name, theirs), daemon=True).start()
        theirs.close()
    for connection in connections.values():
        connection.recv()
    times = {}
    for name, connection in connections.items():
        connection.send("go")
        times[name] = connection.recv()
    return times


def heading() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}."


def kept_peers(page: Path) -> dict[str, float]:
    """PyTorch's column of the page's table, if that is for this card and this PyTorch."""
    table = page.read_text().partition(START)[2].partition(END)[0]
    rows = re.findall(r"^\| (\S+) \| FP16 \| ([\d.]+) \|", table, re.M) if heading() in table else []
    return {name: float(milliseconds) for name, milliseconds in rows}


def row_for(result: Result, peer_time: float) -> str:
    times = f"{peer_time:.2f} | {result.milliseconds:.3f} | {peer_time / result.milliseconds:.2f}"
    return f"| {result.network} | {result.precision.upper()} | {times} | {result.kernels} | {result.error:.1g} |"


def survey(cases: list[str], folder: Path, peers: dict[str, float], jobs: int, seconds: float) -> str:
    precisions: dict[str, list[str]] = {}
    for case in cases:
        name, _, precision = case.partition(":")
        precisions.setdefault(name, []).append(precision or "fp16")
    with multiprocessing.get_context("spawn").Pool(min(jobs, len(precisions)), maxtasksperchild=1) as pool:
        pool.starmap(prepare, [(name, wanted, folder / name) for name, wanted in precisions.items()], chunksize=1)
    peers = peers | time_peers([name for name in precisions if name not in peers])

    lines, ratios = [heading() + "\n", f"| {' | '.join(HEADINGS)} |", "|---" * len(HEADINGS) + "|"], []
    print(*lines, sep="\n")
    for name in sorted(precisions):
        for precision in precisions[name]:
            result = measure(name, precision, folder / name, seconds)
            lines.append(row_for(result, peers[name]))
            print(lines[-1], flush=True)
            if precision == "fp16":
                ratios.append(peers[name] / result.milliseconds)
    if ratios:
        lines.append(f"\nIn FP16 the geometric mean is {statistics.geometric_mean(ratios):.2f}.")
        print(lines[-1])
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=USUAL, help="networks: " + ", ".join(ZOO))
    parser.add_argument("--folder", type=Path, help="where the ONNX files and the profiles are kept from run to run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="with 1, tactics too are timed undisturbed")
    parser.add_argument("--seconds", type=float, default=1, help="for which kiln is timed")
    parser.add_argument("--keep-torch", type=Path, metavar="PAGE", help="take PyTorch's times from this page's table")
    parser.add_argument("--write", type=Path, metavar="PAGE", help=f"replace its text from {START} to {END}")
    arguments = parser.parse_args()
    if unknown := {case.partition(":")[0] for case in arguments.cases} - set(ZOO):
        parser.error(f"the zoo has no {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")
    kept = kept_peers(arguments.keep_torch) if arguments.keep_torch else {}
    with tempfile.TemporaryDirectory() as scratch:
        text = survey(arguments.cases, arguments.folder or Path(scratch), kept, arguments.jobs, arguments.seconds)
    if page := arguments.write:
        page.write_text(re.sub(f"{START}.*?{END}", f"{START}\n{text}\n{END}", page.read_text(), flags=re.S))
