"""Masks, biases and heads as people spell them: what the plan stores, and that the result is the model's own."""

import re

import numpy as np
import pytest
import torch
import transformers

from kit import (
    assert_close,
    assert_matches_referee,
    floats,
    gaussian,
    ints,
    kiln,
    kiln_json,
    make_model,
    referee,
    run,
    save_model,
)

BATCH, HEADS, LENGTH, SIZE = 3, 4, 196, 16
LOWEST = np.finfo(np.float32).min
QUERY, KEY = np.arange(LENGTH)[:, None], np.arange(LENGTH)[None]
# One sequence ends early, one starts late and has a hole, and one is empty.
PADDING = np.stack([KEY[0] < 70, (KEY[0] > 130) & (KEY[0] != 150), KEY[0] < 0]).astype(np.int64)

WEIGHTS = {
    "zero": ints(0), "one": ints(1), "two": ints(2), "inner": ints(1, 2), "square": ints(LENGTH, LENGTH),
    "start": np.int64(0), "step": np.int64(1), "length": np.int64(LENGTH), "window": np.int64(20),
    "nothing": floats(0), "unit": floats(1), "five": floats(5), "lowest": floats(LOWEST), "large": floats(-1e4),
    "never": floats(-np.inf), "folded_keys": KEY, "folded_queries": QUERY, "lower": KEY <= QUERY,
    "float_keys": KEY.astype(np.float32), "float_queries": QUERY.astype(np.float32),
    "banded": np.where(abs(KEY - QUERY) < 30, 0, -1e9).astype(np.float32),
}  # fmt: skip
RANGES = "r = Range(start, length, step)  i = Unsqueeze(r, one)  j = Unsqueeze(r, zero) "
PADS = "u = Unsqueeze(padding, inner)  real = Cast<to=9>(u)  f = Cast<to=1>(u)  pads = Sub(unit, f) "
SLIDING = "a = LessOrEqual(j, i)  b = Sub(i, window)  c = Greater(j, b)  d = And(a, c) "
ADDED = " m = Where(sees, nothing, lowest)  x = Add(s, m)"

STRUCTURED = {
    "padding": PADS + "m = Mul(pads, lowest)  x = Add(s, m)",
    "padding by a small number": PADS + "m = Mul(pads, large)  x = Add(s, m)",
    "padding that replaces": PADS + "x = Where(real, s, large)",
    "ranges": RANGES + "sees = LessOrEqual(j, i)" + ADDED,
    "folded ranges": "sees = GreaterOrEqual(folded_queries, folded_keys)" + ADDED,
    "ranges of floats": "sees = LessOrEqual(float_keys, float_queries)" + ADDED,
    "a first row that sees nothing": RANGES + "sees = Less(j, i)" + ADDED,
    "Trilu": "e = Expand(never, square)  m = Trilu<upper=1>(e, step)  x = Add(s, m)",
    "Trilu of ones": "e = Expand(unit, square)  l = Trilu<upper=0>(e)  h = Equal(l, nothing)  x = Where(h, lowest, s)",
    "a constant": "x = Add(s, banded)",
    "Where, then padding": PADS + "w = Where(lower, s, lowest)  m = Mul(pads, lowest)  x = Add(w, m)",
    "a sum of two": PADS + "c = Where(lower, nothing, lowest)  d = Mul(pads, lowest)  m = Add(c, d)  x = Add(s, m)",
    "a product": PADS + "c = Cast<to=1>(lower)  d = Mul(c, f)  e = Sub(unit, d)  m = Mul(e, large)  x = Add(s, m)",
    "sliding, and padding": RANGES + PADS + SLIDING + "sees = And(d, real)" + ADDED,
    "a distance": RANGES + "a = Sub(i, j)  b = Abs(a)  sees = LessOrEqual(b, window)" + ADDED,
    "too great a distance": RANGES + "a = Sub(i, j)  b = Abs(a)  h = Greater(b, window)  x = Where(h, never, s)",
    "an offset for each sequence": RANGES + "n = ReduceSum(padding, one)  o = Unsqueeze(n, inner)  a = Add(i, o)  "
    "sees = LessOrEqual(j, a)" + ADDED,
    "a cap": "a = Div(s, five)  b = Tanh(a)  c = Mul(b, five)  x = Where(lower, c, lowest)",
}  # fmt: skip
UNSTRUCTURED = {
    "sinks": RANGES + "a = Sub(i, j)  b = Abs(a)  c = Less(b, window)  d = Less(j, two)  sees = Or(c, d)" + ADDED,
    "padded queries": PADS + "g = Transpose<perm=[0,1,3,2]>(real)  sees = And(g, real)" + ADDED,
    "two runs": RANGES + "a = Sub(i, j)  b = Abs(a)  sees = Greater(b, window)" + ADDED,
}


