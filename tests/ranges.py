"""Small models with several dynamic axes, and seeded shapes of their ranges."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kit import KILN, floats, gaussian, ints, kiln, make_model, save_model

BUILD = Path(KILN).resolve().parent
# The stand-in for NVRTC makes no real code, which must never reach a cache.
FAKE_COMPILER = {"KILN_NVRTC": str(BUILD / "libfake_nvrtc.so"), "KILN_CACHE_DIR": ""}
NO_COMPILER = {"LD_LIBRARY_PATH": str(BUILD / "fake_cuda"), "KILN_NVRTC": "/nowhere", "KILN_CACHE_DIR": ""}
WIDTH, HEADS, WORDS = 128, 2, 50

NUMBERS = {"zero": ints(0), "one": ints(1), "two": ints(2), "unit": floats(1), "low": floats(-1e4)}
LAYER_WEIGHTS = {name: gaussian(WIDTH, WIDTH, scale=0.08, seed=i) for i, name in enumerate(["wq", "wk", "wv", "wo"])}
TEXT_WEIGHTS = NUMBERS | LAYER_WEIGHTS | {"words": gaussian(WORDS, WIDTH), "places": gaussian(1, 600, WIDTH)}
TEXT_WEIGHTS |= {"gain": 1 + gaussian(WIDTH, scale=0.1), "split": ints(0, 0, HEADS, -1), "joined": ints(0, 0, -1)}
TEXT_WEIGHTS |= {"outer": ints(1, 2), "scale": floats(0.125), "step": np.array(1), "start": np.array(0)}

PROJECTIONS = """
    e = Gather(words, ids)  ep = Add(e, place)  x = LayerNormalization(ep, gain)
    q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm=[0,2,1,3]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm=[0,2,1,3]>(v1)
    real = Cast<to=1>(mask)  padded = Sub(unit, real)  barred = Mul(padded, low)  padding = Unsqueeze(barred, outer)"""
ATTENTION = """
    kt = Transpose<perm=[0,1,3,2]>(keys)  s0 = MatMul(q, kt)  s1 = Mul(s0, scale)  s = Add(s1, bias)  p = Softmax(s)
    a0 = MatMul(p, values)  a1 = Transpose<perm=[0,2,1,3]>(a0)  a = Reshape(a1, joined)
    o = MatMul(a, wo)  r = Add(o, x)  h = LayerNormalization(r, gain)"""


def encoder():
    text = f"""(int64[B,S] ids, int64[B,S] mask) => (float[B,S,{WIDTH}] h, float[B,{WIDTH}] mean) {{
        length = Shape<start=1>(ids)  end = Squeeze(length)  positions = Range(start, end, step)
        place = Gather<axis=1>(places, positions)  {PROJECTIONS}
        keys = Identity(k)  values = Identity(v)  bias = Identity(padding)  {ATTENTION}
        weight = Unsqueeze(real, two)  kept = Mul(h, weight)  total = ReduceSum<keepdims=0>(kept, one)
        count = ReduceSum(real, one)  mean = Div(total, count) }}"""
    return make_model(text, TEXT_WEIGHTS)


def decoder():
    past, present = (f"float[B,{HEADS},{length},{WIDTH // HEADS}]" for length in "PT")
    text = f"""(int64[B,S] ids, int64[B,T] mask, {past} past_keys, {past} past_values)
        => (float[B,S,{WIDTH}] h, {present} keys, {present} values) {{
        first = Shape<start=2, end=3>(past_keys)  end = Shape<start=1>(mask)  place = Slice(places, first, end, one)
        {PROJECTIONS}  keys = Concat<axis=2>(past_keys, k)  values = Concat<axis=2>(past_values, v)
        from = Squeeze(first)  to = Squeeze(end)  rows = Range(from, to, step)  columns = Range(start, to, step)
        down = Unsqueeze(rows, one)  later = Greater(columns, down)  bias = Where(later, low, padding)
        {ATTENTION} }}"""
    return make_model(text, TEXT_WEIGHTS)


def convolutional():
    text = """(float[B,3,H,W] x) => (float[B,8,?,?] map, float[B,10] classes) {
        c0 = Conv<pads=[1,1,1,1], strides=[2,2]>(x, stem)  a = Relu(c0)
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(a)
        d = Conv<pads=[1,1,1,1], group=32>(p, depthwise)  c1 = Conv(d, pointwise)  r = Add(c1, p)
        c2 = Conv<pads=[1,1,1,1]>(r, square)  n = InstanceNormalization(c2, gain, gain)
        up = Resize<mode="nearest">(n, , scales)  map = Conv(up, head)
        g = GlobalAveragePool(r)  f = Flatten(g)  classes = MatMul(f, labels) }"""
    shapes = {"stem": (32, 3, 3, 3), "depthwise": (32, 1, 3, 3), "pointwise": (32, 32, 1, 1), "square": (32, 32, 3, 3)}
    shapes |= {"head": (8, 32, 1, 1), "gain": (32,), "labels": (32, 10)}
    weights = {name: gaussian(*shape, scale=0.2) for name, shape in shapes.items()}
    return make_model(text, weights | {"scales": floats(1, 1, 2, 2)})


def enlarging():
    """Its layers have tactics, and phases, that suit only some sizes."""
    text = """(float[B,3,H,W] x) => (float[B,16,?,?] y) {
        a = Conv(x, stem)  d = Conv<pads=[2,2,2,2], group=16>(a, depthwise)
        s = Conv<pads=[6,6,6,6], dilations=[6,6]>(d, square)
        up = Resize<mode="nearest">(s, , scales)  c = Conv<pads=[1,1,1,1]>(up, square)
        y = ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(c, transposed) }"""
    shapes = {"stem": (16, 3, 1, 1), "depthwise": (16, 1, 5, 5), "square": (16, 16, 3, 3), "transposed": (16, 16, 4, 4)}
    weights = {name: gaussian(*shape, scale=0.2) for name, shape in shapes.items()}
    return make_model(text, weights | {"scales": floats(1, 1, 2, 2)})


def recurrent():
    """It ends with the best scores of a whole sequence, which may be many."""
    text = """(float[B,S,16] x) => (float[B,5] best, float[1,B,32] last) {
        t = Transpose<perm=[1,0,2]>(x)  y, last = LSTM<hidden_size=32>(t, w, r)  s = Squeeze(y, one)
        b = Transpose<perm=[1,0,2]>(s)  scores = MatMul(b, labels)  all = Flatten(scores)  best, at = TopK(all, k) }"""
    shapes = {"w": (1, 128, 16), "r": (1, 128, 32), "labels": (32, 256)}
    weights = {name: gaussian(*shape, scale=0.2) for name, shape in shapes.items()}
    return make_model(text, weights | {"one": ints(1), "k": ints(5)})


def texts(batch, length, masked_length=None):
    """Each row has padding of its own."""
    random, whole = np.random.default_rng([batch, length]), masked_length or length
    mask = np.arange(whole) < random.integers(1, whole + 1, (batch, 1))
    return {"ids": random.integers(WORDS, size=(batch, length)), "mask": mask.astype(np.int64)}


def decoding_step(batch, length, past):
    cache = gaussian(2, batch, HEADS, past, WIDTH // HEADS)
    return texts(batch, length, past + length) | {"past_keys": cache[0], "past_values": cache[1]}


def images(batch, height, width):
    return {"x": gaussian(batch, 3, height, width)}


def recordings(batch, length):
    return {"x": gaussian(batch, length, 16)}


@dataclass
class Subject:
    model: Callable
    inputs: Callable
    least: tuple
    greatest: tuple

    def draw(self, count, seed=0):
        """The inputs of random shapes. Short extents are as likely as long ones."""
        random, least, spans = np.random.default_rng(seed), np.array(self.least), np.subtract(self.greatest, self.least)
        for _ in range(count):
            yield self.inputs(*map(int, least - 1 + ((spans + 2) ** random.random(len(spans))).astype(int)))

    def shape_options(self):
        for option, extents in (("--min-shapes", self.least), ("--max-shapes", self.greatest)):
            yield option
            yield ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in self.inputs(*extents).items())

    def build_for(self, target, folder):
        """An FP16 engine that only the fake driver can load."""
        model, engine = save_model(self.model(), folder / "model.onnx"), folder / "model.kiln"
        options = ["--precision", "fp16", "--max-error", "none", "--target", target, *self.shape_options()]
        kiln("build", model, *options, "-o", engine, env=FAKE_COMPILER)
        return engine


SUBJECTS = {
    "encoder": Subject(encoder, texts, (1, 1), (32, 512)),
    "decoder": Subject(decoder, decoding_step, (1, 1, 0), (4, 64, 256)),
    "convolutional": Subject(convolutional, images, (1, 16, 16), (4, 160, 160)),
    "enlarging": Subject(enlarging, images, (1, 2, 2), (4, 96, 96)),
    "recurrent": Subject(recurrent, recordings, (1, 1), (24, 300)),
}

MEMORY_PROBE = """
import ctypes, sys, numpy as np, kiln

