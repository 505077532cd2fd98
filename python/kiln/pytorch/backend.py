"""torch.compile(backend="kiln"). Its `options` are those of kiln.compile."""

import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from kiln._data import batches_of
from kiln.errors import UnsupportedError
from kiln.pytorch.compiled import CompiledModule
from kiln.pytorch.compiler import compile_examples
from kiln.pytorch.examples import Examples
from kiln.pytorch.gradients import refusing_gradients
from kiln.pytorch.signature import Signature
from kiln.pytorch.weights import Watch, places_of

logger = logging.getLogger("kiln")
EAGER_BUILDS = 8  # of one graph, made at the first call that needs them
PATIENCE = 32  # after those, a build waits for this many calls with the same weights and numbers
MOST_VERSIONS = 256


class Bound(nn.Module):
    """A graph with its weights built in, as copies, whose arguments are the other tensors."""

    def __init__(self, graph: "Graph", arguments: Sequence[Any]) -> None:
        super().__init__()
        self.body, self.sizes, self.inputs = graph.module, graph.sizes, graph.inputs
        self.numbers = {index: arguments[index] for index in graph.numbers}
        for index in graph.weights:
            self.register_buffer(f"weight{index}", arguments[index].detach().clone())

    def forward(self, *tensors: Tensor) -> Any:
        values = dict(zip(self.inputs, tensors, strict=True)) | self.numbers
        values |= {
            int(name.removeprefix("weight")): weight
            for name, weight in self.named_buffers(recurse=False, remove_duplicate=False)
        }
        values |= {index: values[source].shape[axis] for index, (source, axis) in self.sizes.items()}
        return self.body(*[values[index] for index in range(len(values))])


class Version:
    """A graph's engines for one set of weights. They are dropped when those change."""

    def __init__(self, weights: Mapping[int, Tensor]) -> None:
        self.owners = [weakref.ref(weight) for weight in weights.values()]
        self.adopt(None, weights)

    def adopt(self, compiled: CompiledModule | None, weights: Mapping[int, Tensor]) -> None:
        """What the graph itself changes is in no engine. PyTorch's stages are given the module's own."""
        self.compiled, self.calls = compiled, 0
        names = [] if compiled is None else compiled.report["state"]
        self.state = [int(name.removeprefix("weight")) for name in names]
        self.built_in = [index for index in weights if index not in self.state]
        for part in [] if compiled is None else compiled.modules():
            for index in self.state:
                if f"weight{index}" in part._buffers:
                    part._buffers[f"weight{index}"] = weights[index].detach()
        self.watch = Watch([weights[index] for index in self.built_in])
        self.places = places_of([weights[index] for index in self.state])

    def is_stale(self, weights: Mapping[int, Tensor]) -> bool:
        has_moved = self.places != places_of([weights[index] for index in self.state])
        return has_moved or self.watch.has_changed([weights[index] for index in self.built_in])


class Graph:
    """Dynamo passes weights as arguments, and reuses a graph for others. Each set of them gets its own engines."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.module, self.options = module, dict(options)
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
        if isinstance(data := options.get("data"), Iterator) or hasattr(data, "get_next"):  # each build reads it
            self.options["data"] = list(batches_of(data, len(self.inputs)))
        self.versions: dict[Any, Version] = {}
        self.builds, self.is_refused, self.has_warned = 0, False, False

    def compile(self, arguments: Sequence[Any]) -> CompiledModule | None:
        tensors = [arguments[index] for index in self.inputs]
        examples = Examples(tensors, self.dynamic, [(tuple(tensor.shape),) * 3 for tensor in tensors], True)
        bound = Bound(self, arguments)
        self.builds += 1
        try:
            if self.returns_views or not tensors:
                raise UnsupportedError("it has no inputs, or returns a view of one")
            signature = Signature(bound, tensors, {})
            return compile_examples(bound, signature, examples, self.options)
        except UnsupportedError as fault:
            if self.options.get("require_full_compilation"):
                raise
            logger.warning("A graph stays in PyTorch: %s", fault)
            self.is_refused = True
            return None

    def version_for(self, weights: Mapping[int, Tensor], numbers: Sequence[Any]) -> Version:
        key = (*map(id, weights.values()), *numbers)
        version = self.versions.get(key)
        if version is None:
            alive = [(a, b) for a, b in self.versions.items() if all(owner() is not None for owner in b.owners)]
            version = Version(weights)
            self.versions = dict(alive[-MOST_VERSIONS:]) | {key: version}
        elif version.is_stale(weights):
            version.adopt(None, weights)
        return version

    def engines_for(self, arguments: Sequence[Any]) -> CompiledModule | None:
        weights = {index: arguments[index] for index in self.weights}
        version = self.version_for(weights, [arguments[index] for index in self.numbers])
        version.calls += 1
        if version.compiled is not None:
            return version.compiled
        if self.builds < EAGER_BUILDS or version.calls > PATIENCE or self.options.get("require_full_compilation"):
            version.adopt(self.compile(arguments), weights)
        elif not self.has_warned:
            self.has_warned = True
            logger.warning("A graph's weights or numbers keep changing; it runs in PyTorch until they settle")
        return version.compiled

    def __call__(self, *arguments: Any) -> Any:
        compiled = None if self.is_refused else self.engines_for(arguments)
        if compiled is None:
            return self.module(*arguments)
        with torch.no_grad():
            outputs = compiled(*[arguments[index] for index in self.inputs])
        return refusing_gradients(outputs, arguments)


def storages(values: Sequence[Any]) -> set[int]:
    return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}


def backend(module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Graph:
    return Graph(module, examples, options or {})
