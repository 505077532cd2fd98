"""Control flow, dynamic and empty shapes, and shapes that data decides."""

import re

import numpy as np
import pytest

from kit import (
    SCALE,
    assert_close,
    floats,
    gaussian,
    ints,
    kiln,
    kiln_json,
    make_model,
    referee,
    rel,
    run,
    run_batches,
    save_batches,
    save_model,
    unsanitized,
)
from ranges import NO_COMPILER, SUBJECTS, assert_memory_stays_flat

NUMBERS = {"zero": ints(0), "one": ints(1), "two": ints(2), "flat": ints(-1), "unit": floats(1), "yes": np.array(True)}
ATTENTION = "k = Transpose<perm=[0,2,1]>(b)  s = MatMul(a, k)  p = Softmax(s)  y = MatMul(p, b)"


def assert_all_match(model, batches, *options):
    for batch, actual in zip(batches, run_batches(model, batches, *options), strict=True):
        assert_close(actual, referee(model, batch))


def test_a_branch_that_shapes_decide_folds_away(tmp_path):
    model = make_model(
        """(float[N,3] x) => (float[M] y) {
            s = Shape<end=1>(x)  single = Equal(s, one)
            z = If<then_branch = a () => (float[3] p) { p = Squeeze(x, zero) },
                   else_branch = b () => (float[N,3] q) { q = Neg(x) }>(single)
            m = ReduceMin<axes=[0]>(z)  y = Reshape(m, flat) }""",
        NUMBERS,
    )
    assert_all_match(model, [{"x": gaussian(n, 3)} for n in (1, 4, 1)])
    assert not kiln_json("inspect", save_model(model, tmp_path / "if.onnx"))["depends_on_data"]


def test_branches_that_data_decides_capture_values_and_nest():
    model = make_model(
        """(float[N,4] x) => (float[?,?] y, float[N,4] z) {
            h = MatMul(x, w)  t = ReduceSum<keepdims=0>(x)  positive = Greater(t, unit)
            y = If<then_branch = a () => (float[?,?] p) { m = Greater(h, unit)  i = NonZero(m)  p = Cast<to=1>(i) },
                   else_branch = b () => (float[?,?] q) {
                       n = Neg(t)  low = Greater(n, unit)
                       q = If<then_branch = c () => (float[?,?] r) { r = MatMul(h, w) },
                              else_branch = d () => (float[?,?] s) { s = Identity(w) }>(low) }>(positive)
            z = Add(h, x) }""",
        NUMBERS | {"w": gaussian(4, 4)},
    )
    assert_all_match(model, [{"x": gaussian(3, 4, scale=0.01) + shift} for shift in (2, -2, 0, 3, -2)])


@pytest.mark.parametrize("most", ["most", '""'])
def test_a_loop_whose_values_grow(most):
    model = make_model(
        f"""(float[1] x, int64 most) => (float[?] y, float[?,1] sums) {{
            go = Less(x, limit)
            y, sums = Loop<body = b (int64 i, bool[1] c, float[?] v) => (bool[1] again, float[?] w, float[1] total) {{
                f = Cast<to=1>(i)  g = Add(f, x)  w = Concat<axis=0>(v, g)  total = ReduceSum(w)
                again = Less(total, limit) }}>({most}, go, x) }}""",
        {"limit": floats(3000)},
    )
    assert_all_match(
        model, [{"x": floats(x), "most": np.array(most)} for x, most in ((1000, 9), (1, 100), (5000, 9), (1, 2))]
    )


@pytest.mark.parametrize("turns", [0, 3, 200])
def test_a_counted_loop_swaps_its_values(turns):
    model = make_model(
        """(float[2] x) => (float[2] a, float[2] b) {
            n = Neg(x)
            a, b = Loop<body = body (int64 i, bool c, float[2] p, float[2] q) => (bool d, float[2] r, float[2] s) {
                d = Identity(c)  r = Identity(q)  s = Add(p, x) }>(turns, yes, x, n) }""",
        NUMBERS | {"turns": np.array(turns)},
    )
    assert_all_match(model, [{"x": gaussian(2)}])


