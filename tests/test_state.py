"""State: inputs that a context keeps between calls. ONNX Runtime, fed its own outputs, is the referee."""

import ctypes
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import kiln
from kiln import _library
from kit import (
    DEVICE,
    KILN,
    assert_close,
    gaussian,
    ints,
    kiln_json,
    make_model,
    referee,
    refusal,
    rel,
    run_batches,
    save_batches,
    save_model,
)
from kit import kiln as command
from ranges import FAKE_COMPILER, NO_COMPILER

FAKE_GPU = {"LD_LIBRARY_PATH": str(Path(KILN).resolve().parent / "fake_cuda")}
CACHES = "past.*=present.*"
HEADS, SIZE = 2, 8


# ---- Models. The decoders take a few tokens `x`, and keep `past.k` and `past.v`. ----


def decoder(attention, inputs="", length="P", opset=24):
    cache = f"float[B, {HEADS}, {length}, {SIZE}]"
    present = f"float[B, {HEADS}, {length if isinstance(length, int) else 'T'}, {SIZE}]"
    text = f"""(float[B, {HEADS}, N, {SIZE}] x, {cache} "past.k", {cache} "past.v" {inputs})
        => ({present} "present.k", float[B, {HEADS}, N, {SIZE}] y, {present} "present.v") {{
        k = MatMul(x, wk)  v = MatMul(x, wv)  {attention} }}"""
    weights = {"wk": gaussian(SIZE, SIZE, scale=0.4), "wv": gaussian(SIZE, SIZE, scale=0.4, seed=1)}
    return make_model(text, weights, opset)


ATTEND = """kt = Transpose<perm = [0, 1, 3, 2]>("present.k")  s = MatMul(x, kt)  p = Softmax(s)
    y = MatMul(p, "present.v")"""


def by_concat():
    return decoder('"present.k" = Concat<axis = -2>("past.k", k)  "present.v" = Concat<axis = 2>("past.v", v)' + ATTEND)


def by_attention():
    return decoder('y, "present.k", "present.v" = Attention<is_causal = 1>(x, k, v, "", "past.k", "past.v")')


def with_shared_heads():
    """Three query heads for each key head."""
    return decoder("""n = Neg(x)  h = Tanh(x)  q = Concat<axis = 1>(x, n, h)
        all, "present.k", "present.v" = Attention<is_causal = 1>(q, k, v, "", "past.k", "past.v")
        a, b, c = Split<axis = 1, num_outputs = 3>(all)  ab = Mul(a, b)  y = Add(ab, c)""")


def by_scatter():
    text = '"present.k" = TensorScatter("past.k", k, at)  "present.v" = TensorScatter("past.v", v, at)'
    return decoder(text + ATTEND, ", int64[B] at", length=12)


def by_window():
    text = """from = Constant<value_ints = [-5]>()  to = Constant<value_ints = [99]>()
        axis = Constant<value_ints = [2]>()
        ks = Concat<axis = 2>("past.k", k)  "present.k" = Slice(ks, from, to, axis)
        vs = Concat<axis = 2>("past.v", v)  "present.v" = Slice(vs, from, to, axis)"""
    return decoder(text + ATTEND)


def across_a_branch():
    """Data decides between the two caches' updates, so they lie in different segments."""
    text = """"present.k" = Concat<axis = 2>("past.k", k)
        sum = ReduceSum<keepdims = 0>(x)  zero = Constant<value_float = 0.0>()  up = Greater(sum, zero)
        w = If(up) <then_branch = a () => (float[B, 2, N, 8] u) { u = Neg(v) },
                    else_branch = b () => (float[B, 2, N, 8] t) { m = ReduceMax("present.k")  t = Add(v, m) }>
        "present.v" = Concat<axis = 2>("past.v", w)"""
    return decoder(text + ATTEND)


