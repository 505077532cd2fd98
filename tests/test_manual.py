"""The commands and programs that the manual shows, with small models under the names that it uses."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from examples import vit
from kit import (
    DEVICE,
    PROVIDER,
    ROOT,
    SMALL,
    SMALL_DATA,
    code_blocks,
    commands,
    gaussian,
    kiln,
    make_model,
    save_batches,
    save_model,
)

pytestmark = pytest.mark.filterwarnings("ignore")
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
WITHOUT_RAY = [page for page in PAGES if page not in ("docs/ray.md", "docs/tutorial.md")]  # test_ray.py runs those
QUICKLY = {
    "bench": ["--duration=0", "--warm-up=0"],
    "choose": ["--duration=0.01"],
    "trtexec": ["--duration=0"],
    "tune": ["--duration=0.01", "--trial-time=0.01"],
}
CONVOLUTIONS = """(float[N,3,{0},{0}] {1}) => (float[N,32,H,W] y) {{
    a = Conv<strides=[{2},{2}]>({1}, u)  b = Relu(a)  c = Conv(b, v)  d = Relu(c)  y = Conv(d, v) }}"""
DECODER = """(int64[1,T] ids, float[1,3,P,64] "past.0") => (float[1,3,1,64] logits, float[1,3,L,64] "present.0") {
    e = Gather(table, ids)  k = Transpose<perm=[0,2,1,3]>(e)
    "present.0" = Concat<axis=2>("past.0", k)  logits = ReduceMean<axes=[2]>("present.0") }"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")  # noqa: PTH120
    shutil.copy(SMALL, "model.onnx")
    save_batches([{"x": gaussian(2, 32, 2, 2, seed=seed)} for seed in range(4)], tmp_path / "samples")
    np.load(SMALL_DATA).tofile("x.bin")
    weights = {"u": gaussian(32, 3, 1, 1), "v": gaussian(32, 32, 1, 1, scale=0.2)}
    save_model(make_model(CONVOLUTIONS.format(224, "pixel_values", 56), weights), "vit.onnx")
    save_model(make_model(CONVOLUTIONS.format(32, "images", 1), weights), "yolox.onnx")
    save_model(make_model(DECODER, {"table": gaussian(8, 3, 64)}), "decoder.onnx")
    save_batches([{"ids": np.array([[token]])} for token in range(8)], tmp_path / "steps")
    (tmp_path / "photos").mkdir()
    for seed in range(8):
        pixels = 127 + 100 * np.sin(gaussian(32, 32, 3, seed=seed).cumsum(1) / 3)
        Image.fromarray(np.uint8(pixels)).save(f"photos/{seed}.png")
    for name in ("calibration", "inputs"):
        save_batches([{"pixel_values": gaussian(8, 3, 224, 224)}], tmp_path / name)
    (tmp_path / "map.py").write_text("import os, sys; print(len(os.listdir(sys.argv[1])))")
    kiln(
        "quantize",
        "yolox.onnx",
        "--precision=int8",
        "--asymmetric",
        "--data=photos",
        "--scale=1",
        "-o",
        "yolox.int8.onnx",
    )


@pytest.mark.parametrize("page", [page for page in WITHOUT_RAY if commands(page)])
def test_commands(page, folder):
    for words in commands(page):
        kiln(*words, *QUICKLY.get(words[0], []), status=3 if "--tensorrt" in words else 0)


@pytest.mark.parametrize("page", [page for page in WITHOUT_RAY if code_blocks(page, "python")])
def test_programs(page, folder, monkeypatch):
    if "serving" in page and not PROVIDER.exists():
        pytest.skip("the build had no ONNX Runtime headers")
    torch.manual_seed(0)
    model = vit.untrained("sdpa", "gelu", width=32, layers=1, heads=1, labels=8, image_size=224, patch_size=56)
    monkeypatch.setattr(transformers.ViTForImageClassification, "from_pretrained", lambda _: model)
    names = {"model": model.half().to(DEVICE), "photos": list(torch.randn(4, 2, 3, 224, 224).half().to(DEVICE))}
    for block in code_blocks(page, "python"):
        exec(block.replace('"cuda"', repr(DEVICE)), names)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
            anchor
        )


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text())) == set(PAGES[1:])
