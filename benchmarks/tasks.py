"""Trained models, each with samples to calibrate on, samples to test on, and a score for its task."""

import csv
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from benchmarks import detection
from benchmarks.networks import Arrays

Array = NDArray[Any]
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
CALIBRATION_SAMPLES = 16


@dataclass(frozen=True)
class Task:
    model: Path
    calibration: list[Arrays]
    test: list[Arrays]
    score_name: str
    score: Callable[[Sequence[Arrays]], float]  # in percent, from the outputs for `test`


def planes(pixels: Array) -> Array:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def photo(path: Path, side: int) -> Array:
    return np.asarray(Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BILINEAR), np.float32)


def export(make: Callable[[], Any], example: Arrays, output: str, path: Path) -> Path:
    """Does nothing if the file is there."""
    if path.exists():
        return path
    import torch

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = tuple(map(torch.from_numpy, example.values()))
        names = {"input_names": list(example), "output_names": [output]}
        torch.onnx.export(make().eval(), inputs, path, external_data=False, verbose=False, **names)
    return path


def module_of(network: Any, forward: Callable[..., Any]) -> Any:
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, x: Any) -> Any:
            return forward(self.network, x)

    return Wrapper()


# ---- Classifiers ----


def trained_resnet18() -> Any:
    """timm's weights in the ResNet of transformers, whose tensors come in the same order under other names."""
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 1000}
    network = transformers.ResNetForImageClassification(transformers.AutoConfig.for_model("resnet", **sizes))
    renamings = [
        (r"^conv1", "resnet.embedder.embedder.convolution"),
        (r"^bn1", "resnet.embedder.embedder.normalization"),
        (r"^fc", "classifier.1"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
        *((rf"^layer{i + 1}", f"resnet.encoder.stages.{i}.layers") for i in range(4)),
        *((rf"\.conv{i + 1}", f".layer.{i}.convolution") for i in range(2)),
        *((rf"\.bn{i + 1}", f".layer.{i}.normalization") for i in range(2)),
    ]
    weights = {}
    for name, weight in load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).items():
        for old, new in renamings:
            name = re.sub(old, new, name)
        weights[name] = weight
    network.load_state_dict(weights)
    return module_of(network, lambda network, x: network(x).logits)


def trained_vit() -> Any:
    from examples import vit

    return module_of(vit.trained("google/vit-base-patch16-224"), lambda network, x: network(x).logits)


