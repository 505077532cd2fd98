"""Converting to 16 bits: the rules, the user's controls, and the files that result."""

import contextlib
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import conformance
from kit import (
    SIXTEEN_BIT,
    element_types,
    floats,
    gaussian,
    ints,
    kiln,
    kiln_json,
    make_model,
    referee,
    rel,
    run,
    save_batches,
    save_model,
)

W = gaussian(64, 64, scale=0.125)
X = gaussian(8, 64)


@pytest.fixture
def autocast(tmp_path):
    """Gives the report and the checked file. With no batch there is no --data."""

    def call(model, batch, *options, status=0):
        call.count += 1
        data = ["--data", save_batches([batch], tmp_path / f"data{call.count}")] if batch else []
        source, output = save_model(model, tmp_path / "model.onnx"), tmp_path / f"out{call.count}.onnx"
        if status == 2:
            return kiln("autocast", source, *data, *options, "-o", output, status=2).stderr
        report = kiln_json("autocast", source, *data, *options, "-o", output, status=status)
        lowered = onnx.load(output)
        onnx.checker.check_model(lowered, full_check=True)
        assert_no_cast_is_wasted(lowered)
        return report, lowered

    call.count = 0
    return call


def assert_no_cast_is_wasted(model):
    types, casts = element_types(model), [node for node in model.graph.node if node.op_type == "Cast"]
    assert all(types[cast.input[0]] != types[cast.output[0]] for cast in casts)
    assert len({(cast.input[0], types[cast.output[0]]) for cast in casts}) == len(casts)
    widened = {cast.output[0] for cast in casts if types[cast.input[0]] in SIXTEEN_BIT}
    widened = {name for name in widened if types[name] == TensorProto.FLOAT}
    assert not [cast.name for cast in casts if cast.input[0] in widened and types[cast.output[0]] in SIXTEEN_BIT]


def narrow_nodes(model):
    types = element_types(model)
    return {node.name for node in model.graph.node if node.op_type != "Cast" and types[node.output[0]] in SIXTEEN_BIT}


def layers(middle, **constants):
    """`middle` takes h to m, between two products."""
    text = f"(float[8,64] x) => (float[8,64] y) {{ [first] h = MatMul(x, w) {middle} [last] y = MatMul(m, w) }}"
    return make_model(text, {"w": W} | constants)


# ---- Rules, which need no data ----

NORMALISATIONS = {
    "layer norm": """[a] u = ReduceMean<axes=[-1]>(h) [b] d = Sub(h, u) [c] q = Pow(d, two)
        [d] v = ReduceMean<axes=[-1]>(q) [e] e = Add(v, tiny) [f] s = Sqrt(e) [g] m = Div(d, s)""",
    "mean of squares": """[a] q = Mul(h, h) [b] v = ReduceMean<axes=[-1]>(q) [c] u = ReduceMean<axes=[-1]>(h)
        [d] t = Mul(u, u) [e] d = Sub(v, t) [f] s = Sqrt(d) [g] m = Div(h, s)""",
    "length": "[a] n = ReduceL2<axes=[-1]>(h) [b] s = Max(n, tiny) [c] m = Div(h, s)",
    "softmax": "[a] e = Exp(h) [b] s = ReduceSum(e, last) [c] m = Div(e, s)",
    "logarithm": "[a] r = Add(h, tiny) [b] p = Abs(r) [c] m = Log(p)",
}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_the_insides_of_normalisations_stay_wide(name, autocast):
    model = layers(NORMALISATIONS[name], two=floats(2), tiny=floats(1e-12), last=ints(-1))
    assert narrow_nodes(autocast(model, None)[1]) == {"first", "last"}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_coordinates_stay_wide_from_the_last_product_to_the_output(precision, autocast):
    model = make_model(
        """(float[1,4,2,600] x) => (float[1,4,2,600] y, float[1,2,600,2] flow) {
            [features] f = Conv(x, w)  [steps] s = Conv(x, v)  t = Transpose<perm=[0,2,3,1]>(s)
            p = Add(places, t)  g = Mul(p, unit)  [sampler] y = GridSample(f, g)  flow = Sub(p, places) }""",
        {
            "w": gaussian(4, 4, 1, 1),
            "v": gaussian(2, 4, 1, 1),
            "places": np.arange(-300, 300, dtype=np.float32)[:, None] * floats(1, 0),
            "unit": floats(1 / 300, 0.1),
        },
    )
    batch = {"x": gaussian(1, 4, 2, 600)}
    report, lowered = autocast(model, batch, "--precision", precision)
    assert narrow_nodes(lowered) == {"features", "steps", "sampler"}
    assert not report["widened"]


