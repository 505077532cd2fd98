"""What a file may ask for, and where it may reach."""

import numpy as np
import onnx
import pytest
from PIL import Image

import random_graphs
from kit import (
    SMALL,
    assert_close,
    floats,
    gaussian,
    ints,
    kiln,
    layer,
    make_model,
    referee,
    refusal,
    run,
    save_batches,
    save_model,
)

LOOP = """(float[1] x, int64 n) => (float[1] y) { y = Loop(n, , x) <body = turn (int64 i, bool c, float[1] a) =>
    (bool d, float[1] b) { d = Identity(c)  b = Add(a, x) }> }"""
NESTED = """(bool c, float[1] x) => (float[1] y) { y = If(c) <
    then_branch = a () => (float[1] p) { p = If(c) <then_branch = b () => (float[1] q) { q = Neg(x) },
                                                    else_branch = d () => (float[1] r) { r = Abs(x) }> },
    else_branch = e () => (float[1] s) { s = Relu(x) }> }"""
FILL = "(int64[1] n) => (float[M] y) { y = ConstantOfShape(n) }"


@pytest.mark.parametrize(
    ("text", "inputs", "option", "tight"),
    [
        (LOOP, {"x": floats(1), "n": np.int64(1000)}, "--max-turns", 999),
        (NESTED, {"c": np.True_, "x": floats(1)}, "--max-nesting", 1),
        (NESTED, {"c": np.True_, "x": floats(1)}, "--max-nodes", 3),
        (FILL, {"n": ints(1000)}, "--max-tensor-bytes", "1K"),
        (FILL, {"n": ints(1000)}, "--max-unpacked-bytes", 4),
    ],
)
def test_a_limit_names_the_option_that_raises_it(text, inputs, option, tight, tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **inputs)
    command = [
        "run",
        save_model(make_model(text), tmp_path / "m.onnx"),
        "--data",
        tmp_path / "data.npz",
        "-o",
        tmp_path / "o",
    ]
    kiln(*command)
    assert option in refusal(*command, option, tight)


def test_the_default_limits_refuse_what_no_machine_has(tmp_path):
    np.save(tmp_path / "n.npy", ints(1 << 45))
    model = save_model(make_model(FILL), tmp_path / "fill.onnx")
    assert "--max-tensor-bytes" in refusal("run", model, "--data", tmp_path / "n.npy", "-o", tmp_path / "out")
    Image.new("1", (4000, 4000)).save(tmp_path / "large.png")
    photo = save_model(make_model("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Neg(x) }"), tmp_path / "photo.onnx")
    assert "--max-unpacked-bytes" in refusal(
        "bench", photo, "--scale", 1, "--data", tmp_path / "large.png", "--max-unpacked-bytes", "1M"
    )


TWELVE = (2, 1, 2, 3, 1, 2, 2, 1, 2, 2, 3, 2)


def shapeless(body, weights):
    model = make_model(f"(float[{np.prod(TWELVE)}] x) => (float[] y) {{ {body} }}", weights, opset=20)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("place", ["input", "weight", "result"])
def test_the_rank_is_limited_wherever_it_shows(place, tmp_path):
    model = {
        "input": make_model(f"(float{list(TWELVE)} x) => (float{list(TWELVE)} y) {{ y = Neg(x) }}"),
        "weight": shapeless("s = ReduceSum(x)  y = Add(s, w)", {"w": gaussian(*TWELVE)}),
        "result": shapeless("y = Reshape(x, s)", {"s": ints(*TWELVE)}),
    }[place]
    command = ["bench", save_model(model, tmp_path / "m.onnx"), "--duration", 0, "--warm-up", 0]
    assert "rank 12, and --max-rank is 10" in refusal(*command)
    assert "12" in refusal(*command, "--max-rank", 13, status=2)
    kiln(*command, "--max-rank", 12)


def test_operators_are_right_at_the_highest_rank():
    calls = [
        "Tile(a, twos)",
        "Pad(a, pads)",
        'Pad<mode="reflect">(a, last_pads)',
        'Resize<mode="nearest">(a, , scales)',
        "LayerNormalization<axis=-1>(a, pair)",
        "InstanceNormalization(a, single, single)",
        'Einsum<equation="...ij,...kj->...ik">(a, a)',
        "ReduceLogSumExp(a, odd)",
        "ReduceSum(a)",
        "ArgMax<axis=3>(a)",
        "Trilu(a)",
        "NonZero(a)",
    ]
    weights = {
        "s": ints(*TWELVE),
        "twos": ints(*[2, 1, 1] * 4),
        "pads": ints(*[1, 0, 0] * 8),
        "last_pads": ints(*[0] * 23, 1),
        "scales": floats(*[1] * 10, 2, 3),
        "pair": floats(2, 3),
        "single": floats(2),
        "odd": ints(1, 3, 5, 7, 9, 11),
    }
    body = " ".join(f"y{i} = {call}" for i, call in enumerate(calls))
    model = shapeless(f"a = Reshape(x, s)  y = Neg(a)  {body}", weights)
    model.graph.output.extend(onnx.ValueInfoProto(name=f"y{i}") for i in range(len(calls)))
    inputs = {"x": gaussian(np.prod(TWELVE))}
    assert_close(run(model, inputs, "--max-rank", 12), referee(model, inputs))
    random_graphs.check(range(20), rank=12)


