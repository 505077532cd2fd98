"""The networks that are timed. Their weights are seeded, and like trained ones they leave no arithmetic to drop."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import architectures


@dataclass(frozen=True)
class Subject:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of one sample: an image, or a row of tokens
    is_convolutional: bool = False

    def batch(self, size: int) -> Tensor:
        return torch.rand(size, *self.shape) if len(self.shape) > 1 else torch.randint(30000, (size, *self.shape))

    def seeded(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.make().eval()
        if self.is_convolutional:
            return architectures.normalised(model, self.batch(4))
        for parameter in model.parameters():
            if parameter.min() == parameter.max():  # a fresh bias is all zeros, and a fresh gain all ones
                parameter.data += torch.randn_like(parameter) * 0.02
        return model


def vit_large() -> nn.Module:
    from examples import vit

    return vit.seeded_large()


def bert_base() -> nn.Module:
    import transformers

    return transformers.BertModel(transformers.BertConfig())


def dinov2_base() -> nn.Module:
    import transformers

    return transformers.Dinov2Model(transformers.Dinov2Config())


SUBJECTS = {
    "vit-l": Subject(vit_large, (3, 224, 224)),
    "yolox-l": Subject(architectures.Yolox, (3, 640, 640), True),
    "resnet-50": Subject(architectures.resnet50, (3, 224, 224), True),
    "bert-base": Subject(bert_base, (128,)),
    "resnext-50": Subject(lambda: architectures.resnet50(groups=32), (3, 224, 224), True),
    "mobilenet-v2": Subject(architectures.mobilenet_v2, (3, 224, 224), True),
    "dinov2-b": Subject(dinov2_base, (3, 224, 224)),
}


@torch.no_grad()  # type: ignore[untyped-decorator]
def export(name: str, folder: Path) -> None:
    """Writes NAME.onnx with a dynamic batch, unless it is there, and NAME.npy to calibrate on."""
    subject, path = SUBJECTS[name], folder / f"{name}.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    np.save(path.with_suffix(".npy"), subject.batch(8).numpy())
    if path.exists():
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},), "verbose": False}
        torch.onnx.export(subject.seeded(), (subject.batch(2),), path, **options)
