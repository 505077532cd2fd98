"""kiln reads a preprocessor_config.json as Hugging Face's own processors do."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from test_photos import IMAGENET, identity, pixels, seen


@pytest.mark.parametrize(
    ("processor", "config"),
    [
        ("ViT", {"size": 12, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
        ("ViT", {"size": {"height": 10, "width": 12}, "do_normalize": False, "do_rescale": False}),
        ("Bit", {"size": {"shortest_edge": 16}, "crop_size": {"height": 12, "width": 12}, "resample": 3} | IMAGENET),
        ("ConvNext", {"size": 14, "crop_pct": 0.875, "resample": 3} | IMAGENET),
        ("Detr", {"size": {"shortest_edge": 20, "longest_edge": 50}} | IMAGENET),
        ("MobileViT", {"size": 18, "crop_size": 16, "do_flip_channel_order": True, "resample": 2}),
    ],
)
def test_a_preprocessor_config_gives_what_transformers_does(processor, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (photo := Image.fromarray(pixels(40, 62))).save("a.png")
    Path("preprocessor_config.json").write_text(json.dumps(config), "utf-8-sig")
    wanted = getattr(transformers, f"{processor}ImageProcessorPil")(**config)(photo, return_tensors="np").pixel_values
    step = np.ptp(wanted) / 100
    np.testing.assert_allclose(seen(identity("1,3,H,W"), "a.png"), wanted, atol=step)
