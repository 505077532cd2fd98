"""Generating text with the cache as state, and checking the tokens against PyTorch's.

python -m examples.generate FOLDER [--prompt TEXT] [--precision fp16]
"""

import argparse
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import kiln

STATE = {"past.*": "present.*"}


class Step(nn.Module):
    """Some tokens and the cache go in. The next token's logits and the longer cache come out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, past: list[Tensor]) -> list[Tensor]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return [logits[:, 0], *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


def cache_shape(model: Any, length: int) -> tuple[int, ...]:
    return 1, model.config.num_key_value_heads, length, model.config.head_dim


def export(model: Any, path: Path) -> Path:
    places = [f"{layer}.{kind}" for layer in range(model.config.num_hidden_layers) for kind in ("key", "value")]
    ids = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
    past = [torch.zeros(cache_shape(model, 3), dtype=model.dtype, device=model.device) for _ in places]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Step(model).eval(),
            (ids, past),
            path,
            input_names=["ids", *(f"past.{place}" for place in places)],
            output_names=["logits", *(f"present.{place}" for place in places)],
            dynamic_shapes=({1: torch.export.Dim.AUTO}, [{2: torch.export.Dim.AUTO}] * len(past)),
            verbose=False,
        )
    return path


def build(model: Any, folder: Path, steps: list[Any], capacity: int, precision: str | None) -> Path:
    """The steps are a stream, so the check carries the cache through them."""
    return kiln.build(
        export(model, folder / "decoder.onnx"),
        folder / "decoder.kiln",
        state=STATE,
        precision=precision,
        data=[{"ids": ids} for ids in steps],
        min_shapes={"ids": (1, 1), "past.*": cache_shape(model, 0)},
        opt_shapes={"ids": (1, 1), "past.*": cache_shape(model, capacity // 2)},
        max_shapes={"ids": (1, capacity), "past.*": cache_shape(model, capacity)},
    )


def generate(context: kiln.Context, ids: Any, count: int, ends: list[int]) -> Iterator[int]:
    """The prompt goes in whole, and then one token at a time. The cache never leaves the context."""
    for _ in range(count):
        token = int(context.run(ids)["logits"].argmax())
        yield token
        if token in ends:
            return
        ids = np.array([[token]])


def pytorch_tokens(model: Any, ids: Any, count: int) -> list[int]:
    prompt = torch.from_numpy(ids)
    whole = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    return [int(token) for token in whole[0, ids.shape[1] :]]


def main(folder: Path, name: str, prompt: str, count: int, precision: str | None) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    ids = np.array([chat["input_ids"]])
    steps = [ids[:, :-2], ids[:, -2:-1], ids[:, -1:]]
    context = kiln.load(build(model, folder, steps, ids.shape[1] + count, precision)).context
    tokens = list(generate(context, ids, count, [tokenizer.eos_token_id]))
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    agrees = tokens == pytorch_tokens(model, ids, count)
    print(f"\nThese {len(tokens)} tokens {'are' if agrees else 'differ from'} PyTorch's.")
    return agrees


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is a kiln used for?")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--precision", help="in 16 bits, a near tie may fall the other way")
    options = parser.parse_args()
    sys.exit(not main(options.folder, options.model, options.prompt, options.tokens, options.precision))
