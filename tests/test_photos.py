"""Photos: their formats, their folders, and how they are prepared."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from kit import gaussian, kiln, kiln_json, make_model, refusal, save_model

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity(shape, path="m.onnx"):
    return save_model(make_model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}"), path)


def seen(model, data, *options):
    """What reaches the model, over all batches."""
    files = kiln_json("run", model, "--data", data, "-o", "out", *options)["files"]
    return np.concatenate([np.load(file)["y"] for file in files])


def pixels(height=16, width=24, seed=0):
    return np.uint8(127 + 100 * np.sin(gaussian(height, width, 3, seed=seed).cumsum(1) / 3))


def save_photos(*names):
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(seed=seed)).save(name, lossless=True)
    return np.stack([pixels(seed=seed) for seed in range(len(names))])


# ---- Formats ----


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("L", "a.jpg", {}),
        ("CMYK", "a.JPEG", {}),
        *((mode, "a.png", {}) for mode in ("1", "L", "LA", "RGBA", "P")),
        ("RGB", "a.webp", {}),
        ("RGBA", "a.webp", {"lossless": True}),
        *((mode, "a.bmp", {}) for mode in ("1", "P", "RGB")),
        *((mode, "a.tif", {"compression": "tiff_lzw"}) for mode in ("1", "L", "P", "RGBA", "CMYK")),
        ("RGB", "a.tiff", {"compression": "jpeg"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_kind_of_photo_is_rgb(mode, name, options):
    photo = Image.fromarray(np.dstack([pixels(), pixels(seed=1)[..., 0]])).convert(mode)
    (folder := Path("crème brûlée")).mkdir()
    photo.save(folder / name, **options)
    for stray in (".DS_Store", "._a.png"):
        (folder / stray).write_text("stray")
    expected = np.asarray(Image.open(folder / name).convert("RGB"))
    np.testing.assert_allclose(seen(identity("1,16,24,3"), folder, "--scale", 1)[0], expected, atol=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_photos_are_turned_upright(suffix):
    Path("photos").mkdir()
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x112] = orientation
        photo = Image.fromarray(pixels())
        (photo.convert("P") if suffix == "tif" else photo).save(f"photos/{orientation}.{suffix}", exif=exif)
    kiln("run", identity("1,H,W,3"), "--data", "photos", "--scale", 1, "-o", "out")
    for path in Path("photos").iterdir():
        with path.open("rb") as file:
            expected = np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))
        np.testing.assert_allclose(np.load(f"out/{path.stem}.npz")["y"][0], expected, atol=1)


def test_deep_photos_give_their_stored_values():
    deep, model = np.arange(40 * 24, dtype=np.uint16).reshape(40, 24) * 67, identity("1,1,40,24")
    (gamma := PngImagePlugin.PngInfo()).add(b"gAMA", (100000).to_bytes(4, "big"))
    Image.fromarray(deep).save("deep.png", pnginfo=gamma)
    Image.fromarray(np.uint8(deep)).save("gamma.png", pnginfo=gamma)
    Image.fromarray(np.float32(deep) / 8 - 9).save("float.tif")
    for name, values in (("deep.png", deep), ("gamma.png", np.uint8(deep)), ("float.tif", deep / 8 - 9)):
        np.testing.assert_array_equal(seen(model, name, "--scale", 1)[0, 0], values)
    np.testing.assert_allclose(seen(model, "deep.png", "--mean", 0)[0, 0], deep / 65535, rtol=1e-6)
    assert "--scale" in refusal("run", model, "--data", "float.tif", "--mean", 0, "-o", "out")

    colour = np.stack([deep, deep // 2, deep // 3])
    tifffile.imwrite("tiles.tif", colour, photometric="rgb", planarconfig="separate", tile=(16, 16), byteorder=">")
    tifffile.imwrite("strips.tif", colour.transpose(1, 2, 0), photometric="rgb", rowsperstrip=7)
    for name in ("tiles.tif", "strips.tif"):
        np.testing.assert_array_equal(seen(identity("1,3,40,24"), name, "--scale", 1)[0], colour)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif"])
def test_a_photo_that_is_cut_short_is_refused(suffix):
    save_photos(name := f"a.{suffix}")
    Path(name).write_bytes(Path(name).read_bytes()[:-60])
    assert "not a whole" in refusal("run", identity("1,3,8,8"), "--data", name, "--scale", 1, "-o", "out")


@pytest.mark.parametrize("name", ["a.tif", "a.webp"])
def test_further_pages_are_not_dropped(name):
    Image.fromarray(pixels()).save(name, save_all=True, append_images=[Image.fromarray(pixels(seed=1))])
    assert "of its own" in refusal("run", identity("1,3,8,8"), "--data", name, "--scale", 1, "-o", "out")


# ---- Folders ----


@pytest.mark.parametrize("count", [1, 7])
def test_the_last_photos_need_not_fill_a_batch(count):
    wanted, model = save_photos(*(f"photos/{i}.png" for i in range(count))), identity("4,16,24,3")
    np.testing.assert_array_equal(seen(model, "photos", "--scale", 1), wanted)
    kiln("compare", model, "out", "--data", "photos", "--scale", 1)


def test_a_folder_for_each_class_with_strays():
    wanted = save_photos("p/cat/0.png", "p/dog/0.bmp", "p/dog/0.png", "p/dog/young/0.tif", "p/loose.webp")
    np.save("p/mean.npy", np.zeros((16, 24, 3), np.float32))
    Path("p/cat/notes.txt").touch()
    Path("p/dog/up").symlink_to("..")
    model = identity("1,16,24,3")
    for _ in range(2):  # the second time, its own outputs are there too
        done = kiln("run", model, "--data", "p", "--scale", 1, "-o", "p/out", "--json")
        names = [f"p/out/{stem}.npz" for stem in ("cat/0", "dog/0", "dog/0.png", "dog/young/0", "loose")]
        assert json.loads(done.stdout)["files"] == names
        np.testing.assert_array_equal(np.concatenate([np.load(name)["y"] for name in names]), wanted)
        assert "p/mean.npy" in done.stderr
    assert "notes.txt" in kiln("bench", model, "--data", "p/cat", "--scale", 1, "--warm-up=0", "--duration=0").stderr
    score = "test -e {}/dog/young/0.npz && echo 1"
    kiln("compare", model, "p/out", "--data", "p", "--scale", 1, "--score", score, "--max-drop", 0)


# ---- Preparation ----


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx --data photos -o out",
        "run m.onnx --data photos --bgr --size 8x8 -o out",
        "run m.onnx --data photos --mean 127.5 --std 127.5 -o out",
        "bench m.onnx --data photos",
        "compare m.onnx m.onnx --data photos",
        "autocast m.onnx --data photos -o out",
        "build m.onnx --frames -o out",
        "trtexec --onnx=m.onnx --data=photos",
    ],
)
def test_the_scaling_is_never_guessed(command):
    identity("1,3,8,8"), save_photos("photos/a.png")
    assert "--scale" in kiln(*command.split(), status=2).stderr
    assert not Path("out").exists()


def test_a_preprocessor_config_beside_the_model_is_followed():
    (photo := Image.fromarray(pixels(40, 62))).save("a.png")
    config = {"size": {"shortest_edge": 16}, "crop_size": {"height": 12, "width": 12}, "resample": 3.0} | IMAGENET
    Path("preprocessor_config.json").write_text(json.dumps(config), "utf-8-sig")
    Path("onnx").mkdir()
    cropped = np.asarray(photo.resize((24, 16), Image.Resampling.BICUBIC))[2:14, 6:18]
    wanted = (cropped / 255 - IMAGENET["image_mean"]) / IMAGENET["image_std"]
    np.testing.assert_allclose(seen(identity("1,H,W,3", "onnx/m.onnx"), "a.png")[0], wanted, atol=0.02)


def test_options_set_a_config_aside_and_a_useless_one_is_named():
    wanted, model = save_photos("a.png"), identity("1,16,24,3")
    Path("preprocessor_config.json").write_text(json.dumps(IMAGENET))
    np.testing.assert_array_equal(seen(model, "a.png", "--scale", 1), wanted)
    for text in (
        '{"do_normalize": true}',
        '{"image_mean": [1, 2], "image_std": 1}',
        "{",
        json.dumps(IMAGENET | {"size": "8"}),
    ):
        Path("preprocessor_config.json").write_text(text)
        assert "preprocessor_config.json" in refusal("run", model, "--data", "a.png", "-o", "out", status=2)
        kiln("inspect", model)


@pytest.mark.parametrize("options", ["--scale 1 --bgr --fit letterbox", "--mean 0.4,0.5,0.6 --std 0.2", ""])
def test_an_engine_remembers_how_photos_are_prepared(options):
    save_photos("a.png")
    Path("model").mkdir()
    Path("model/preprocessor_config.json").write_text(json.dumps(IMAGENET | {"size": 10, "crop_size": 8}))
    model = identity("1,3,8,8", "model/m.onnx")
    kiln("build", model, *options.split(), "-o", "first.kiln")
    kiln("build", "first.kiln", "-o", "second.kiln")
    np.testing.assert_array_equal(seen("second.kiln", "a.png"), seen(model, "a.png", *options.split()))


def test_run_warns_of_inputs_far_from_the_calibrated_range():
    bright = np.float32(save_photos(*(f"photos/{i}.png" for i in range(8))))
    kiln("build", identity("1,16,24,3"), "--precision", "fp16", "--data", "photos", "--scale", 1, "-o", "e.kiln")
    for values, is_far in ((bright * 1.2, False), (bright * 0, False), (bright * 9, True), (bright / 255, True)):
        np.save("x.npy", values)
        assert kiln("run", "e.kiln", "--data", "x.npy", "-o", "out").stderr.count("calibrated on") == is_far


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("run m.onnx --data x.npy --mean 0.5", "mean"),
        ("run m.onnx --data a.png --scale 1 --size 4x4", "size"),
        ("run m.onnx --data a.png --scale 1 --bgr", "bgr"),
        ("run m.onnx --data a.png --scale 1 --size 8x8 --fit crop", None),
        ("build m.onnx --scale 1", None),
        ("build m.onnx --data x.npy --weight-scales per-tensor", "weight-scales"),
        ("build m.onnx --data x.npy --save-recipe r.json", "save-recipe"),
        ("build m.onnx --data x.npy --hold-out 0.3", "hold-out"),
        ("quantize m.onnx --precision int8 --data x.npy --max-error none --rest fp32 --data-max 9", "data-max"),
        ("build m.onnx --data x.npy --effort 5 --device cpu", "effort"),
        ("autocast m.onnx --data x.npy --config c.json", "profile"),
    ],
)
def test_an_option_that_had_no_effect_is_reported(arguments, option):
    identity("1,1,8,8"), save_photos("a.png"), np.save("x.npy", gaussian(1, 1, 8, 8))
    Path("c.json").write_text('{"profile": true}')
    warnings = [line for line in kiln(*arguments.split(), "-o", "out").stderr.splitlines() if "no effect" in line]
    assert [line.split()[2] for line in warnings] == ([f"--{option}"] if option else [])
