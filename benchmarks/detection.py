"""COCO's mean average precision (IoU 0.50 to 0.95, 101 recall points), without crowd regions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[Any]
Detections = tuple[Array, Array, Array]  # corners, scores and classes, the best first
IOU_LEVELS = np.linspace(0.5, 0.95, 10)
CLASSES = 80


def corners(centres: Array, sizes: Array) -> Array:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def iou(a: Array, b: Array) -> Array:
    overlap = (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(-1)
    area_a, area_b = ((x[:, 2:] - x[:, :2]).prod(-1) for x in (a, b))
    return np.asarray(overlap / (area_a[:, None] + area_b - overlap + 1e-9))


def from_yolox(raw: Array, side: int) -> Detections:
    """The best 100 after suppression within each class."""
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(side // s) for x in range(side // s)])
    raw = raw.reshape(len(cells), -1).astype(np.float64)
    boxes = corners((raw[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(raw[:, 2:4].clip(max=20)) * cells[:, 2:])
    classes, scores = raw[:, 5:].argmax(1), raw[:, 4] * raw[:, 5:].max(1)
    waiting, kept = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= 0.001)], list[int]()
    while len(waiting) and len(kept) < 100:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        waiting = waiting[(classes[waiting] != classes[best]) | (iou(boxes[[best]], boxes[waiting])[0] <= 0.65)]
    return boxes[kept], scores[kept], classes[kept]


def truth(photo: Path) -> tuple[Array, Array]:
    """From labels/NAME.txt beside the photo's folder, in YOLO's format."""
    labels = photo.parent.parent / "labels" / f"{photo.stem}.txt"
    rows = np.array(labels.read_text().split() if labels.exists() else [], float).reshape(-1, 5)
    extent = Image.open(photo).size
    return corners(rows[:, 1:3] * extent, rows[:, 3:5] * extent), rows[:, 0].astype(int)


def find_hits(overlaps: Array) -> Array:
    """For each detection and level of IoU, whether it takes an object that no better detection took."""
    hits = np.zeros((len(overlaps), len(IOU_LEVELS)))
    for column, level in enumerate(IOU_LEVELS):
        free = np.ones(overlaps.shape[1])
        for row in np.flatnonzero(overlaps.max(1, initial=0) >= level):
            if (overlaps[row] * free).max() >= level:
                hits[row, column], free[(overlaps[row] * free).argmax()] = 1, 0
    return hits


def mean_average_precision(detections: Sequence[Detections], photos: Sequence[Path]) -> float:
    found, objects = [], np.zeros(CLASSES)
    for (boxes, scores, classes), (true_boxes, true_classes) in zip(detections, map(truth, photos), strict=True):
        objects += np.bincount(true_classes, minlength=CLASSES)
        hits = find_hits(iou(boxes, true_boxes) * (classes[:, None] == true_classes))
        found.append(np.column_stack([scores, classes, hits]))
    table = np.vstack(found)
    table = table[np.argsort(-table[:, 0], kind="stable")]
    areas = []
    for label in np.flatnonzero(objects):
        for hits in table[table[:, 1] == label, 2:].T:
            right = hits.cumsum()
            envelope = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
            areas.append(np.append(envelope, 0)[np.searchsorted(right / objects[label], np.linspace(0, 1, 101))].mean())
    return 100 * float(np.mean(areas))
