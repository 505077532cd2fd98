"""What fuses, and that fusing changes nothing."""

import numpy as np
import pytest
import torch

import random_graphs
from kit import assert_matches_referee, floats, gaussian, ints, kiln_json, make_model, run, save_model


@pytest.fixture
def plan_of(tmp_path):
    def plan(model, *options):
        return kiln_json("inspect", save_model(model, tmp_path / "model.onnx"), *options)

    return plan


def kinds(plan):
    return [kernel["kind"] for kernel in plan["kernels"]]


@pytest.mark.parametrize("first", range(0, 400, 20))
def test_random_graphs(first):
    random_graphs.check(range(first, first + 20))


def test_a_value_that_is_stored_as_its_transposition_is_there_in_time():
    """The sum goes straight into the order that CumSum needs, so the norm runs too late to store it."""
    model = make_model(
        """(float[2,3,2,1] x) => (float[2,3,2,1] y, float[2,3,2,1] z) {
            a = Add(x, x)  y = CumSum(a, one)  z = Softmax<axis=2>(a) }""",
        {"one": np.int64(1)},
    )
    assert_matches_referee(model, {"x": gaussian(2, 3, 2, 1)})


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pooling_counts_its_input_once_in_the_roofline(stride, plan_of):
    pool = f"y = MaxPool<kernel_shape=[3,3], strides=[{stride},{stride}]>(x)"
    side = 62 // stride + 1
    [kernel] = plan_of(make_model(f"(float[2,8,65,65] x) => (float[2,8,{side},{side}] y) {{ {pool} }}"))["kernels"]
    assert kernel["bytes"] == pytest.approx(2 * 8 * (65**2 + side**2) * 4, rel=0.06)


def test_every_knob_leaves_the_result_alone():
    model, inputs = random_graphs.make(range(1000, 1010))
    for knob in kiln_json("knobs")["tuner_options"]:
        last = knob["allowed_values"].strip("]").split("|")[-1]
        assert_matches_referee(
            model, inputs, "--route", f"{knob['option']}={last}", limit=1e-2 if "tf32" in knob["option"] else 1e-4
        )


SCORES = "t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)"
ATTENTION_SPELLINGS = {
    "bias": f"{SCORES}  a = Div(s, four)  b = Add(bias, a)  p = Softmax(b)  y = MatMul(p, v)",
    "masked fill": f"{SCORES}  a = Mul(s, four)  b = Where(mask, lowest, a)  p = Softmax(b)  y = MatMul(p, v)",
    "mask, scale and bias": f"{SCORES}  a = Where(mask, s, lowest)  b = Div(a, four)  c = Sub(b, bias)  "
    "p = Softmax(c)  y = MatMul(p, v)",
    "causal": f"{SCORES}  m = Trilu<upper=1>(blocked, one)  b = Add(s, m)  p = Softmax(b)  y = MatMul(p, v)",
    "einsum": 's = Einsum<equation="bhid,bhjd->bhij">(q, k)  p = Softmax(s)  '
    'y = Einsum<equation="bhij,bhjd->bhid">(p, v)',
    "spelled softmax": f"{SCORES}  m = ReduceMax(s, last)  d = Sub(s, m)  e = Exp(d)  n = ReduceSum(e, last)  "
    "p = Div(e, n)  y = MatMul(p, v)",
    "NaN tested before a cast": f"{SCORES}  p = Softmax(s)  d = Cast<to=11>(p)  e = Cast<to=1>(d)  n = IsNaN(d)  "
    "z = Cast<to=1>(zero)  g = Where(n, z, e)  y = MatMul(g, v)",
    "heads in the batch": """a = Reshape(q, flat_q)  b = Reshape(k, flat_k)  c = Reshape(v, flat_k)
        t = Transpose<perm=[0,2,1]>(b)
        s = MatMul(a, t)  u = Reshape(s, apart)  w = Add(u, bias)  x = Reshape(w, together)  p = Softmax(x)
        o = MatMul(p, c)
        h = Shape(q)  y = Reshape(o, h)""",
    "grouped heads": """g = Slice(k, zero, two, one)  h = Slice(v, zero, two, one)  a = Unsqueeze(g, two)
        b = Unsqueeze(h, two)
        c = Expand(a, groups)  d = Expand(b, groups)  e = Shape(k)  f = Reshape(c, e)  w = Reshape(d, e)
        t = Transpose<perm=[0,1,3,2]>(f)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, w)""",
    "one head of keys": """g = Slice(k, zero, one, one)  h = Slice(v, zero, one, one)  t = Transpose<perm=[0,1,3,2]>(g)
        s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, h)""",
    "the operator": "g = Slice(k, zero, two, one)  h = Slice(v, zero, two, one)  "
    "y = Attention<is_causal=1>(q, g, h, bias)",
}


