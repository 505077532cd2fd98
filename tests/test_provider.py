"""The execution provider, under ONNX Runtime. It runs on the GPU if the machine has one."""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import kiln
from kit import DEVICE, KILN, PROVIDER, assert_close, gaussian, ints, layer, make_model, referee, rel, save_batches

pytestmark = pytest.mark.skipif(not PROVIDER.exists(), reason="the build had no ONNX Runtime headers")
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def open_session(model, options=None, *, alone=False, **settings):
    options = kiln.session_options(options, threads=1, **settings)
    options.intra_op_num_threads = 1
    if alone:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert session.get_providers()[0] == "kiln"
    return session


def outputs(session, inputs):
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def engines(folder):
    """What `inspect` tells of each engine in a cache, by the names of its inputs."""
    reports = [kiln.inspect(path, device="cpu") for path in Path(folder).glob("*.kiln")]
    return {" ".join(sorted(port["name"] for port in report["inputs"])): report for report in reports}


def with_classical_operators(model):
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def sandwich():
    """Two parts, around a node that kiln lacks. The second's input is far larger than the model's."""
    text = """(float[N,64] x) => (float[N,64] y) {
        p = MatMul(x, u)  a = Relu(p)
        b = ai.onnx.ml.Scaler<offset=[0.0], scale=[50.0]>(a)
        q = MatMul(b, v)  y = Add(q, a) }"""
    weights = {"u": gaussian(64, 64, scale=0.2), "v": gaussian(64, 64, scale=0.2, seed=1)}
    return with_classical_operators(make_model(text, weights))


def batches(count, width=64):
    return [{"x": gaussian(16, width, seed=seed)} for seed in range(count)]


# ---- What it takes ----


def test_two_lines_move_a_model_to_kiln():
    [device, *_] = kiln.servers.provider_devices()
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([device], {})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(layer().SerializeToString(), options)
    for rows in (3, 1, 0, 17):
        inputs = {"x": gaussian(rows, 200)}
        assert_close(outputs(session, inputs), referee(layer(), inputs))


def test_attributes_of_every_kind_and_nested_graphs_reach_kiln():
    text = """(float[N,2,6,6] x, bool flag, int64 turns, float[6] spare) => (float[N,2,H,W] y, int64[4] size) {
        size = Shape(x)
        ones = ConstantOfShape<value=float[1] {1.5}>(size)
        a = LeakyRelu<alpha=0.25>(x)
        b = Add(a, ones)
        c = If(flag) <then_branch = t() => (float[N,2,6,6] r) { r = Mul(b, spare) },
                      else_branch = e() => (float[N,2,6,6] s) { s = MatMul(b, w) }>
        d = Loop(turns, , c) <body = l(int64 i, bool more, float[N,2,6,6] v) => (bool still, float[N,2,6,6] z) {
                still = Identity(more)  z = Sub(v, x) }>
        e = Pad<mode="reflect">(d, pads)
        y = MaxPool<kernel_shape=[2,2], strides=[2,1]>(e) }"""
    model = make_model(text, {"w": gaussian(6, 6), "pads": ints(0, 0, 1, 1, 0, 0, 1, 1)})
    session = open_session(model, alone=int(onnxruntime.__version__.split(".")[1]) >= 30)
    for flag, turns in ((True, 2), (False, 3)):
        inputs = {"x": gaussian(2, 2, 6, 6), "flag": np.array(flag), "turns": np.array(turns), "spare": gaussian(6)}
        assert_close(outputs(session, inputs), referee(model, inputs))


def test_lists_of_strings_and_floats_reach_kiln():
    text = """(float[5,1,4] x) => (float[5,2,1,3] y) {
        y = RNN<hidden_size=3, direction="bidirectional", activations=["Relu", "Tanh"]>(x, w, r) }"""
    model, inputs = make_model(text, {"w": gaussian(2, 3, 4), "r": gaussian(2, 3, 3)}), {"x": gaussian(5, 1, 4)}
    assert_close(outputs(open_session(model, alone=True), inputs), referee(model, inputs))


def test_strings_and_classical_operators_are_left_to_onnx_runtime(tmp_path):
    text = """(string[N] words, float[N,64] x) => (float[N,64] y, string[N] names) {
        ids = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[3, 5], default_int64=0>(words)
        rows = Gather(table, ids)  y = Mul(rows, x)  best = ArgMax<axis=1, keepdims=0>(y)
        names = Cast<to=8>(best) }"""
    model = with_classical_operators(make_model(text, {"table": gaussian(8, 64)}))
    inputs = {"words": np.array(["b", "c", "a"], object), "x": gaussian(3, 64)}
    got, expected = outputs(open_session(model, engine_cache=tmp_path), inputs), referee(model, inputs)
    assert list(got.pop("names")) == list(expected.pop("names"))
    assert_close(got, expected)
    assert list(engines(tmp_path)) == ["ids x"]


