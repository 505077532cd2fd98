"""Six well-known networks from Hugging Face, as ONNX with dynamic shapes.

python -m benchmarks.networks FOLDER [--seeded] [NAME ...]

The trained DETR needs timm and torchvision.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


def tokens(batch: int, length: int) -> Arrays:
    """Each row is padded more than the one before it."""
    lengths = length - np.arange(batch)[:, None] * length // (2 * batch)
    return {
        "input_ids": np.random.default_rng(0).integers(1000, 20000, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype(np.int64),
    }


def images(batch: int, height: int, width: int) -> Arrays:
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, height, width), np.float32)}


def spectrograms(batch: int) -> Arrays:
    return {"input_features": np.random.default_rng(0).uniform(-1, 1, (batch, 80, 3000)).astype(np.float32)}


@dataclass(frozen=True)
class Network:
    hub_name: str
    model_class: str
    outputs: list[str]
    make_inputs: Callable[..., Arrays]
    sizes: list[tuple[int, ...]]  # arguments for make_inputs; the first is the exporter's example
    dynamic_axes: dict[int, str]
    dynamo: bool  # which of PyTorch's two exporters writes it
    config: dict[str, Any] = field(default_factory=dict)  # where the trained model differs from its class's defaults
    part: str = ""  # a submodule to export instead of the whole

    def batches(self) -> list[Arrays]:
        return [self.make_inputs(*size) for size in self.sizes]


TEXT_AXES = {0: "batch", 1: "length"}
IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
HIDDEN = ["last_hidden_state"]

NETWORKS = {
    "bert": Network(
        "google-bert/bert-base-uncased",
        "BertModel",
        [*HIDDEN, "pooler_output"],
        tokens,
        [(3, 37), (1, 128)],
        TEXT_AXES,
        dynamo=True,
    ),
    "resnet50": Network(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        ["logits"],
        images,
        [(2, 160, 200), (1, 224, 224)],
        IMAGE_AXES,
        dynamo=False,
        config={"num_labels": 1000},
    ),
    "gpt2": Network(
        "openai-community/gpt2", "GPT2LMHeadModel", ["logits"], tokens, [(2, 19), (1, 64)], TEXT_AXES, dynamo=True
    ),
    "detr": Network(
        "facebook/detr-resnet-50",
        "DetrForObjectDetection",
        ["logits", "pred_boxes"],
        images,
        [(2, 224, 288), (1, 400, 333)],
        IMAGE_AXES,
        dynamo=False,
        config={"num_labels": 91, "backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}},
    ),
    "dinov2": Network(
        "facebook/dinov2-small",
        "Dinov2Model",
        HIDDEN,
        images,
        [(2, 126, 182), (1, 224, 224)],
        IMAGE_AXES,
        dynamo=False,
        config={"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14},
    ),
    "whisper-encoder": Network(
        "openai/whisper-tiny",
        "WhisperModel",
        HIDDEN,
        spectrograms,
        [(2,), (1,)],
        {0: "batch"},
        dynamo=True,
        part="encoder",
    ),
}


def export(name: str, folder: Path, seeded: bool) -> Path:
    """Does nothing if the file is there. With `seeded` it needs no network."""
    path = folder / f"{name}{'-seeded' if seeded else ''}.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    network = NETWORKS[name]
    model_class = getattr(transformers, network.model_class)
    torch.manual_seed(0)
    if seeded:
        model = model_class(model_class.config_class(**network.config))
    else:
        model = model_class.from_pretrained(network.hub_name)
    model.config.use_cache = False
    example = {key: torch.from_numpy(array) for key, array in network.batches()[0].items()}

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.get_submodule(network.part)

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            results = self.model(**dict(zip(example, inputs, strict=True)))
            return tuple(results[output] for output in network.outputs)

    folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Positional().eval(),
            tuple(example.values()),
            unfinished,
            input_names=list(example),
            output_names=network.outputs,
            dynamo=network.dynamo,
            dynamic_shapes=((network.dynamic_axes,) * len(example),) if network.dynamo else None,
            dynamic_axes=None if network.dynamo else dict.fromkeys(example, network.dynamic_axes),
            external_data=False,
            verbose=False,
        )
    return unfinished.rename(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--seeded", action="store_true", help="seeded weights instead of the trained ones")
    options = parser.parse_intermixed_args()
    for chosen in options.names:
        print(export(chosen, options.folder, options.seeded))