def attention_model(body):
    weights = {
        "four": floats(4), "lowest": floats(np.finfo(np.float32).min), "blocked": np.full((5, 7), -np.inf, np.float32),
        "zero": ints(0), "one": ints(1), "two": ints(2), "last": ints(-1), "groups": ints(2, 2, 2, 7, 16),
        "flat_q": ints(8, 5, 16), "flat_k": ints(8, 7, 16), "apart": ints(2, 4, 5, 7), "together": ints(8, 5, 7),
    }  # fmt: skip
    ports = "float[2,4,5,16] q, float[2,4,7,16] k, float[2,4,7,16] v, float[2,1,5,7] bias, bool[2,1,1,7] mask"
    return make_model(f"({ports}) => (float[2,4,5,16] y) {{ {body} }}", weights, opset=23)


@pytest.mark.parametrize("spelling", ATTENTION_SPELLINGS)
def test_attention_fuses(spelling, plan_of):
    model = attention_model(ATTENTION_SPELLINGS[spelling])
    plan = plan_of(model)
    assert [block["fused"] for block in plan["attention"]] == [True]
    assert kinds(plan).count("attention") == 1
    assert "matmul" not in kinds(plan)
    inputs = {"q": gaussian(2, 4, 5, 16), "k": gaussian(2, 4, 7, 16), "v": gaussian(2, 4, 7, 16, seed=1)}
    assert_matches_referee(model, inputs | {"bias": gaussian(2, 1, 5, 7), "mask": gaussian(2, 1, 1, 7) > 0})


def test_attention_says_why_it_did_not_fuse(plan_of):
    [block] = plan_of(attention_model(f"{SCORES}  a = Relu(s)  p = Softmax(a)  y = MatMul(p, v)"))["attention"]
    assert (block["fused"], block["node"]) == (False, "p")
    assert "scores" in block["reason"]


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_multihead_attention_fuses(dynamo, need_weights, tmp_path):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(32, 4)

        def forward(self, x, memory, padding):
            return self.attention(x, memory, memory, key_padding_mask=padding, need_weights=need_weights)[0]

    inputs = {"x": gaussian(5, 2, 32), "memory": gaussian(7, 2, 32), "padding": np.arange(14).reshape(2, 7) > 11}
    path = tmp_path / "layer.onnx"
    torch.onnx.export(
        Layer().eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        dynamo=dynamo,
        verbose=False,
    )
    assert kinds(kiln_json("inspect", path)).count("attention") == 1
    assert_matches_referee(path, inputs)


@pytest.mark.parametrize(
    "body",
    [
        """m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  q = Pow(d, two)  v = ReduceMean<axes=[-1]>(q)
            e = Add(v, epsilon)
           s = Sqrt(e)  n = Div(d, s)  g = Mul(n, w)  y = Add(g, w)""",
        "q = Mul(x, x)  v = ReduceMean<axes=[-1]>(q)  e = Add(v, epsilon)  s = Sqrt(e)  r = Reciprocal(s)  "
        "n = Mul(x, r)  y = Mul(w, n)",
    ],
)
def test_a_spelled_out_norm_is_one_kernel(body, plan_of):
    model = make_model(
        f"(float[2,5,48] x) => (float[2,5,48] y) {{ {body} }}",
        {"two": floats(2), "epsilon": floats(1e-5), "w": gaussian(48)},
    )
    [kernel] = plan_of(model)["kernels"]
    assert (kernel["kind"], len(kernel["nodes"])) == ("reduce", len(model.graph.node))
    assert_matches_referee(model, {"x": gaussian(2, 5, 48)})


@pytest.mark.parametrize("batch", [1, 3])
def test_convolutions_write_into_a_concatenation_and_read_slices_of_one(batch, plan_of):
    model = make_model(
        """(float[N,16,7,5] x) => (float[N,8,7,5] y) {
            f = Conv<pads=[1,1,1,1]>(x, first)  a, b = Split<axis=1>(f)  c = Conv<pads=[1,1,1,1]>(b, w)  s = Sigmoid(c)
            t = Mul(c, s)  r = Add(b, t)  j = Concat<axis=1>(f, r)  y = Conv<pads=[1,1,1,1]>(j, last) }""",
        {
            "first": gaussian(16, 16, 3, 3, scale=0.1),
            "w": gaussian(8, 8, 3, 3, scale=0.1),
            "last": gaussian(8, 24, 3, 3),
        },
    )
    assert kinds(plan_of(model, "--shapes", f"x:{batch}x16x7x5")) == ["conv"] * 3
    assert_matches_referee(model, {"x": gaussian(batch, 16, 7, 5)})


