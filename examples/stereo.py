"""A stereo network in FP16: export DEFOM-Stereo, build it, and see what kiln keeps in FP32, and why.

python -m examples.stereo FOLDER [--size HxW] [--iterations N] [--weights STATE_DICT]
"""

import argparse
import warnings
from importlib import resources
from pathlib import Path

import torch
from PIL import Image

from examples import defom
from examples.shell import kiln


def export(model: torch.nn.Module, height: int, width: int, path: Path) -> Path:
    images = (torch.zeros(1, 3, height, width), torch.ones(1, 3, height, width))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["left", "right"], "output_names": ["disparity"]}
        torch.onnx.export(model, images, path, opset_version=17, dynamo=False, **names)
    return path


def save_pair(folder: Path) -> Path:
    """Middlebury's motorcycle, which ships with scikit-image, in a folder for each input."""
    for side in ("left", "right"):
        (folder / side).mkdir(parents=True, exist_ok=True)
        photo = Image.open(str(resources.files("skimage") / "data" / f"motorcycle_{side}.png"))
        photo.save(folder / side / "motorcycle.png")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", default="480x640", help="both multiples of 32")
    parser.add_argument("--iterations", type=int, default=32)
    parser.add_argument("--weights", type=Path, help="with the names of examples/defom.py; by default they are seeded")
    options = parser.parse_args()
    folder, data = options.folder, ["--data", save_pair(options.folder / "pairs"), "--scale", 1]
    network = defom.load(options.weights, options.iterations) if options.weights else defom.seeded(options.iterations)
    rows, columns = map(int, options.size.split("x"))
    onnx = export(network, rows, columns, folder / "defom.onnx")
    kiln("build", onnx, "--precision", "fp16", *data, "--report", folder / "report.html", "-o", folder / "fp16.kiln")
    kiln("bench", folder / "fp16.kiln")
