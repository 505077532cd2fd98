"""Networks as PyTorch runs them fastest: torch.compile and CUDA graphs, and for ViT-L/16 one QKV product."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.subjects import SUBJECTS

E4M3_MAX, INPUT_MAX = 448.0, 8.0


class Fp8Linear(nn.Module):
    """With static scales for whole tensors, which is the fastest FP8 that PyTorch has."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        weight_scale = source.weight.detach().abs().max().float() / E4M3_MAX
        self.register_buffer("weight", (source.weight.detach().float() / weight_scale).to(torch.float8_e4m3fn))
        self.register_buffer("bias", source.bias.detach())
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("input_scale", torch.full_like(weight_scale, INPUT_MAX / E4M3_MAX))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = (x.flatten(0, -2).float() * (E4M3_MAX / INPUT_MAX)).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
        y = torch._scaled_mm(
            rows,
            self.weight.t(),
            self.input_scale,
            self.weight_scale,
            bias=self.bias,
            out_dtype=x.dtype,
            use_fast_accum=True,
        )
        return y.view(*x.shape[:-1], -1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class ViT(nn.Module):
    def __init__(self, width: int = 1024, depth: int = 24, heads: int = 16) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.class_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(1, 197, width) * 0.02)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(depth)])
        self.norm, self.classifier = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.classifier(self.norm(self.blocks(x))[:, 0])


def median_milliseconds(work: Callable[[], Any]) -> float:
    """Over two seconds of graph replays after one of warm-up, as `kiln bench` has it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    warm_until, per_second = time.perf_counter() + 1, 0
    while time.perf_counter() < warm_until:
        graph.replay()
        torch.cuda.synchronize()
        per_second += 1
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2 * per_second)]
    for start, end in events:
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events))


def compiled(network: str, precision: str, batch: int) -> Callable[[], Any]:
    """The precision is "fp16", or "fp8" for ViT-L. The first call compiles."""
    torch.backends.cudnn.benchmark = True
    subject = SUBJECTS[network]
    with torch.device("cuda"):
        model, x = (ViT().eval() if network == "vit-l" else subject.seeded()).half(), subject.batch(batch)
    for block in model.blocks if precision == "fp8" else ():
        for name in ("qkv", "project", "up", "down"):
            setattr(block, name, Fp8Linear(getattr(block, name)))
    if x.dim() == 4:
        model, x = model.to(memory_format=torch.channels_last), x.half().to(memory_format=torch.channels_last)
    optimised = torch.compile(model, dynamic=False)
    return lambda: optimised(x)