def inside_a_branch():
    def branch(name, new):
        return f"""{name} () => (float[B, 2, T, 8] {name}k, float[B, 2, T, 8] {name}v) {{
            {name}k = Concat<axis = 2>("past.k", {new})  {name}v = Concat<axis = 2>("past.v", v) }}"""

    text = f"""sum = ReduceSum<keepdims = 0>(x)  zero = Constant<value_float = 0.0>()  up = Greater(sum, zero)
        "present.k", "present.v" = If(up) <then_branch = {branch("a", "k")}, else_branch = {branch("b", "x")}>"""
    return decoder(text + ATTEND)


def grouped():
    cache = f"float[B, {HEADS}, P, {SIZE}]"
    text = f"""(float[B, N, 32] x, {cache} "past.k", {cache} "past.v", int32[B] last, int32 total)
        => (float[B, N, 32] y, float[B, 2, T, 8] "present.k", float[B, 2, T, 8] "present.v") {{
        k = MatMul(x, wk)  v = MatMul(x, wv)
        y, "present.k", "present.v" = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            x, k, v, "past.k", "past.v", last, total) }}"""
    model = make_model(text, {"wk": gaussian(32, 16, scale=0.2), "wv": gaussian(32, 16, scale=0.2, seed=1)}, 18)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def recurrent():
    """Its output is its state too, and `older` only takes over what `h` was."""
    text = """(float[B, 16] x, float[B, 16] h, float[B, 16] older)
        => (float[B, 16] y, float[B, 16] h2, float[B, 16] o2) {
        a = MatMul(x, w)  b = MatMul(h, u)  c = Sum(a, b, older)  h2 = Tanh(c)  y = Identity(h2)  o2 = Identity(h) }"""
    return make_model(text, {"w": gaussian(16, 16, scale=0.2), "u": gaussian(16, 16, scale=0.1, seed=1)})


def integrator(leak=0.9999):
    """In 16 bits each step is all but right, and the sum of many is not: the leak rounds to 1, and steps vanish."""
    text = """(float[1, 16] x, float[1, 16] h) => (float[1, 16] y, float[1, 16] h2) {
        a = MatMul(h, w)  h2 = Add(a, x)  y = Neg(h2) }"""
    return make_model(text, {"w": np.eye(16, dtype=np.float32) * np.float32(leak)})


RECURRENT = {"h": "h2", "older": "o2"}
PAIRS = {"past.k": "present.k", "past.v": "present.v"}


def tokens(lengths, batch=2):
    return [{"x": gaussian(batch, HEADS, n, SIZE, seed=i)} for i, n in enumerate(lengths)]


def empty(batch=2, length=0):
    return dict.fromkeys(PAIRS, np.zeros((batch, HEADS, length, SIZE), np.float32))


def looped(model, steps, state, pairs=PAIRS):
    """The referee's outputs at each step."""
    results = []
    for step in steps:
        results.append(referee(model, state | step))
        state = {name: results[-1][output] for name, output in pairs.items()}
    return results


def load(model, state=CACHES, **options):
    return kiln.load(model.SerializeToString(), state=state, device=DEVICE, **options)


def assert_follows(context, steps, expected, pairs=PAIRS, limit=1e-4):
    for step, wanted in zip(steps, expected, strict=True):
        assert_close(context.run(step), {"y": wanted["y"]}, limit)
        assert_close(context.read_state(), {name: wanted[output] for name, output in pairs.items()}, limit)


def largest(length, batch=2):
    return {"past.*": (batch, HEADS, length, SIZE)}


# ---- Each kind of state ----