def test_angles_and_lengths_stay_wide(autocast):
    model = make_model(
        """(float[8,64] x, float[8,1] time) => (float[8,64] y, int64[8,1] frames) {
            angles = Mul(time, rates)  waves = Sin(angles)  [mix] m = Mul(x, waves)  [last] y = MatMul(m, w)
            steps = Div(time, hop)  frames = Cast<to=7>(steps) }""",
        {"w": W, "rates": np.geomspace(1, 1e-3, 64, dtype=np.float32), "hop": floats(8)},
    )
    batch = {"x": X, "time": np.arange(12000, 12008, dtype=np.float32)[:, None]}
    _, lowered = autocast(model, None, "--precision", "bf16")
    assert narrow_nodes(lowered) == {"mix", "last"}
    np.testing.assert_array_equal(run(lowered, batch)["frames"], referee(model, batch)["frames"])


@pytest.mark.parametrize(
    "masking", ["k = Cast<to=1>(off)  b = Mul(k, lowest)  s = Add(h, b)", "s = Where(off, lowest, h)"]
)
def test_a_row_that_is_all_masked_stays_finite(masking, autocast):
    model = make_model(
        f"""(float[8,64] x, bool[8,64] off) => (float[8,64] y) {{
            h = MatMul(x, w) {masking} p = Softmax(s) y = MatMul(p, w) }}""",
        {"w": W, "lowest": floats(np.finfo(np.float32).min)},
    )
    batch = {"x": X, "off": np.arange(64) >= 9 * np.arange(8)[:, None]}
    assert rel(run(autocast(model, None)[1], batch, "--route", "-fuse=off")["y"], referee(model, batch)["y"]) < 0.002


def test_a_sum_that_a_loop_carries_stays_wide(autocast):
    model = make_model(
        """(float[8,64] x) => (float[8,64] y) {
            y = Loop<body = b (int64 i, bool c, float[8,64] sum) => (bool again, float[8,64] next) {
                again = Identity(c)  step = MatMul(x, w)  next = Add(sum, step) }>(turns, go, x) }""",
        {"w": W * 1e-4, "turns": np.array(400), "go": np.array(True)},
    )
    assert (
        rel(run(autocast(model, None, "--precision", "bf16")[1], {"x": X})["y"], referee(model, {"x": X})["y"]) < 1e-3
    )


# ---- Rules that the data shows ----


@pytest.mark.parametrize(("factor", "reason"), [(8e3, "too large"), (1e-4, "too small")])
def test_values_near_the_ends_of_the_range_stay_wide(factor, reason, autocast):
    model = layers("[up] a = Mul(h, factor) [down] m = Div(a, factor)", factor=floats(factor))
    report, lowered = autocast(model, {"x": X})
    assert report["kept_in_fp32"] == {f"its values are {reason}": ["up", "down"]}
    assert narrow_nodes(lowered) == {"first", "last"}


def test_small_steps_are_not_lost(autocast):
    steps = " ".join(f"[add{i}] s{i + 1} = Add(s{i}, d)" for i in range(6))
    model = layers(f"[start] s0 = Relu(h) [small] d = MatMul(x, v) {steps} [end] m = Relu(s6)", v=W * 1e-3)
    report, _ = autocast(model, {"x": X})
    assert report["kept_in_fp32"] == {"it adds small steps to a large sum": [f"add{i}" for i in range(6)]}


def test_what_still_misses_is_widened_narrowly(autocast):
    chain = " ".join(f"[layer{i}] h{i + 1} = MatMul(h{i}, r)" for i in range(40))
    text = f"""(float[8,64] h0) => (float[8,64] y) {{ {chain}
        [up] a = Add(h40, big)  [down] b = Sub(a, big)  [last] y = MatMul(b, r) }}"""
    model = make_model(text, {"r": np.linalg.qr(W)[0], "big": floats(900)})
    report, lowered = autocast(model, {"h0": X})
    assert {"up", "down"} <= set(report["widened"])
    assert len(narrow_nodes(lowered)) >= 39


# ---- Controls ----

PLAIN = layers('["block.7/act"] r = Relu(h) ["block.8/act"] m = Tanh(r)')


@pytest.mark.parametrize(
    ("options", "wide"),
    [
        (["--nodes-to-exclude", r"block\.\d+/"], {"block.7/act", "block.8/act"}),
        (["--op-types-to-exclude", "Tanh,Relu", "--nodes-to-include", "block.7"], {"block.8/act"}),
        (["--nodes-to-exclude", "block", "--op-types-to-include", "Tanh"], {"block.7/act"}),
        (["--data-max", "2"], {"first", "block.7/act", "block.8/act"}),
        (["--init-max", "0.1", "--op-types-to-include", "Relu,Tanh"], {"first", "last"}),
        (["--max-depth-of-reduction", "63", "--nodes-to-include", "last"], {"first"}),
        (["--max-depth-of-reduction", "64"], set()),
    ],
)
def test_controls(options, wide, autocast):
    assert narrow_nodes(autocast(PLAIN, {"x": X}, *options)[1]) == {node.name for node in PLAIN.graph.node} - wide


