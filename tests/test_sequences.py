"""Sequences and optionals that stay inside the graph, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from kit import assert_close, gaussian, ints, kiln, make_model, referee, refusal, run_batches, save_batches, save_model

NUMBERS = {name: np.array(value) for name, value in {"zero": 0, "one": 1, "two": 2, "last": -1, "yes": True}.items()}


def assert_all_match(text, batches, weights=None, opset=18):
    model = make_model(text, NUMBERS | (weights or {}), opset)
    for actual, batch in zip(run_batches(model, batches), batches, strict=True):
        assert_close(actual, referee(model, batch), 1e-6)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("split", ["", ", two", ", sizes", ", given"])
def test_a_tensor_is_split_edited_and_joined(split, axis):
    text = f"""(float[5,5,5] x, int64 place, int64[K] given) => (a, b, int64 n, joined) {{
        s = SplitToSequence<axis={axis}>(x{split})  a = SequenceAt(s, last)  b = SequenceAt(s, place)
        t = SequenceErase(s, place)  m = Neg(a)  u = SequenceInsert(t, m, one)  v = SequenceInsert(u, b)
        w = SequenceErase(v, zero)  n = SequenceLength(w)  joined = ConcatFromSequence<axis={axis}>(w) }}"""
    batches = [{"x": gaussian(5, 5, 5), "place": np.array(place), "given": ints(2, 0, 3)} for place in (0, -2)]
    assert_all_match(text, batches, {"sizes": ints(1, 3, 1)}, opset=11)


@pytest.mark.parametrize("axis", [0, 2, -1, -2])
def test_slices_are_stacked_along_another_axis(axis):
    text = f"""(float[A,B,4] x) => (y) {{ s = SplitToSequence<axis=1, keepdims=0>(x)
        t = SequenceErase(s)  y = ConcatFromSequence<axis={axis}, new_axis=1>(t) }}"""
    assert_all_match(text, [{"x": gaussian(2, 4, 4)}, {"x": gaussian(3, 2, 4)}])


def test_a_plain_list_may_mix_ranks():
    text = """(float[2,3] x, float[4] z) => (a, b, c) { s = SequenceConstruct(x, z)  t = SequenceInsert(s, x, last)
        a = SequenceAt(t, two)  b = SequenceAt(t, one)  u = SequenceErase(t)
        c = ConcatFromSequence<axis=-1, new_axis=1>(u) }"""
    assert_all_match(text, [{"x": gaussian(2, 3), "z": gaussian(4)}])


RAGGED_LOOP = """(float[3,N] x, int64 turns) => (float[3,M] y, float[3,K] second, int64[T] lengths) {{
    none = SequenceEmpty()  start = SequenceInsert(none, x)
    all, lengths = Loop<body = b (int64 i, bool c, seq(float) held) => (bool again, seq(float) more, int64 length) {{
        again = Identity(c)  end = Unsqueeze(i, first)  newest = SequenceAt(held, zero)
        part = Slice(newest, first, end, columns)
        t = MatMul(w, part)  more = SequenceInsert(held, t)  length = SequenceLength(more) }}>({}, yes, start)
    y = ConcatFromSequence<axis=1>(all)  second = SequenceAt(all, last) }}"""
LOOP_WEIGHTS = {"first": ints(0), "columns": ints(1), "four": np.array(4), "w": gaussian(3, 3)}


@pytest.mark.parametrize("turns", ["four", "turns"])
def test_a_loop_gathers_pieces_of_different_shapes(turns):
    batches = [{"x": gaussian(3, 5), "turns": np.array(count)} for count in (1, 5, 3)]
    assert_all_match(RAGGED_LOOP.format(turns), batches, LOOP_WEIGHTS)


def test_a_lowered_model_with_sequences_is_standard_onnx(tmp_path):
    model, batch = (
        make_model(RAGGED_LOOP.format("turns"), NUMBERS | LOOP_WEIGHTS),
        {"x": gaussian(3, 5), "turns": np.array(4)},
    )
    data = save_batches([batch], tmp_path / "data")
    kiln("autocast", save_model(model, tmp_path / "model.onnx"), "--data", data, "-o", tmp_path / "half.onnx")
    onnx.checker.check_model(tmp_path / "half.onnx")
    assert_close(referee(tmp_path / "half.onnx", batch), referee(model, batch), 0.01)


def test_branches_give_sequences_and_optionals():
    text = """(float[2,3] x, bool flag) => (y, bool has, z) {
        s, o = If<then_branch = a () => (seq(float) p, optional(float) q) {
                      p = SequenceConstruct(x, x)  q = Optional(x) },
                  else_branch = b () => (seq(float) r, optional(float) t) {
                      r = SequenceEmpty()  t = Optional<type=float[2,3]>() }>(flag)
        more = SequenceInsert(s, x)  y = ConcatFromSequence<axis=0>(more)  has = OptionalHasElement(o)
        z = If<then_branch = c () => (float[2,3] u) { u = OptionalGetElement(o) },
               else_branch = d () => (float[2,3] v) { v = Neg(x) }>(has) }"""
    assert_all_match(text, [{"x": gaussian(2, 3), "flag": np.array(flag)} for flag in (True, False)])


def test_a_loop_starts_from_an_empty_optional():
    text = """(float[3] x, int64 turns) => (y) { none = Optional<type=seq(float[3])>()
        all = Loop<body = b (int64 i, bool c, optional(seq(float[3])) held) => (bool again, seq(float[3]) more) {
            again = Identity(c)  has = OptionalHasElement(held)
            s = If<then_branch = p () => (seq(float[3]) old) { old = OptionalGetElement(held) },
                   else_branch = q () => (seq(float[3]) new) { new = SequenceConstruct(x) }>(has)
            newest = SequenceAt(s, last)  t = Tanh(newest)  more = SequenceInsert(s, t) }>(turns, yes, none)
        y = ConcatFromSequence<axis=0, new_axis=1>(all) }"""
    assert_all_match(text, [{"x": gaussian(3), "turns": np.array(count)} for count in (1, 3)])


def test_a_graph_is_mapped_over_sequences():
    text = """(float[N,4] x, float[4] bias) => (y, sizes) { s = SplitToSequence(x, two)
        sums, shapes = SequenceMap<body = b (float[K,4] a, float[K,4] c, float[4] d) => (float[K,4] e, int64[2] f) {
            p = Mul(a, c)  e = Add(p, d)  f = Shape(a) }>(s, s, bias)
        y = ConcatFromSequence<axis=0>(sums)  sizes = ConcatFromSequence<axis=0>(shapes) }"""
    assert_all_match(text, [{"x": gaussian(rows, 4), "bias": gaussian(4)} for rows in (5, 140)])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "cannot be an output of the model"),
        ("(seq(float[2]) x) => (float[2] y) { y = SequenceAt(x, zero) }", "cannot be an input of the model"),
        ("(float[2] x) => (float[2] y) { s = SequenceConstruct(x)  y = Relu(s) }", '"s" is a sequence'),
        ("(float[2] x) => (float[2] y) { s = SequenceConstruct(x)  y = SequenceAt(s, two) }", "position 2 is outside"),
        ("(float[3] x) => (y) { s = SplitToSequence(x, two)  y = ConcatFromSequence<axis=0, new_axis=1>(s) }", '"y/'),
    ],
)
def test_what_cannot_run_is_refused(text, words, tmp_path):
    assert words in refusal(
        "build", save_model(make_model(text, NUMBERS), tmp_path / "model.onnx"), "-o", tmp_path / "x.kiln"
    )
