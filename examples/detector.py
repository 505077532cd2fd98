"""A detector that was quantized on random numbers: see what is wrong with it, repair it, and do the job properly.

python -m examples.detector FOLDER [--model YOLOX.onnx --photos FOLDER]

The model takes BGR from 0 to 255, as YOLOX's exports do. Without one, a small YOLOX with seeded weights stands in.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from PIL import Image

from benchmarks import architectures
from examples import photos
from examples.shell import kiln

CHECK_MISSED = 3


class Noise(quantization.CalibrationDataReader):
    def __init__(self, port: onnx.ValueInfoProto) -> None:
        shape = [extent.dim_value or 1 for extent in port.type.tensor_type.shape.dim]
        self.batches = iter([{port.name: np.random.default_rng(0).random(shape, np.float32)}])

    def get_next(self) -> Any:
        return next(self.batches, None)


def export_small_yolox(path: Path, folder: Path) -> Path:
    torch.manual_seed(0)
    pixels = [np.asarray(Image.open(file).convert("RGB").resize((128, 128))) for file in sorted(folder.iterdir())]
    images = torch.from_numpy(np.stack(pixels)).flip(3).permute(0, 3, 1, 2).float()
    model = architectures.normalised(architectures.Yolox(width=24, depth=1).eval(), images, spread=0.3)
    torch.onnx.export(model, (images[:1],), path, input_names=["images"], opset_version=13, dynamo=False)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--photos", type=Path)
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    pictures, ruined = options.photos or photos.copy(folder / "photos"), folder / "ruined.onnx"
    model = options.model or export_small_yolox(folder / "yolox.onnx", pictures)
    data = ["--data", pictures, "--scale", 1, "--bgr"]

    logging.disable(logging.WARNING)
    source = onnx.load(model)
    source = onnx.version_converter.convert_version(source, max(13, source.opset_import[0].version))
    quantization.quantize_static(source, ruined, Noise(source.graph.input[0]), per_channel=True)

    kiln("inspect", ruined, "--tensorrt", statuses=(CHECK_MISSED,))
    kiln("compare", ruined, model, *data, statuses=(CHECK_MISSED,))
    kiln("repair", ruined, *data, "-o", folder / "repaired.onnx")
    kiln("quantize", model, "--precision", "int8", *data, "-o", folder / "good.onnx")
    kiln("inspect", folder / "good.onnx", "--tensorrt")