NORM = "y = LayerNormalization(s, gain, shift)"


@pytest.mark.parametrize(
    ("body", "kernels", "tensors_moved"),
    [
        (f"s = Add(x, r)  {NORM}", ["reduce"], 4),
        (f"p = MatMul(x, w)  s = Add(p, r)  {NORM}", ["matmul", "reduce"], 5 + 1),  # the sum stays an epilogue
        (f"n = LayerNormalization(x, gain)  s = Add(n, r)  {NORM}", ["reduce"], 4),
    ],
)
def test_a_residual_sum_is_stored_by_its_norm(body, kernels, tensors_moved, plan_of):
    model = make_model(
        f"(float[48,48] x, float[48,48] r) => (float[48,48] s, float[48,48] y) {{ {body} }}",
        {"gain": gaussian(48), "shift": gaussian(48, seed=1), "w": gaussian(48, 48, seed=2)},
    )
    plan = plan_of(model)
    assert kinds(plan) == kernels
    assert sum(kernel["bytes"] for kernel in plan["kernels"]) == pytest.approx(tensors_moved * 48 * 48 * 4, rel=0.02)
    assert_matches_referee(model, {"x": gaussian(48, 48), "r": gaussian(48, 48, seed=1)})


def test_a_sum_that_a_norm_stores_is_rounded_for_the_norm_too():
    model = make_model(
        f"(float16[9,40] x, float16[9,40] r) => (float16[9,40] s, float16[9,40] y) {{ s = Add(x, r)  {NORM} }}",
        {"gain": np.ones(40, np.float16), "shift": np.zeros(40, np.float16)},
    )
    outputs = run(model, {"x": np.full((9, 40), 500, np.float16), "r": gaussian(9, 40).astype(np.float16)})
    stored = outputs["s"].astype(np.float32)
    expected = (stored - stored.mean(1, keepdims=True)) / stored.std(1, keepdims=True)
    np.testing.assert_allclose(outputs["y"], expected, atol=5e-3)


EVEN_AND_ODD = "a = Slice(x, zero, end, last, two)  b = Slice(x, one, end, last, two)"
ROTARY_SPELLINGS = {
    "halves": """a = Slice(x, zero, six, last)  b = Slice(x, six, end, last)  n = Neg(b)  t = Concat<axis=-1>(n, a)
        c = Mul(x, cosines)  s = Mul(t, sines)  y = Add(c, s)""",
    "every two": f"""{EVEN_AND_ODD}  n = Neg(b)  p = Unsqueeze(n, last)  q = Unsqueeze(a, last)
        j = Concat<axis=-1>(p, q)  h = Shape(x)  t = Reshape(j, h)  c = Mul(x, cosines)  s = Mul(t, sines)
        y = Add(c, s)""",
    "complex products": f"""{EVEN_AND_ODD}  c = Slice(cosines, zero, six, last)  s = Slice(sines, zero, six, last)
        ac = Mul(a, c)  bs = Mul(b, s)  re = Sub(ac, bs)  as = Mul(a, s)  bc = Mul(b, c)  im = Add(as, bc)
        p = Unsqueeze(re, last)  q = Unsqueeze(im, last)  j = Concat<axis=-1>(p, q)  h = Shape(x)  y = Reshape(j, h)""",
    "the operator": "y = RotaryEmbedding(x, angles, other_angles)",
    "the operator, interleaved": "y = RotaryEmbedding<interleaved=1>(x, angles, other_angles)",
    "the operator, on part of a head": "y = RotaryEmbedding<rotary_embedding_dim=4>(x, few_angles, other_few)",
}


@pytest.mark.parametrize("type_name", ["float", "float16"])
@pytest.mark.parametrize("spelling", ROTARY_SPELLINGS)
def test_a_rotary_embedding_is_one_kernel(spelling, type_name, plan_of):
    dtype = np.float32 if type_name == "float" else np.float16
    tables = {"cosines": (5, 12), "sines": (1, 5, 12), "angles": (2, 5, 6), "few_angles": (2, 5, 2)}
    tables |= {"other_angles": tables["angles"], "other_few": tables["few_angles"]}
    model = make_model(
        f"({type_name}[2,3,5,12] x) => ({type_name}[2,3,5,12] y) {{ {ROTARY_SPELLINGS[spelling]} }}",
        {"zero": ints(0), "one": ints(1), "two": ints(2), "six": ints(6), "end": ints(12), "last": ints(-1)}
        | {name: gaussian(*shape, seed=i).astype(dtype) for i, (name, shape) in enumerate(tables.items())},
        opset=23,
    )
    plan = plan_of(model)
    assert (kinds(plan), plan["workspace_bytes"]) == (["map"], 0)
    assert_matches_referee(
        model, {"x": gaussian(2, 3, 5, 12).astype(dtype)}, limit=1e-5 if type_name == "float" else 2e-3
    )


