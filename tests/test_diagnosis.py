"""compare --layers."""

import numpy as np
import pytest

from kit import floats, gaussian, kiln, kiln_json, make_model, save_batches, save_model

W = gaussian(64, 64, scale=0.125)


def converted_blindly(model, folder, data):
    """As a tool that lowers every node would."""
    source = save_model(model, folder / "model.onnx")
    kiln("autocast", source, "--nodes-to-include", ".", "--max-error", "none", "-o", folder / "low.onnx")
    return kiln_json("compare", folder / "low.onnx", source, "--data", data, "--layers", status=None)


@pytest.mark.parametrize(
    ("middle", "constant", "cause"),
    [
        ("[culprit] a = Mul(h, c)  m = Div(a, c)", 6e4, "overflow"),
        ("s = Mul(h, c)  [culprit] a = Mul(s, c)  t = Div(a, c)  m = Div(t, c)", 5e-4, "underflow"),
        ("a = Add(h, c)  [culprit] m = Sub(a, c)", 900, "rounding"),
    ],
)
def test_the_first_fault_and_its_cause_are_named(middle, constant, cause, tmp_path):
    text = f"(float[8,64] x) => (float[8,64] y) {{ g = MatMul(x, w)  h = Relu(g)  {middle}  y = MatMul(m, w) }}"
    data = save_batches([{"x": gaussian(8, 64)}], tmp_path / "data")
    fault = converted_blindly(make_model(text, {"w": W, "c": floats(constant)}), tmp_path, data)["first_fault"]
    assert (fault["node"], fault["cause"]) == ("culprit", cause)


def test_rounded_coordinates_rank_first(tmp_path):
    model = make_model(
        """(float[1,4,1,900] x, float[1,1,900,2] shift) => (float[1,4,1,900] y) {
            f = Conv(x, w)  [place] p = Add(columns, shift)  g = Mul(p, unit)  y = GridSample(f, g) }""",
        {
            "w": gaussian(4, 4, 1, 1),
            "columns": np.arange(-450, 450, dtype=np.float32)[:, None] * floats(1, 0),
            "unit": floats(1 / 512, 0),
        },
    )
    data = save_batches([{"x": gaussian(1, 4, 1, 900), "shift": gaussian(1, 1, 900, 2)}], tmp_path / "data")
    worst = converted_blindly(model, tmp_path, data)["suspects"][0]
    assert "coordinates" in worst["rule"]
    assert "place" in worst["nodes"]
    assert worst["cost"] > 0.9


def test_clipping_is_named_and_the_layer_that_costs_most_ranks_first(tmp_path):
    text = (
        "(float[32,64] x) => (float[32,64] y) {{ [a] h = MatMul(x, w) {} [b] k = MatMul({}, w) [c] y = MatMul(k, w) }}"
    )
    constants = {"w": W, "scale": np.float32(0.004), "zero": np.int8(0)}
    exact = save_model(make_model(text.format("", "h"), constants), tmp_path / "exact.onnx")
    rounding = "q = QuantizeLinear(h, scale, zero) d = DequantizeLinear(q, scale, zero)"
    clipped = save_model(make_model(text.format(rounding, "d"), constants), tmp_path / "clipped.onnx")
    data = save_batches([{"x": gaussian(32, 64)}], tmp_path / "data")
    report = kiln_json("compare", clipped, exact, "--data", data, "--layers", status=3)
    assert (report["first_fault"]["node"], report["first_fault"]["cause"]) == ("b", "clipping")
    assert report["suspects"][0]["nodes"] == ["b"]
    assert report["suspects"][0]["cost"] > 0.99
    assert kiln_json("compare", exact, exact, "--data", data, "--layers")["first_fault"] is None