@pytest.mark.parametrize("capacity", [None, 140])
@pytest.mark.parametrize(
    "make", [by_concat, by_attention, with_shared_heads, by_window, across_a_branch, inside_a_branch]
)
def test_a_cache_grows_as_if_it_were_passed_in(make, capacity):
    model, steps = make(), tokens([3, 1, 2, 57, 1, 1, 70, 1])  # without a capacity, it outgrows its room twice
    engine = load(model, max_shapes=capacity and largest(capacity))
    assert [port.name for port in engine.inputs + engine.outputs] == ["x", "y"]
    assert [(s.input.name, s.output, s.axis, s.capacity) for s in engine.states] == [
        (*pair, 2, capacity) for pair in PAIRS.items()
    ]
    expected = looped(model, steps, empty())
    assert_follows(engine.context, steps, expected)
    engine.context.reset_state()
    assert_follows(engine.context, steps[:3], expected[:3])


@pytest.mark.parametrize("make", [by_concat, by_attention, with_shared_heads, by_window])
def test_the_lengths_of_a_cache_share_a_plan(make, caplog):
    caplog.set_level(logging.DEBUG, "kiln")
    model, steps = make(), tokens([1] * 12 + [3, 5, 20, 1, 1, 1, 1])
    ends = {"min_shapes": {"x": (2, HEADS, 1, SIZE)}, "max_shapes": {"x": (2, HEADS, 24, SIZE)} | largest(60)}
    context, expected = load(model, **ends).context, looped(model, steps, empty())
    assert_follows(context, steps, expected)
    context.reset_state()
    assert_follows(context, steps[:9], expected[:9])
    assert re.search(r"the extents 1 x \d\.\.60 share a plan", caplog.text)
    assert "do not fit" not in caplog.text


@pytest.mark.parametrize("route", ["-fuse=off", "-attention=decomposed -sink-views=off"])
def test_a_cache_is_right_on_other_routes(route):
    model, steps = by_concat(), tokens([3, 1, 2], batch=1)
    assert_follows(load(model, route=route).context, steps, looped(model, steps, empty(batch=1)))


def scattered_steps():
    places = [ints(0, 2), ints(3, 5), ints(4, 6), ints(1, 11)]
    return [step | {"at": at} for step, at in zip(tokens([3, 1, 1, 1]), places, strict=True)]


def test_a_scatter_past_the_end_is_an_error_that_changes_nothing():
    model, steps = by_scatter(), scattered_steps()
    context, expected = load(model).context, looped(model, steps, empty(length=12))
    assert_follows(context, steps[:2], expected[:2])
    with pytest.raises(kiln.KilnError, match="index 12 is outside"):
        context.run(tokens([2])[0] | {"at": ints(0, 11)})
    context.warm_up({"x": (2, HEADS, 1, SIZE), "at": (2,)})
    assert_follows(context, steps[2:], expected[2:])
    with pytest.raises(kiln.UsageError, match="no state of this engine grows"):
        context.truncate_state(1)


def grouped_steps(lengths, batch=1):
    totals = np.cumsum(lengths, dtype=np.int32)
    return [
        {"x": gaussian(batch, n, 32, seed=int(total)), "last": np.full(batch, total - 1), "total": np.array(total)}
        for n, total in zip(lengths, totals, strict=True)
    ]


@pytest.mark.parametrize("capacity", [None, 40])
def test_grouped_query_attention_keeps_its_cache(capacity):
    model, steps = grouped(), grouped_steps([5, 1, 1, 1], batch=2)
    ends = {"x": (2, 1, 32), "last": (2,)} | largest(capacity)
    context, expected = load(model, max_shapes=capacity and ends).context, looped(model, steps, empty())
    assert_follows(context, steps, expected)
    context.truncate_state(6)
    assert_follows(context, steps[2:], expected[2:])


def test_hidden_states_start_as_zeros_in_the_batch_of_the_first_call():
    model, steps = recurrent(), [{"x": gaussian(3, 16, seed=i)} for i in range(5)]
    engine = load(model, RECURRENT)
    expected = looped(model, steps, dict.fromkeys(RECURRENT, np.zeros((3, 16), np.float32)), RECURRENT)
    other = engine.create_context()
    other.run({"x": gaussian(1, 16)})
    assert_follows(engine.context, steps, expected, RECURRENT)
    assert other.read_state("h")["h"].shape == (1, 16)


