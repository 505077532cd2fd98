"""Data and other small files, as people save them."""

import base64
import io
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

from kit import (
    DEVICE,
    SMALL,
    SMALL_DATA,
    assert_close,
    gaussian,
    kiln,
    kiln_json,
    layer,
    make_model,
    referee,
    refusal,
    run,
    save_model,
)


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


# ---- Stacks, strays and raw files ----


def rows_of(folder):
    return np.concatenate([np.load(path)["y"] for path in sorted(folder.iterdir())])


@pytest.mark.parametrize(("batch", "stacked"), [(1, (11, 5)), (4, (11, 5)), (1, (11, 1, 5)), ("N", (6, 2, 5))])
@pytest.mark.parametrize("form", ["npz", "npy"])
def test_one_array_of_all_the_samples_is_split(batch, stacked, form, tmp_path):
    text = (
        f"(float[{batch},5] x, float[{batch},5] z, float k) => (float[{batch},5] y) {{ d = Sub(x, z)  y = Mul(d, k) }}"
    )
    model, arrays = save_model(make_model(text), tmp_path / "m.onnx"), {"k": np.float32(2), "labels": np.arange(11)}
    arrays |= {"x": gaussian(*stacked), "z": gaussian(*stacked, seed=1), "paths": np.array(["a.jpg"] * 11)}
    arrays["notes"] = np.array([{"a": 1}], object)
    (data := tmp_path / "data").mkdir()
    if form == "npz":
        np.savez_compressed(data / "all.npz", **arrays)
    else:
        for name, array in arrays.items():
            np.save(data / f"{name}.npy", array)
    kiln("run", model, "--data", data, "-o", tmp_path / "out")
    np.testing.assert_array_equal(rows_of(tmp_path / "out"), 2 * (arrays["x"] - arrays["z"]).reshape(-1, 5))
    kiln("compare", model, tmp_path / "out", "--data", data)


def test_stacks_that_disagree_and_rows_that_are_no_samples_are_refused(tmp_path):
    text = "(float[4,5] x, float[4,5] z) => (float[4,5] y) { m = ReduceMean<axes=[0]>(x)  y = Sub(z, m) }"
    model = save_model(make_model(text), tmp_path / "m.onnx")
    for rows, words in (((8, 12), "stacks 12 samples"), ((6, 6), "depends on what fills"), ((3, 3), "[4, 5]")):
        np.savez(tmp_path / "all.npz", x=gaussian(rows[0], 5), z=gaussian(rows[1], 5))
        assert words in refusal("run", model, "--data", tmp_path / "all.npz", "-o", tmp_path / "out")