def block(masking, weights=None, size=SIZE):
    ports = ", ".join(f"float[{BATCH},{HEADS},{LENGTH},{size}] {name}" for name in "qkv")
    body = f"t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  {masking}  p = Softmax(x)  y = MatMul(p, v)"
    return with_padding(ports, body, weights, size)


def with_padding(ports, body, weights=None, size=SIZE):
    used = {name: value for name, value in (WEIGHTS | (weights or {})).items() if re.search(rf"\b{name}\b", body)}
    result = f"float[{BATCH},{HEADS},{LENGTH},{size}] y"
    return make_model(f"({ports}, int64[{BATCH},{LENGTH}] padding) => ({result}) {{ {body} }}", used, opset=23)


def inputs(key_heads=HEADS, size=SIZE):
    heads = {"q": HEADS, "k": key_heads, "v": key_heads}
    tensors = {name: gaussian(BATCH, heads[name], LENGTH, size, scale=0.7, seed=ord(name)) for name in heads}
    return tensors | {"padding": PADDING}


@pytest.fixture
def plan_of(tmp_path):
    def plan(model, *options):
        path = save_model(model, tmp_path / "model.onnx") if hasattr(model, "graph") else model
        found = kiln_json("inspect", path, "--target", "sm_90a", *options)
        assert found["attention"]
        assert all(note["fused"] for note in found["attention"])
        return found

    return plan


def kinds(plan):
    return [kernel["kind"] for kernel in plan["kernels"]]


def stores_no_scores(plan, length=LENGTH):
    """Attention reads no more than its operands and some vectors, and no other kernel makes a square."""
    for kernel in plan["kernels"]:
        if kernel["kind"] == "attention":
            operands = 4 * 4 * np.prod(kernel["shape"])
            if kernel["bytes"] >= operands + length * length:
                return False
        elif kernel["bytes"] >= length * length and np.prod(kernel["shape"]) % (length * length) == 0:
            return False
    return True


@pytest.mark.parametrize("spelling", STRUCTURED)
def test_a_structured_mask_is_not_stored(spelling, plan_of):
    model = block(STRUCTURED[spelling])
    assert stores_no_scores(plan_of(model))
    assert_matches_referee(model, inputs())


@pytest.mark.parametrize("spelling", UNSTRUCTURED)
def test_any_other_mask_is_stored(spelling, plan_of):
    model = block(UNSTRUCTURED[spelling])
    assert not stores_no_scores(plan_of(model))
    assert_matches_referee(model, inputs())


@pytest.mark.parametrize(
    "spelling", ["padding by a small number", "sliding, and padding", "Where, then padding", "a cap"]
)
def test_decomposed_attention_has_aligned_rows(spelling, tmp_path):
    model, route = block(STRUCTURED[spelling]), "--route=-attention=decomposed"
    plan = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), route)
    assert [kernel["shape"][-1] for kernel in plan["kernels"] if kernel["kind"] == "matmul"] == [208, SIZE]
    assert_matches_referee(model, inputs(), route)


def test_a_small_mask_does_not_hide_a_large_score():
    model = block(STRUCTURED["padding by a small number"])
    given = inputs()
    given["q"][..., 0], given["k"][:, :, 100, 0] = 100, 150
    expected = referee(model, given)
    assert np.allclose(expected["y"][0, :, 0], given["v"][0, :, 100])
    assert_close(run(model, given), expected, 1e-3)


@pytest.mark.parametrize("options", ["is_causal=1", "softcap=2.0"])
@pytest.mark.parametrize("masked", [False, True])
def test_the_operator_shares_key_heads_and_stores_no_mask(options, masked, plan_of):
    ports = ", ".join(f"float[{BATCH},{HEADS if name == 'q' else 2},{LENGTH},{SIZE}] {name}" for name in "qkv")
    model = with_padding(ports, f"y = Attention<{options}>(q, k, v)")
    if masked:
        whole = "real = Cast<to=9>(u)  m = Expand(real, square)"
        model = with_padding(ports, f"u = Unsqueeze(padding, inner)  {whole}  y = Attention<{options}>(q, k, v, m)")
    plan = plan_of(model)
    assert stores_no_scores(plan)
    assert plan["workspace_bytes"] < BATCH * 2 * LENGTH * SIZE * 4
    given = inputs(key_heads=2) | {"padding": PADDING | (KEY == 0)}
    assert_matches_referee(model, given)


