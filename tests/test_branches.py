"""Layers whose results are added, and layers of which only some rows are gathered."""

import numpy as np
import pytest

from kit import assert_close, gaussian, ints, kiln_json, make_model, referee, run, save_model


def layers(model, folder):
    kernels = kiln_json("inspect", save_model(model, folder / "model.onnx"), "--target", "sm_90a")["kernels"]
    return [kernel for kernel in kernels if kernel["flops"]]


def assert_right(model, inputs, limit=1e-5):
    assert_close(run(model, inputs), referee(model, inputs), limit)


def per_channel(count, seed):
    """Some are zero, as a batch norm's are at the start of training."""
    return (gaussian(count, 1, 1, seed=seed) * (np.arange(count) % (2 + seed) > 0)[:, None, None]).astype(np.float32)


WIDE = "<pads=[1,1,1,1]>"


@pytest.mark.parametrize(
    ("first", "second", "taps", "count"),
    [
        (WIDE, "", (1, 1), 1),
        (WIDE, "<pads=[0,1,0,1]>", (1, 3), 1),
        ("<pads=[1,1,1,1], strides=[2,2]>", "<strides=[2,2]>", (1, 1), 1),
        ("<pads=[2,0,0,2]>", "<pads=[1,0,0,1]>", (2, 2), 1),
        ("<pads=[2,2,2,2], dilations=[2,2]>", "", (1, 1), 1),
        ("<pads=[2,2,2,2], dilations=[2,2]>", WIDE, (3, 3), 2),
        ("<pads=[1,1,3,3], dilations=[2,2]>", "", (1, 1), 2),
    ],
)
def test_filters_of_one_image_are_summed_where_their_taps_coincide(first, second, taps, count, tmp_path):
    model = make_model(
        f"""(float[2,6,9,9] x) => (float[2,10,H,W] y) {{
            a = Conv{first}(x, w, bias)  b = Conv{second}(x, v)  c = Mul(a, s)  d = Mul(b, t)  e = Add(d, c)
            y = Relu(e) }}""",
        {"w": gaussian(10, 6, 3, 3), "v": gaussian(10, 6, *taps, seed=1), "bias": gaussian(10)}
        | {"s": per_channel(10, 0), "t": per_channel(10, 1)},
    )
    assert len(layers(model, tmp_path)) == count
    assert_right(model, {"x": gaussian(2, 6, 9, 9)})


def test_filters_whose_sum_would_overflow_stay_apart():
    text = f"(float16[1,8,5,5] x) => (float16[1,8,5,5] y) {{ a = Conv{WIDE}(x, w)  b = Conv(x, v)  y = Add(a, b) }}"
    weights = {"w": np.full((8, 8, 3, 3), 4e4, np.float16), "v": np.full((8, 8, 1, 1), 4e4, np.float16)}
    [y] = run(make_model(text, weights), {"x": np.full((1, 8, 5, 5), 2**-10, np.float16)}).values()
    assert y[0, 0, 2, 2] == pytest.approx(80 * 4e4 * 2**-10, rel=1e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_shortcut_joins_the_last_layer_of_its_block(stride, tmp_path):
    weights = {"u": gaussian(16, 32, 3, 3, scale=0.06), "w": gaussian(64, 16, 1, 1), "v": gaussian(64, 32, 1, 1)}
    model = make_model(
        f"""(float16[2,32,7,7] x) => (float16[2,64,H,W] y) {{
            h = Conv<pads=[1,1,1,1], strides=[{stride},{stride}]>(x, u)  r = Relu(h)  a = Conv(r, w, bias)
            b = Conv<strides=[{stride},{stride}]>(x, v)  c = Add(a, b)  y = Relu(c) }}""",
        {name: value.astype(np.float16) for name, value in (weights | {"bias": gaussian(64)}).items()},
    )
    _, joined = layers(model, tmp_path)
    assert {"a", "b"} <= set(joined["nodes"])
    assert_right(model, {"x": gaussian(2, 32, 7, 7).astype(np.float16)}, 2e-3)


@pytest.mark.parametrize(("outputs", "rows"), [("", 3), (", float[2,40,4] boxes", 40)])
def test_a_head_runs_only_on_the_rows_that_are_gathered(outputs, rows, tmp_path):
    model = make_model(
        f"""(float[2,40,8] x, int64[2,3,1] at) => (float[2,3,4] y{outputs}) {{
            h = MatMul(x, w)  g = Add(h, bias)  r = Relu(g)  o = MatMul(r, v)  boxes = Add(o, anchors)
            each = Tile(at, repeats)  y = GatherElements<axis=1>(boxes, each) }}""",
        {"w": gaussian(8, 8), "bias": gaussian(8), "v": gaussian(8, 4), "anchors": gaussian(1, 40, 4)}
        | {"repeats": ints(1, 1, 4)},
    )
    assert [kernel["shape"][1] for kernel in layers(model, tmp_path)] == [rows, rows]
    assert_right(model, {"x": gaussian(2, 40, 8), "at": ints(39, 0, -2, 7, 7, 21).reshape(2, 3, 1)})


@pytest.mark.parametrize(("first", "end", "count"), [(2, 3, 1), (0, 2, 1), (1, 3, 2)])
def test_heads_that_are_stacked_and_never_read_do_not_run(first, end, count, tmp_path):
    model = make_model(
        """(float[3,2,8] x, float[3,1,8] z) => (float[] y) {
            a = MatMul(x, w)  b = MatMul(z, w)  all = Concat<axis=1>(a, b)  y = Slice(all, first, end, one) }""",
        {"w": gaussian(8, 5), "first": ints(first), "end": ints(end), "one": ints(1)},
    )
    assert len(layers(model, tmp_path)) == count
    assert_right(model, {"x": gaussian(3, 2, 8), "z": gaussian(3, 1, 8)})


def test_a_mask_of_rows_is_applied_after_its_layer(tmp_path):
    model = make_model(
        """(float[2,6,8] x) => (float[2,6,5] y, float[2,6,3] z) {
            m = Mul(mask, x)  p = MatMul(m, w)  y = Add(p, bias)  q = MatMul(x, v)  z = Relu(q) }""",
        {"mask": np.float32([0, 1, 1, 0, 2, 1]).reshape(1, 6, 1), "w": gaussian(8, 5), "v": gaussian(8, 3)}
        | {"bias": gaussian(5)},
    )
    kernels = kiln_json("inspect", save_model(model, tmp_path / "model.onnx"))["kernels"]
    assert [kernel["kind"] for kernel in kernels] == ["matmul", "matmul"]
    assert_right(model, {"x": gaussian(2, 6, 8)})
