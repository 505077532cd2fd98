"""One token after 1,024 with Qwen3-0.6B in FP16, as the cache grows: python -m benchmarks.decoding

The weights are seeded. Each time is the wall's, from Python, and includes waiting for the device.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import kiln
from benchmarks.module import finish
from examples.generate import STATE, Step, cache_shape, export

QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 256}
LENGTH, CAPACITY = 1024, 2048


def seeded(is_small: bool) -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = SMALL if is_small else QWEN3
    config = transformers.Qwen3Config(num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True, **sizes)
    return transformers.Qwen3ForCausalLM(config).eval()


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


def main(folder: Path, device: str, is_small: bool, count: int) -> None:
    model = seeded(is_small).half().to(device)
    token = torch.ones(1, 1, dtype=torch.int64, device=device)
    shape = cache_shape(model, LENGTH)
    start = [torch.randn(shape).half().to(device) for _ in range(2 * model.config.num_hidden_layers)]
    options: dict[str, Any] = {"device": device, "max_error": "none"}
    for name, length in (("min_shapes", LENGTH), ("opt_shapes", LENGTH), ("max_shapes", CAPACITY)):
        options[name] = {"ids": (1, 1), "past.*": cache_shape(model, length)}
    onnx = export(model, folder / "decoder.onnx")
    time_state(
        kiln.load(kiln.build(onnx, folder / "a.kiln", state=STATE, **options), device=device), token, start, count
    )
    engine = kiln.load(kiln.build(onnx, folder / "b.kiln", **options), device=device)
    time_passing("kiln with the cache passed in", lambda past: list(engine(token, *past).values()), start, count)
    eager = Step(model)
    time_passing("PyTorch eager", lambda past: eager(token, past), start, count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="a tiny decoder instead")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles for each new shape
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(Path(scratch), arguments.device, arguments.small, arguments.steps)
