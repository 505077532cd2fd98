"""Times ViT-L/16 in kiln and in torch.compile, in one run on one GPU, and prints the table."""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import peer
from benchmarks.command import kiln
from examples import vit

BATCH = 128
START, END = "<!-- make bench -->", "<!-- end -->"


def build_and_time(model: Path, precision: str, attention: str, folder: Path) -> tuple[float, float, float]:
    """Returns the median milliseconds, the seconds that the build took with an empty cache, and its error."""
    os.environ["KILN_CACHE_DIR"] = ""
    name, engine = kiln("inspect", model)["inputs"][0]["name"], folder / "engine.kiln"
    shapes = [
        f"--{which}-shapes={name}:{batch}x3x224x224" for which, batch in (("min", 1), ("opt", BATCH), ("max", 1024))
    ]
    start = time.perf_counter()
    built = kiln(
        "build",
        model,
        "--precision",
        precision,
        "--data",
        folder / "data.npy",
        *shapes,
        "--route",
        f"-attention={attention}",
        "--device",
        "cuda",
        "-o",
        engine,
    )
    seconds = time.perf_counter() - start
    return kiln("bench", engine)["latency_ms"]["median"], seconds, built["check"]["outputs"][0]["rel"]


def measure(model: Path | None) -> str:
    lines = [
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.\n",
        "| Precision | Attention | kiln, ms | `torch.compile`, ms | Times as fast | Cold build, s | `rel` |",
        "|---|---|---|---|---|---|---|",
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = model or vit.export(vit.seeded_large(), folder / "vit.onnx")
        np.save(folder / "data.npy", np.random.default_rng(0).standard_normal((8, 3, 224, 224), np.float32))
        for precision in ("fp8", "fp16"):
            theirs = peer.time_vit(precision, BATCH)
            for attention in ("fused", "decomposed"):
                ours, seconds, rel = build_and_time(model, precision, attention, folder)
                lines.append(
                    f"| {precision.upper()} | {attention} | {ours:.2f} | {theirs:.2f} "
                    f"| {theirs / ours:.2f} | {seconds:.0f} | {rel:.2g} |"
                )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="ViT-L/16 as ONNX; by default one with seeded weights is exported")
    parser.add_argument("--write", type=Path, help=f"a page whose text from {START} to {END} is replaced")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")
    table = measure(options.model)
    print(table)
    if options.write:
        options.write.write_text(
            re.sub(f"{START}.*?{END}", f"{START}\n{table}\n{END}", options.write.read_text(), flags=re.S)
        )
