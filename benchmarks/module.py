"""What calling a compiled ViT-L from PyTorch adds to `kiln bench`: python -m benchmarks.module

The weights are seeded. A call's time on the host is the median, with the device idle, of how long it takes to return.
What it adds is that, less what `kiln bench` takes to queue a run.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import kiln
from examples import vit


def finish() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def back_to_back_ms(call: Callable[[], object], count: int) -> float:
    for _ in range(count // 2):
        call()
    start = finish()
    for _ in range(count):
        call()
    return (finish() - start) / count * 1e3


def host_microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(200):
        start = finish()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def main(device: str, is_small: bool) -> None:
    model = (vit.seeded_small("sdpa", "gelu") if is_small else vit.seeded_large()).half().to(device)
    size = (3, model.config.image_size, model.config.image_size)
    photos = torch.randn(128, *size).half().to(device)
    quantized = kiln.quantize(model, "huggingface/vit/ptq/fp8", forward_loop=lambda m: m(pixel_values=photos[:8]))
    images = kiln.Input(min_shape=(1, *size), opt_shape=(128, *size), max_shape=(128, *size))
    for decomposes in (False, True):
        compiled, one = kiln.compile(quantized, [images], decompose_attention=decomposes), photos[:1]
        with torch.no_grad():
            exact = model(photos[:7]).logits.float()
        error = (compiled(photos[:7]).logits - exact).norm() / exact.norm()
        with tempfile.TemporaryDirectory() as folder:
            bench = kiln.bench(compiled.save_engine(Path(folder) / "vit.kiln"), device=device, trace=True)
        queuing = statistics.median(run["enqueue_ms"] for run in bench["trace"]) * 1e3
        ours = back_to_back_ms(functools.partial(compiled, photos), 120)
        print(
            f"{'decomposed' if decomposes else 'fused'} attention: rel {error:.3f} from eager; "
            f"{ours:.3f} ms a batch, against {bench['latency_ms']['median']:.3f} in bench; "
            f"{host_microseconds(functools.partial(compiled, one)):.0f} µs on the host a call, against {queuing:.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="a tiny ViT instead")
    options = parser.parse_args()
    main(options.device, options.small)