def test_arrays_that_are_no_input_are_left_out_aloud(tmp_path):
    model = save_model(make_model("(float[4,5] x) => (float[4,5] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    (data := tmp_path / "data").mkdir()
    for name, array in (("0", gaussian(4, 5)), ("1", gaussian(3, 5)), ("labels", np.arange(7)), ("names", ["a"])):
        np.save(data / f"{name}.npy", array)
    warning = kiln("run", model, "--data", data, "-o", tmp_path / "out").stderr
    assert all(name in warning for name in ("labels.npy", "names.npy"))
    np.testing.assert_array_equal(rows_of(tmp_path / "out"), -np.concatenate([gaussian(4, 5), gaussian(3, 5)]))


def test_a_raw_file_of_the_wrong_size_is_refused(tmp_path):
    model, engine = save_model(layer(), tmp_path / "m.onnx"), tmp_path / "m.kiln"
    kiln("build", model, "--min-shapes", "x:1x200", "--max-shapes", "x:3x200", "-o", engine)
    run_on = ["--data", f"x:{tmp_path / 'x.bin'}", "-o", tmp_path / "out"]
    gaussian(2, 200).tofile(tmp_path / "x.bin")
    kiln("run", engine, *run_on)
    assert np.load(tmp_path / "out" / "x.npz")["y"].shape == (2, 100)
    gaussian(2, 200).astype(np.float64).tofile(tmp_path / "x.bin")
    for source in ([engine], [model, "--shapes", "x:2x200"]):
        assert "raw file has 3200" in refusal("run", *source, *run_on)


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
    kiln(
        "build",
        model,
        *options,
        "--precision",
        precision,
        "--shapes",
        "1x3x6x8",
        "--max-error",
        "rel=0.03",
        "-o",
        engine,
    )
    assert kiln_json("inspect", engine)["inputs"] == [{"name": "x", "type": "uint8", "shape": ["N", 6, 8, 3]}]
    normalised = ((pixels[..., ::-1] / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).transpose(0, 3, 1, 2)
    wanted = referee(source, {"x": normalised.astype(np.float32)})
    assert_close(run(engine, {"x": pixels}), wanted, 0.03 if precision == "int8" else 1e-5)
    kiln("compare", engine, model, *options, "--shapes", "1x3x6x8")
    kiln("run", engine, "--data", tmp_path / "photos", "-o", tmp_path / "out")
    assert_close(dict(np.load(tmp_path / "out" / "a.npz")), wanted, 0.03)


# ---- Odd files ----


def test_names_with_colons_and_slashes_and_wide_integers(tmp_path):
    ports = [helper.make_tensor_value_info(name, TensorProto.INT32, ["N"]) for name in ("a/b:0", "../c:0")]
    graph = helper.make_graph([helper.make_node("Neg", ["a/b:0"], ["../c:0"])], "odd", ports[:1], ports[1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    assert run(model, {"a/b:0": np.array([1, 2])}, "--shapes", "a/b:0:2")["../c:0"].tolist() == [-1, -2]
    np.save(tmp_path / "wide.npy", np.array([1 << 40]))
    onnx.save(model, tmp_path / "odd.onnx")
    assert "wide.npy" in refusal("run", tmp_path / "odd.onnx", "--data", tmp_path / "wide.npy", "-o", tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_saved_on_windows(encoding, tmp_path):
    def saved(name, text):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        return tmp_path / name

    routes = saved("routes.txt", "-fuse=[on|off]\n-attention=fused\n")
    assert len(kiln_json("tune", SMALL, "--routes-file", routes, "--dry-run")["routes"]) == 2
    recipe = saved("recipe.json", json.dumps({"quant_cfg": {"*t_quantizer": {"num_bits": 8}}}, indent=1))
    options = ["--config", saved("config.json", '{\n"precision": "int8"\n}'), "--recipe", recipe, "--max-error", "none"]
    assert kiln_json("quantize", SMALL, *options, "-o", tmp_path / "q.onnx")["quantized_products"] == 3


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"PK\3\4" + bytes(26) + b"archive/data.pkl" + bytes(99), "torch.onnx.export"),
        (b"ftrt" + bytes(99), "TensorRT engine"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"", "empty"),
    ],
)
def test_the_wrong_kind_of_file_is_recognised(contents, words, tmp_path):
    for name in ("model.onnx", "x.npy", "x.npz"):
        (tmp_path / name).write_bytes(contents)
    assert words in refusal("inspect", tmp_path / "model.onnx")
    for data in ("x.npy", "x.npz"):
        assert words in refusal("run", SMALL, "--data", tmp_path / data, "-o", tmp_path / "out")


def test_ambiguous_data_is_refused_with_a_remedy(tmp_path):
    np.save(tmp_path / "last.npy", gaussian(1, 5, 5, 32))
    assert "moveaxis" in refusal("run", SMALL, "--data", tmp_path / "last.npy", "-o", tmp_path / "out")
    np.save(tmp_path / "nan.npy", np.load(SMALL_DATA) * np.nan)
    message = refusal("build", SMALL, "--precision", "int8", "--data", tmp_path / "nan.npy", "-o", tmp_path / "e")
    assert all(word in message for word in ("nan.npy", "NaN", '"x"'))
    assert "NaN" in kiln("run", SMALL, "--data", tmp_path / "nan.npy", "-o", tmp_path / "out").stderr


def test_polygraphys_inputs_and_outputs(tmp_path):
    def encoded(array):
        np.save(stream := io.BytesIO(), array)
        return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}

    batches = [{"x": gaussian(1, 32, 2, 2, seed=seed)} for seed in range(2)]
    (tmp_path / "in.json").write_text(json.dumps([{"x": encoded(batch["x"])} for batch in batches]))
    for order, status in ((batches, 0), (batches[::-1], 3)):
        runs = [{"runner_name": "a", "outputs": {"y": {"values": encoded(referee(SMALL, b)["y"])}}} for b in order]
        (tmp_path / "out.json").write_text(json.dumps({"lst": [["a", runs]], "polygraphy_class": "RunResults"}))
        kiln("compare", SMALL, tmp_path / "out.json", "--data", tmp_path / "in.json", status=status)