def classifier(make: Callable[[], Any], path: Path, data: Path, prepare: Callable[[Array], Array], count: int) -> Task:
    rows = list(csv.reader((data / "imagenet1k/labels.csv").read_text().splitlines()))[1:]
    tested, others = rows[:: len(rows) // count][:count], rows[1 :: len(rows) // CALIBRATION_SAMPLES]

    def samples(chosen: list[list[str]]) -> list[Arrays]:
        return [{"x": planes(prepare(photo(data / "imagenet1k" / file, 224) / 255))} for file, _ in chosen]

    def top1(outputs: Sequence[Arrays]) -> float:
        answers = [output["logits"].argmax() for output in outputs]
        return 100 * float(np.mean(np.equal(answers, [int(label) for _, label in tested])))

    test = samples(tested)
    return Task(export(make, test[0], "logits", path), samples(others[:CALIBRATION_SAMPLES]), test, "top-1", top1)


def resnet(data: Path, folder: Path) -> Task:
    return classifier(trained_resnet18, folder / "resnet18.onnx", data, lambda x: (x - MEAN) / DEVIATION, 64)


def resnet_with_no_mean(data: Path, folder: Path) -> Task:
    return classifier(trained_resnet18, folder / "resnet18.onnx", data, lambda x: x, 64)


def vit_base(data: Path, folder: Path) -> Task:
    return classifier(trained_vit, folder / "vit.onnx", data, lambda x: 2 * x - 1, 16)


# ---- Text, from the manual that comes with Python ----


def passages(tokenizer_name: str, length: int, count: int) -> Array:
    """The first tokens of evenly spaced paragraphs of prose."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(tokenizer_name, "tokenizer.json"))
    tokenizer.no_padding()
    paragraphs = {
        " ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if part[:1].isalpha()
    }
    encoded = [tokenizer.encode(text, add_special_tokens=False).ids for text in sorted(paragraphs)]
    long = [ids[:length] for ids in encoded if len(ids) >= length]
    return np.array(long[:: len(long) // count][:count])


def language_model(data: Path, folder: Path) -> Task:
    name = "distilbert/distilgpt2"
    texts = passages(name, 33, 2 * CALIBRATION_SAMPLES)

    def make() -> Any:
        import transformers

        network = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
        return module_of(network, lambda network, ids: network(ids, use_cache=False).logits)

    def likelihood(outputs: Sequence[Arrays]) -> float:
        """The geometric mean of the true next token's probability: 100 over the perplexity."""
        logits = np.concatenate([output["logits"][0] for output in outputs])
        logits -= logits.max(1, keepdims=True)
        chosen = logits[np.arange(len(logits)), texts[1::2, 1:].ravel()]
        return 100 * float(np.exp(np.mean(chosen - np.log(np.exp(logits).sum(1)))))

    samples = [{"ids": ids[None, :-1]} for ids in texts]
    model = export(make, samples[0], "logits", folder / "distilgpt2.onnx")
    return Task(model, samples[::2], samples[1::2], "100 / perplexity", likelihood)


def embedder(data: Path, folder: Path) -> Task:
    name, first_token, last_token = "sentence-transformers/all-MiniLM-L6-v2", 101, 102
    halves = passages(name, 48, 48 + CALIBRATION_SAMPLES // 2).reshape(-1, 24)

    def make() -> Any:
        import torch
        import transformers

        network = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
        return module_of(network, lambda network, ids: torch.nn.functional.normalize(network(ids)[0].mean(1)))

    def reciprocal_rank(outputs: Sequence[Arrays]) -> float:
        """Of a paragraph's second half, in a search with its first."""
        vectors = np.concatenate([output["vector"] for output in outputs])
        similarity = vectors[::2] @ vectors[1::2].T
        return 100 * float(np.mean(1 / (similarity >= similarity.diagonal()[:, None]).sum(1)))

    samples = [{"ids": np.array([[first_token, *ids, last_token]])} for ids in halves]
    model = export(make, samples[0], "vector", folder / "minilm.onnx")
    return Task(model, samples[:CALIBRATION_SAMPLES], samples[CALIBRATION_SAMPLES:], "MRR", reciprocal_rank)


# ---- Detectors ----


def coco(data: Path) -> tuple[list[Path], list[Path]]:
    calibration, test = (sorted((data / name).glob("*.jpg")) for name in ("coco_calib32", "coco_val128/images"))
    return calibration[:CALIBRATION_SAMPLES], test[:32]


def yolox_sample(path: Path) -> Arrays:
    pixels, canvas = np.asarray(Image.open(path).convert("RGB")), np.full((416, 416, 3), 114)
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels[..., ::-1]
    return {"images": planes(canvas)}


def yolox(data: Path, folder: Path) -> Task:
    def score(outputs: Sequence[Arrays]) -> float:
        return detection.mean_average_precision([detection.from_yolox(each["output"], 416) for each in outputs], test)

    calibration, test = coco(data)
    model = data / "models/yolox_nano.onnx"
    return Task(model, [*map(yolox_sample, calibration)], [*map(yolox_sample, test)], "mAP", score)


def deim(data: Path, folder: Path) -> Task:
    """It chooses with TopK twice: its queries, and then its answers."""

    def sample(path: Path) -> Arrays:
        return {"images": planes(photo(path, 320) / 255), "orig_target_sizes": np.array([Image.open(path).size])}

    def score(outputs: Sequence[Arrays]) -> float:
        found = [(each["boxes"][0, :100], each["scores"][0, :100], each["labels"][0, :100]) for each in outputs]
        return detection.mean_average_precision(found, test)

    calibration, test = coco(data)
    model = data / "models/deimv2_hgnetv2_atto_coco.onnx"
    return Task(model, [*map(sample, calibration)], [*map(sample, test)], "mAP", score)


def text_detector(data: Path, folder: Path) -> Task:
    """Words are written on every other photo. The score is the overlap of the text found with the words' cores."""
    side, words, random = 256, re.findall(r"[A-Za-z]{5,9}", topics["import"]), np.random.default_rng(0)

    def write_on(path: Path, lines: int) -> tuple[Arrays, Array]:
        image = Image.fromarray(photo(path, side).astype(np.uint8))
        pen, cores = ImageDraw.Draw(image), np.zeros((side, side), bool)
        for line in range(lines):
            place, word = (int(random.integers(8, 120)), 16 + 60 * line), str(random.choice(words))
            font = ImageFont.load_default(int(random.integers(16, 28)))
            pen.text(place, word, "white", font, stroke_width=1, stroke_fill="black")
            left, top, right, bottom = map(int, pen.textbbox(place, word, font))
            inset = (bottom - top) // 5
            cores[top + inset : bottom - inset, left + inset : right - inset] = True
        return {"x": planes((np.asarray(image)[..., ::-1] / 255 - MEAN) / DEVIATION)}, cores

    def overlap(outputs: Sequence[Arrays]) -> float:
        found = np.array([next(iter(output.values()))[0, 0] > 0.3 for output in outputs])
        truth = np.array([cores for _, cores in test])
        return 100 * float((found & truth).sum() / (found | truth).sum())

    calibration, test = ([write_on(path, 4 * (i // 2 % 2)) for i, path in enumerate(paths)] for paths in coco(data))
    return Task(data / "models/ppocrv3_det_en.onnx", [x for x, _ in calibration], [x for x, _ in test], "IoU", overlap)


def stereo(data: Path, folder: Path) -> Task:
    """RAFT as a stereo matcher. One scene calibrates, upright and upside down in four orders of its colours."""

    def view(scene: str, name: str, mode: str) -> Array:
        return np.asarray(Image.open(data / "stereo" / scene / name).convert(mode), np.float32)[:368, :448]

    def pair(scene: str, step: int, colours: list[int]) -> Arrays:
        views = {"image1": "im2.png", "image2": "im6.png"}
        return {name: planes(view(scene, file, "RGB")[::step, :, colours]) for name, file in views.items()}

    def within_a_pixel(outputs: Sequence[Arrays]) -> float:
        truth = view("teddy", "disp2.png", "L") / 4
        return 100 * float(np.mean(np.abs(-outputs[0]["flow"][0, 0] - truth)[truth > 0] < 1))

    orders = [[0, 1, 2], [2, 1, 0], [1, 2, 0], [0, 2, 1]]
    calibration = [pair("cones", step, colours) for step in (1, -1) for colours in orders]
    model = data / "models/raft_small_368x448_iter12.onnx"
    return Task(model, calibration, [pair("teddy", 1, orders[0])], "within 1 px", within_a_pixel)


TASKS = {
    "resnet-18": resnet,
    "resnet-18-no-mean": resnet_with_no_mean,
    "vit-base": vit_base,
    "yolox-nano": yolox,
    "deim-atto": deim,
    "distilgpt2": language_model,
    "minilm": embedder,
    "pp-ocr": text_detector,
    "raft-small": stereo,
}
