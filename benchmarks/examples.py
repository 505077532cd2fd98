"""The attention block and the stereo network of the examples, beside PyTorch on a GPU: python -m benchmarks.examples"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.command import kiln, latency
from benchmarks.peer import median_milliseconds
from examples import attention, defom, stereo

HEIGHT, WIDTH, ITERATIONS = 480, 640, 32


def time_attention(folder: Path) -> None:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "examples.attention", folder], check=True)
    seconds = time.perf_counter() - start
    peer, tokens = torch.compile(attention.Attention().eval().half().cuda()), torch.randn(1, 32, 64).half().cuda()
    ours, theirs = latency(folder / "pinned.kiln"), median_milliseconds(lambda: peer(tokens))
    print(f"Attention: {ours * 1e3:.1f} µs; torch.compile {theirs * 1e3:.1f} µs. The example took {seconds:.0f} s.")


def time_stereo(folder: Path) -> None:
    network = defom.seeded(ITERATIONS)
    model, pairs = stereo.export(network, HEIGHT, WIDTH, folder / "defom.onnx"), stereo.save_pair(folder / "pairs")
    for precision in ("tf32", "fp16"):
        built = kiln("build", model, "--precision", precision, "--data", pairs, "--scale", 1, "-o", folder / "engine")
        print(f"Stereo in {precision}: {latency(folder / 'engine'):.2f} ms; {built['check']['summary']}", flush=True)
    network, images, times = network.cuda(), torch.rand(2, 1, 3, HEIGHT, WIDTH).cuda() * 255, []
    with torch.autocast("cuda"), torch.device("cuda"):
        for _ in range(12):
            start = time.perf_counter()
            network(*images)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    print(f"Stereo in eager PyTorch under autocast: {sorted(times[3:])[4] * 1e3:.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        time_attention(Path(scratch))
        time_stereo(Path(scratch))
