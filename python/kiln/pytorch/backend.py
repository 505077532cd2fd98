"""torch.compile(backend="kiln"). Its `options` are those of kiln.compile."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from kiln.errors import KilnError, UnsupportedError
from kiln.pytorch.compiler import compile_examples
from kiln.pytorch.examples import Examples
from kiln.pytorch.signature import Signature

logger = logging.getLogger("kiln")
MOST_VERSIONS = 8


class NoGradient(torch.autograd.Function):
    """Makes backward() fail, where it would otherwise silently miss this graph."""

    @staticmethod
    def forward(_: Any, output: Tensor, source: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(*_: Any) -> None:
        raise KilnError("kiln compiles for inference, and has no gradients")


class Bound(nn.Module):
    """A graph with its weights built in, whose arguments are the other tensors."""

    def __init__(self, graph: "Graph", arguments: Sequence[Any]) -> None:
        super().__init__()
        self.body, self.sizes, self.inputs = graph.module, graph.sizes, graph.inputs
        self.numbers = {index: arguments[index] for index in graph.numbers}
        for index in graph.weights:
            self.register_buffer(f"weight{index}", arguments[index].detach())

    def forward(self, *tensors: Tensor) -> Any:
        values = dict(zip(self.inputs, tensors, strict=True)) | self.numbers
        values |= {
            int(name.removeprefix("weight")): weight
            for name, weight in self.named_buffers(recurse=False, remove_duplicate=False)
        }
        values |= {index: values[source].shape[axis] for index, (source, axis) in self.sizes.items()}
        return self.body(*[values[index] for index in range(len(values))])


class Graph:
    """Dynamo passes weights as arguments, and reuses a graph for others. Each set of them gets its own engines."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.module, self.options = module, options
        placeholders = module.graph.find_nodes(op="placeholder")
        fakes = [node.meta["example_value"] for node in placeholders]
        tensors = [index for index, fake in enumerate(fakes) if isinstance(fake, Tensor)]
        self.weights = [
            i for i in tensors if isinstance(examples[i], nn.Parameter) or "_buffers_" in placeholders[i].name
        ]
        self.inputs = [index for index in tensors if index not in self.weights]
        self.dynamic = [[a for a, n in enumerate(fakes[i].shape) if isinstance(n, torch.SymInt)] for i in self.inputs]
        extents = {
            str(fakes[i].shape[a]): (i, a) for i, axes in zip(self.inputs, self.dynamic, strict=True) for a in axes
        }
        others = [index for index in range(len(fakes)) if index not in tensors]
        self.sizes = {index: extents[str(fakes[index])] for index in others if str(fakes[index]) in extents}
        self.numbers = [index for index in others if index not in self.sizes]
        outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
        self.returns_views = bool(storages(fakes) & storages(outputs))
        self.versions: dict[Any, tuple[Callable[..., Any] | None, object]] = {}

    def compile(self, arguments: Sequence[Any]) -> Callable[..., Any] | None:
        tensors = [arguments[index] for index in self.inputs]
        examples = Examples(tensors, self.dynamic, [(tuple(tensor.shape),) * 3 for tensor in tensors], True)
        bound = Bound(self, arguments)
        try:
            if self.returns_views or not tensors:
                raise UnsupportedError("it has no inputs, or returns a view of one")
            if len(self.versions) == MOST_VERSIONS:
                raise UnsupportedError("its weights or its numbers keep changing")
            return compile_examples(bound, Signature(bound, tensors, {}), examples, **self.options)
        except UnsupportedError as fault:
            if self.options.get("require_full_compilation"):
                raise
            logger.warning("A graph stays in PyTorch: %s", fault)
            return None

    def __call__(self, *arguments: Any) -> Any:
        weights = [arguments[index] for index in self.weights]
        key = (
            *[(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights],
            *[arguments[index] for index in self.numbers],
        )
        if key not in self.versions and len(self.versions) <= MOST_VERSIONS:
            held = [weight.detach() for weight in weights]  # so that no other tensor takes their addresses
            self.versions[key] = self.compile(arguments), held
        compiled, _ = self.versions.get(key, (None, None))
        if not compiled:
            return self.module(*arguments)
        outputs = compiled(*[arguments[index] for index in self.inputs])
        source = torch.is_grad_enabled() and next((a for a in arguments if getattr(a, "requires_grad", False)), False)
        if source is False:
            return outputs
        return [NoGradient.apply(x, source) if torch.is_tensor(x) and x.is_floating_point() else x for x in outputs]


def storages(values: Sequence[Any]) -> set[int]:
    return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}


def backend(module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Graph:
    return Graph(module, examples, options or {})
