"""The execution provider under programs and models that others made, which are downloaded."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

import kiln
from kit import ROOT, referee, rel, save_batches

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["The kiln was fired at dawn.", "Nobody replaces a server to try a compiler.", "Rain is likely tonight."]
LINES = ["Fired at 1280 degrees", "The quick brown fox", "Invoice 2417"]

# RapidOCR, whose wheel holds its models, and those of its needs that the tests lack.
RAPIDOCR = "rapidocr==3.10.0 opencv-python-headless pyclipper shapely omegaconf antlr4-python3-runtime==4.9.3 colorlog"


def wholly_in_kiln(options=None, **settings):
    options = kiln.session_options(options, **settings)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


@pytest.mark.parametrize(("precision", "limit"), [(None, 1e-5), ("fp16", 5e-3)])
def test_minilm_runs_wholly_inside_the_provider(precision, limit, tmp_path):
    model, tokenizer = hf_hub_download(MINILM, "onnx/model.onnx"), transformers.AutoTokenizer.from_pretrained(MINILM)
    first, *others = (
        dict(tokenizer(texts, padding=True, return_tensors="np", return_token_type_ids=True))
        for texts in (SENTENCES[:2], SENTENCES, SENTENCES[2:])
    )
    data = precision and save_batches([first], tmp_path / "data")
    session = onnxruntime.InferenceSession(model, wholly_in_kiln(precision=precision, data=data))
    assert session.get_providers()[0] == "kiln"
    for inputs in others:
        assert rel(session.run(None, inputs)[0], referee(model, inputs)["last_hidden_state"]) < limit


@pytest.fixture
def rapidocr(monkeypatch):
    folder = ROOT / "build" / "rapidocr"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", folder, *RAPIDOCR.split()], check=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    return importlib.import_module("rapidocr")


def test_rapidocr_reads_the_same_through_kiln(rapidocr, monkeypatch, tmp_path):
    page = Image.new("RGB", (480, 200), "white")
    for number, line in enumerate(LINES):
        ImageDraw.Draw(page).text((20, 20 + 60 * number), line, "black", ImageFont.load_default(32))
    small = {"Det.limit_side_len": 224}
    expected = rapidocr.RapidOCR(params=small)(page)

    def open_session(path, sess_options, providers):
        return onnxruntime.InferenceSession(path, wholly_in_kiln(sess_options, engine_cache=tmp_path))

    monkeypatch.setattr("rapidocr.inference_engine.onnxruntime.main.InferenceSession", open_session)
    got = rapidocr.RapidOCR(params=small)(page)
    assert len(list(Path(tmp_path).glob("*.kiln"))) == 3  # to find lines, to turn them upright, and to read them
    assert list(got.txts) == list(expected.txts) == LINES
    np.testing.assert_allclose(got.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(got.boxes, expected.boxes, atol=1)
