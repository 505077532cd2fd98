"""Copy the colour photos that ship with scikit-image into a folder.

python -m examples.photos FOLDER
"""

import shutil
import sys
from importlib import resources
from pathlib import Path

PHOTOS = [
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
]


def copy(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in PHOTOS:
        shutil.copyfile(str(resources.files("skimage") / "data" / name), folder / name)
    return folder


if __name__ == "__main__":
    copy(Path(sys.argv[1]))
