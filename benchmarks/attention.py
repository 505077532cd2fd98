"""Attention alone, with each kind of mask and head: python -m benchmarks.attention

The operands are seeded FP16, and lie as a projection leaves them. A causal mask counts as half of the arithmetic.
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

import kiln


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    tokens: int
    size: int
    is_causal: bool = False
    is_padded: bool = False
    group: int = 1  # the query heads that share one of keys and values

    def __str__(self) -> str:
        notes = ["causal"] * self.is_causal + ["padded"] * self.is_padded + ["shared keys"] * (self.group > 1)
        return ", ".join([f"{self.batch} x {self.tokens} tokens", f"{self.heads} heads of {self.size}", *notes])

    def operations(self) -> float:
        return 4 * self.batch * self.heads * self.tokens**2 * self.size / (2 if self.is_causal else 1)


CASES = [
    # FlashAttention-3's own sizes: 16,384 tokens in all, and 2,048 channels.
    *(Case(4, 2048 // size, 4096, size, is_causal) for is_causal in (False, True) for size in (64, 128)),
    Case(2, 16, 4096, 128, is_causal=True, group=2),
    Case(32, 16, 384, 64, is_padded=True),
    Case(8, 12, 1500, 64),
    Case(128, 16, 197, 64),
    Case(4, 16, 1024, 72),
    Case(2, 8, 4096, 40),
    Case(1, 1, 4096, 512),
]


def inputs_of(case: Case) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    heads = {"q": case.heads, "k": case.heads // case.group, "v": case.heads // case.group}
    inputs: dict[str, np.ndarray] = {}
    for name, count in heads.items():
        sequence = random.standard_normal((case.tokens, count * case.size), np.float32).astype(np.float16)
        inputs[name] = np.tile(sequence, (case.batch, 1, 1))
    if case.is_padded:
        lengths = random.integers(case.tokens // 2, case.tokens + 1, (case.batch, 1, 1, 1))
        inputs["mask"] = np.arange(case.tokens) < lengths
    return inputs


def model_of(case: Case, inputs: dict[str, np.ndarray]) -> onnx.ModelProto:
    ports = ", ".join(f"{'bool' if x.dtype == bool else 'float16'}{list(x.shape)} {name}" for name, x in inputs.items())
    attributes = f"q_num_heads={case.heads}, kv_num_heads={case.heads // case.group}, is_causal={int(case.is_causal)}"
    graph = f"({ports}) => (float16{list(inputs['q'].shape)} y) {{ y = Attention<{attributes}>({', '.join(inputs)}) }}"
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : 23]> attention {graph}')


def measure(case: Case, folder: Path, device: str) -> None:
    inputs, model, data = inputs_of(case), folder / "attention.onnx", folder / "inputs.npz"
    onnx.save(model_of(case, inputs), model)
    np.savez(data, allow_pickle=False, **inputs)
    engine = kiln.build(model, folder / "attention.kiln", device=device, max_error="none", log_level="error")
    report = kiln.bench(engine, device=device, data=data, warm_up=0.1, duration=0.2)
    milliseconds = report["latency_ms"]["median"]
    print(f"{case}: {milliseconds * 1e3:.0f} µs, {case.operations() / milliseconds / 1e9:.0f} TFLOP/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="one sequence of 100 tokens instead")
    parser.add_argument("--cases", type=int, default=len(CASES), help="only the first so many")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for each in CASES[: arguments.cases]:
            measure(replace(each, batch=1, tokens=100) if arguments.small else each, Path(scratch), arguments.device)
