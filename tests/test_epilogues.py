"""What follows a layer: a GELU, a pooling, or the same activation as its sibling's."""

import numpy as np
import pytest

from kit import assert_close, gaussian, kiln, kiln_json, make_model, referee, run, save_batches, save_model


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lowered(tmp_path):
    """Builds model.kiln, holds it to the referee on each of `tried`, and gives its kernels on Hopper."""

    def kernels(model, precision, shape, limit, *options, tried=()):
        data = save_batches([{"x": gaussian(*shape, seed=seed)} for seed in range(8)], tmp_path / "data")
        lowering = f"--precision={precision}", f"--data={data}", "--max-error=none"
        kiln("build", save_model(model, "model.onnx"), *lowering, *options, "-o", "model.kiln")
        for other in (shape, *tried):
            inputs = {"x": gaussian(*other, seed=1)}
            assert_close(run("model.kiln", inputs), referee(model, inputs), limit)
        return kiln_json("inspect", "model.kiln", "--target=sm_90a", "--debug-dir=passes")["kernels"]

    return kernels


def kinds(kernels):
    return [kernel["kind"] for kernel in kernels]


def layers(kernels):
    return [kernel for kernel in kernels if kernel["flops"]]


# ---- GELU ----

NUMBERS = {"half": 0.5, "one": 1, "three": 3, "root": 2**0.5, "slope": (2 / np.pi) ** 0.5, "cubic": 0.044715}
CLOSING = "e = Add(s, one)  h = Mul(p, half)  y = Mul(h, e)"
GELUS = {
    "erf": f"a = Div(p, root)  s = Erf(a)  {CLOSING}",
    "halved last": "a = Div(p, root)  s = Erf(a)  e = Add(s, one)  m = Mul(p, e)  y = Mul(m, half)",
    "power": f"a = Pow(p, three)  b = Mul(a, cubic)  c = Add(p, b)  d = Mul(c, slope)  s = Tanh(d)  {CLOSING}",
    "nested": f"""a = Mul(p, cubic)  b = Mul(a, p)  c = Add(b, one)  f = Mul(p, slope)  d = Mul(f, c)  s = Tanh(d)
                  {CLOSING}""",
}
LOOKALIKES = {
    "another offset": "a = Div(p, root)  s = Erf(a)  e = Add(s, three)  h = Mul(p, half)  y = Mul(h, e)",
    "a square": f"a = Mul(p, p)  c = Add(p, a)  s = Tanh(c)  {CLOSING}",
    "a shift": f"a = Add(p, half)  s = Erf(a)  {CLOSING}",
    "a cube in erf": f"a = Pow(p, three)  c = Add(p, a)  s = Erf(c)  {CLOSING}",
}


@pytest.mark.parametrize("name", [*GELUS, *LOOKALIKES])
def test_each_spelling_of_gelu_is_regrouped_and_nothing_else_is(name, lowered, tmp_path):
    text = f"(float[N,64] x) => (float[N,96] y) {{ q = MatMul(x, w)  p = Add(q, bias)  {(GELUS | LOOKALIKES)[name]} }}"
    weights = {"w": gaussian(64, 96, scale=0.25), "bias": gaussian(96)}
    lowered(make_model(text, weights | {k: np.float32(v) for k, v in NUMBERS.items()}), "fp16", (40, 64), 2e-3)
    [after] = (tmp_path / "passes").rglob("*-regroup-gelu.txt")
    before = after.with_name(f"{int(after.name.split('-')[0]) - 1}-simplify.txt")
    assert (after.read_text() != before.read_text()) == (name in GELUS)


# ---- Siblings ----


def csp_block(order, second="Sigmoid"):
    """Two layers read one image. One goes straight to a concatenation, and the other through a third layer."""
    text = f"""(float[N,32,H,W] x) => (float[N,32,H,W] y) {{
        a = Conv(x, u, s)  sa = Sigmoid(a)  left = Mul(a, sa)  b = Conv(x, v, t)  sb = {second}(b)  right = Mul(b, sb)
        c = Conv<pads=[1,1,1,1]>(left, w)  both = Concat<axis=1>({order})  d = Conv(both, z)  y = Conv(d, u) }}"""
    weights = {name: gaussian(32, 32, 1, 1, scale=0.2, seed=i) for i, name in enumerate("uv")}
    weights |= {"s": gaussian(32), "t": gaussian(32, seed=1), "w": gaussian(32, 32, 3, 3, scale=0.1)}
    return make_model(text, weights | {"z": gaussian(32, 64, 1, 1, scale=0.1)})