def test_a_form_that_kiln_refuses_is_left_too(tmp_path):
    """Its result has more axes than kiln takes."""
    text = "(float[2,8] x) => (float[1,1,1,1,1,1,1,1,1,2,8] y) { a = Relu(x)  y = Unsqueeze(a, axes) }"
    model, inputs = make_model(text, {"axes": np.arange(9)}), {"x": gaussian(2, 8)}
    assert_close(outputs(open_session(model, engine_cache=tmp_path), inputs), referee(model, inputs))
    assert engines(tmp_path)["x"]["operators"] == {"Relu": 1}


def test_a_quantized_weight_stays_with_the_part_that_reads_it(tmp_path):
    text = """(float[N,64] x) => (float[N,64] y) {
        w = DequantizeLinear(codes, step)  a = Relu(x)  b = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(a)
        y = MatMul(b, w) }"""
    weights = {"codes": np.int8(gaussian(64, 64) * 20), "step": np.float32(0.01)}
    model, [inputs] = with_classical_operators(make_model(text, weights)), batches(1)
    assert_close(outputs(open_session(model, engine_cache=tmp_path), inputs), referee(model, inputs))
    assert set(engines(tmp_path)) == {"x", "b"}


def test_an_initializer_that_is_also_an_input_can_be_replaced():
    model = make_model("(float[N,4] x, float[4] b) => (float[N,4] y) { y = Add(x, b) }", {"b": gaussian(4)})
    session = open_session(model, alone=True)
    for inputs in ({"x": gaussian(2, 4)}, {"x": gaussian(2, 4), "b": gaussian(4, seed=1)}):
        assert_close(outputs(session, inputs), referee(model, inputs))


def test_a_stale_inner_shape_does_not_bind_a_part():
    model = sandwich()
    model.graph.value_info.append(helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [1, 64]))
    options = onnxruntime.SessionOptions()
    options.enable_mem_reuse = False
    [inputs] = batches(1)
    assert_close(outputs(open_session(model, options), inputs), referee(sandwich(), inputs))


# ---- Lowering ----


@pytest.mark.parametrize(("precision", "least", "most"), [("fp16", 1e-5, 2e-3), ("int8", 2e-3, 0.1)])
def test_each_part_is_lowered_and_checked_on_the_whole_models_data(precision, least, most, tmp_path):
    data, others = save_batches(batches(4), tmp_path / "data"), save_batches(batches(6)[4:], tmp_path / "others")
    session = open_session(sandwich(), precision=precision, data=data, validate=others, engine_cache=tmp_path)
    built = engines(tmp_path)  # before any run
    assert set(built) == {"x", "a b"}
    assert all(report["check"]["passed"] for report in built.values())
    inputs = {"x": gaussian(5, 64, seed=9)}
    assert least < rel(outputs(session, inputs)["y"], referee(sandwich(), inputs)["y"]) < most


@pytest.mark.parametrize("limit", ["rel=1e-9", "cos=1,y:rel=1e-9"])
def test_a_missed_check_fails_the_session(limit, tmp_path):
    data = save_batches(batches(2), tmp_path / "data")
    pinned = {"precision": "fp16", "op_types_to_include": "MatMul"}
    with pytest.raises(Fail, match="accuracy check was missed"):
        open_session(sandwich(), **pinned, data=data, max_error=limit)


def test_without_data_the_first_run_judges():
    session = open_session(layer(), precision="fp16", op_types_to_include="MatMul", max_error="rel=1e-9")
    with pytest.raises(Fail, match="accuracy check was missed"):
        session.run(None, {"x": gaussian(2, 200)})


def test_ranges_for_the_models_inputs_reach_every_part(tmp_path):
    ranges = {"min_shapes": {"x": [1, 64]}, "opt_shapes": {"x": [4, 64]}, "max_shapes": "x:9x64"}
    open_session(sandwich(), **ranges, engine_cache=tmp_path).run(None, {"x": gaussian(2, 64)})
    built = engines(tmp_path)
    for point, rows in (("min", 1), ("opt", 4), ("max", 9)):
        assert built["x"]["shapes"][point] == {"x": [rows, 64]}
        assert built["a b"]["shapes"][point] == {"a": [rows, 64], "b": [rows, 64]}


def test_engines_are_kept_by_what_they_were_built_from(tmp_path):
    cache, data = tmp_path / "new" / "cache", save_batches(batches(2, 200), tmp_path / "data")

    def files_after(model, **settings):
        session = open_session(model, **{"precision": "fp16", "data": data} | settings, engine_cache=cache)
        [inputs] = batches(1, 200)
        assert_close(outputs(session, inputs), referee(model, inputs), 2e-2)
        return {path: path.stat().st_ino for path in cache.glob("*.kiln")}

    [path] = first = files_after(layer())
    assert files_after(layer()) == first
    path.write_bytes(path.read_bytes()[:-100])
    assert list(files_after(layer())) == [path]
    retrained = layer()
    retrained.graph.initializer[0].raw_data = gaussian(200, 100, seed=1).tobytes()
    assert len(files_after(retrained)) == 2
    assert len(files_after(layer(), precision="bf16")) == 3
    np.savez(data / "0001.npz", x=gaussian(16, 200, seed=7))
    assert len(files_after(layer())) == 4


