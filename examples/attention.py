"""Tuning a small attention block: list the knobs, sweep four of them, read the cache, and pin the winner.

python -m examples.attention FOLDER
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from examples.shell import kiln

ROUTES = "-attention=[fused|decomposed] -fuse=[on|off] -tensor-cores=[on|ampere] -dependent-launch=[on|off]"


class Attention(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(width, heads, batch_first=True), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.attention(x, x, x, need_weights=False)[0])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, tokens = Attention().eval(), torch.randn(1, 32, 64)
    onnx, cache, engine = folder / "attention.onnx", folder / "sweep.jsonl", folder / "pinned.kiln"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (tokens,), onnx, output_names=["y"], opset_version=17, dynamo=False)
    np.save(folder / "tokens.npy", tokens.numpy())
    options = ["--precision", "fp16", "--data", folder / "tokens.npy", "--max-error", "cos=0.01"]

    kiln("knobs")
    kiln("tune", onnx, *options, "--routes", ROUTES, "--search", "mixed", "--cache", cache, "-o", folder / "best.kiln")
    _, *trials = map(json.loads, cache.read_text().splitlines())
    fastest = min((trial for trial in trials if trial["gpu_time"]), key=lambda trial: trial["gpu_time"])
    kiln("build", onnx, *options, "--route", fastest["build_route"], "--time", 1, "-o", engine)
    kiln("run", engine, "--data", folder / "tokens.npy", "-o", folder / "outputs")

    ours = torch.from_numpy(np.load(folder / "outputs" / "tokens.npz")["y"])
    cosine = torch.cosine_similarity(ours.flatten(), model(tokens).detach().flatten(), 0).item()
    print(f"\nThe cosine to PyTorch is {cosine:.6f}.")
    sys.exit(cosine < 0.999)