@pytest.mark.parametrize("order", ["c, right", "right, c"])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("fp16", 3e-3), ("int8", 0.06)])
def test_the_halves_of_a_csp_block_are_one_layer(order, precision, limit, lowered):
    kernels = lowered(csp_block(order), precision, (2, 32, 9, 11), limit)
    assert {"a", "b"} <= set(layers(kernels)[0]["nodes"])
    assert "map" not in kinds(kernels[kernels.index(layers(kernels)[0]) : kernels.index(layers(kernels)[-1])])


def test_merged_halves_are_right_throughout_a_range(lowered):
    shapes = "--min-shapes=x:1x32x1x1", "--opt-shapes=x:2x32x9x11", "--max-shapes=x:3x32x40x40"
    lowered(csp_block("c, right"), "fp16", (2, 32, 9, 11), 3e-3, *shapes, tried=[(1, 32, 1, 1), (3, 32, 40, 17)])


def test_siblings_with_other_activations_keep_their_own(lowered):
    lowered(csp_block("c, right", "Tanh"), "fp16", (2, 32, 9, 11), 3e-3)


def test_narrow_heads_of_one_image_are_one_layer(lowered):
    text = """(float[N,64,H,W] x) => (float[N,5,H,W] y) {
        box = Conv(x, u, s)  o = Conv(x, v)  score = Sigmoid(o)  y = Concat<axis=1>(box, score) }"""
    weights = {"u": gaussian(4, 64, 1, 1), "s": gaussian(4), "v": gaussian(1, 64, 1, 1, scale=0.1)}
    [layer] = layers(lowered(make_model(text, weights), "fp16", (2, 64, 9, 11), 2e-3))
    assert {"box", "o"} <= set(layer["nodes"])


# ---- Pooling ----

RESNET_POOL = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"


def stem(pool=RESNET_POOL, activation="r = Relu(c)", outputs=""):
    text = f"""(float[N,3,H,W] x) => (float[N,32,P,Q] y{outputs}) {{
        c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w, bias)  {activation}  m = MaxPool<{pool}>(r)
        d = Conv(m, v)  y = Conv(d, u) }}"""
    weights = {"w": gaussian(64, 3, 7, 7, scale=0.1), "bias": gaussian(64), "signs": gaussian(64, 1, 1)}
    return make_model(text, weights | {"v": gaussian(32, 64, 1, 1, scale=0.1), "u": gaussian(32, 32, 1, 1)})


def pools_sums(kernels):
    return any(kernel["family"] == "wgmma-pooled" for kernel in kernels)


@pytest.mark.parametrize(
    "pool", [RESNET_POOL, "kernel_shape=[2,2], strides=[2,2]", "kernel_shape=[3,3], strides=[2,2], ceil_mode=1"]
)
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 2e-3), ("int8", 0.03)])
def test_a_stem_pools_its_own_sums(pool, precision, limit, lowered):
    assert pools_sums(lowered(stem(pool), precision, (2, 3, 64, 88), limit))


def test_a_stem_is_right_throughout_a_range(lowered):
    shapes = "--min-shapes=x:1x3x32x32", "--opt-shapes=x:2x3x64x88", "--max-shapes=x:3x3x96x300"
    lowered(stem(), "fp16", (2, 3, 64, 88), 2e-3, *shapes, tried=[(1, 3, 32, 32), (3, 3, 45, 299), (1, 3, 95, 34)])


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "r = Mul(c, signs)"},
        {"activation": "s = Sigmoid(c)  r = Mul(c, s)"},
        {"outputs": ", float[N,64,R,S] r"},
    ],
    ids=["negative scales", "an activation that falls", "another reader"],
)
def test_other_stems_pool_after_their_activations(change, lowered):
    assert not pools_sums(lowered(stem(**change), "fp16", (2, 3, 64, 88), 2e-3))


def test_a_pyramid_of_poolings_runs_on_codes(lowered):
    pools = "  ".join(f"p{k} = MaxPool<kernel_shape=[{k},{k}], pads={[k // 2] * 4}>(r)" for k in (5, 9, 13))
    text = f"""(float[N,32,H,W] x) => (float[N,32,H,W] y) {{
        c = Conv(x, u)  r = Relu(c)  {pools}  all = Concat<axis=1>(r, p5, p9, p13)
        d = Conv(all, v)  y = Conv(d, u) }}"""
    weights = {"u": gaussian(32, 32, 1, 1, scale=0.2), "v": gaussian(32, 128, 1, 1, scale=0.1)}
    kernels = lowered(make_model(text, weights), "int8", (2, 32, 12, 15), 0.05)
    assert {kernel["precision"] for kernel in kernels if {"p5", "p9", "p13"} & set(kernel["nodes"])} == {"int8"}
