"""Calibration data as calls of a module. It is read once, before tracing, since its shapes decide what is dynamic."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kiln._data import batches_of, is_call, is_tensor
from kiln.errors import UsageError
from kiln.pytorch.capture import Folder, for_inference
from kiln.pytorch.examples import first_weight
from kiln.pytorch.signature import Arguments, Signature


def binds(module: nn.Module, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def arguments_in(batch: Any, module: nn.Module) -> Arguments:
    """What the module requires of a tuple, or can take of a mapping, on its device. Labels are left out."""
    parameters, weight = inspect.signature(module.forward).parameters, first_weight(module)
    required = sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters.values()
    )

    def moved(value: Any) -> Tensor:
        tensor = torch.as_tensor(value, device=weight.device)
        return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

    if is_call(batch) and binds(module, *batch):
        arguments: Arguments = batch[0], {name: value for name, value in batch[1].items() if name != "labels"}
    elif isinstance(batch, Mapping):
        arguments = (), {name: batch[name] for name in parameters if name in batch and name != "labels"}
    else:
        arguments = list(batch[: max(required, 1)]) if isinstance(batch, (list, tuple)) else [batch], {}
    arguments = pytree.tree_map_only(is_tensor, moved, arguments)
    return arguments


class Calls:
    """Kept on disk. Without a signature, the first call gives it."""

    def __init__(self, module: nn.Module, signature: Signature | None = None) -> None:
        self.module, self.folder = module, Folder(prefix="kiln-")
        self.shapes: list[list[torch.Size]] = []
        if signature:
            self.signature = signature

    def add(self, tensors: list[Any]) -> None:
        copies = [torch.as_tensor(tensor).clone() for tensor in tensors]
        torch.save(copies, Path(self.folder.name) / str(len(self.shapes)))
        self.shapes.append([tensor.shape for tensor in copies])

    def note(self, _: object, args: Any, kwargs: Any) -> None:
        if not hasattr(self, "signature"):
            self.signature = Signature(self.module, args, kwargs)
        self.add(self.signature.flatten(args, kwargs))

    def watch(self, loop: Callable[[nn.Module], object]) -> "Calls":
        with self.module.register_forward_pre_hook(self.note, with_kwargs=True), for_inference(self.module):
            loop(self.module)
        if not self.shapes:
            raise UsageError("forward_loop never called the module")
        return self

    def read(self, data: Any) -> "Calls":
        if isinstance(data, (str, Path)):
            raise UsageError("a module's data is an iterable of batches; a path goes with an ONNX file")
        for batch in batches_of(data, len(self.signature.names) if hasattr(self, "signature") else 1):
            if hasattr(self, "signature"):
                self.add(self.signature.flatten_batch(batch))
            else:
                self.note(None, *arguments_in(batch, self.module))
        if not self.shapes:
            raise UsageError("the data has no batches; an iterator that was read before is empty")
        return self

    def __iter__(self) -> Iterator[list[Tensor]]:
        return (torch.load(Path(self.folder.name) / str(number)) for number in range(len(self.shapes)))

    def varying_axes(self, examples: list[Tensor], also: list[list[int]]) -> list[list[int]]:
        columns = zip([example.shape for example in examples], *self.shapes, strict=True)
        varying = [
            [a for a, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1] for shapes in columns
        ]
        return [sorted({*a, *b}) for a, b in zip(varying, also, strict=True)]


def grown(tensor: Tensor, axes: list[int]) -> Tensor:
    """Tracing would fix an extent of 1."""
    for axis in axes:
        tensor = torch.cat([tensor, tensor], axis) if tensor.shape[axis] == 1 else tensor
    return tensor
