"""One layer of a decoder's step, in its several spellings: how many kernels it takes on a GPU, and its result."""

import numpy as np
import pytest

from kit import assert_close, gaussian, ints, kiln, kiln_json, make_model, referee, run, save_batches, save_model

WIDTH, HEADS, KEY_HEADS, SIZE, HIDDEN, PAST = 64, 4, 2, 32, 96, 70

NORMS = {
    "rms": "{y} = RMSNormalization({x}, gain)",
    "layer": "{y} = LayerNormalization({x}, gain, shift)",
}
GATES = {
    "swiglu": "g = MatMul(n2, wg)  u = MatMul(n2, wu)  s = Sigmoid(g)  a = Mul(g, s)  hidden = Mul(a, u)",
    "geglu": 'g = MatMul(n2, wg)  u = MatMul(n2, wu)  a = Gelu<approximate="tanh">(g)  hidden = Mul(u, a)',
    "halves": "b = MatMul(n2, wgu)  g, u = Split<axis=-1, num_outputs=2>(b)  a = Gelu(g)  hidden = Mul(a, u)",
}


def heads(name, has_bias, has_norm, interleaved):
    """From `n1` to the rotated heads, which are called `name`."""
    return f"""{name}0 = MatMul(n1, w{name})
        {name}1 = {f"Add({name}0, b{name})" if has_bias else f"Identity({name}0)"}
        {name}2 = Reshape({name}1, by_head)
        {name}3 = {f"RMSNormalization({name}2, head_gain)" if has_norm else f"Identity({name}2)"}
        {name}4 = Transpose<perm=[0,2,1,3]>({name}3)
        {name} = RotaryEmbedding<interleaved={int(interleaved)}>({name}4, cosines, sines)"""


