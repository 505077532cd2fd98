"""One token after 1,024 with Qwen3-0.6B in FP16, as the cache grows: python -m benchmarks.decoding

The weights are seeded. Each time is the wall's, from Python, and includes waiting for the device.
"""

import argparse
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import kiln
from benchmarks.module import finish
from benchmarks.preparing import add_build_options, engine_folder
from examples.generate import STATE, Step, cache_shape, export

QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 256}
LENGTH, CAPACITY = 1024, 2048


def seeded(is_small: bool, device: str) -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = SMALL if is_small else QWEN3
    config = transformers.Qwen3Config(num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True, **sizes)
    with torch.device(device):  # where the weights are drawn
        model: Any = transformers.Qwen3ForCausalLM(config)
    return model.half().eval()


def report(what: str, step: Callable[[], object], count: int) -> None:
    times = []
    for _ in range(count):
        start = finish()
        step()
        times.append((finish() - start) * 1e3)
    print(f"{what}: median {statistics.median(times):.2f} ms, worst {max(times):.1f}", flush=True)


def time_passing(name: str, step: Callable[[list[Any]], list[Any]], start: list[Any], count: int) -> None:
    """`step` takes the cache, and gives the logits and the new cache."""
    cache = list(start)

    def advance() -> None:
        cache[:] = step(cache)[1:]

    step(start)
    report(f"{name}, growing", advance, count)
    report(f"{name}, one length", lambda: step(start), count)


def time_state(engine: kiln.Engine, token: Any, start: list[Any], count: int) -> None:
    context = engine.create_context()
    context.set_state({state.input.name: tensor for state, tensor in zip(engine.states, start, strict=True)})

    def repeat() -> None:
        context.truncate_state(LENGTH)
        context.run(token)

    repeat()
    report("kiln by state, growing", lambda: context.run(token), count)
    report("kiln by state, one length", repeat, count)


def build(model: Any, device: str, effort: int | None, stem: Path) -> list[Path]:
    """An engine with the cache as state, and one that is passed it. They are built side by side."""
    engines = [stem.with_suffix(".state.kiln"), stem.with_suffix(".passed.kiln")]
    if all(engine.exists() for engine in engines):
        return engines
    options: dict[str, Any] = {"device": device, "max_error": "none", "effort": effort}
    for name, length in (("min_shapes", LENGTH), ("opt_shapes", LENGTH), ("max_shapes", CAPACITY)):
        options[name] = {"ids": (1, 1), "past.*": cache_shape(model, length)}
    onnx = export(model, stem.with_suffix(".onnx"))
    with ThreadPoolExecutor() as pool:
        with_state = pool.submit(kiln.build, onnx, engines[0], state=STATE, **options)
        passed = pool.submit(kiln.build, onnx, engines[1], **options)
    return [with_state.result(), passed.result()]


def measure(model: Any, device: str, engines: list[Path], count: int) -> None:
    token = torch.ones(1, 1, dtype=torch.int64, device=device)
    shape = cache_shape(model, LENGTH)
    start = [torch.randn(shape, device=device).half() for _ in range(2 * model.config.num_hidden_layers)]
    time_state(kiln.load(engines[0], device=device), token, start, count)
    engine = kiln.load(engines[1], device=device)
    time_passing("kiln with the cache passed in", lambda past: list(engine(token, *past).values()), start, count)
    eager = Step(model)
    time_passing("PyTorch eager", lambda past: eager(token, past), start, count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="a tiny decoder instead")
    parser.add_argument("--steps", type=int, default=40)
    add_build_options(parser)
    arguments = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles for each new shape
    with engine_folder(parser, arguments) as folder, torch.no_grad():
        decoder = seeded(arguments.small, arguments.device)
        built = build(decoder, arguments.device, arguments.effort, folder / ("small" if arguments.small else "qwen3"))
        if not arguments.prepare:
            measure(decoder, arguments.device, built, arguments.steps)
