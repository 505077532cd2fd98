"""Inputs that have defaults, and values at the edges of a type."""

import numpy as np
import onnx
import pytest
from onnx import helper

import kiln
from kit import (
    DEVICE,
    assert_close,
    floats,
    gaussian,
    ints,
    kiln_json,
    make_model,
    referee,
    refusal,
    rel,
    run,
    run_batches,
    save_batches,
    save_model,
)
from kit import kiln as command

TEXT = """(float[N,64] x, float[1] temperature, float[B,32] shift, int64[1] k) => (float[N,32] y, float[N,K] top) {
    p = MatMul(x, w)  r = Relu(p)  q = MatMul(r, u)  h = Add(q, shift)
    y = Div(h, temperature)  top, at = TopK(y, k) }"""
WEIGHTS = {"w": gaussian(64, 64, scale=0.1), "u": gaussian(64, 32, scale=0.1)}
DEFAULTS = {"temperature": floats(1), "shift": gaussian(1, 32), "k": ints(3)}
X = {"x": gaussian(4, 64)}
GIVEN = [{}, {"temperature": floats(0.25)}, {"k": ints(5), "shift": gaussian(4, 32)}, {}, {"k": ints(1)}]
DATA = [{"x": gaussian(16, 64, seed=seed)} for seed in range(8)]


def model():
    return make_model(TEXT, WEIGHTS | DEFAULTS)


def listing_all(model, ir_version=8):
    listed = {value.name for value in model.graph.input}
    others = [tensor for tensor in model.graph.initializer if tensor.name not in listed]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in others)
    model.ir_version = ir_version
    return model


@pytest.mark.parametrize(("precision", "limit"), [(None, 1e-4), ("fp32", 1e-4), ("fp16", 5e-3), ("int8", 0.05)])
def test_a_given_value_replaces_the_default(precision, limit, tmp_path):
    path = save_model(model(), tmp_path / "model.onnx")
    if precision:
        path = kiln.build(path, tmp_path / "model.kiln", precision=precision, data=DATA, device=DEVICE)
    engine = kiln.load(path, device=DEVICE)
    assert [port.name for port in engine.inputs] == ["x"]
    assert [(port.name, port.shape) for port in engine.optional_inputs][1] == ("shift", (-1, 32))
    for given, from_command in zip(GIVEN, run_batches(path, [X | given for given in GIVEN]), strict=True):
        assert_close(from_command, referee(model(), X | given), limit)
        assert_close(engine(X | given), from_command)


def test_a_default_can_be_replaced_by_place_or_from_a_file_of_its_own(tmp_path):
    path, expected = save_model(model(), tmp_path / "model.onnx"), referee(model(), X | {"k": ints(2)})
    engine = kiln.load(path, device=DEVICE)
    engine.context.warm_up({"x": (4, 64)})
    assert_close(engine(X["x"], None, None, [2]), expected)
    assert_close(engine(X["x"], k=[2]), expected)
    assert_close(engine(X["x"]), referee(model(), X))
    with pytest.raises(kiln.UsageError, match="optionally"):
        engine(k=[2])
    with pytest.raises(kiln.KilnError, match='"temperature" has the shape'):
        engine(X["x"], [1, 2])
    np.save(tmp_path / "x.npy", X["x"])
    ints(2).tofile(tmp_path / "k.bin")
    command("run", path, "--data", f"x:{tmp_path}/x.npy,k:{tmp_path}/k.bin", "-o", tmp_path / "out")
    assert_close(dict(np.load(tmp_path / "out" / "x.npz")), expected)


def test_what_follows_from_a_default_alone_follows_a_given_value_across_segments_and_branches():
    text = """(float[N] x, int64[2] shape, bool flag) => (float[A,B] y, float[M] z) {
        ones = ConstantOfShape<value=float[1] {1}>(shape)  keep = Greater(x, zero)  z = Compress(x, keep)
        s = ReduceSum(z)  y = If<then_branch = a () => (float[A,B] p) { p = Mul(ones, s) },
                                 else_branch = b () => (float[A,B] q) { q = Sub(ones, s) }>(flag) }"""
    branching = make_model(text, {"shape": ints(2, 3), "flag": np.array(True), "zero": floats(0)})
    engine = kiln.load(branching.SerializeToString(), device=DEVICE)
    for given in ({}, {"shape": ints(4, 1)}, {"flag": np.array(False)}, {"shape": ints(1, 2), "flag": np.array(False)}):
        inputs = {"x": gaussian(9)} | given
        assert_close(engine(inputs), referee(branching, inputs))


def test_a_lowered_model_keeps_its_defaults_and_may_be_calibrated_with_other_values(tmp_path):
    data = [batch | {"temperature": floats(0.5), "shift": gaussian(16, 32)} for batch in DATA[:3]]
    lowered = kiln.quantize(save_model(model(), tmp_path / "a.onnx"), tmp_path / "b.onnx", data=data, device=DEVICE)
    onnx.checker.check_model(lowered, full_check=True)
    for given in GIVEN[:3]:
        assert_close(referee(lowered, X | given), referee(model(), X | given), 0.05)


@pytest.mark.parametrize("ir_version", [3, 8])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_model_that_lists_its_weights_as_inputs_gets_the_same_kernels(precision, ir_version, tmp_path):
    def build(name, source):
        path = tmp_path / f"{name}.kiln"
        kiln.build(save_model(source, tmp_path / f"{name}.onnx"), path, precision=precision, data=DATA, device=DEVICE)
        return path, [(each["kind"], each["precision"]) for each in kiln_json("inspect", path)["kernels"]]

    (plain, expected), (listed, kernels) = build("plain", model()), build("listed", listing_all(model(), ir_version))
    assert kernels == expected
    assert ("matmul", precision) in kernels
    assert_close(run(listed, X), run(plain, X), 1e-3)

    for name, value in {"temperature": floats(0.25), "w": gaussian(64, 64, scale=0.1, seed=1)}.items():
        inputs = X | {name: value}
        if ir_version > 3 and (precision == "fp32" or name == "temperature"):
            assert rel(run(listed, inputs)["y"], referee(listing_all(model()), inputs)["y"]) < 0.05
        else:
            data = save_batches([inputs], tmp_path / name)
            assert f'"{name}" is built into' in refusal("run", listed, "--data", data, "-o", tmp_path / "out")


def test_the_command_refuses_a_float_too_large_for_its_input(tmp_path):
    path = save_model(make_model("(float16[N] x) => (float16[N] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    assert run(path, {"x": floats(65504, -np.inf, 1e-9)})["y"].tolist() == [-65504, np.inf, 0]
    data = save_batches([{"x": floats(1, 70000)}], tmp_path / "data")
    assert "holds 70000, which the model's fp16 cannot" in refusal("run", path, "--data", data, "-o", tmp_path / "out")


def test_run_exits_3_when_a_lowered_engine_overflows(tmp_path):
    path = save_model(model(), tmp_path / "model.onnx")
    half = kiln.build(path, tmp_path / "half.kiln", precision="fp16", data=DATA, device=DEVICE)
    whole = kiln.build(path, tmp_path / "whole.kiln", precision="fp32", device=DEVICE)
    data = save_batches([X, {"x": gaussian(4, 64, scale=1e6)}, X], tmp_path / "loud")
    assert '0001.npz: output "y" holds infinity' in refusal("run", half, "--data", data, "-o", tmp_path / "a", status=3)
    assert len(list((tmp_path / "a").iterdir())) == 3
    assert np.isinf(run(whole, X | {"temperature": floats(0)})["y"]).all()
