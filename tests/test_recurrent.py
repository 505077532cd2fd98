"""LSTM, GRU and RNN against ONNX Runtime, and what their plans cost."""

import numpy as np
import pytest

from kit import (
    assert_close,
    assert_matches_referee,
    gaussian,
    ints,
    kiln,
    kiln_json,
    make_model,
    referee,
    run,
    run_batches,
    save_model,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEPTH = 5


def recurrent(operator, attributes="", size=11, steps="T", batch="N", has_extras=True):
    """With extras it has lengths, first states and, as an LSTM, peepholes."""
    directions, width = 1 + ("bidirectional" in attributes), GATES[operator] * size
    states = ["h", "c"][: 1 + (operator == "LSTM")]
    weights = {
        "w": gaussian(directions, width, DEPTH, scale=0.4),
        "r": gaussian(directions, width, size, scale=size**-0.5, seed=1),
        "b": gaussian(directions, 2 * width, scale=0.3),
    }
    inputs, names = f"float[{steps},{batch},{DEPTH}] x", ["x", "w", "r", "b"]
    if has_extras:
        inputs += f", int32[{batch}] lengths" + "".join(f", float[{directions},{batch},{size}] {s}" for s in states)
        names += ["lengths", *states]
    if has_extras and operator == "LSTM":
        weights["p"] = gaussian(directions, 3 * size, scale=0.3)
        names.append("p")
    outputs = ["y", *(f"last_{state}" for state in states)]
    settings = ", ".join(filter(None, [f"hidden_size={size}", attributes]))
    node = f"{', '.join(outputs)} = {operator}<{settings}>({', '.join(names)})"
    return make_model(f"({inputs}) => ({', '.join(f'float[] {name}' for name in outputs)}) {{ {node} }}", weights)


def batch_for(model, steps, batch):
    directions, _, size = model.graph.initializer[1].dims
    known = {"x": gaussian(steps, batch, DEPTH), "lengths": (np.arange(batch, dtype=np.int32) * 5) % steps + 1}
    known |= {name: gaussian(directions, batch, size, scale=0.5, seed=seed) for seed, name in enumerate("hc")}
    return {value.name: known[value.name] for value in model.graph.input}


def kinds(model, folder, *options):
    facts = kiln_json("inspect", save_model(model, folder / "model.onnx"), "--target", "sm_90a", *options)
    return [(kernel["kind"], kernel["precision"], kernel["family"]) for kernel in facts["kernels"]]


BOTH = 'direction="bidirectional"'
UNROLLED = ("--route", "-unroll-recurrences=always")
LAYERS = [
    ("RNN", 'direction="reverse"'),
    ("RNN", f'{BOTH}, activations=["Relu", "Softsign"]'),
    ("GRU", BOTH),
    ("GRU", f"{BOTH}, linear_before_reset=1, clip=0.8"),
    ("GRU", 'activations=["HardSigmoid", "ScaledTanh"], activation_alpha=[0.3, 0.9], activation_beta=[0.4, 0.7]'),
    ("LSTM", BOTH),
    ("LSTM", "input_forget=1, clip=0.8"),
    ("LSTM", 'activations=["Sigmoid", "Elu", "LeakyRelu"], activation_alpha=[0.5, 0.2]'),
]


@pytest.mark.parametrize(("operator", "attributes"), LAYERS)
def test_a_layer_over_one_step_and_over_several(operator, attributes):
    model = recurrent(operator, attributes)
    batches = [batch_for(model, steps, batch) for steps, batch in ((1, 3), (7, 19), (2, 1))]
    for batch, actual in zip(batches, run_batches(model, batches), strict=True):
        assert_close(actual, referee(model, batch))
    assert_matches_referee(model, batches[1], *UNROLLED)


def batch_first(size, steps, batch):
    """Two layers, as PyTorch exports them."""
    weights = {"joined": ints(0, 0, -1)}
    for name, depth in (("1", DEPTH), ("2", 2 * size)):
        weights[f"w{name}"] = gaussian(2, 4 * size, depth, scale=depth**-0.5)
        weights[f"r{name}"] = gaussian(2, 4 * size, size, scale=size**-0.5, seed=depth)
    return make_model(
        f"""(float[{batch},{steps},{DEPTH}] x) => (float[{batch},{steps},{2 * size}] y, float[2,{batch},{size}] c) {{
            t = Transpose<perm=[1,0,2]>(x)  a = LSTM<hidden_size={size}, {BOTH}>(t, w1, r1)
            u = Transpose<perm=[0,2,1,3]>(a)  v = Reshape(u, joined)
            b, h, c = LSTM<hidden_size={size}, {BOTH}>(v, w2, r2)
            p = Transpose<perm=[0,2,1,3]>(b)  q = Reshape(p, joined)  y = Transpose<perm=[1,0,2]>(q) }}""",
        weights,
    )


def test_layers_with_the_batch_first_copy_nothing_between_them(tmp_path):
    assert [kind for kind, _, _ in kinds(batch_first(8, 6, 3), tmp_path)] == ["matmul", "recur"] * 2 + ["map"]
    assert_matches_referee(batch_first(8, 6, 3), {"x": gaussian(3, 6, DEPTH)}, *UNROLLED)


def test_every_length_and_batch_of_a_stream_of_requests():
    model = batch_first(8, "T", "N")
    sizes = [(batch, steps) for batch in (3, 1, 4, 9) for steps in (2, 5, 6, 7, 1, 8, 30, 17)]
    batches = [{"x": gaussian(*size, DEPTH)} for size in sizes]
    for batch, actual in zip(batches, run_batches(model, batches), strict=True):
        assert_close(actual, referee(model, batch))


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_no_steps_or_no_sequences(steps, batch):
    first = gaussian(2, batch, 11)
    inputs = {"x": gaussian(steps, batch, DEPTH), "lengths": np.zeros(batch, np.int32), "h": first}
    outputs = run(recurrent("GRU", BOTH), inputs)
    assert outputs["y"].shape == (steps, 2, batch, 11)
    np.testing.assert_array_equal(outputs["last_h"], first)


def test_a_long_recording_has_the_plan_of_a_short_one(tmp_path):
    model = recurrent("GRU", f"{BOTH}, linear_before_reset=1", size=8, steps=30000, batch=1, has_extras=False)
    assert len(kinds(model, tmp_path)) <= 4
    assert_matches_referee(model, batch_for(model, 30000, 1))


def test_one_step_is_ordinary_products(tmp_path):
    model = recurrent("LSTM", size=128, steps=1, batch=1, has_extras=False)
    assert "recur" not in [kind for kind, _, _ in kinds(model, tmp_path)]


def test_sixteen_bits_reach_the_tensor_cores(tmp_path):
    path = save_model(recurrent("LSTM", BOTH, size=64, steps=20, batch=16, has_extras=False), tmp_path / "lstm.onnx")
    kiln("autocast", path, "-o", tmp_path / "half.onnx")
    facts = kiln_json("inspect", tmp_path / "half.onnx", "--target", "sm_90a")
    heavy = [(kernel["kind"], kernel["precision"], kernel["family"]) for kernel in facts["kernels"] if kernel["flops"]]
    assert [row[:2] for row in heavy] == [("matmul", "fp16"), ("recur", "fp16")]
    assert heavy[1][2] == "recurrent-mma"


def test_a_cell_state_gathers_what_sixteen_bits_would_lose():
    """Each step adds 2^-10 to a state of 8, where FP16's numbers are 2^-7 apart."""
    weights = {"w": np.zeros((1, 4, 1)), "r": np.zeros((1, 4, 1)), "b": np.array([[20, 20, 20, 2**-10, 0, 0, 0, 0]])}
    model = make_model(
        """(float16[1024,1,1] x, float16[1,1,1] c) => (float16[1,1,1] last) {
            y, h, last = LSTM<hidden_size=1>(x, w, r, b, , , c) }""",
        {name: value.astype(np.float16) for name, value in weights.items()},
    )
    inputs = {"x": np.zeros((1024, 1, 1), np.float16), "c": np.full((1, 1, 1), 8, np.float16)}
    assert run(model, inputs)["last"].item() == 9


def test_weights_too_large_for_a_cluster_are_multiplied_a_step_at_a_time(tmp_path):
    model = recurrent("LSTM", BOTH, size=640, steps=3, batch=2)
    assert "recur" not in [kind for kind, _, _ in kinds(model, tmp_path)]
    assert "recur" in [kind for kind, _, _ in kinds(model, tmp_path, "--route", "-unroll-recurrences=off")]