class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena _1 _2 _3 mapped _5 _6 used _8 _9".split()]

measure = ctypes.CDLL(None).mallinfo2
measure.restype = Heap
engine, count = kiln.load(sys.argv[1], device="cuda"), int(sys.argv[2])
for batch in range(1, 33):  # one token has no class, and the engine keeps up to 128 plans of such shapes
    engine(*np.ones((2, batch, 1), np.int64))
largest = 32 * 512 - 1  # first, so that buffers have their full size
for number, shape in enumerate([largest, *np.random.default_rng(0).permutation(largest)[:count]]):
    tokens = np.ones((1 + shape // 512, 1 + shape % 512), np.int64)
    engine(tokens, tokens)
    if number in (count // 2, count):
        print(measure().used + measure().mapped, ctypes.CDLL("libcuda.so.1").fake_stalls())
"""


def assert_memory_stays_flat(shapes, folder):
    """Over distinct shapes of the encoder. The fake GPU's memory is the host's, so both are measured."""
    words = [sys.executable, "-c", MEMORY_PROBE, SUBJECTS["encoder"].build_for("sm_90a", folder), str(shapes)]
    printed = subprocess.check_output(words, env=os.environ | NO_COMPILER)
    bytes_halfway, stalls_halfway, bytes_at_the_end, stalls_at_the_end = map(int, printed.split())
    assert bytes_at_the_end - bytes_halfway < 2 << 20
    assert stalls_at_the_end == stalls_halfway
