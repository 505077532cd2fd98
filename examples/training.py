"""Winning back what INT8 lost, by training: python -m examples.training FOLDER

A small network tells noisy patterns apart. One hidden channel is an outlier, and the recipe has one scale a tensor and
no smoothing, so the other channels are nearly rounded away. Accuracies are of kiln engines, on held-out data.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import kiln

CLASSES, SIZE, BATCH = 10, 12, 64


def make_batches(patterns: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    labels = torch.randint(CLASSES, (count, BATCH))
    return list(zip(patterns[labels] + 3 * torch.randn(count, BATCH, 3, SIZE, SIZE), labels, strict=True))


def train(batches: list[tuple[Tensor, Tensor]]) -> nn.Module:
    first, second = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, 2)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 4 * 4, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for images, labels in batches * 3:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    with torch.no_grad():  # the function stays the same
        sizes = torch.tensor([150.0] + [1.0] * 31)
        first.weight *= sizes[:, None, None, None]
        first.bias *= sizes
        second.weight /= sizes[:, None, None]
    return model.eval()


def accuracy(module: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> float:
    return 100 * float(torch.cat([module(images).argmax(1) == labels for images, labels in batches]).float().mean())


def main(folder: Path) -> dict[str, float]:
    torch.manual_seed(0)
    patterns = torch.randn(CLASSES, 3, SIZE, SIZE)
    training, held_out = make_batches(patterns, 200), make_batches(patterns, 64)
    model, example = train(training), training[0][0]
    recipe = {"quant_cfg": {"*weight_quantizer": {"num_bits": 8}, "*input_quantizer": {"num_bits": 8}}}
    quantized = kiln.quantize(model, recipe, data=[images for images, _ in training[:8]], hold_out=0, max_error="none")

    distilled = kiln.fine_tune(kiln.fake_quantize(quantized), training, teacher=model, epochs=2, learning_rate=1e-3)
    labelled = kiln.fine_tune(kiln.fake_quantize(quantized), training, epochs=2, learning_rate=1e-3)
    folder.mkdir(parents=True, exist_ok=True)
    distilled.export(folder / "distilled.onnx")

    modules = {"FP32": model, "INT8": quantized, "INT8, distilled": distilled, "INT8, trained on labels": labelled}
    return {name: accuracy(kiln.compile(module, example), held_out) for name, module in modules.items()}


if __name__ == "__main__":
    for name, percent in main(Path(sys.argv[1])).items():
        print(f"{name:24} {percent:.1f}%")
