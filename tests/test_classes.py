"""One plan for many shapes: every shape of a class gets the right result, whatever the model does with its extents."""

import logging
import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import kiln
import shifting_graphs
from kit import DEVICE, SCALE, assert_close, floats, gaussian, ints, make_model, save_model
from kit import kiln as command
from ranges import FAKE_COMPILER, NO_COMPILER, SUBJECTS

NUMBERS = {"zero": ints(0), "one": ints(1), "two": ints(2), "start": np.array(0), "step": np.array(1)}
NUMBERS |= {"hundred": ints(100), "window": ints(16), "low": floats(-1e9), "naught": floats(0), "far": ints(1 << 40)}
WEIGHTS = NUMBERS | {"w": gaussian(8, 8, scale=0.4), "table": gaussian(1, 200, 8), "taps": gaussian(8, 8, 3, scale=0.3)}
WEIGHTS |= {"spike": (np.arange(200) == 100).astype(np.float32), "in_windows": ints(0, -1, 16, 8)}
WEIGHTS |= {"in_rows": ints(0, -1, 8), "flat": ints(0, -1), "four_zeros": ints(0, 0, 0, 0), "waves": gaussian(1, 8)}

OPENING = "h = MatMul(x, w)  length = Shape<start=1, end=2>(x)  end = Squeeze(length)  at = Range(start, end, step)"
IS_100 = "special = Equal(length, hundred)"
ATTEND = """t = Transpose<perm=[0,2,1]>(h)  s = MatMul(h, t)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, h)"""

# Each has the number of lengths, from 2 to 130, at which a guard must fail.
HOSTILE = {
    "a branch": (
        f"""{IS_100}  y = If<then_branch = a () => (float[?,?,?] p) {{ p = Neg(h) }},
                             else_branch = b () => (float[?,?,?] q) {{ q = Tanh(h) }}>(special)""",
        1,
    ),
    "a term that is nearly always zero": (f"{IS_100}  term = Cast<to=1>(special)  y = Add(h, term)", 1),
    "a slice that nearly always starts at zero": (
        f"{IS_100}  first = Cast<to=7>(special)  t = Tanh(h)  y = Slice(t, first, far, one)",
        1,
    ),
    "a mask that nearly always hides nothing": (
        f"""{IS_100}  early = Less(at, two)  hides = And(early, special)  mask = Where(hides, low, naught)  {ATTEND}""",
        1,
    ),
    "a mask that only a range can tell from nothing": (
        f"""total = Add(at, length)  twice = Equal(total, hundred)  is_first = Equal(at, zero)
            hides = And(twice, is_first)  mask = Where(hides, low, naught)  {ATTEND}""",
        1,
    ),
    "a weight that the length picks": ("term = Gather(spike, length)  y = Add(h, term)", 0),
    "a causal mask": (
        f"""square = Concat<axis=0>(length, length)  lows = Expand(low, square)  mask = Trilu(lows, step)  {ATTEND}""",
        0,
    ),
    "a sliding window": (
        f"""down = Unsqueeze(at, one)  gap = Sub(down, at)  hides = Greater(gap, hundred)
            mask = Where(hides, low, naught)  {ATTEND}""",
        0,
    ),
    "positions": (
        """rows = Slice(table, zero, length, one)  back = Sub(length, at)  picked = Gather<axis=1>(table, back)
           a = Add(h, rows)  y = Mul(a, picked)""",
        0,
    ),
    "a rotary table": (
        """real = Cast<to=1>(at)  down = Unsqueeze(real, one)  angles = MatMul(down, waves)  c = Cos(angles)
           y = Mul(h, c)""",
        0,
    ),
    "a mean and a softmax along the length": ("m = ReduceMean<axes=[1]>(h)  p = Softmax<axis=1>(h)  y = Add(m, p)", 0),
    "windows padded to a multiple": (
        """short = Neg(length)  more = Mod(short, window)  pads = Concat<axis=0>(four_zeros, more, zero)
           padded = Pad(h, pads)  tiles = Reshape(padded, in_windows)  p = Softmax<axis=2>(tiles)
           rows = Reshape(p, in_rows)  y = Slice(rows, zero, length, one)""",
        0,
    ),
    "a strided convolution": (
        "t = Transpose<perm=[0,2,1]>(h)  c = Conv<pads=[1,1], strides=[2]>(t, taps)  y = Softmax(c)",
        0,
    ),
    "a slice of a flattened transposition": (
        """t = Transpose<perm=[0,2,1]>(h)  f = Reshape(t, flat)  u = Tanh(f)  s = Slice(u, zero, hundred, one)
           y = Unsqueeze(s, two)""",
        0,
    ),
    "a result that is a shape": ("t = Tanh(h)  y = Add(t, h)  extents = Shape(y)", 0),
}