@pytest.mark.parametrize("turns", [2, 70])
def test_a_loop_may_start_from_the_state(turns):
    text = """(float[4] x, int64 n, float[P, 4] past) => (float[T, 4] present, float[4] y) {
        row = Unsqueeze(x, first)  present = Concat<axis = 0>(past, row)
        halved = Loop(n, "", present) <body = turn (int64 i, bool go, float[T, 4] a) => (bool on, float[T, 4] b) {
            on = Identity(go)  b = Mul(a, rate) }>
        y = ReduceMax<axes = [0], keepdims = 0>(halved) }"""
    model, pairs = make_model(text, {"first": ints(0), "rate": np.float32(0.99)}), {"past": "present"}
    steps = [{"x": gaussian(4, seed=i), "n": np.array(turns)} for i in range(3)]
    expected = looped(model, steps, {"past": np.zeros((0, 4), np.float32)}, pairs)
    assert_follows(load(model, pairs).context, steps, expected, pairs)


def test_a_run_in_c_has_only_the_other_ports():
    model, steps = by_concat(), tokens([2, 1])
    context, outputs = load(model).context, ctypes.POINTER(_library.Tensor)()
    for step, wanted in zip(steps, looped(model, steps, empty()), strict=True):
        x = step["x"]
        given = _library.Tensor(onnx.TensorProto.FLOAT, 4, (ctypes.c_int64 * 4)(*x.shape), x.ctypes.data)
        run = _library.library().kiln_context_run
        _library.call(run, context._handle.pointer, ctypes.byref(given), 1, ctypes.byref(outputs))
        y = np.ctypeslib.as_array(ctypes.cast(outputs[0].data, ctypes.POINTER(ctypes.c_float)), x.shape)
        assert rel(y, wanted["y"]) < 1e-4
    with pytest.raises(kiln.UsageError, match="no state number 2"):
        _library.call(_library.library().kiln_context_read_state, context._handle.pointer, 2, ctypes.byref(outputs))


def test_state_does_not_live_in_the_callers_memory():
    model, steps = recurrent(), [{"x": gaussian(1, 16, seed=i)} for i in range(3)]
    context, y = load(model, RECURRENT).context, np.empty((1, 16), np.float32)
    start = {"h": gaussian(1, 16, seed=7), "older": gaussian(1, 16, seed=8)}
    context.set_state(start)
    for step, wanted in zip(steps, looped(model, steps, start, RECURRENT), strict=True):
        context.run(step, out={"y": y})
        assert rel(y, wanted["y"]) < 1e-5
        y[:] = np.nan


# ---- Setting, cutting back, and the capacity ----


@pytest.mark.parametrize("make", [by_concat, inside_a_branch])
def test_a_cache_is_set_and_cut_back(make):
    model, steps = make(), tokens([1, 2])
    context = load(model).context
    start = {name: gaussian(2, HEADS, 70, SIZE, seed=i) for i, name in enumerate(PAIRS)}
    context.set_state(start)
    context.warm_up([(2, HEADS, 1, SIZE)])
    assert_follows(context, steps, looped(model, steps, start))
    for length in (69, 5, 0):
        context.truncate_state(length)
        assert_follows(context, steps, looped(model, steps, {name: x[:, :, :length] for name, x in start.items()}))
    for length in (4, -1):
        with pytest.raises(kiln.UsageError, match=f"length of 3, so it cannot be cut back to {length}"):
            context.truncate_state(length)


@pytest.mark.parametrize("make", [by_concat, by_attention, inside_a_branch])
def test_going_past_the_capacity_leaves_the_state_whole(make):
    model, steps = make(), tokens([4, 2])
    context, expected = load(model, max_shapes=largest(6)).context, looped(model, steps, empty())
    assert_follows(context, steps[:1], expected[:1])
    for count in (3, 40):
        with pytest.raises(kiln.KilnError, match=f"length of {4 + count}, and its capacity is 6"):
            context.run(tokens([count])[0])
    with pytest.raises(kiln.KilnError, match="capacity is 6"):
        context.set_state(empty(length=7))
    with pytest.raises(kiln.KilnError, match="the model takes"):
        context.set_state({"past.k": gaussian(2, 3)})
    with pytest.raises(kiln.UsageError, match='"x" is no state'):
        context.set_state(steps[0])
    assert_follows(context, steps[1:], expected[1:])