def test_scan_along_any_axis_in_either_direction():
    model = make_model(
        """(float[3] start, float[3,T] x, float[T,3] z) => (float[3] last, float[3,T] all) {
            last, all = Scan<num_scan_inputs=2, scan_input_axes=[-1,0], scan_input_directions=[1,0],
                   scan_output_axes=[1], scan_output_directions=[1],
                body = b (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] u) { m = Mul(p, q)
                t = Add(s, m)  u = Tanh(t) }>(start, x, z) }"""
    )
    assert_all_match(model, [{"start": gaussian(3), "x": gaussian(3, t), "z": gaussian(t, 3)} for t in (1, 5, 90)])


def test_shapes_that_data_decides_may_be_empty():
    model = make_model(
        """(float[N,4] x, int64[2] shape) => (float[?,4] y, float[1,4] total, float[?,?] z) {
            first = Gather<axis=1>(x, at)  keep = Greater(first, unit)  rows = Compress<axis=0>(x, keep)
            p = MatMul(rows, w)  y = Softmax(p)  total = ReduceSum(y, zero)  z = Reshape(x, shape) }""",
        NUMBERS | {"at": np.array(0), "w": gaussian(4, 4)},
    )
    assert_all_match(
        model, [{"x": gaussian(6, 4) + shift, "shape": ints(rows, -1)} for shift, rows in ((1, 2), (-9, 3), (9, 2))]
    )


def test_any_axis_may_be_dynamic_or_empty():
    model = make_model(
        """(float[N,4,H,W] x) => (float[N,?,4] y) {
            c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  p = MaxPool<kernel_shape=[2,2], ceil_mode=1>(c)
            r = Resize<mode="linear">(p, , scales)  k = Flatten<axis=2>(r)  s = Shape(r)  h = Slice(s, zero, two)
            t = Shape<start=1>(k)
            u = Concat<axis=0>(h, t)  v = Reshape<allowzero=1>(r, u)  y = Transpose<perm=[0,2,1]>(v) }""",
        NUMBERS | {"w": gaussian(4, 4, 3, 3), "scales": floats(1, 1, 1.5, 2)},
    )
    assert_all_match(model, [{"x": gaussian(n, 4, h, w)} for n, h, w in ((1, 9, 14), (3, 5, 5), (2, 16, 7))])
    assert run(model, {"x": gaussian(0, 4, 5, 5)})["y"].shape == (0, 12, 4)


@pytest.mark.parametrize(
    ("body", "a", "b", "expected"),
    [
        ("y = MatMul(a, b)", (2, 3, 0), (2, 0, 4), np.zeros((2, 3, 4))),
        ("y = MatMul(a, none)", (2, 3, 0), (1, 1, 1), np.zeros((2, 3, 4))),
        ("y = Conv(a, b, bias)", (2, 0, 5), (4, 0, 3), np.ones((2, 4, 3))),
        ("y = Conv<pads=[2,2]>(a, b, bias)", (2, 3, 0), (4, 3, 3), np.ones((2, 4, 2))),
        (ATTENTION, (2, 3, 4), (2, 0, 4), np.zeros((2, 3, 4))),
        (ATTENTION.replace("(p, b)", "(p, ones)"), (2, 3, 0), (2, 5, 0), np.ones((2, 3, 4))),
    ],
)
def test_a_sum_of_nothing_is_zero(body, a, b, expected):
    weights = {"none": gaussian(0, 4), "bias": np.ones(4, np.float32), "ones": np.ones((2, 5, 4), np.float32)}
    model = make_model(f"(float[?,?,?] a, float[?,?,?] b) => (float[?,?,?] y) {{ {body} }}", weights)
    assert_close(run(model, {"a": gaussian(*a), "b": gaussian(*b)}), {"y": expected.astype(np.float32)})


def tokens_as_an_image(batch, square, flat):
    return make_model(
        f"""(float[{batch},16,8] x) => (float[{batch},16,8] y) {{
            t = Transpose<perm=[0,2,1]>(x)  image = Reshape(t, square)
            c = Conv<strides=[2,2], pads=[1,1,1,1]>(image, w)
            k = Reshape(c, flat)  scores = MatMul(x, k)  p = Softmax(scores)  v = Transpose<perm=[0,2,1]>(k)
            y = MatMul(p, v) }}""",
        {"w": gaussian(8, 8, 3, 3, scale=0.1), "square": ints(*square), "flat": ints(*flat)},
    )


