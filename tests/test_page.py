"""The HTML report, as a real browser shows it."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from kit import gaussian, kiln, kiln_json, make_model, save_batches, save_model

# It runs after the page's own script, and leaves what a reader would see in an attribute.
OBSERVER = """<script>
const all = selector => [...document.querySelectorAll(selector)], box = document.body.querySelector("div");
document.body.dataset.seen = JSON.stringify({
  look: box.className, headline: box.firstChild.textContent, verdict: box.innerText, text: document.body.innerText,
  headings: all("h2").map(each => each.textContent), chosen: all("tr.chosen").map(row => row.cells[0].textContent),
  tables: all("table").map(table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))),
  corners: all("canvas").map(canvas => [...canvas.getContext("2d").getImageData(0, 0, 1, 1).data]),
  labels: all("svg text").map(each => each.textContent), title: document.title, images: all("img").length,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth });
</script>"""
TO_MEND = ["Error by layer", "Ranges", "Profile"]


def seen(page):
    """In a narrow window."""
    assert re.findall(r"https?://[^\"]*", page.read_text()) == ["http://www.w3.org/2000/svg"]
    if not shutil.which("chromium"):
        pytest.skip("there is no Chromium to draw the page")
    observed = page.with_name("observed.html")
    observed.write_text(page.read_text() + OBSERVER)
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={page.parent}/profile", "--dump-dom"]
    options = ["--window-size=500,800", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    shown = subprocess.run([*browser, *options, observed.as_uri()], capture_output=True, text=True, timeout=120).stdout
    found = json.loads(html.unescape(re.search('data-seen="(.*?)"', shown)[1]))
    assert (found["title"], found["images"], found["overflow"]) == ("kiln report", 0, 0)
    return found


def convolutions(channels):
    text = f"""(float[N,{channels},24,32] x) => (float[N,2,24,32] y) {{
        [stem] a = Conv(x, u)  b = Relu(a)  [body] c = Conv<pads=[1,1,1,1]>(b, w)
        d = Relu(c)  [head] y = Conv(d, v) }}"""
    shapes = {"u": (32, channels, 1, 1), "w": (32, 32, 3, 3), "v": (2, 32, 1, 1)}
    return make_model(text, {name: gaussian(*shape, scale=0.1) for name, shape in shapes.items()})


def test_a_choice_opens_with_its_verdict_and_shows_the_worst_photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(12):
        pixels = np.random.default_rng(number).integers(0, 256, (24, 32, 3), np.uint8)
        pixels[0, :3] = [(20 * number, 100, 200), (0, 0, 0), (255, 255, 255)]
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number:02}.png")
    model, page = save_model(convolutions(3), tmp_path / "m.onnx"), tmp_path / "report.html"
    photos = ["--data", tmp_path / "photos", "--mean", "0.4,0.5,0.6", "--std", "0.2,0.3,0.4", "--bgr"]
    report = kiln_json("choose", model, *photos, "--precisions", "int8", "--duration", "0.01", "--report", page)
    found = seen(page)
    assert (found["look"], found["headline"][:10], found["chosen"]) == ("verdict passed", "Ship INT8.", ["INT8"])
    assert "checked on 3 samples that had no part in making it" in found["verdict"]
    assert "kiln's defaults" in found["verdict"]
    assert report["command"] in found["verdict"]
    for_the_reader = ["Each precision", "The check", "The worst samples", "What stayed wide, and what it costs"]
    assert found["headings"] == [*for_the_reader, "Data and versions", *TO_MEND]
    assert "INT8 (chosen)" in found["labels"]

    # Each sample has its photo, in its true colours, and then the reference's map and the error's.
    numbers = [int(number) for number in re.findall(r"photos/(\d+)\.png", found["text"])]
    assert sorted(numbers) == [1, 4, 9]
    assert found["corners"][::3] == [[20 * number, 100, 200, 255] for number in numbers]

    [costs] = [table for table in found["tables"] if table[0][0] == "Why"]
    assert len(costs) == 3
    assert all(float(row[2].rstrip("%")) > 0 for row in costs[1:])
    assert f"{model.stat().st_size} bytes, with the XXH3 hash" in found["text"]
    assert "12 samples in 12 batches" in found["text"]
    assert kiln("--version").stdout.strip() in found["verdict"]


def test_a_search_is_plotted_and_names_stay_text(tmp_path):
    hostile = "</script><img src=x onerror=\"document.title='ran'\"><b>"
    model, page = convolutions(32), tmp_path / "report.html"
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = hostile
    data = save_batches([{"x": gaussian(1, 32, 24, 32)}], tmp_path / "data")
    options = ["--precision", "auto", "--max-error", "rel=0.1", "--target", "sm_90a", "--shapes", "64x32x24x32"]
    source = save_model(model, tmp_path / "m.onnx")
    kiln("build", source, *options, "--data", data, "--report", page, "-o", tmp_path / "e")
    found = seen(page)
    assert found["headline"] == "Passed. The model in mixed precision is within its limits."
    assert "The times are estimates" in found["verdict"]
    assert "not independent" in found["verdict"]
    assert (found["headings"][0], len(found["chosen"]), len(found["corners"])) == ("Speed against error", 1, 2)
    assert any(hostile in cell for table in found["tables"] for row in table for cell in row)


def classifier(path, weights):
    text = "(float[N,16] x) => (float[N,10] logits) { logits = MatMul(x, w) }"
    return save_model(make_model(text, {"w": weights}), path)


def test_a_miss_says_not_to_ship_and_names_the_answer_that_changed(tmp_path):
    weights, page = gaussian(16, 10), tmp_path / "report.html"
    wrong = weights.copy()
    wrong[0] *= -1
    x = gaussian(6, 16) * (np.arange(16) > 0)
    x[4, 0] = 5  # only this row meets the wrong weights
    data = save_batches([{"x": x[:2].astype(np.float32)}, {"x": x[2:].astype(np.float32)}], tmp_path / "data")
    models = classifier(tmp_path / "wrong.onnx", wrong), classifier(tmp_path / "right.onnx", weights)
    kiln("compare", *models, "--data", data, "--report", page, status=3)
    found = seen(page)
    assert (found["look"], found["headline"]) == ("verdict missed", "Do not ship. The model misses the accuracy check.")
    assert "the reference's in 83.3% of cases" in found["verdict"]
    assert "0001.npz row 2" in found["text"]
    assert f"changes from {(x[4] @ weights).argmax()} to {(x[4] @ wrong).argmax()}" in found["text"]


def test_without_data_the_verdict_is_that_nothing_was_checked(tmp_path):
    model, page = classifier(tmp_path / "m.onnx", gaussian(16, 10)), tmp_path / "report.html"
    kiln("build", model, "--precision", "fp16", "-o", tmp_path / "e")
    kiln("refit", tmp_path / "e", "--from", model, "--report", page, "-o", tmp_path / "new")
    found = seen(page)
    assert (found["look"], found["headline"][:12]) == ("verdict unknown", "Not checked.")
    assert f"kiln refit {tmp_path / 'e'} --from {model}" in found["text"]