def test_a_call_with_a_bad_index_does_not_count():
    text = """(int64[N] ids, float[P, 4] past) => (float[4] y, float[T, 4] present) {
        new = Gather(table, ids)  present = Concat<axis = 0>(past, new)
        y = ReduceMax<axes = [0], keepdims = 0>(present) }"""
    table = gaussian(5, 4)
    context = load(make_model(text, {"table": table}), "past=present").context
    context.run(ints(1, 2))
    with pytest.raises(kiln.KilnError, match="index 9"):
        context.run(ints(9))
    context.run(ints(4))
    np.testing.assert_array_equal(context.read_state()["past"], table[[1, 2, 4]])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("past.k", "INPUT=OUTPUT"),
        ("past.*=y", r"a * must be on both sides"),
        ("cache.*=present.*", 'has no input "cache.*"'),
        ("past.*=new.*", 'has no output "new.k"'),
        ("at=y", "cannot replace"),
        ("past.k=y,past.v=y", "already"),
    ],
)
def test_a_wrong_pair_is_refused(state, message, tmp_path):
    assert message in refusal("inspect", save_model(by_scatter(), tmp_path / "m.onnx"), "--state", state, status=2)


# ---- In place ----


def moved_bytes(path, *options):
    """By the kernels that compute no product."""
    kernels = kiln_json("inspect", path, *options)["kernels"]
    return sum(kernel["bytes"] for kernel in kernels if not kernel["flops"])


@pytest.mark.parametrize("target", [[], ["--target", "sm_90a"]])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("make", [by_concat, by_attention, with_shared_heads])
def test_a_step_neither_copies_nor_casts_the_cache(make, precision, target, tmp_path):
    path, shapes = save_model(make(), tmp_path / "m.onnx"), ["--shapes", "x:1x2x1x8,past.*:1x2x1000x8"]
    if precision != "fp32":
        command("autocast", path, "-o", path := tmp_path / "low.onnx", "--precision", precision, *shapes)
    one_cache = HEADS * 1000 * SIZE * 2
    assert moved_bytes(path, *shapes, *target) > 4 * one_cache
    assert moved_bytes(path, *shapes, *target, "--state", CACHES) < one_cache / 2


def test_grouped_query_attention_does_not_copy_the_cache(tmp_path):
    model = grouped()
    model.graph.input.pop()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1001, np.int32), "total"))
    path, shapes = save_model(model, tmp_path / "m.onnx"), ["--shapes", "x:1x1x32,past.*:1x2x1000x8,last:1"]
    kernels = kiln_json("inspect", path, *shapes, "--state", CACHES)["kernels"]
    assert max(kernel["bytes"] for kernel in kernels if kernel["kind"] == "map") < HEADS * 1000 * SIZE * 4 / 2


def test_scatters_do_not_copy_the_cache(tmp_path):
    model = by_scatter()
    for port in [*model.graph.input[1:3], *model.graph.output[::2]]:
        port.type.tensor_type.shape.dim[2].dim_value = 1000
    path = save_model(model, tmp_path / "m.onnx")
    kernels = kiln_json("inspect", path, "--state", CACHES)["kernels"]
    assert [kernel["kind"] for kernel in kernels].count("scatter") == 2
    assert max(kernel["bytes"] for kernel in kernels if kernel["kind"] == "map") < 1000


