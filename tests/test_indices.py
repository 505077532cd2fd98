"""An index out of range is an error, whichever operator meets it and wherever it is computed."""

import numpy as np
import pytest

import kiln
from kit import DEVICE, assert_close, floats, gaussian, ints, make_model, referee, refusal, rel, save_model
from kit import kiln as command

WEIGHTS = {
    "zero": ints(0),
    "u": floats(9),
    "row": ints(1, 4),
    "column": ints(4, 1),
    "image": ints(1, 1, 4),
    "images": ints(4, 1, 1, 1),
    "box": floats(0, 0, 1, 1)[None],
    "one": np.ones((1, 1, 1), np.float32),
    "steps": gaussian(3, 1, 1),
    "pair": gaussian(1, 1, 1, 2),
    "cube": ints(1, 1, 1),
    "cache": ints(1, 4, 1),
    "wide": gaussian(1, 16),
}
FROM_THE_END = {  # These take -4 to 3.
    "Gather": "y = Gather(x, i)",
    "GatherElements": "y = GatherElements(x, i)",
    "GatherND": "y = GatherND(x, i)",
    "ScatterElements": "y = ScatterElements(x, i, u)",
    "ScatterND": "j = Unsqueeze(i, zero)  y = ScatterND(x, j, u)",
}
FROM_ZERO = {  # These take 0 to 3.
    "NegativeLogLikelihoodLoss": "r = Reshape(x, row)  y = NegativeLogLikelihoodLoss(r, i)",
    "SoftmaxCrossEntropyLoss": "r = Reshape(x, row)  y = SoftmaxCrossEntropyLoss<ignore_index=-100>(r, i)",
    "MaxUnpool": "j = Reshape(i, cube)  v = Reshape(u, cube)  y = MaxUnpool<kernel_shape=[4]>(v, j)",
    "RoiAlign": "r = Reshape(x, images)  y = RoiAlign<sampling_ratio=1>(r, box, i)",
    "MaxRoiPool": """r = Reshape(x, images)  f = Cast<to=1>(i)  j = Unsqueeze(f, zero)  b = Concat<axis=1>(j, box)
        y = MaxRoiPool<pooled_shape=[1,1]>(r, b)""",
    "ReverseSequence": "y = ReverseSequence(steps, i)",
    "RNN": "j = Cast<to=6>(i)  y = RNN<hidden_size=1>(steps, one, one, , j)",
    "RotaryEmbedding": "t = Reshape(x, column)  j = Unsqueeze(i, zero)  y = RotaryEmbedding(pair, t, t, j)",
    "TensorScatter": "c = Reshape(x, cache)  y = TensorScatter(c, one, i)",
}
X = floats(1, 2, 3, 4)


def model_of(body, inputs="float[4] x, int64[1] i", **weights):
    model = make_model(f"({inputs}) => (float[] y) {{ {body} }}", WEIGHTS | weights, opset=24)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def load(model):
    return kiln.load(model.SerializeToString(), device=DEVICE)


@pytest.mark.parametrize("operator", FROM_THE_END | FROM_ZERO)
def test_each_operator_takes_its_whole_range_and_nothing_else(operator):
    engine, lowest = load(model_of((FROM_THE_END | FROM_ZERO)[operator])), -4 * (operator in FROM_THE_END)
    before = [engine(X, ints(index))["y"] for index in (lowest, 3)]
    is_narrowed = operator in ("RNN", "MaxRoiPool")
    for index in (lowest - 1, 4, 1 << 20, *([] if is_narrowed else [-(1 << 62), 1 << 31, 1 << 32, 1 << 62])):
        with pytest.raises(kiln.KilnError, match=rf"\({operator}\): the index {index} is outside a range of 4"):
            engine(X, ints(index))
    np.testing.assert_array_equal([engine(X, ints(index))["y"] for index in (lowest, 3)], before)


