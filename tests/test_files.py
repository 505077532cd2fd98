"""Models, engines and data as files: good ones of every form, and bad ones."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import random_graphs
from kit import (
    DEVICE,
    KILN,
    ROOT,
    assert_close,
    assert_matches_referee,
    gaussian,
    kiln,
    kiln_json,
    make_model,
    referee,
    run,
    save_model,
)


def layer():
    return make_model(
        "(float[N,200] x) => (float[N,100] y) { p = MatMul(x, w)  y = Relu(p) }", {"w": gaussian(200, 100)}
    )


def refusal(*arguments):
    """The one message of a command that fails."""
    [message] = kiln(*arguments, "--quiet", status=1).stderr.splitlines()
    return message


# ---- ONNX ----


def test_external_data_is_found_from_the_models_folder(tmp_path):
    (tmp_path / "a folder").mkdir()
    onnx.save(layer(), path := tmp_path / "a folder" / "model.onnx", save_as_external_data=True, location="weights")
    assert_close(run(path, {"x": gaussian(2, 200)}), referee(layer(), {"x": gaussian(2, 200)}))
    os.truncate(path.with_name("weights"), 100)
    assert "cut short" in refusal("inspect", path)
    path.with_name("weights").unlink()
    assert all(word in refusal("inspect", path) for word in ("model.onnx", '"w"', "beside the model"))


@pytest.mark.parametrize("padding", range(4))
def test_weights_may_lie_at_any_alignment(padding):
    model = make_model("(float[200,100] x) => (float[200,100] y) { y = Add(x, w) }", {"w": gaussian(200, 100, seed=1)})
    model.producer_name = "x" * padding
    assert_matches_referee(model, {"x": gaussian(200, 100)})


def test_functions_sparse_weights_and_nodes_out_of_order():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17, "mine" : 1]>
        test (float[2,3] x) => (float[2,3] y) { y = mine.Twice<slope=0.5>(a)  a = Add(x, s) }
        <domain: "mine", opset_import: ["" : 17, "mine" : 1]> Twice<slope> (p) => (r)
               { q = mine.Leak<by: float = @slope>(p)  r = mine.Leak(q) }
        <domain: "mine", opset_import: ["" : 17]> Leak<by: float = 0.1> (p) => (q)
               { q = LeakyRelu<alpha: float = @by>(p) }"""
    )
    values, indices = numpy_helper.from_array(np.float32([7]), "s"), numpy_helper.from_array(np.int64([4]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    np.testing.assert_allclose(run(model, {"x": -np.ones((2, 3), np.float32)})["y"], [[-0.05] * 3, [-0.05, 6, -0.05]])


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'u = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(x)  y = Slice<starts=[1], ends=[-1], axes=[2]>(u)'),
        (9, "p = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)  c = Clip<max=1.0>(p)  y, i = TopK<k=2>(c)"),
        (
            11,
            "s = Softmax(x)  a, b = Split<axis=1, split=[1,3]>(s)  u = Unsqueeze<axes=[0]>(b)  "
            "y = ReduceSum<axes=[0], keepdims=0>(u)",
        ),
        (17, "a, b = Split<axis=1>(x)  y = ReduceL2<axes=[2]>(b)"),
    ],
)
def test_old_opsets(opset, body):
    assert_matches_referee(
        make_model(f"(float[2,4,3,6] x) => (float[?,?,?,?] y) {{ {body} }}", opset=opset), {"x": gaussian(2, 4, 3, 6)}
    )


def test_fields_that_kiln_ignores_survive(tmp_path):
    model = layer()
    model.doc_string, model.graph.node[1].doc_string = "about the model", "about the node"
    model.metadata_props.add(key="labels", value="cat, dog")
    kiln("quantize", save_model(model, tmp_path / "in.onnx"), "--precision", "fp8", "-o", tmp_path / "out.onnx")
    written = onnx.load(tmp_path / "out.onnx")
    assert (written.doc_string, written.graph.node[-1].doc_string) == ("about the model", "about the node")
    assert written.metadata_props == model.metadata_props


def test_large_weights_are_mapped_and_not_copied(tmp_path):
    side, count = 4096, 6
    model = make_model(
        f"(float[1,{side}] v0) => (float[1,{side}] v{count}) {{ "
        + " ".join(f"v{i + 1} = MatMul(v{i}, w{i})" for i in range(count))
        + " }"
    )
    for i in range(count):
        (2 * np.eye(side, dtype=np.float32)).tofile(tmp_path / f"w{i}")
        weight = model.graph.initializer.add(
            name=f"w{i}", dims=[side, side], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
        )
        weight.external_data.add(key="location", value=f"w{i}")
    np.save(tmp_path / "x.npy", gaussian(1, side))
    for command in (
        ["build", save_model(model, tmp_path / "big.onnx"), "-o", "big.kiln"],
        ["run", "big.kiln", "-o", "out"],
    ):
        done = subprocess.run(
            ["/usr/bin/time", "-f", "%M", KILN, *command, "--data", "x.npy", "--device", "cpu"],
            cwd=tmp_path,
            capture_output=True,
            check=True,
        )
        assert int(done.stderr.split()[-1]) * 1024 < 1.5 * count * side * side * 4
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "x.npz")[f"v{count}"], gaussian(1, side) * 2**count)