def test_rows_of_a_batch_never_affect_one_another():
    model, x = tokens_as_an_image("N", (-1, 8, 4, 4), (0, 8, 4)), gaussian(5, 16, 8)
    x[2] = np.nan
    together = run(model, {"x": x})["y"]
    for row in (0, 1, 3, 4):
        assert rel(together[row], referee(model, {"x": x[row : row + 1]})["y"][0]) < 1e-4


@pytest.mark.parametrize("fixed", [1, 2])
def test_shape_options_override_a_fixed_batch(fixed, tmp_path):
    path = save_model(tokens_as_an_image(fixed, (fixed, 8, 4, 4), (fixed, 8, -1)), tmp_path / "fixed.onnx")
    kiln("build", path, "--min-shapes", "x:1x16x8", "--max-shapes", "x:6x16x8", "-o", tmp_path / "free.kiln")
    batches = [{"x": gaussian(n, 16, 8)} for n in (1, 3, 6)]
    for batch, actual in zip(batches, run_batches(tmp_path / "free.kiln", batches), strict=True):
        assert_close(actual, referee(tokens_as_an_image("N", (-1, 8, 4, 4), (0, 8, 4)), batch))


@pytest.mark.parametrize("node", ["stuck = Slice(x, zero, two)", "stuck = Add(x, rows)"])
def test_a_batch_that_cannot_be_freed_names_its_node(node, tmp_path):
    model = make_model(
        f"(float[2,3] x) => (float[2,3] y) {{ {node}  y = Relu(stuck) }}", NUMBERS | {"rows": gaussian(2, 3)}
    )
    assert (
        'node "stuck"'
        in kiln("bench", save_model(model, tmp_path / "model.onnx"), "--shapes", "x:5x3", status=1).stderr
    )


def test_a_shape_outside_the_range_is_planned_with_a_warning(tmp_path):
    path = save_model(make_model("(float[N] x) => (float[N] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    kiln("build", path, "--min-shapes", "x:1", "--max-shapes", "x:4", "-o", tmp_path / "model.kiln")
    for count in (4, 5):
        np.save(tmp_path / "x.npy", gaussian(count))
        done = kiln("run", tmp_path / "model.kiln", "--data", tmp_path / "x.npy", "-o", tmp_path / "out")
        assert ("outside the range" in done.stderr) == (count == 5)
        np.testing.assert_array_equal(np.load(tmp_path / "out" / "x.npz")["y"], -gaussian(count))


@pytest.mark.parametrize(("name", "capability"), [*((name, "90") for name in SUBJECTS), ("decoder", "86")])
def test_the_shapes_of_a_range_need_no_compiler(name, capability, tmp_path):
    engine = SUBJECTS[name].build_for({"90": "sm_90a", "86": "sm_86"}[capability], tmp_path)
    data = save_batches(SUBJECTS[name].draw(60 * SCALE), tmp_path / "data")
    options = ["--device", "cuda", "--no-compile", "--data", data, "-o", tmp_path / "out"]
    done = kiln("run", engine, *options, "--log-level", "debug", env=NO_COMPILER | {"FAKE_CUDA_CAPABILITY": capability})
    if name == "encoder":  # no limit on a count of rows may splinter its range
        assert re.search(r"the extents 2\.\.32 x \d\d?\.\.512 share a plan", done.stderr), done.stderr
    if name == "decoder":  # nor one on the size of its cache, in a batch
        assert re.search(r"the extents 2\.\.4 x 1 x \d\d?\.\.256 share a plan", done.stderr), done.stderr


@pytest.mark.parametrize("name", SUBJECTS)
def test_random_shapes_of_a_range_match_the_referee(name):
    batches = list(SUBJECTS[name].draw(8 * SCALE, seed=1))
    assert_all_match(SUBJECTS[name].model(), batches + batches[:2])


@unsanitized
def test_memory_stays_flat_over_new_shapes(tmp_path):
    assert_memory_stays_flat(600, tmp_path)