def test_a_sixteen_bit_engine_remembers_its_state_and_its_capacity(tmp_path):
    model, steps = by_concat(), tokens([3, 1, 1, 1])
    path = kiln.build(
        save_model(model, tmp_path / "m.onnx"),
        tmp_path / "m.kiln",
        precision="fp16",
        state={"past.*": "present.*"},
        data=save_batches(steps, tmp_path / "data"),
        min_shapes={"x": (2, HEADS, 1, SIZE)} | largest(0),
        max_shapes={"x": (2, HEADS, 3, SIZE)} | largest(6),
        device=DEVICE,
    )
    assert "State  past.k = present.k, growing along axis 2 up to 6" in command("inspect", path).stdout
    assert kiln_json("bench", path, "--warm-up", 0, "--duration", 0.01)["runs"] > 0
    command("refit", path, "--from", tmp_path / "m.onnx", "-o", path := tmp_path / "new.kiln", "--device", DEVICE)
    context = kiln.load(path, device=DEVICE).context
    assert_follows(context, steps, looped(model, steps, empty()), limit=5e-3)
    kept = context.read_state()["past.k"]
    assert np.array_equal(kept, kept.astype(np.float16))
    with pytest.raises(kiln.KilnError, match="capacity is 6"):
        context.run(steps[1])


def test_the_host_drives_a_gpu_through_a_stream(tmp_path):
    """The stand-in for the driver computes nothing, so this shows only that each step compiles, binds and launches."""
    code = """if True:
        import sys, kiln, numpy as np
        context = kiln.load(sys.argv[1], state="past.*=present.*", device="cuda").context
        start = np.arange(48, dtype=np.float32).reshape(1, 2, 3, 8)
        context.set_state({"past.k": start, "past.v": start})
        for _ in range(3):
            context.run(np.zeros((1, 2, 1, 8), np.float32))
            assert context.read_state()["past.v"].shape == (1, 2, 4, 8)
            context.truncate_state(3)
        assert np.array_equal(context.read_state()["past.k"], start)"""
    path = save_model(by_concat(), tmp_path / "m.onnx")
    subprocess.run([sys.executable, "-c", code, path], check=True, env=os.environ | FAKE_GPU)


def test_a_growing_cache_keeps_its_graph_and_never_stalls(tmp_path):
    code = """if True:
        import ctypes, sys, kiln, numpy as np
        class Counts(ctypes.Structure):
            names = "objects bytes launches graph_launches captures copies waits changed_nodes _1 _2 _3"
            _fields_ = [(name, ctypes.c_long) for name in names.split()]
        context = kiln.load(sys.argv[1], device="cuda", no_compile=True).context
        fake = ctypes.CDLL("libcuda.so.1")
        fake.fake_counts.restype = Counts
        for steps in (10, 200):
            for _ in range(steps):
                context.run(np.zeros((1, 2, 1, 8), np.float32))
            counts = fake.fake_counts()
            print(counts.launches, counts.graph_launches, counts.captures, counts.changed_nodes, fake.fake_stalls())"""
    layers = "  ".join(f"y{i + 1} = MatMul(t{i}, wk)  t{i + 1} = Softmax<axis = 1>(y{i + 1})" for i in range(8))
    caches = '"present.k" = Concat<axis = 2>("past.k", k)  "present.v" = Concat<axis = 2>("past.v", v)'
    model = decoder(f"{caches}  {ATTEND.replace('y =', 't0 =')}  {layers}  y = Neg(t8)")
    ends = ["--state", CACHES, "--max-shapes", "x:1x2x1x8,past.*:1x2x300x8", "--target", "sm_90a"]
    command("build", save_model(model, tmp_path / "m.onnx"), *ends, "-o", tmp_path / "m.kiln", env=FAKE_COMPILER)
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.kiln"], env=os.environ | NO_COMPILER)
    before, after = np.array(printed.split(), int).reshape(2, -1)
    launches, graph_launches, captures, changed_nodes, stalls = after - before
    assert (launches, graph_launches, stalls) == (0, 200, 0)
    assert captures <= 4  # where another tactic takes over
    assert 200 <= changed_nodes <= 4 * 200