def test_all_unsupported_operators_are_listed_at_once(tmp_path):
    model = make_model(
        "(float[2] x) => (float[2] y) { a = RandomNormalLike(x)  b = other.Mystery(a)  y = Bernoulli(b) }"
    )
    message = refusal("build", save_model(model, tmp_path / "odd.onnx"), "-o", tmp_path / "odd.kiln")
    assert all(word in message for word in ("odd.onnx", 'RandomNormalLike (node "a")', "other.Mystery", "Bernoulli"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = MatMul(x, x)", 'node "y" (MatMul): matrices of shapes [2, 3] and [2, 3]'),
        ("y = Add(x, missing)", 'nothing defines "missing"'),
        ("a = Relu(y)  y = Add(x, a)", "depends on itself"),
        ("y = Softmax<axis=5>(x)", "axis 5 does not fit rank 2"),
        ("y = Add(x)", "input 1 is missing"),
        ("s = Constant<value_ints=[4294967296,4294967296,3]>()  y = Expand(x, s)", "too large"),
    ],
)
def test_a_bad_model_names_its_fault(body, words, tmp_path):
    message = refusal(
        "bench", save_model(make_model(f"(float[2,3] x) => (float[?,?] y) {{ {body} }}"), tmp_path / "bad.onnx")
    )
    assert "bad.onnx" in message
    assert words in message


def test_nesting_has_a_limit(tmp_path):
    def sized(tag, contents):
        size, length = len(contents), b""
        while size >= 128:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([tag << 3 | 2]) + length + bytes([size]) + contents

    graph = b""
    for _ in range(5000):
        graph = sized(1, sized(5, sized(6, graph)))
    (tmp_path / "deep.onnx").write_bytes(sized(7, graph))
    assert "nested" in refusal("inspect", tmp_path / "deep.onnx")


def test_damaged_models_are_read_or_refused(tmp_path):
    random = np.random.default_rng(0)
    for seed in range(300):
        damaged = bytearray(random_graphs.make([seed % 30])[0].SerializeToString())
        damaged[random.integers(min(len(damaged), 1500))] = random.integers(256)
        (tmp_path / "damaged.onnx").write_bytes(damaged[: len(damaged) - (seed % 10 == 0)])
        assert kiln("inspect", tmp_path / "damaged.onnx", "--device", "cpu", status=None).returncode in (0, 1), seed


# ---- Engines ----


@pytest.fixture
def engine(tmp_path):
    kiln("build", save_model(layer(), tmp_path / "layer.onnx"), "--precision", "fp16", "-o", tmp_path / "layer.kiln")
    return tmp_path / "layer.kiln"


def test_the_same_choices_give_the_same_bytes(engine, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    kiln(
        "build",
        save_model(layer(), tmp_path / "elsewhere" / "copy.onnx"),
        "--precision",
        "fp16",
        "-o",
        tmp_path / "again.kiln",
    )
    assert (tmp_path / "again.kiln").read_bytes() == engine.read_bytes()


def test_every_byte_of_an_engine_is_checked(engine):
    whole = engine.read_bytes()
    for at in [*range(0, 1500, 23), len(whole) // 2, len(whole) - 1]:
        engine.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert "damaged" in refusal("inspect", engine)
    for damaged in (whole[:-1], whole[:20], whole + b"\0"):
        engine.write_bytes(damaged)
        assert "damaged" in refusal("inspect", engine)


def test_an_engine_of_format_1_still_runs():
    """The fixture is `layer` in FP8 for sm_90a. It must never be rebuilt."""
    fixture, batch = ROOT / "tests" / "fixtures" / "format-1.kiln", {"x": gaussian(3, 200)}
    assert_close(run(fixture, batch), referee(layer(), batch), 0.06)
    report = kiln_json("inspect", fixture)
    assert (report["target"], report["precision"], report["shapes"]["max"], report["check"]["passed"]) == (
        "sm_90a",
        "fp8",
        {"x": [8, 200]},
        True,
    )


# ---- Data ----


@pytest.fixture
def echo(tmp_path):
    """What reaches a model of the given input shape."""

    def run_on(data, shape, *options):
        model = save_model(
            make_model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}"), tmp_path / "echo.onnx"
        )
        [file] = kiln_json("run", model, "--data", data, "-o", tmp_path / "out", *options)["files"]
        return np.load(file)["y"]

    return run_on


@pytest.mark.parametrize(
    "change", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype(float), lambda x: x[0]]
)
def test_arrays_as_people_save_them(change, echo, tmp_path):
    np.save(tmp_path / "x.npy", change(gaussian(1, 3, 4)))
    np.savez_compressed(tmp_path / "x.npz", x=change(gaussian(1, 3, 4)))
    for file in ("x.npy", "x.npz"):
        np.testing.assert_array_equal(echo(tmp_path / file, "N,3,4"), gaussian(1, 3, 4))


