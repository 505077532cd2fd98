"""The plug-ins of exported detectors, against plain loops that follow their definitions."""

import numpy as np
import onnx
import onnx.reference
import pytest
import torch

from kit import assert_close, gaussian, ints, kiln, kiln_json, make_model, run, save_batches, save_model
from lone_nodes import Weight, lone_node, weights

BATCH, ANCHORS, CLASSES = 2, 60, 3
SCORES = np.random.default_rng(0).random((BATCH, ANCHORS, CLASSES), np.float32) * np.float32([[[1]], [[0.32]]])


def corners(*shape, scale=1.0):
    centres, sizes = gaussian(*shape, 2, scale=0.15) + 0.5, np.abs(gaussian(*shape, 2, scale=0.1, seed=1)) + 0.2
    return np.concatenate([centres - sizes, centres + sizes], -1) * np.float32(scale)


def overlap(a, b, pixel=0):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + pixel, 0))
    return shared / (np.prod(a[2:] - a[:2] + pixel) + np.prod(b[2:] - b[:2] + pixel) - shared)


def greedily(candidates, suppresses):
    """Of (score, class, box), those that no better one suppresses."""
    kept = []
    for candidate in sorted(candidates, key=lambda found: -found[0]):
        if not any(suppresses(better, candidate) for better in kept):
            kept.append(candidate)
    return kept


def as_outputs(images, count, no_class):
    boxes, scores = np.zeros((len(images), count, 4), np.float32), np.zeros((len(images), count), np.float32)
    classes = np.full(scores.shape, no_class)
    for image, kept in enumerate(images):
        for row, found in enumerate(kept[:count]):
            scores[image, row], classes[image, row], boxes[image, row] = found
    return {"y0": np.int32([[min(len(kept), count)] for kept in images]), "y1": boxes, "y2": scores, "y3": classes}


def efficient_nms(boxes, scores, count, background=-1, agnostic=False):
    boxes = np.broadcast_to(boxes.reshape(BATCH, ANCHORS, -1, 4), (*scores.shape, 4))
    images = [
        greedily(
            [(s, c, boxes[image, a, c]) for (a, c), s in np.ndenumerate(scores[image]) if s >= 0.3 and c != background],
            lambda a, b: (agnostic or a[1] == b[1]) and overlap(a[2], b[2]) >= 0.45,
        )
        for image in range(BATCH)
    ]
    return as_outputs(images, count, np.int32(0))


def run_efficient(operands, domain="TRT", **attributes):
    attributes = {
        "score_threshold": 0.3,
        "iou_threshold": 0.45,
        "max_output_boxes": 20,
        "plugin_version": "1",
    } | attributes
    return run(*lone_node("EfficientNMS_TRT", operands, 4, domain=domain, **attributes))


@pytest.mark.parametrize(
    "boxes", [corners(BATCH, ANCHORS), corners(BATCH, ANCHORS, 1), corners(BATCH, ANCHORS, CLASSES)]
)
def test_efficient_nms(boxes):
    expected = efficient_nms(boxes, SCORES, 20)
    assert expected["y0"][0] == 20 > expected["y0"][1] > 0
    assert_close(run_efficient([boxes, SCORES]), expected, 0)
    actual = run_efficient([boxes, SCORES], "", class_agnostic=1, background_class=1, max_output_boxes=200)
    assert_close(actual, efficient_nms(boxes, SCORES, 200, 1, True), 0)


def test_efficient_nms_decodes_boxes_and_logits():
    anchors, deltas = corners(1, ANCHORS), np.sort(gaussian(BATCH, ANCHORS, 4, scale=0.05))
    assert_close(run_efficient([deltas, SCORES, anchors]), efficient_nms(deltas + anchors, SCORES, 20), 1e-6)
    centres, sizes = (anchors[..., :2] + anchors[..., 2:]) / 2, anchors[..., 2:] - anchors[..., :2]
    middle, half = deltas[..., :2] * sizes + centres, np.exp(deltas[..., 2:]) * sizes / 2
    operands = [deltas, np.log(SCORES / (1 - SCORES)), np.concatenate([centres, sizes], -1)]
    expected = efficient_nms(np.concatenate([middle - half, middle + half], -1), SCORES, 20)
    assert_close(run_efficient(operands, box_coding=1, score_activation=1), expected, 1e-6)


def test_efficient_nms_counts_both_thresholds_as_reached():
    boxes, scores = np.float32([[[0, 0, 1, 2], [0, 0, 1, 1], [5, 5, 6, 6]]]), np.float32([[[0.9], [0.8], [0.25]]])
    actual = run_efficient([boxes, scores], score_threshold=0.25, iou_threshold=0.5, max_output_boxes=3)
    np.testing.assert_array_equal(actual["y2"], np.float32([[0.9, 0.25, 0]]))


