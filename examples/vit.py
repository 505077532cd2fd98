"""Turn Hugging Face's ViT into ONNX, with a dynamic batch: `pixel_values` in, `logits` out.

python -m examples.vit google/vit-base-patch16-224 vit.onnx
"""

import argparse
import warnings
from pathlib import Path

import torch
import transformers


def seeded_small(attention: str, activation: str, layers: int = 2) -> torch.nn.Module:
    """For 32x32 images. Unlike a fresh model's, its biases are not zero and its attention is not uniform."""
    torch.manual_seed(0)
    model = untrained(attention, activation, width=64, layers=layers, heads=2, image_size=32, patch_size=8, labels=16)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.1
    return model


def seeded_large() -> torch.nn.Module:
    """ViT-L/16, for timing."""
    torch.manual_seed(0)
    return untrained("eager", "gelu_fast", width=1024, layers=24, heads=16, image_size=224, patch_size=16, labels=1000)


def untrained(
    attention: str, activation: str, *, width: int, layers: int, heads: int, labels: int, **sizes: int
) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(
        "vit",
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_labels=labels,
        hidden_act=activation,
        attn_implementation=attention,
        **sizes,
    )
    model: torch.nn.Module = transformers.ViTForImageClassification(config)
    return model.eval()


def trained(name: str) -> torch.nn.Module:
    model: torch.nn.Module = transformers.ViTForImageClassification.from_pretrained(name)
    return model.eval()


def export(
    model: torch.nn.Module, path: Path, exporter: str = "dynamo", image_size: int = 224, fixed_batch: int = 0
) -> Path:
    """`exporter` is "dynamo" or "torchscript"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    example = torch.rand(fixed_batch or 2, 3, image_size, image_size).to(next(model.parameters()).dtype)
    dynamo = exporter == "dynamo"
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (example,),
            path,
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamo=dynamo,
            dynamic_shapes=({0: "batch"},) if dynamo and not fixed_batch else None,
            dynamic_axes=None if dynamo or fixed_batch else {"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
            verbose=False,
        )
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help='a name on Hugging Face, a folder, or "seeded-large"')
    parser.add_argument("output", type=Path)
    parser.add_argument("--exporter", choices=["dynamo", "torchscript"], default="dynamo")
    options = parser.parse_args()
    network = seeded_large() if options.model == "seeded-large" else trained(options.model)
    export(network, options.output, options.exporter)
