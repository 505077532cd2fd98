"""The top-1 accuracy of an image classifier, in FP32 and as an 8-bit engine.

python -m benchmarks.top1 MODEL CALIBRATION PHOTOS LABELS.csv [--precision fp8|int8] [--mean R,G,B] [--std R,G,B]

A row of LABELS.csv is a photo's file name and its class. Other options go to kiln build.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.command import kiln


def answers(model: Path, photos: Path, options: list[str], folder: Path) -> dict[str, int]:
    files = kiln("run", model, "--data", photos, *options, "-o", folder)["files"]
    return {Path(file).stem: int(next(iter(np.load(file).values())).argmax()) for file in files}


def agreement(given: dict[str, int], wanted: dict[str, int]) -> str:
    return f"{np.mean([given[photo] == label for photo, label in wanted.items()]):.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "photos", "labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--precision", default="fp8")
    parser.add_argument("--mean", default="0.5")
    parser.add_argument("--std", default="0.5")
    arguments, others = parser.parse_known_args()
    photo_options = ["--mean", arguments.mean, "--std", arguments.std, "--size", "224x224"]
    rows = csv.reader(arguments.labels.read_text().splitlines())
    labels = {Path(row[0]).stem: int(row[1]) for row in rows if row[1].isdigit()}
    with tempfile.TemporaryDirectory() as scratch:
        engine = Path(scratch, "quantized.kiln")
        lowering = ["--precision", arguments.precision, "--data", arguments.calibration, *photo_options, *others]
        built = kiln("build", arguments.model, *lowering, "-o", engine)
        exact, quantized = (
            answers(model, arguments.photos, photo_options, Path(scratch, model.name + ".out"))
            for model in (arguments.model, engine)
        )
    print(f"{built['quantized_products']} of {built['products']} products quantized; {built['check']['summary']}")
    print(f"Top-1 on {len(labels)} photos: FP32 {agreement(exact, labels)}, quantized {agreement(quantized, labels)}")
    print(f"Unchanged answers: {agreement(quantized, exact)}")