@pytest.mark.parametrize(
    "call", ["Conv(a, a)", "ConvTranspose(a, a)", "GridSample(a, a)", f"MaxPool<kernel_shape={[1] * 10}>(a)"]
)
def test_windows_refuse_more_than_six_axes(call, tmp_path):
    model = save_model(shapeless(f"a = Reshape(x, s)  y = {call}", {"s": ints(*TWELVE)}), tmp_path / "m.onnx")
    assert "rank" in refusal("bench", model, "--max-rank", 12).replace(str(model), "")


def test_the_workspace_can_be_bounded():
    shapes = ["--shapes", "x:64x32x64x64", "--duration", 0, "--warm-up", 0]
    assert "--max-workspace" in refusal("bench", SMALL, *shapes, "--max-workspace", "1K")
    kiln("bench", SMALL, *shapes, "--max-workspace", "1G")


def save_with_weights_at(location, path):
    model = layer()
    weights = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../weights", "ABSOLUTE", "link"])
def test_external_data_stays_in_the_models_folder(location, tmp_path):
    gaussian(200, 100).tofile(tmp_path / "weights")
    model = save_with_weights_at(location.replace("ABSOLUTE", str(tmp_path / "weights")), tmp_path / "in" / "m.onnx")
    (tmp_path / "in" / "link").symlink_to(tmp_path / "weights")
    assert "--trust-paths" in refusal("inspect", model)
    assert_close(run(model, {"x": gaussian(1, 200)}, "--trust-paths"), referee(layer(), {"x": gaussian(1, 200)}))


@pytest.mark.parametrize("model_blob", ["models--a--b/blobs/model", "blobs/aa/model"])
def test_a_hugging_face_cache_whose_blobs_are_shared(model_blob, tmp_path):
    """Large files lie in a store for the whole cache, behind a second link."""
    repository = tmp_path / "models--a--b"
    (snapshot := repository / "snapshots" / "123" / "onnx").mkdir(parents=True)
    for folder in (repository / "blobs", tmp_path / "blobs" / "bb"):
        folder.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(save_with_weights_at("model.onnx_data", tmp_path / model_blob))
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/data")
    (repository / "blobs" / "data").symlink_to("../../blobs/bb/data")
    gaussian(200, 100).tofile(tmp_path / "blobs" / "bb" / "data")
    assert_close(run(snapshot / "model.onnx", {"x": gaussian(1, 200)}), referee(layer(), {"x": gaussian(1, 200)}))
    sweep = ["--cache", tmp_path / "sweep", "--routes=-fuse=off", "--trial-time", 0, "--device", "cpu"]
    kiln("tune", snapshot / "model.onnx", *sweep, "-o", tmp_path / "engine")
    kiln("tune", "--continue", *sweep)

    (tmp_path / "blobs" / "bb" / "data").rename(tmp_path / "private")
    (tmp_path / "blobs" / "bb" / "data").symlink_to(tmp_path / "private")
    assert "--trust-paths" in refusal("inspect", snapshot / "model.onnx")


def test_a_hugging_face_cache_of_links_works(tmp_path):
    save_with_weights_at("model.onnx_data", tmp_path / "blobs" / "aa")
    gaussian(200, 100).tofile(tmp_path / "blobs" / "bb")
    (snapshot := tmp_path / "snapshots" / "123" / "onnx").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bb")
    assert_close(run(snapshot / "model.onnx", {"x": gaussian(1, 200)}), referee(layer(), {"x": gaussian(1, 200)}))


@pytest.mark.parametrize("index", [-(1 << 62), 4, 1 << 62])
@pytest.mark.parametrize("body", ["Gather(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)"])
def test_an_index_out_of_range_touches_no_other_memory(body, index, tmp_path):
    """The index replaces a default that is in range. The sanitizers watch the run up to its refusal."""
    model = make_model(f"(float[4] x, int64[1] i) => (float[] y) {{ y = {body} }}", {"u": floats(9), "i": ints(0)})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    data = save_batches([{"x": gaussian(4)}, {"x": gaussian(4), "i": ints(index)}], tmp_path / "data")
    message = refusal("run", save_model(model, tmp_path / "model.onnx"), "--data", data, "-o", tmp_path / "out")
    assert "0001.npz" in message and f"the index {index} is outside" in message
