"""compare --layers, and the HTML report."""

import re
import shutil
import subprocess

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


def test_the_report_draws_itself_and_keeps_names_as_text(tmp_path):
    hostile = "</script><img src=x onerror=\"document.title='ran'\"><b>"
    model = make_model(
        "(float[1,32,24,32] x) => (float[1,2,24,32] y) { a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  y = Conv(r, v) }",
        {"w": gaussian(32, 32, 3, 3, scale=0.06), "v": gaussian(2, 32, 1, 1)},
    )
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = hostile
    data, page = save_batches([{"x": gaussian(1, 32, 24, 32)}], tmp_path / "data"), tmp_path / "report.html"
    options = ["--precision", "auto", "--max-error", "rel=0.1", "--target", "sm_90a", "--shapes", "64x32x24x32"]
    kiln(
        "build",
        save_model(model, tmp_path / "m.onnx"),
        *options,
        "--data",
        data,
        "--report",
        page,
        "-o",
        tmp_path / "e",
    )
    assert re.findall(r"https?://[^\"]*", page.read_text()) == ["http://www.w3.org/2000/svg"]

    if not shutil.which("chromium"):
        pytest.skip("there is no Chromium to draw the page")
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    shown = subprocess.run([*browser, *offline, page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    headings = ["Types, and why", "Speed against error", "Error maps", "Error by layer", "Ranges", "Profile"]
    assert re.findall("<h2>(.*?)</h2>", shown) == headings
    assert (shown.count("<canvas"), shown.count("<svg")) == (2, 3)
    assert "&lt;/script&gt;&lt;img" in shown
    assert "<img" not in shown
    assert "<title>kiln report</title>" in shown
