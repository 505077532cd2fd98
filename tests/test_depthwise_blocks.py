"""Which layers around a depthwise convolution share its kernel on a GPU, and that the result stays right."""

import numpy as np
import pytest

from kit import assert_close, gaussian, kiln, kiln_json, make_model, referee, run, save_model

SHAPE = (2, 16, 19, 33)
LAYERS = ["expand", "filter", "project"]
WHOLE = [LAYERS]
ACTIVATIONS = {
    "none": "{y} = Identity({x})",
    "relu": "{y} = Relu({x})",
    "clip": "{y} = Clip({x}, low, high)",
    "clip to odd bounds": "{y} = Clip({x}, odd_low, odd_high)",
    "least before most": "{y}m = Min({x}, odd_low)  {y} = Max({y}m, odd_high)",
    "relu before a scale": "{y}r = Relu({x})  {y} = Mul({y}r, slopes)",
    "prelu": "{y} = PRelu({x}, slopes)",
    "swish": "{y}s = Sigmoid({x})  {y} = Mul({x}, {y}s)",
    "hard swish": "{y} = HardSwish({x})",
}


def block(activation="clip", before="", after="", outputs="y", source="x", filtered="b", window="", inputs=16):
    act = ACTIVATIONS[activation].format
    ports = ", ".join(f"float[?,?,?,?] {name}" for name in outputs)
    text = f"""(float[N,{inputs},H,W] x) => ({ports}) {{
        {before}  [expand] e = Conv({source}, u, u_bias)  {act(x="e", y="a")}
        [filter] d = Conv<group=96, pads=[1,1,1,1]{window}>(a, v, v_bias)  {act(x="d", y="b")}  {after}
        [project] y = Conv({filtered}, w) }}"""
    numbers = {"low": 0, "high": 6, "odd_low": -0.3001, "odd_high": 0.7003}
    weights = {name: np.float32(number) for name, number in numbers.items()} | {
        "u": gaussian(96, 16 if before else inputs, 1, 1, scale=0.25),
        "v": gaussian(96, 1, 3, 3, scale=0.3),
        "w": gaussian(24, 96, 1, 1, scale=0.1),
        "u_bias": gaussian(96),
        "v_bias": gaussian(96, seed=1),
        "slopes": gaussian(96, 1, 1),
    }
    return make_model(text, weights)


def chains(path, *options):
    """The layers of each depthwise chain on Hopper."""
    kernels = kiln_json("inspect", path, "--target=sm_90a", *options)["kernels"]
    joined = [kernel for kernel in kernels if kernel["family"] == "depthwise-chain"]
    apart = {node for kernel in kernels if kernel["flops"] and kernel not in joined for node in kernel["nodes"]}
    return [[layer for layer in LAYERS if layer in kernel["nodes"] and layer not in apart] for kernel in joined]


def in_fp16(model, folder):
    kiln("autocast", save_model(model, folder / "model.onnx"), "-o", folder / "half.onnx")
    return folder / "half.onnx"


def sized(shape):
    return "--shapes=" + "x".join(map(str, shape))


@pytest.fixture
def built(tmp_path):
    """An engine that matches the referee on each of `tried`."""

    def build(model, *options, tried=(SHAPE,), precision="fp16", limit=3e-3):
        path, engine = save_model(model, tmp_path / "model.onnx"), tmp_path / "model.kiln"
        kiln("build", path, f"--precision={precision}", *(options or [sized(tried[0])]), "-o", engine)
        for shape in tried:
            inputs = {"x": gaussian(*shape)}
            assert_close(run(engine, inputs, "--no-compile"), referee(model, inputs), limit)
        return engine

    return build


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_block_is_one_kernel_whatever_its_activation(activation, built):
    assert chains(built(block(activation))) == WHOLE


def test_a_block_in_bf16(built):
    assert chains(built(block(), precision="bf16", limit=2e-2)) == WHOLE


def test_a_block_may_read_some_channels_of_a_tensor(built):
    model = block(before="r = Relu(x)  first, second = Split<axis=1>(r)", source="second", inputs=32)
    assert chains(built(model, tried=[(2, 32, 19, 33)])) == WHOLE


@pytest.mark.parametrize(
    ("change", "joined"),
    [
        ({"after": "m = GlobalAveragePool(b)  s = Mul(b, m)", "filtered": "s"}, [["expand", "filter"]]),
        ({"outputs": "yb"}, [["expand", "filter"]]),
        ({"after": "s = Add(a, b)", "filtered": "s"}, []),
        ({"window": ", dilations=[2,2]"}, []),
        ({"window": ", strides=[3,3]"}, []),
    ],
    ids=["squeeze and excite", "another reader", "a shortcut around the filter", "dilated", "a long stride"],
)
def test_what_breaks_the_chain(change, joined, built):
    assert chains(built(block(**change))) == joined


def test_one_engine_runs_blocks_of_any_size(built):
    ends = "--min-shapes=1x16x1x1", "--opt-shapes=2x16x20x20", "--max-shapes=4x16x70x70"
    tried = [(1, 16, 1, 1), (3, 16, 1, 70), (1, 16, 57, 2), (4, 16, 70, 69), (2, 16, 32, 16)]
    assert chains(built(block(window=", strides=[2,2]"), *ends, tried=tried)) == WHOLE


def test_blocks_of_many_inputs_are_joined_only_while_they_are_small(tmp_path):
    path = in_fp16(block(inputs=112), tmp_path)
    small, large = sized((1, 112, 28, 28)), sized((64, 112, 28, 28))
    assert chains(path, small) == WHOLE
    assert chains(path, small, "--route=-join-depthwise=off") == []
    assert chains(path, large) == []
    assert chains(path, large, "--route=-join-depthwise=always") == WHOLE


def test_the_hidden_tensors_cost_no_memory_and_count_no_bytes(tmp_path):
    path = in_fp16(block(), tmp_path)
    plan = kiln_json("inspect", path, "--target=sm_90a", sized((8, 16, 64, 64)))
    [chain] = [kernel for kernel in plan["kernels"] if kernel["family"] == "depthwise-chain"]
    pixels = 8 * 64 * 64
    assert chain["flops"] == 2 * pixels * 96 * (16 + 9 + 24)
    assert max(chain["bytes"], plan["workspace_bytes"]) < 2 * pixels * 96