@pytest.mark.parametrize(
    ("operator", "each", "pixel"), [("BatchedNMS_TRT", 1, 0), ("BatchedNMSDynamic_TRT", CLASSES, 1)]
)
def test_batched_nms(operator, each, pixel):
    boxes, images = corners(BATCH, ANCHORS, each, scale=20 if pixel else 1), []
    for image in range(BATCH):
        candidates = []
        for c in (0, 2):
            best = np.argsort(-SCORES[image, :, c])[:25]
            candidates += [
                (SCORES[image, a, c], c, boxes[image, a, c % each]) for a in best if SCORES[image, a, c] > 0.3
            ]
        images.append(greedily(candidates, lambda a, b: a[1] == b[1] and overlap(a[2], b[2], pixel) > 0.6))
    expected = as_outputs(images, 22, np.float32(-1))
    if not pixel:
        expected |= {"y0": expected["y0"][:, 0], "y1": expected["y1"].clip(0, 1)}
    attributes = {"shareLocation": each == 1, "backgroundLabelId": 1, "numClasses": CLASSES, "topK": 25, "keepTopK": 22}
    attributes |= {"scoreThreshold": 0.3, "iouThreshold": 0.6, "isNormalized": 1 - pixel, "clipBoxes": 1 - pixel}
    assert_close(run(*lone_node(operator, [boxes, SCORES], 4, domain="", **attributes)), expected, 0)


def test_a_lowered_detector_keeps_its_plug_in_and_passes_its_check(tmp_path):
    model = make_model(
        """(float[1,N,16] x) => (int32[1,1] count, float[1,50,4] kept, float[1,50] best, int32[1,50] classes) {
        boxes = MatMul(x, u)  logits = MatMul(x, v)  scores = Sigmoid(logits)
        count, kept, best, classes = TRT.EfficientNMS_TRT<max_output_boxes=50, box_coding=1>(boxes, scores) }""",
        {"u": gaussian(16, 4), "v": gaussian(16, 8, scale=0.2)},
    )
    model.opset_import.append(onnx.helper.make_opsetid("TRT", 1))
    path, data = (
        save_model(model, tmp_path / "model.onnx"),
        save_batches([{"x": gaussian(1, 2000, 16)}], tmp_path / "data"),
    )
    assert kiln_json("autocast", path, "--data", data, "-o", tmp_path / "half.onnx")["check"]["passed"]
    onnx.checker.check_model(tmp_path / "half.onnx")
    assert onnx.load(tmp_path / "half.onnx").graph.node[-1].op_type == "EfficientNMS_TRT"
    kiln("build", tmp_path / "half.onnx", "--data", data, "-o", tmp_path / "half.kiln")


def test_deformable_attention():
    levels, heads, size, queries, points = ints([6, 4], [3, 5]), 2, 8, 7, 3
    values, shares = gaussian(BATCH, 39, heads, size), gaussian(BATCH, queries, heads, 2, points)
    places = gaussian(BATCH, queries, heads, 2, points, 2, scale=0.4) + 0.5
    expected = 0
    for level, pixels in enumerate(torch.tensor(values).split([24, 15], 1)):
        image = pixels.permute(0, 2, 3, 1).reshape(-1, size, *levels[level])
        grid = torch.tensor(2 * places[:, :, :, level] - 1).transpose(1, 2).flatten(0, 1)
        read = torch.nn.functional.grid_sample(image, grid, align_corners=False).unflatten(0, (BATCH, heads))
        expected += torch.einsum("bhdqp,bqhp->bqhd", read, torch.tensor(shares[:, :, :, level]))
    operands = [values, levels.astype(np.int32), Weight(ints(0, 24)), places, shares]
    actual = run(*lone_node("MultiscaleDeformableAttnPlugin_TRT", operands, domain="trt.plugins"))
    assert_close(actual, {"y0": expected.numpy()}, 1e-5)


@pytest.mark.parametrize("operator", ["ModulatedDeformConv2d", "MMCVModulatedDeformConv2d", "MMCVDeformConv2d"])
def test_deformable_convolutions(operator):
    x, offsets, mask = gaussian(1, 4, 7, 6), gaussian(1, 24, 4, 8), gaussian(1, 12, 4, 8)
    filters, bias = weights(6, 2, 3, 2), weights(6)
    standard = {"strides": [2, 1], "pads": [1, 2, 1, 2], "dilations": [1, 2], "group": 2, "offset_group": 2}
    attributes = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "groups": 2, "deform_groups": 2}
    operands, spelled = [x, offsets, mask, filters, bias], [x, filters, offsets, bias, mask]
    if operator == "ModulatedDeformConv2d":
        attributes |= {"group": attributes.pop("groups"), "deformable_group": attributes.pop("deform_groups")}
    if operator == "MMCVDeformConv2d":
        operands, spelled, attributes["padding"] = [x, offsets, filters], spelled[:3], [1, 1, 2, 2]
    model, inputs = lone_node("DeformConv", spelled, opset=19, domain="", **standard)
    [expected] = onnx.reference.ReferenceEvaluator(model).run(None, inputs)
    assert_close(run(*lone_node(operator, operands, domain="mmdeploy", **attributes)), {"y0": expected}, 1e-5)