def layer(tokens, norm="rms", gate="swiglu", has_bias=False, has_head_norm=False, interleaved=False, cache="float16"):
    past, present = (f"{cache}[1,{KEY_HEADS},{length},{SIZE}]" for length in (PAST, PAST + tokens))
    port = {"float16": 10, "float": 1}[cache]
    text = f"""(float16[1,{tokens},{WIDTH}] x, {past} past_k, {past} past_v)
        => (float16[1,{tokens},{WIDTH}] y, {present} present_k, {present} present_v) {{
        {NORMS[norm].format(x="x", y="n1")}
        {heads("q", has_bias, has_head_norm, interleaved)}
        {heads("k", False, has_head_norm, interleaved)}
        v0 = MatMul(n1, wv)  v1 = Reshape(v0, by_head)  v = Transpose<perm=[0,2,1,3]>(v1)
        old_k = Cast<to=10>(past_k)  keys = Concat<axis=2>(old_k, k)  present_k = Cast<to={port}>(keys)
        old_v = Cast<to=10>(past_v)  values = Concat<axis=2>(old_v, v)  present_v = Cast<to={port}>(values)
        o0 = Attention(q, keys, values)  o1 = Transpose<perm=[0,2,1,3]>(o0)  o2 = Reshape(o1, by_token)
        o = MatMul(o2, wo)  sum = Add(x, o)
        {NORMS[norm].format(x="sum", y="n2")}
        {GATES[gate]}
        down = MatMul(hidden, wd)  y = Add(sum, down) }}"""
    shapes = {
        "wq": (WIDTH, HEADS * SIZE),
        "wk": (WIDTH, KEY_HEADS * SIZE),
        "wv": (WIDTH, KEY_HEADS * SIZE),
        "wo": (HEADS * SIZE, WIDTH),
        "wg": (WIDTH, HIDDEN),
        "wu": (WIDTH, HIDDEN),
        "wgu": (WIDTH, 2 * HIDDEN),
        "wd": (HIDDEN, WIDTH),
        "bq": (HEADS * SIZE,),
        "shift": (WIDTH,),
    }
    weights = {name: gaussian(*shape, scale=0.15, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    angles = gaussian(1, tokens, SIZE // 2)
    weights |= {"gain": 1 + gaussian(WIDTH, scale=0.2), "head_gain": 1 + gaussian(SIZE, scale=0.2)}
    weights |= {"cosines": np.cos(angles), "sines": np.sin(angles)}
    weights = {name: values.astype(np.float16) for name, values in weights.items()}
    weights |= {"by_head": ints(1, tokens, -1, SIZE), "by_token": ints(1, tokens, -1)}
    inputs = {"x": gaussian(1, tokens, WIDTH).astype(np.float16)}
    for seed, name in enumerate(["past_k", "past_v"]):
        inputs[name] = gaussian(1, KEY_HEADS, PAST, SIZE, seed=seed).astype("f2" if cache == "float16" else "f4")
    return make_model(text, weights, opset=23), inputs


def kernels_of(folder, model, inputs):
    assert_close(run(model, inputs), referee(model, inputs), 5e-3)
    return kiln_json("inspect", save_model(model, folder / "layer.onnx"), "--target", "sm_90a")["kernels"]


@pytest.mark.parametrize(
    "tokens, spelling",
    [
        (1, {}),
        (1, {"has_head_norm": True, "cache": "float"}),
        (3, {"has_head_norm": True, "gate": "geglu"}),
        (1, {"norm": "layer", "has_bias": True, "gate": "halves", "interleaved": True}),
    ],
)
def test_a_layer_of_a_step_is_six_kernels(tokens, spelling, tmp_path):
    families = [kernel["family"] for kernel in kernels_of(tmp_path, *layer(tokens, **spelling))]
    rotations = "reduce-parts" if spelling.get("has_head_norm") else "map"
    assert families == ["matvec", rotations, "attention-split", "matvec", "matvec", "matvec"]


def test_a_cache_in_fp32_is_read_once(tmp_path):
    model, inputs = layer(1, cache="float")
    [copy] = [kernel for kernel in kernels_of(tmp_path, model, inputs) if kernel["kind"] == "map"]
    elements = inputs["past_k"].size + inputs["past_v"].size
    assert copy["bytes"] == pytest.approx(elements * (4 + 4 + 2), rel=0.05)


def test_a_prompts_gate_is_one_product(tmp_path):
    kernels = kernels_of(tmp_path, *layer(40, has_head_norm=True))
    assert [kernel["kind"] for kernel in kernels[-3:]] == ["reduce", "matmul", "matmul"]
    assert sum(kernel["kind"] == "matmul" for kernel in kernels) == 4


def test_a_step_skips_the_empty_part_of_a_fixed_cache(tmp_path):
    cache, new = "float16[1,2,1024,16]", "float16[1,2,1,16]"
    text = f"""(float16[1,4,1,16] q, {new} k, {new} v, int64[1] at, {cache} past_k, {cache} past_v)
        => (float16[1,4,1,16] y, {cache} present_k, {cache} present_v) {{
        present_k = TensorScatter(past_k, k, at)  present_v = TensorScatter(past_v, v, at)
        is_filled = LessOrEqual(places, at)  y = Attention(q, present_k, present_v, is_filled) }}"""
    model = make_model(text, {"places": np.arange(1024).reshape(1, 1024)}, opset=24)
    shapes = {"q": (1, 4, 1, 16), "k": (1, 2, 1, 16), "v": (1, 2, 1, 16), "past_k": (1, 2, 1024, 16)}
    inputs = {name: gaussian(*shape, seed=seed).astype("f2") for seed, (name, shape) in enumerate(shapes.items())}
    inputs |= {"past_v": -inputs["past_k"], "at": ints(37)}
    assert [kernel["family"] for kernel in kernels_of(tmp_path, model, inputs)[-2:]] == ["survey", "attention-split"]


def test_fp8_leaves_attention_over_a_cache_in_16_bits(tmp_path):
    model, inputs = layer(1)
    data = save_batches([inputs | {"x": inputs["x"] * np.float16(1 + i / 8)} for i in range(8)], tmp_path / "data")
    path, lowered = save_model(model, tmp_path / "layer.onnx"), tmp_path / "fp8.onnx"
    kiln("quantize", path, "--precision", "fp8", "--rest", "fp16", "--data", data, "--max-error", "none", "-o", lowered)
    kernels = kiln_json("inspect", lowered, "--target", "sm_90a")["kernels"]
    assert [kernel["precision"] for kernel in kernels if kernel["flops"]] == ["fp8", "fp16", "fp8", "fp8", "fp8"]
    assert len(kernels) == 6