@pytest.mark.parametrize(("widths", "launches"), [((4, 4), 1), ((1, 16, 7, 300), 1), (range(1, 41), 2)])
def test_a_concatenation_takes_few_launches(widths, launches, plan_of):
    inputs = {f"x{i}": gaussian(3, width, seed=i) for i, width in enumerate(widths)}
    ports = ", ".join(f"float{list(x.shape)} {name}" for name, x in inputs.items())
    model = make_model(f"({ports}) => (float[3,N] y) {{ r = Relu(x0)  y = Concat<axis=1>(r, {', '.join(inputs)}) }}")
    assert kinds(plan_of(model)) == ["map"] * launches
    assert_matches_referee(model, inputs)


def test_a_map_waits_for_the_one_that_it_reads(plan_of):
    model = make_model(
        """(float[6,6] x) => (float[6,6] y, float[6,6] z) {
            y = Tanh(x)  b = Slice(y, last, start, zero, last)  z = Add(y, b) }""",
        {"last": ints(-1), "start": ints(-7), "zero": ints(0)},
    )
    assert kinds(plan_of(model)) == ["map", "map"]
    assert_matches_referee(model, {"x": gaussian(6, 6)})


def between_convolutions(body, shape, weights):
    """`body` makes b of a, with the same shape."""
    channels = shape[1]
    return make_model(
        f"""(float{list(shape)} x) => (float{list(shape)} y) {{
            a = Conv<pads=[1,1,1,1]>(x, w, offsets)  {body}  y = Conv<pads=[1,1,1,1]>(b, w) }}""",
        {"w": gaussian(channels, channels, 3, 3, scale=0.1), "offsets": gaussian(channels) + 100} | weights,
    )


@pytest.mark.parametrize(("side", "kernels"), [(6, 2), (24, 2), (64, 3)])
@pytest.mark.parametrize("groups", [1, 4, 12])
def test_a_group_norm_reads_the_convolution_where_it_lies(groups, side, kernels, plan_of):
    """As PyTorch exports it. The mean is large beside the deviation."""
    shape = (2, 12, side, side)
    body = """g = Reshape(a, grouped)  n = InstanceNormalization(g, ones, zeros)  h = Shape(a)  r = Reshape(n, h)
        m = Mul(r, gain)  s = Add(m, gain)  t = Sigmoid(s)  b = Mul(s, t)"""
    weights = {"ones": np.ones(groups, np.float32), "zeros": np.zeros(groups, np.float32), "gain": gaussian(12, 1, 1)}
    model = between_convolutions(body, shape, weights | {"grouped": ints(0, groups, -1)})
    plan = plan_of(model)
    first, second = (i for i, kind in enumerate(kinds(plan)) if kind == "conv")
    between = plan["kernels"][first + 1 : second]
    assert len(between) <= kernels
    assert sum(kernel["bytes"] for kernel in between) < 3.1 * np.prod(shape) * 4
    assert_matches_referee(model, {"x": gaussian(*shape)}, limit=1e-3)


def test_layers_share_a_growing_concatenation(plan_of):
    body = """c = Conv<pads=[1,1,1,1]>(a, w)  j = Concat<axis=1>(a, c)  d = Conv<pads=[1,1,1,1]>(j, second)
        k = Concat<axis=1>(a, c, d)  e = Conv<pads=[1,1,1,1]>(k, third)  m = Concat<axis=1>(e, a, c, d)
        b = Conv<pads=[1,1,1,1]>(m, fourth)"""
    weights = {name: gaussian(8, 8 * i, 3, 3, scale=0.1) for i, name in enumerate(["second", "third", "fourth"], 2)}
    model = between_convolutions(body, (2, 8, 5, 7), weights)
    assert kinds(plan_of(model))[-7:] == ["conv"] * 6
    assert_matches_referee(model, {"x": gaussian(2, 8, 5, 7)})