@pytest.mark.parametrize(
    "body",
    [
        "g = Gather(x, i)  e = Mul(g, wide)  s = Softmax(e)  y = Add(s, e)",
        "g = Gather(x, i)  p = MatMul(u, wide)  y = Add(p, g)",
        "f = Cast<to=1>(i)  p = MatMul(f, one)  j = Cast<to=7>(p)  y = Gather(x, j)",
        "g = Gather(x, i)  n = NonZero(g)  y = Cast<to=1>(n)",
        """n = Cast<to=7>(u)  count = Squeeze(n)  m = Abs(i)  turns = Max(count, m)
        y = Loop<body = b (int64 t, bool c, float[1] s) => (bool d, float[1] r) {
            d = Identity(c)  g = Gather(x, i)  r = Add(s, g) }>(turns, , u)""",
    ],
    ids=["norm", "epilogue", "after a product", "before a shape", "loop"],
)
def test_a_fused_or_nested_index_is_checked(body):
    model = model_of(body)
    engine = load(model)
    with pytest.raises(kiln.KilnError, match="the index 7 is outside"):
        engine(X, ints(7))
    assert_close(engine(X, ints(2)), referee(model, {"x": X, "i": ints(2)}))


def test_the_padding_of_a_products_tiles_is_no_fault():
    """No index is valid unless it comes from a real row, so a lane that reads zeros would fault."""
    body = "p = MatMul(a, w)  j = Sub(i, base)  g = Gather(x, j)  y = Add(p, g)"
    model = model_of(body, "float[4] x, int64[37,19] i, float[37,24] a", w=gaussian(24, 19), base=ints(100))
    inputs = {"x": X, "i": 100 + np.arange(37 * 19).reshape(37, 19) % 4, "a": gaussian(37, 24)}
    engine = kiln.load(model.SerializeToString(), device=DEVICE, route="-tf32=on")
    assert_close(engine(inputs), referee(model, inputs), 1e-2)


def test_the_command_stops_and_writes_nothing(tmp_path):
    path = save_model(model_of(FROM_THE_END["Gather"]), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=X, i=ints(50000))
    assert "the index 50000" in refusal("run", path, "--data", tmp_path / "data.npz", "-o", tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_a_constant_index_stops_the_build(tmp_path):
    path = save_model(model_of("y = Gather(x, k)", k=ints(0, -5)), tmp_path / "model.onnx")
    assert "(Gather): the index -5 is outside" in refusal("build", path, "-o", tmp_path / "model.kiln")


def test_invented_inputs_are_not_held_to_the_range(tmp_path):
    model = model_of("j = Add(i, k)  y = Gather(x, j)", k=ints(1000))
    path = save_model(model, tmp_path / "model.onnx")
    command("build", path, "--precision", "fp16", "-o", tmp_path / "model.kiln")
    command("bench", path, "--warm-up", 0, "--duration", 0)
    engine = load(model)
    engine.context.warm_up([(4,), (1,)])
    assert engine(X, ints(-999))["y"] == 2
    with pytest.raises(kiln.KilnError, match="the index 1000"):
        engine(X, ints(0))


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU's work is queued")
def test_queued_work_reports_its_fault_when_it_is_awaited_or_at_the_next_call():
    torch = pytest.importorskip("torch")
    engine, x = load(model_of(FROM_THE_END["Gather"])), torch.tensor(X).cuda()
    good, bad = torch.tensor([1]).cuda(), torch.tensor([9]).cuda()
    for learn in (engine.context.wait, lambda: engine(x, good)) * 2:  # the later ones run as a CUDA graph
        engine(x, bad)
        torch.cuda.synchronize()
        with pytest.raises(kiln.KilnError, match="the index 9"):
            learn()
        assert engine(x, good)["y"].item() == 2
        engine.context.wait()


@pytest.mark.parametrize(
    "body",
    [
        'y = ScatterElements<reduction="add">(x, i, v)',
        'j = Unsqueeze(i, last)  y = ScatterND<reduction="add">(x, j, v)',
    ],
)
def test_a_scatter_of_16_bit_floats_sums_in_fp32(body):
    text = f"(float16[2] x, int64[N] i, float16[N] v) => (float16[2] y) {{ {body} }}"
    updates = np.abs(gaussian(20000)).astype(np.float16)
    result = load(make_model(text, {"last": ints(-1)}))(np.zeros(2, np.float16), np.arange(20000) % 2, updates)["y"]
    assert rel(result, updates.reshape(-1, 2).sum(0, dtype=np.float64)) < 1e-3