class Watched:
    """An engine with a range, beside ONNX Runtime, and what its log says of classes."""

    def __init__(self, model, least, greatest, caplog):
        caplog.set_level(logging.DEBUG, "kiln")
        self.log, source = caplog, model.SerializeToString()
        self.engine = kiln.load(source, device=DEVICE, min_shapes=least, max_shapes=greatest)
        self.referee = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])

    def check(self, inputs):
        names = [output.name for output in self.referee.get_outputs()]
        assert_close(self.engine(inputs), dict(zip(names, self.referee.run(names, inputs), strict=True)))

    def classes(self):
        return re.findall(r"the extents (.*) share a plan", self.log.text)

    def count_members(self):
        def count(span):
            first, last, step = re.fullmatch(r"(\d+)(?:\.\.(\d+))?(?: by (\d+))?", span).groups()
            return len(range(int(first), int(last or first) + 1, int(step or 1)))

        return sum(np.prod([count(span) for span in box.split(" x ")]) for box in self.classes())

    def count_refusals(self):
        return self.log.text.count("do not fit the plan of their class")


@pytest.mark.parametrize("name", HOSTILE)
def test_every_length_gets_its_own_result(name, caplog):
    body, refusals = HOSTILE[name]
    outputs = "float[?,?,?] y" + (", int64[3] extents" if "extents" in body else "")
    model = make_model(f"(float[3,L,8] x) => ({outputs}) {{ {OPENING}  {body} }}", WEIGHTS)
    watched = Watched(model, {"x": (3, 1, 8)}, {"x": (3, 130, 8)}, caplog)
    for length in np.random.default_rng(0).permutation(130) + 1:
        watched.check({"x": gaussian(3, length, 8)})
    assert watched.count_members() >= 110
    assert watched.count_refusals() == refusals


def test_a_guard_that_is_run_at_load_refuses_the_same_shapes(tmp_path):
    """That is done for an engine with kernels. The stand-in for the driver computes nothing, but shapes show it."""
    body = HOSTILE["a slice that nearly always starts at zero"][0]
    model = make_model(f"(float[3,L,8] x) => (float[?,?,?] y) {{ {OPENING}  {body} }}", WEIGHTS)
    ends = ["--min-shapes", "3x1x8", "--max-shapes", "3x130x8", "--target", "sm_90a"]
    command("build", save_model(model, tmp_path / "m.onnx"), *ends, "-o", tmp_path / "m.kiln", env=FAKE_COMPILER)
    code = """if True:
        import sys, kiln, numpy as np
        engine = kiln.load(sys.argv[1], device="cuda", no_compile=True)
        for length in range(1, 131):
            assert engine(np.zeros((3, length, 8), np.float32))["y"].shape == (3, length - (length == 100), 8)"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "m.kiln"], check=True, env=os.environ | NO_COMPILER)


def test_extents_may_be_zero_or_one_or_equal_each_other(caplog):
    model = make_model(
        f"""(float[B,L,8] x) => (float[B,L,8] y) {{ {OPENING}
            batch = Shape<end=1>(x)  count = Squeeze(batch)  rows = Range(start, count, step)
            down = Unsqueeze(rows, one)  grid = Sub(down, at)  wide = Mul(grid, batch)  tall = Add(wide, length)
            real = Cast<to=1>(tall)  term = Unsqueeze(real, two)  y = Add(h, term) }}""",
        WEIGHTS,
    )
    watched = Watched(model, {"x": (0, 0, 8)}, {"x": (12, 12, 8)}, caplog)
    for batch, length in np.ndindex(13, 13):
        watched.check({"x": gaussian(batch, length, 8)})
    assert "2..12 x 2..12" in watched.classes()
    assert watched.count_refusals() == 0


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_a_transformer_needs_few_classes(name, caplog):
    subject = SUBJECTS[name]
    least, greatest = (
        {port: x.shape for port, x in subject.inputs(*end).items()} for end in (subject.least, subject.greatest)
    )
    watched = Watched(subject.model(), least, greatest, caplog)
    for inputs in subject.draw(20 * SCALE, seed=2):
        watched.check(inputs)
    assert watched.count_members() > 0.99 * np.prod(np.subtract(subject.greatest, subject.least) + 1)
    assert len(watched.classes()) <= 24
    assert watched.count_refusals() == 0


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_random_graphs_give_what_each_shapes_own_plan_does(seed):
    shifting_graphs.check(seed)