@pytest.mark.parametrize("name", ["photo.png", "photo.JPG"])
def test_photos_are_resized_as_in_pillow(name, echo, tmp_path):
    Image.fromarray(np.uint8(127 + 100 * np.sin(gaussian(50, 70, 3).cumsum(1) / 3))).save(tmp_path / name)
    expected = np.asarray(Image.open(tmp_path / name).resize((24, 64), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    actual = echo(tmp_path / name, "1,3,64,24", "--mean", "0.5,0.25,0", "--std", "0.5")
    np.testing.assert_allclose(
        actual[0], (expected / 255 - np.array([0.5, 0.25, 0])[:, None, None]) / 0.5, atol=2.01 / 255
    )


def test_bad_data_is_named_and_nothing_is_written(tmp_path):
    model, data = save_model(layer(), tmp_path / "layer.onnx"), tmp_path / "data"
    data.mkdir()
    np.savez(data / "a.npz", x=gaussian(1, 200))
    for arrays, words in (({"z": gaussian(1, 200)}, 'no array for the input "x"'), ({"x": gaussian(1, 7)}, "[N, 200]")):
        np.savez(data / "b.npz", **arrays)
        message = refusal("run", model, "--data", data, "-o", tmp_path / "out", "--device", DEVICE)
        assert "b.npz" in message
        assert words in message
        assert not list((tmp_path / "out").iterdir())
    assert "overwrite" in refusal("run", model, "--data", data / "a.npz", "-o", data)


# ---- Photos for several inputs, and frames ----


def save_photo(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def test_folders_for_several_inputs_are_matched_by_name(tmp_path):
    text = """(float[1,3,6,8] left, float[1,6,8,3] right) => (float[1,3,6,8] y) {
        t = Transpose<perm=[0,3,1,2]>(right) y = Sub(left, t) }"""
    model, photos = save_model(make_model(text), tmp_path / "model.onnx"), tmp_path / "photos"
    left = {name: save_photo(photos / "left" / f"{name}.png", ord(name)) for name in "ab"}
    right = {name: save_photo(photos / "right" / f"{name}.PNG", 2 * ord(name)) for name in "ab"}
    for data in photos, f"right:{photos / 'right'},left:{photos / 'left'}":
        kiln("run", model, "--data", data, "--scale", 1, "-o", tmp_path / "out")
        for name in "ab":
            wanted = (left[name].astype(np.float32) - right[name]).transpose(2, 0, 1)[None]
            np.testing.assert_array_equal(np.load(tmp_path / "out" / f"{name}.npz")["y"], wanted)
    save_photo(photos / "right" / "c.png", 0)
    assert (
        "c.png has no file of the same name"
        in kiln("run", model, "--data", photos, "-o", tmp_path / "x", status=1).stderr
    )


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_an_engine_can_take_frames(precision, tmp_path):
    source = make_model(
        "(float[N,3,6,8] x) => (float[N,4,6,8] y) { y = Conv<pads=[1,1,1,1]>(x, w) }", {"w": gaussian(4, 3, 3, 3)}
    )
    model, engine = save_model(source, tmp_path / "model.onnx"), tmp_path / "engine.kiln"
    pixels = save_photo(tmp_path / "photos" / "a.png", 0)[None]
    options = ["--data", tmp_path / "photos", "--mean", "0.4,0.5,0.6", "--std", "0.2,0.3,0.4", "--bgr", "--frames"]
    kiln("build", model, *options, "--precision", precision, "--shapes", "1x3x6x8", "-o", engine)
    assert kiln_json("inspect", engine)["inputs"] == [{"name": "x", "type": "uint8", "shape": ["N", 6, 8, 3]}]
    normalised = ((pixels[..., ::-1] / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).transpose(0, 3, 1, 2)
    wanted = referee(source, {"x": normalised.astype(np.float32)})
    assert_close(run(engine, {"x": pixels}), wanted, 0.03 if precision == "int8" else 1e-5)
    kiln("compare", engine, model, *options, "--shapes", "1x3x6x8")
    kiln("run", engine, "--data", tmp_path / "photos", "-o", tmp_path / "out")
    assert_close(dict(np.load(tmp_path / "out" / "a.npz")), wanted, 0.03)
