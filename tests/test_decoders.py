"""Tiny seeded decoders from transformers, with their caches as state."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers import DynamicCache

import kiln
from examples import generate
from kit import DEVICE
from torch_kit import error, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=2, initializer_range=0.3, **sizes)
    config.eos_token_id = None
    return transformers.LlamaForCausalLM(config).eval()


def prompt(batch, length):
    return torch.randint(3, 96, (batch, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def test_the_example_gives_pytorchs_greedy_tokens(tmp_path):
    model, ids = llama(), prompt(1, 6).cpu().numpy()
    engine = generate.build(model, tmp_path, [ids[:, :5], ids[:, 5:]], 32, None)
    tokens = list(generate.generate(kiln.load(engine, device=DEVICE).context, ids, 20, []))
    assert tokens == generate.pytorch_tokens(model, ids, 20)
    assert len(np.unique(tokens)) > 5
    kernels = kiln.inspect(engine, target="sm_90a", shapes={"past.*": generate.cache_shape(model, 30)})["kernels"]
    one_cache = 4 * np.prod(generate.cache_shape(model, 30))
    assert max(kernel["bytes"] for kernel in kernels if kernel["kind"] == "map") < one_cache


@pytest.fixture(scope="module")
def pair():
    model = llama().to(DEVICE)
    call = {"input_ids": prompt(2, 5), "past_key_values": DynamicCache(), "use_cache": True}
    return model, kiln.compile(model, kwarg_inputs=call, max_cache_len=24)


def test_a_compiled_decoder_keeps_each_cache_apart(pair):
    model, compiled = pair
    assert compiled.report["check"]["passed"]
    ours, theirs = [DynamicCache(), DynamicCache(config=model.config)], [DynamicCache(), DynamicCache()]
    for length in (4, 1, 2, 1):
        for batch in (1, 2):
            ids = prompt(batch, length)
            got = compiled(ids, past_key_values=ours[batch - 1])
            assert error(got.logits, model(ids, past_key_values=theirs[batch - 1]).logits) < 1e-4
            assert got.past_key_values is ours[batch - 1]
    assert ours[0].get_seq_length() == 8
    assert error(ours[1].layers[1].values, theirs[1].layers[1].values) < 1e-4


def test_a_cache_passes_between_the_model_and_the_compiled_one(pair):
    model, compiled = pair
    ids = prompt(1, 12)
    whole, cache = model(ids).logits, model(ids[:, :3]).past_key_values

    def follows(module, start, end, cache=cache):
        return error(module(ids[:, start:end], past_key_values=cache).logits, whole[:, start:end]) < 1e-4

    assert follows(compiled, 3, 8)
    cache.crop(-3)
    assert follows(compiled, 5, 7)
    assert follows(compiled, 7, 10, copy.deepcopy(cache))
    assert follows(compiled, 7, 9)
    with pytest.raises(kiln.KilnError, match="capacity is 24"):
        compiled(prompt(1, 16), past_key_values=cache)
    cache.crop(-1)
    assert follows(model, 8, 12)


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_the_models_tokens_for_a_padded_batch(pair, beams):
    model, compiled = pair
    ids, mask = prompt(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]]).to(DEVICE)
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "num_beams": beams, "pad_token_id": 0}
    assert torch.equal(compiled.generate(ids, **options), model.generate(ids, **options))


def test_what_a_compiled_decoder_cannot_do_is_refused(pair):
    model, compiled = pair
    with pytest.raises(kiln.UsageError, match="no output_attentions"):
        compiled(prompt(1, 2), output_attentions=True)
    static = transformers.StaticCache(config=model.config, max_cache_len=8)
    with pytest.raises(kiln.UnsupportedError, match="StaticLayer"):
        kiln.compile(model, kwarg_inputs={"input_ids": prompt(1, 2), "past_key_values": static})
