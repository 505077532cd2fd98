"""Times networks in kiln and in torch.compile, in one run on one GPU, and prints the table.

python -m benchmarks.speed [NETWORK:PRECISION:BATCH ...] [--write PAGE]

Exporting and compiling go on side by side. Everything that is timed then has the GPU to itself.
"""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import peer, subjects
from benchmarks.command import kiln

START, END = "<!-- make bench -->", "<!-- end -->"
USUAL = """vit-l:fp8:128 vit-l:fp16:128 yolox-l:int8:32 yolox-l:fp16:32 resnet-50:int8:128 resnet-50:int8:256
           resnet-50:fp16:128 bert-base:fp16:64 vit-l:fp8:1 vit-l:fp16:1 yolox-l:int8:1 yolox-l:fp16:1 resnet-50:int8:1
           bert-base:fp16:1 resnext-50:fp16:33 mobilenet-v2:fp16:33 dinov2-b:fp16:7 resnet-50:fp16:7
           bert-base:fp16:33"""
SIDE_BY_SIDE = 5  # builds
HEADINGS = "Network|Precision|Batch|8-bit layers|kiln, ms|Floor, ms|`torch.compile`, ms|Times as fast"


@dataclass(frozen=True)
class Case:
    network: str
    precision: str
    batch: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        network, precision, batch = text.split(":")
        return cls(network, precision, int(batch))

    def options(self, model: Path) -> list[str]:
        """Seeded weights amplify rounding as trained ones do not, so no limit may widen their layers."""
        shape = "x".join(map(str, (self.batch, *subjects.SUBJECTS[self.network].shape)))
        lowering = [f"--precision={self.precision}", f"--data={model.with_suffix('.npy')}", "--max-error=none"]
        return [*lowering, f"--shapes={shape}", "--device=cuda"]

    def peer(self) -> "Case":
        """PyTorch has no INT8 convolution on the GPU, so its FP16 stands against all but FP8."""
        return Case(self.network, "fp8" if self.precision == "fp8" else "fp16", self.batch)


def serve_peer(case: Case, connection: Connection) -> None:
    """Compiles, says so, and times when it is told to."""
    with torch.no_grad():
        work = peer.compiled(case.network, case.precision, case.batch)
        work()
        torch.cuda.synchronize()
    connection.send("ready")
    connection.recv()
    # Each thread times cuDNN's algorithms anew, and this one has the GPU to itself.
    with ThreadPoolExecutor(1) as thread:
        connection.send(thread.submit(torch.no_grad()(peer.median_milliseconds), work).result())


def compile_kernels(case: Case, folder: Path) -> None:
    """The GPU is busy now, so this build's timings are thrown away. Its kernels stay in the cache."""
    model = folder / f"{case.network}.onnx"
    with tempfile.TemporaryDirectory() as scratch:
        kiln("build", model, *case.options(model), f"--timing-cache={scratch}/timings", f"--output={scratch}/engine")


def row_for(case: Case, folder: Path, peer_time: float) -> str:
    model, engine = folder / f"{case.network}.onnx", folder / "engine.kiln"
    built = kiln("build", model, *case.options(model), "-o", engine)
    timing = kiln("bench", engine, "--profile")
    ours, floor = timing["latency_ms"]["median"], timing["roofline"]["floor_ms"]
    layers = f"{built['quantized_products']} of {built['products']}" if built["quantized_products"] else ""
    figures = f"{ours:.3f} | {floor:.2f} | {peer_time:.3f} | {peer_time / ours:.2f}"
    return f"| {case.network} | {case.precision.upper()} | {case.batch} | {layers} | {figures} |"


def measure(cases: list[Case], folder: Path) -> str:
    context, connections = multiprocessing.get_context("spawn"), {}
    for case in dict.fromkeys(case.peer() for case in cases):
        connections[case], theirs = context.Pipe()
        context.Process(target=serve_peer, args=(case, theirs), daemon=True).start()
        theirs.close()
    networks = {case.network for case in cases}
    with context.Pool(len(networks)) as pool:
        pool.starmap(subjects.export, [(network, folder) for network in networks])
    with ThreadPoolExecutor(SIDE_BY_SIDE) as threads:
        list(threads.map(compile_kernels, cases, [folder] * len(cases)))
    for connection in connections.values():
        connection.recv()
    peer_times = {}
    for case, connection in connections.items():
        connection.send("go")
        peer_times[case] = connection.recv()

    lines = [f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.\n", f"| {HEADINGS.replace('|', ' | ')} |"]
    lines.append("|---" * len(HEADINGS.split("|")) + "|")
    print(*lines, sep="\n")
    for case in cases:
        lines.append(row_for(case, folder, peer_times[case.peer()]))
        print(lines[-1], flush=True)
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=USUAL.split(), help="networks: " + ", ".join(subjects.SUBJECTS))
    parser.add_argument("--folder", type=Path, help="where the ONNX files are kept from run to run")
    parser.add_argument("--write", type=Path, help=f"a page whose text from {START} to {END} is replaced")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")
    with tempfile.TemporaryDirectory() as scratch:
        table = measure([Case.parse(text) for text in arguments.cases], arguments.folder or Path(scratch))
    if page := arguments.write:
        page.write_text(re.sub(f"{START}.*?{END}", f"{START}\n{table}\n{END}", page.read_text(), flags=re.S))