@pytest.mark.parametrize(("fill", "copies"), [(0, False), (1, True)])
def test_zero_padding_folds_into_a_convolution(fill, copies, plan_of):
    body = "p = Pad(a, pads, fill)  b = Conv<pads=[1,0,0,0]>(p, w)"
    model = between_convolutions(body, (2, 8, 5, 7), {"pads": ints(0, 0, 0, 2, 0, 0, 1, 0), "fill": np.float32(fill)})
    assert (kinds(plan_of(model))[-4:] != ["conv"] * 3) == copies
    assert_matches_referee(model, {"x": gaussian(2, 8, 5, 7)})


def test_memory_is_reused(plan_of):
    chain = " ".join(f"v{i + 1} = MatMul(v{i}, w)" for i in range(9))
    model = make_model(f"(float[64,64] v0) => (float[64,64] v9) {{ {chain} }}", {"w": gaussian(64, 64)})
    assert plan_of(model)["workspace_bytes"] == 2 * 64 * 64 * 4
    assert plan_of(model, "--route", "-reuse-memory=off")["workspace_bytes"] == 8 * 64 * 64 * 4


@pytest.mark.parametrize("joins", ["j = Concat<axis=1>(a, x)", "i = Concat<axis=1>(a, x)  j = Concat<axis=1>(i, x)"])
def test_a_scatter_leaves_the_pieces_of_its_operand_for_later_readers(joins):
    model = make_model(
        f"""(float[1,4] x) => (float[1,4] y, float[1,N] z) {{
            a = Relu(x)  {joins}  y = Softmax(a)  z = ScatterElements<axis=1>(j, at, x) }}""",
        {"at": ints(0, 1, 2, 3)[None]},
    )
    assert_matches_referee(model, {"x": gaussian(1, 4)})


@pytest.mark.parametrize(
    ("shape", "body", "reductions"),
    [
        ((2, 96, 80, 5), "y = ReduceMean<axes=[1,2]>(x)", 2),
        ((2, 96, 80, 5), "t = Transpose<perm=[0,3,1,2]>(x)  y = InstanceNormalization(t, five, five)", 2),
        ((1, 1, 4099, 5), "t = Transpose<perm=[0,3,1,2]>(x)  y = InstanceNormalization(t, five, five)", 4),
        ((1, 2, 7919, 3), "y = ReduceMax<axes=[1,2]>(x)", 2),  # a prime, so a few elements are left over
        ((1, 1, 2, 140009), "c = Cast<to=6>(x)  s = ReduceSum(c, last)  y = Cast<to=1>(s)", 2),
        ((1, 1, 2, 50000), "y = Softmax(x)", 1),
        ((1, 2, 4096, 4096), "y = ReduceMax<axes=[2]>(x)", 1),
    ],
)
def test_a_few_long_rows_are_reduced_in_pieces(shape, body, reductions, plan_of):
    model = make_model(
        f"(float{list(shape)} x) => (float[A,B,C,D] y) {{ {body} }}", {"five": gaussian(5), "last": ints(3)}
    )
    assert reductions <= kinds(plan_of(model)).count("reduce") <= reductions + (reductions > 1)
    assert_matches_referee(model, {"x": gaussian(*shape, scale=3) + 1})


def test_a_huge_mask_does_not_keep_attention_from_fusing_in_fp16(tmp_path):
    body = f"{SCORES}  a = Add(s, mask)  p = Softmax(a)  n = IsNaN(p)  g = Where(n, zero, p)  y = MatMul(g, v)"
    model = make_model(
        f"(float[1,2,8,8] q, float[1,2,8,8] k, float[1,2,8,8] v) => (float[1,2,8,8] y) {{ {body} }}",
        {"mask": np.triu(np.full((8, 8), -3e38, np.float32), 1), "zero": floats(0)},
    )
    kiln_json("build", save_model(model, tmp_path / "model.onnx"), "--precision", "fp16", "-o", tmp_path / "engine")
    assert "attention" in kinds(kiln_json("inspect", tmp_path / "engine"))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_model_quantized_in_fp32_keeps_its_eight_bit_kernels_in_fp16(precision, tmp_path):
    text = "(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w) }"
    model = save_model(make_model(text, {"w": gaussian(64, 64, scale=0.1)}), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", gaussian(64, 64))
    data = ["--data", tmp_path / "x.npy", "--device", "cpu"]
    quantized = kiln_json("quantize", model, "--precision", precision, *data, "-o", tmp_path / "q.onnx")
    assert kiln_json("build", tmp_path / "q.onnx", "--precision", "fp16", *data, "-o", tmp_path / "e")["check"][
        "passed"
    ]
    kernels = kiln_json("inspect", tmp_path / "e", "--target", "sm_90a")["kernels"]
    types = [kernel["precision"] for kernel in kernels if kernel["kind"] == "matmul"]
    assert types.count(precision) == quantized["quantized_products"] > 0
