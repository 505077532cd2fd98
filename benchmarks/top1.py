"""The top-1 accuracy of an image classifier, in FP32 and as an FP8 engine.

python -m benchmarks.top1 MODEL CALIBRATION PHOTOS LABELS.csv [options for kiln build]

A row of LABELS.csv is a photo's file name and its class. Pixels are brought to the range from -1 to 1, as ViT wants.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.command import kiln

PHOTO_OPTIONS = ["--mean", "0.5", "--std", "0.5"]


def answers(model: Path, photos: Path, folder: Path) -> dict[str, int]:
    files = kiln("run", model, "--data", photos, *PHOTO_OPTIONS, "-o", folder)["files"]
    return {Path(file).stem: int(next(iter(np.load(file).values())).argmax()) for file in files}


def agreement(given: dict[str, int], wanted: dict[str, int]) -> str:
    return f"{np.mean([given[photo] == label for photo, label in wanted.items()]):.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "photos", "labels"):
        parser.add_argument(name, type=Path)
    arguments, build_options = parser.parse_known_args()
    rows = csv.reader(arguments.labels.read_text().splitlines())
    labels = {Path(row[0]).stem: int(row[1]) for row in rows if row[1].isdigit()}
    with tempfile.TemporaryDirectory() as scratch:
        engine = Path(scratch, "fp8.kiln")
        built = kiln(
            "build",
            arguments.model,
            "--precision",
            "fp8",
            "--data",
            arguments.calibration,
            *PHOTO_OPTIONS,
            *build_options,
            "-o",
            engine,
        )
        exact, quantized = (
            answers(model, arguments.photos, Path(scratch, model.name + ".out")) for model in (arguments.model, engine)
        )
    print(f"{built['quantized_products']} of {built['products']} products in FP8; {built['check']['summary']}")
    print(f"Top-1 on {len(labels)} photos: FP32 {agreement(exact, labels)}, FP8 {agreement(quantized, labels)}")
    print(f"Unchanged answers: {agreement(quantized, exact)}")