def test_the_operator_gives_zeros_for_a_hidden_row_and_keeps_a_nan():
    ports = ", ".join(f"float[{BATCH},{HEADS},{LENGTH},{SIZE}] {name}" for name in "qkv")
    given = inputs()
    given["q"][0, 0, 0] = np.nan
    [y] = run(with_padding(ports, PADS + "y = Attention(q, k, v, real)"), given).values()
    assert np.isnan(y).sum() == np.isnan(y[0, 0, 0]).sum() == SIZE
    assert not y[2].any()


def test_a_row_term_and_a_column_term_stay_apart(plan_of):
    weights = {
        "down": gaussian(SIZE, 14, scale=0.3), "across": gaussian(SIZE, 14, scale=0.3, seed=1),
        "fourth": ints(4), "third": ints(3), "scores": ints(BATCH, HEADS, LENGTH, LENGTH),
    }  # fmt: skip
    model = block(
        "a = MatMul(q, down)  b = MatMul(q, across)  c = Unsqueeze(a, fourth)  d = Unsqueeze(b, third)  e = Add(c, d)  "
        "m = Reshape(e, scores)  x = Add(s, m)",
        weights,
    )
    assert plan_of(model)["workspace_bytes"] < BATCH * HEADS * LENGTH * LENGTH
    assert_matches_referee(model, inputs())


def test_a_gathered_bias_stays_apart_from_the_padding(plan_of):
    weights = {"table": gaussian(HEADS, 32), "buckets": np.minimum(abs(KEY - QUERY), 31)}
    masking = PADS + "b = Gather<axis=1>(table, buckets)  c = Mul(pads, lowest)  m = Add(b, c)  x = Add(s, m)"
    model = block(masking, weights)
    assert plan_of(model)["workspace_bytes"] < LENGTH * LENGTH
    assert_matches_referee(model, inputs())


@pytest.mark.parametrize("size", [36, 512])
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_any_head_stays_on_tensor_cores(size, target, tmp_path):
    ports = ", ".join(f"float16[4,16,900,{size}] {name}" for name in "qkv")
    model = make_model(f"({ports}) => (float16[4,16,900,{size}] y) {{ y = Attention(q, k, v) }}", opset=23)
    plan = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), "--target", target)
    assert plan["kernels"][-1]["family"] == ("attention-wgmma" if target == "sm_90a" else "attention-mma")


@pytest.mark.parametrize(("size", "precision"), [(32, "fp8"), (24, "fp16")])
def test_only_aligned_heads_are_quantized(size, precision, tmp_path):
    model, quantized = save_model(block("x = Identity(s)", size=size), tmp_path / "model.onnx"), tmp_path / "fp8.onnx"
    np.savez(tmp_path / "data.npz", **inputs(size=size))
    kiln("quantize", model, "--precision=fp8", "--data", tmp_path / "data.npz", "--max-error=none", "-o", quantized)
    assert [note["precision"] == "fp8" for note in kiln_json("inspect", quantized)["attention"]] == [precision == "fp8"]


def test_tf32_runs_on_tensor_cores(plan_of):
    [kernel] = plan_of(block("x = Identity(s)"), "--route=-tf32=on")["kernels"]
    assert kernel["family"] == "attention-mma"


class Decoder(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 16}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 40}
        config = transformers.MistralConfig(**sizes, **heads, attn_implementation=attention, initializer_range=0.2)
        self.model = transformers.MistralModel(config)

    def forward(self, tokens, padding):
        return self.model(tokens, padding, use_cache=False).last_hidden_state


@pytest.mark.parametrize(("attention", "dynamo"), [("sdpa", True), ("eager", False)])
@pytest.mark.filterwarnings("ignore")
def test_an_exported_decoder_stores_no_mask(attention, dynamo, tmp_path, plan_of):
    torch.manual_seed(0)
    given = {"tokens": np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) % 50, "padding": PADDING}
    path = tmp_path / "decoder.onnx"
    arguments = tuple(map(torch.from_numpy, given.values()))
    torch.onnx.export(Decoder(attention).eval(), arguments, path, input_names=list(given), dynamo=dynamo, verbose=False)
    plan = plan_of(path)
    assert stores_no_scores(plan)
    assert kinds(plan).count("survey") <= 1
    assert_matches_referee(path, given)