# ---- Faults ----


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precison": "fp16"}, 'no option "precison"'),
        ({"precision": "fp17"}, "fp17"),
        ({"precision": "int8"}, "needs the option data"),
        ({"data": "/no/such/folder"}, "/no/such/folder"),
        ({"convert_io": True}, "does not take the option convert-io"),
        ({"user_compute_stream": "mine"}, "as a number"),
        ({"shapes": "z:1x64"}, 'given for "z"'),
        ({"score": "true"}, "judge a whole model"),
        ({"device": "cuda:9"}, "not cuda:9"),
    ],
)
def test_a_wrong_option_fails_the_session_instead_of_moving_it_to_the_cpu(settings, message):
    with pytest.raises((Fail, InvalidArgument), match=message):
        open_session(sandwich(), **settings)


def test_a_bad_run_fails_alone_even_if_it_is_the_first():
    model = make_model("(float[N] x, float[M] z) => (float[N] y) { y = Add(x, z) }")
    session, good = open_session(model, alone=True), {"x": gaussian(3), "z": gaussian(3, seed=1)}
    for _ in range(2):
        with pytest.raises((Fail, InvalidArgument), match="kiln: "):
            session.run(None, {"x": gaussian(3), "z": gaussian(2)})
        assert_close(outputs(session, good), referee(model, good))


def test_an_index_out_of_range_fails_its_own_run():
    model = make_model("(int64[N] x) => (float[N,4] y) { y = Gather(table, x) }", {"table": gaussian(3, 4)})
    session = open_session(model, alone=True)
    for _ in range(2):
        with pytest.raises(InvalidArgument, match="the index 3 is outside"):
            session.run(None, {"x": ints(0, 3)})
        assert_close(outputs(session, {"x": ints(2, 1)}), referee(model, {"x": ints(2, 1)}))


def test_threads_share_a_session_from_its_first_run():
    session, inputs = open_session(sandwich()), [{"x": gaussian(1 + seed % 3, 64, seed=seed)} for seed in range(48)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda batch: outputs(session, batch), inputs))
    for batch, result in zip(inputs, results, strict=True):
        assert_close(result, referee(sandwich(), batch))


def test_temporary_files_go_once_the_parts_are_built(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    used, unused = open_session(sandwich()), open_session(sandwich())
    assert len(list(tmp_path.glob("kiln-*"))) == 2
    used.run(None, batches(1)[0])
    del unused
    gc.collect()
    assert not list(tmp_path.glob("kiln-*"))


# ---- GPU memory ----

ON_A_FAKE_GPU = """
import json, sys, numpy, onnxruntime, kiln
options = kiln.session_options(gpu=1, effort=0, max_error="none")
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession(sys.argv[1], options)
[y] = session.run(None, {"x": numpy.float32([[1, 2, 3]])})
print(json.dumps([len(kiln.servers.provider_devices()), y.tolist()]))
"""


def test_tensors_travel_to_the_gpu_and_back_between_parts(tmp_path):
    """The fake driver copies, but runs no kernels."""
    text = """(float[1,3] x) => (float[1,3] y) {
        a = Identity(x)  b = ai.onnx.ml.Scaler<offset=[0.0], scale=[2.0]>(a)  y = Identity(b) }"""
    onnx.save(with_classical_operators(make_model(text)), tmp_path / "model.onnx")
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(Path(KILN).with_name("fake_cuda")),
        "FAKE_CUDA_CHECKS_SOURCES": "1",
    }
    printed = subprocess.check_output([sys.executable, "-c", ON_A_FAKE_GPU, tmp_path / "model.onnx"], env=environment)
    assert json.loads(printed) == [2, [[2, 4, 6]]]


@on_gpu
def test_the_callers_buffers_and_stream_are_used_with_no_copy_and_no_wait():
    import torch

    stream, x, y = torch.cuda.Stream(), torch.zeros(8, 200, device="cuda"), torch.zeros(8, 100, device="cuda")
    session = open_session(layer(), alone=True, user_compute_stream=stream.cuda_stream)
    binding, queued = session.io_binding(), onnxruntime.RunOptions()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
    values = torch.from_numpy(gaussian(8, 200)).cuda()
    torch.cuda.synchronize()
    for _ in range(3):
        session.run_with_iobinding(binding)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        x.copy_(values)
        session.run_with_iobinding(binding, queued)
        assert not stream.query()
        assert_close({"y": y.cpu().numpy()}, referee(layer(), {"x": gaussian(8, 200)}))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        session.run_with_iobinding(binding)
    work = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert work
    assert not [name for name in work if "memcpy" in name.lower()]
