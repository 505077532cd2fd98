"""Writes the first inputs of each fuzz target: PYTHONPATH=tests python tests/fuzz/seeds.py FOLDER"""

import base64
import io
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import conformance
import random_graphs
import rare_models
from kit import FIXTURES, gaussian, kiln

LARGEST = 16 << 10


def saved(save, *arguments, **options):
    stream = io.BytesIO()
    save(stream, *arguments, **options)
    return stream.getvalue()


def models():
    yield (FIXTURES / "small.onnx").read_bytes()
    yield from (random_graphs.make([seed])[0].SerializeToString() for seed in range(100))
    yield from (case.model.SerializeToString() for case in conformance.collect())
    yield from (model.SerializeToString() for model in rare_models.models())


def engines(folder):
    for precision in ("fp32", "fp16", "int8"):
        range_ = ["--min-shapes", "1x32x2x2", "--max-shapes", "3x32x2x2"]
        kiln(
            "build",
            FIXTURES / "small.onnx",
            "--precision",
            precision,
            *range_,
            "--max-error",
            "none",
            "-o",
            folder / "engine",
        )
        yield (folder / "engine").read_bytes()


def data():
    x = gaussian(2, 3)
    for array in (x, np.asfortranarray(x), x.astype(">f8"), x > 0, x.astype(np.int64)):
        yield saved(np.save, array)
    yield saved(np.savez, x=x, y=x[0])
    yield saved(np.savez_compressed, x=x)
    array = {"array": base64.b64encode(saved(np.save, x)).decode()}
    yield json.dumps([{"x": array}]).encode()
    yield json.dumps({"lst": [["a", [{"runner_name": "a", "outputs": {"y": {"values": array}}}]]]}).encode()
    photo, exif = Image.fromarray(np.uint8(gaussian(5, 9, 3) * 50 + 128)), Image.Exif()
    exif[0x112] = 6
    for mode, kind in (("RGB", "JPEG"), ("CMYK", "JPEG"), ("L", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")):
        yield saved(photo.convert(mode).save, kind, exif=exif)
    for mode, kind in (("RGBA", "WEBP"), ("RGB", "BMP"), ("P", "BMP"), ("RGB", "TIFF"), ("P", "TIFF"), ("F", "TIFF")):
        yield saved(photo.convert(mode).save, kind, exif=exif)


def recipes():
    for bits in (8, [4, 3]):
        rules = {"default": {"enable": False}, "*weight_quantizer": {"num_bits": bits, "axis": 0}}
        rules |= {"*_quantizer": {"num_bits": bits, "axis": None}, "nn.Linear": {"*": {"enable": True}}}
        listed = [{"quantizer_name": "*", "parent_class": "nn.Conv2d", "cfg": {"num_bits": bits, "axis": 1}}, rules]
        for config in ({"algorithm": "max", "quant_cfg": rules}, {"algorithm": {"method": "max"}, "quant_cfg": listed}):
            yield from (json.dumps(config).encode() + space for space in (b"", b" "))
    yield (FIXTURES / "recipe-1.json").read_bytes()


def options():
    texts = ["-attention=[fused|decomposed] -fuse=off", "-tile=64x64 -tensor-cores=ampere", "x:2x32x2x2,'y':scalar"]
    texts += ["x:3x32x5x1", "y:cos=0.01", "0.5,0.4,0.3", "1/255", "512MiB", "cuda:1"]
    texts += ['{"precision": "bf16", "nodes_to_exclude": ["a", "b"], "keep_io_types": false, "data_max": 512}']
    yield from (text.encode() for text in texts)
    yield texts[-1].encode("utf-16")


def caches():
    yield from ((FIXTURES / name).read_bytes() for name in ("tuning-1.jsonl", "timings-1.jsonl"))
    yield saved(np.savez, **{"0": gaussian(4), "1": gaussian(11), "noise": gaussian(2)})
    yield np.array([1, 8, 0, 0], np.uint64).tobytes()


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    targets = {"onnx": models(), "engine": engines(folder), "data": data(), "recipes": recipes()}
    for target, inputs in (targets | {"options": options(), "caches": caches()}).items():
        (folder / f"fuzz_{target}").mkdir(exist_ok=True)
        for number, contents in enumerate(inputs):
            if len(contents) <= LARGEST:
                (folder / f"fuzz_{target}" / f"seed-{number}").write_bytes(contents)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