@pytest.mark.parametrize("option", ["--nodes-to-exclude", "--nodes-to-include", "--op-types-to-exclude"])
def test_a_pin_that_matches_nothing_is_an_error(option, autocast):
    assert '"act" matches no node' in autocast(PLAIN, None, option, "act", status=2)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "int8", "fp8", "auto"])
def test_other_precisions_are_wrong_usage(precision, autocast):
    assert "fp16 or bf16" in autocast(PLAIN, None, "--precision", precision, status=2)


def test_a_pin_survives_an_upgrade_and_later_jobs(autocast, tmp_path):
    model = make_model(
        "(float[1,16,4,4] x) => (float[1,16,8,8] y) { [a] c = Conv(x, w) [b] u = Upsample(c, s) [c] y = Conv(u, w) }",
        {"w": gaussian(16, 16, 1, 1), "s": floats(1, 1, 2, 2)},
        opset=9,
    )
    _, lowered = autocast(model, None, "--op-types-to-exclude", "Upsample", "--nodes-to-exclude", "a")
    assert narrow_nodes(lowered) == {"c"}
    assert narrow_nodes(autocast(lowered, None, "--precision", "bf16")[1]) == {"c"}
    kiln("build", save_model(lowered, tmp_path / "low.onnx"), "--precision", "fp16", "-o", tmp_path / "e.kiln")
    kernels = kiln_json("inspect", tmp_path / "e.kiln")["kernels"]
    assert [kernel["precision"] for kernel in kernels if kernel["kind"] == "matmul"] == ["fp32", "fp16"]


def test_settings_come_from_a_file_unless_they_are_given(autocast, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"precision": "bf16", "keep_io_types": False, "op_types_to_exclude": ["Tanh"]}))
    for options, wanted in ([], TensorProto.BFLOAT16), (["--precision", "fp16"], TensorProto.FLOAT16):
        _, lowered = autocast(PLAIN, {"x": X}, *options, "--config", config)
        assert {element_types(lowered)[port] for port in "xy"} == {wanted}
        assert "block.8/act" not in narrow_nodes(lowered)
    config.write_text('{"data_maximum": 3}')
    assert "data-maximum" in autocast(PLAIN, None, "--config", config, status=2)


def test_large_constants_can_keep_their_type(autocast):
    _, lowered = autocast(PLAIN, None, "--init-conversion-max-bytes", "4K", "--opset", "21")
    assert [tensor.data_type for tensor in lowered.graph.initializer] == [TensorProto.FLOAT]
    assert lowered.opset_import[0].version == 21


# ---- Files ----


@pytest.mark.parametrize(
    "middle",
    [
        *NORMALISATIONS.values(),
        "a = Cast<to=1>(h)  b = Cast<to=1>(a)  m = Relu(b)",
        "i = Cast<to=7>(h)  f = Cast<to=1>(i)  m = Add(h, f)",
        "a = Add(h, big)  m = Sub(a, big)",
    ],
)
def test_converting_twice_changes_nothing(middle, autocast):
    model = layers(middle, two=floats(2), tiny=floats(1e-12), last=ints(-1), big=floats(900))
    _, once = autocast(model, {"x": X}, "--max-error", "rel=0.04")
    assert narrow_nodes(once)
    assert autocast(once, {"x": X}, "--max-error", "rel=0.04")[1] == once


def at_oldest_opset(model):
    """Node tests have their operator's newest, where it takes the most types."""
    for opset in range(11, model.opset_import[0].version + 1):
        model.opset_import[0].version = opset
        with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            onnx.checker.check_model(model, full_check=True)
            return model
    return None


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_operator_converts_to_a_valid_file(precision, tmp_path):
    cases = {}
    for case in conformance.collect():
        ports = case.model.graph.input
        has_floats = any(port.type.tensor_type.elem_type == TensorProto.FLOAT for port in ports)
        if len(case.model.graph.node) == 1 and case.is_plain and has_floats and not case.may_be_refused:
            cases.setdefault(case.model.graph.node[0].op_type, case)
    faults = {}
    for operator, case in cases.items():
        if model := at_oldest_opset(case.model):
            np.savez(tmp_path / "data.npz", **case.data[0][0])
            options = ["--precision", precision, "--op-types-to-include", operator, "--max-error", "none"]
            files = [save_model(model, tmp_path / "m.onnx"), "--data", tmp_path / "data.npz", "-o", tmp_path / "o.onnx"]
            done = kiln("autocast", *files, *options, "--device", "cpu", status=None)
            try:
                assert not done.returncode or "NaN" in done.stderr, done.stderr
                onnx.checker.check_model(tmp_path / "o.onnx", full_check=True)
            except Exception as fault:
                faults[operator] = str(fault)[-150:]
    assert len(cases) > 140
    assert not faults, "\n".join(f"{operator}: {fault}" for operator, fault in faults.items())
