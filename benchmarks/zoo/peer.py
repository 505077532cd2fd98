"""PyTorch's best time for a network of the zoo: eager or compiled, in FP16, channels last, inside a CUDA graph."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peer import median_milliseconds
from benchmarks.zoo.networks import seeded

COPIES_FROM_HOST = {"rt-detr"}  # as it runs, so it fits no graph
TAKES_NO_IMAGES = {"qwen3-step"}  # though its cache has four axes


def kernel_milliseconds(work: Callable[[], Any]) -> float:
    """The sum of the kernels' times, without the gaps between them."""
    runs = 10
    for _ in range(runs):
        work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(runs):
            work()
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profile.key_averages()) / runs / 1e3)


def channels_last(x: Tensor) -> Tensor:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    return x.contiguous(memory_format=layout)


def halved(name: str) -> tuple[nn.Module, list[Tensor]]:
    model, inputs = seeded(name)
    for module in model.half().modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d):
            module.weight.data = channels_last(module.weight.data)
    halves = [x.half() if x.is_floating_point() else x for x in inputs]
    return model, halves if name in TAKES_NO_IMAGES else [channels_last(x) for x in halves]


def serve(name: str, connection: Connection) -> None:
    """Compiles, says so, and times when it is told to."""
    torch.backends.cudnn.benchmark = True
    model, inputs = halved(name)
    works = [partial(run, *inputs) for run in (model, torch.compile(model, dynamic=False))]
    with torch.no_grad():
        for work in works:
            work()
        torch.cuda.synchronize()
    connection.send("ready")
    connection.recv()
    timer = torch.no_grad()(kernel_milliseconds if name in COPIES_FROM_HOST else median_milliseconds)
    # Each thread times cuDNN's algorithms anew, and this one has the GPU to itself.
    with ThreadPoolExecutor(1) as thread:
        connection.send(min(thread.map(timer, works)))