# ---- Streams of files ----


def test_run_goes_through_its_files_in_order_from_the_state_of_the_first():
    model, steps = by_attention(), tokens([2, 1, 1])
    start = {name: gaussian(2, HEADS, 4, SIZE, seed=i) for i, name in enumerate(PAIRS)}
    results = run_batches(model, [steps[0] | start, *steps[1:], steps[0] | empty()], "--state", CACHES)
    for got, wanted in zip(results, looped(model, steps, start) + looped(model, steps[:1], empty()), strict=True):
        assert_close(got, wanted)


def test_steps_are_files_in_the_order_of_their_numbers_or_the_rows_of_one(tmp_path):
    model, frames, start = integrator(leak=0.5), gaussian(12, 1, 16), gaussian(1, 16)
    path, steps = save_model(model, tmp_path / "m.onnx"), [{"x": frame} for frame in frames]
    (tmp_path / "files").mkdir()
    for number, frame in enumerate(frames):
        np.save(tmp_path / "files" / f"step{number}.npy", frame)
    command("run", path, "--state", "h=h2", "--data", tmp_path / "files", "-o", tmp_path / "a")
    assert_close(dict(np.load(tmp_path / "a" / "step11.npz")), looped(model, steps, {"h": 0 * start}, {"h": "h2"})[-1])
    np.savez(tmp_path / "all.npz", x=frames, h=start)
    command("run", path, "--state", "h=h2", "--data", tmp_path / "all.npz", "-o", tmp_path / "b")
    for file, wanted in zip(
        sorted((tmp_path / "b").iterdir()), looped(model, steps, {"h": start}, {"h": "h2"}), strict=True
    ):
        assert_close(dict(np.load(file)), wanted)


def test_the_check_sees_an_error_that_builds_up(tmp_path):
    model, frames = integrator(), np.full((600, 1, 16), 0.3, np.float32)
    path, engine = save_model(model, tmp_path / "m.onnx"), tmp_path / "m.kiln"
    np.save(data := tmp_path / "frames.npy", frames)
    build = ["build", path, "-o", engine, "--state", "h=h2", "--data", data, "--precision", "fp16"]
    command(*build, "--max-error", "none")
    exact = np.cumsum(0.3 * 0.9999 ** np.arange(600))
    context = kiln.load(engine, device=DEVICE).context
    drift = rel([-context.run(frame)["y"][0, 0] for frame in frames], exact)
    assert drift > 0.01
    report = kiln_json("compare", engine, path, "--data", data, "--max-error", "rel=0.002", status=3)
    assert report["check"]["outputs"][0]["rel"] == pytest.approx(drift, rel=0.02)
    assert kiln_json(*build, "--max-error", "rel=0.002")["check"]["passed"]
    context = kiln.load(engine, device=DEVICE).context
    assert rel([-context.run(frame)["y"][0, 0] for frame in frames], exact) < 0.002


def test_calibration_sees_the_state_that_the_stream_reaches(tmp_path):
    model, frames = integrator(leak=0.9), 1 + gaussian(40, 1, 16, scale=0.1)
    np.save(tmp_path / "frames.npy", frames)
    report = kiln_json(
        *("quantize", save_model(model, tmp_path / "m.onnx"), "-o", tmp_path / "q.onnx", "--precision", "int8"),
        *("--state", "h=h2", "--data", tmp_path / "frames.npy", "--max-error", "rel=0.05"),
    )
    assert (report["quantized_products"], report["check"]["independent"]) == (1, True)
    steps, start = [{"x": frame} for frame in frames], {"h": np.zeros((1, 16), np.float32)}
    got, wanted = (looped(m, steps, start, {"h": "h2"})[-1]["y"] for m in (tmp_path / "q.onnx", model))
    assert abs(wanted).min() > 9
    assert rel(got, wanted) < 0.05
