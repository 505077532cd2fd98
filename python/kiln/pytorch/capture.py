"""A module as stages: ONNX files for kiln, and graphs for what stays in PyTorch."""

import contextlib
import copy
import functools
import logging
import math
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln._data import save_batch
from kiln.errors import UnsupportedError
from kiln.pytorch.attributes import outline_of
from kiln.pytorch.export import Axes, example_values, trace, write_onnx
from kiln.pytorch.partition import Cutter, Piece
from kiln.pytorch.pipeline import Wiring
from kiln.pytorch.signature import Flat, Signature

logger = logging.getLogger("kiln")


@dataclass(frozen=True)
class Partitioning:
    truncate_double: bool = False
    min_block_size: int = 5
    require_full_compilation: bool = False
    torch_executed_ops: Collection[Any] = ()

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "Partitioning":
        return cls(**{each.name: options.pop(each.name) for each in fields(cls) if each.name in options})


@dataclass
class Stage:
    eager: nn.Module
    inputs: list[str]
    extents: list[list[Any]]
    """Of each input: its expression in the symbols of the module's inputs, and its value in the example."""
    output_types: list[torch.dtype]
    operators: list[str]
    onnx: Path | None = None
    reasons: dict[str, str] = field(default_factory=dict)
    data: Path | None = None
    validation: Path | None = None


class Folder(tempfile.TemporaryDirectory[str]):
    """Goes, without a warning, when nothing needs it."""

    def __del__(self) -> None:
        self.cleanup()

    def new(self, suffix: str = "") -> Path:
        return Path(tempfile.mkdtemp(dir=self.name)) / f"stage{suffix}"


def extents_of(fake: Any, example: Any) -> list[Any]:
    sizes = zip(getattr(fake, "shape", ()), getattr(example, "shape", ()), strict=False)
    return [(size.node.expr if isinstance(size, torch.SymInt) else None, real) for size, real in sizes]


def dynamic_axes(fake: Any) -> list[int]:
    return [axis for axis, size in enumerate(fake.shape) if isinstance(size, torch.SymInt)]


def bounds_of(exported: Any, extents: list[Any]) -> list[tuple[int, float]]:
    """Tracing takes every dynamic extent to be 2 or more, though the graph holds for less."""

    def bounds(symbol: Any) -> tuple[int, float]:
        limits = exported.range_constraints.get(symbol)
        if limits is None:
            return 0, math.inf
        return int(limits.lower) if limits.lower > 2 else 0, int(limits.upper) if limits.upper < 2**62 else math.inf

    return [(real, real) if symbol is None or symbol.is_number else bounds(symbol) for symbol, real in extents]


@contextlib.contextmanager
def for_inference(module: nn.Module) -> Iterator[None]:
    """Leaves the module's modes and buffers as they were."""
    modes = {each: each.training for each in module.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    for each in modes:
        each.training = False
    try:
        with torch.no_grad():
            yield
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)
    finally:
        for each, mode in modes.items():
            each.training = mode


class Capture:
    def __init__(
        self, module: nn.Module, signature: Signature, examples: Sequence[Tensor], dynamic: Axes, how: Partitioning
    ) -> None:
        self.folder, self.how, self.module = Folder(prefix="kiln-"), how, module
        self.examples, self.stages = examples, list[Stage]()
        self.state: list[str] = []
        """The paths of the tensors that a call changes."""
        original = outline_of(module)
        with for_inference(module):
            flat = Flat(module, signature)
            exported = trace(flat, examples, dynamic)
            fake_inputs, fake_outputs = example_values(exported)
            self.extents = list(map(extents_of, fake_inputs, examples))
            names, outputs = signature.names, signature.output_names
            bounds = [bounds_of(exported, extents) for extents in self.extents]
            self.wiring = Wiring(signature, bounds, names, [(names, outputs)], outputs, original)
            try:
                if how.torch_executed_ops:
                    raise UnsupportedError("torch_executed_ops is set")
                operators = [str(node.target) for node in exported.graph.nodes if node.op == "call_function"]
                onnx = self.write(exported, names, outputs)
                self.stages = [Stage(flat, names, self.extents, [each.dtype for each in fake_outputs], operators, onnx)]
            except UnsupportedError as fault:
                logger.info("The module must be partitioned: %s", fault)
                self.partition(exported)

    def write(self, exported: Any, inputs: list[str], outputs: list[str]) -> Path:
        path = self.folder.new(".onnx")
        write_onnx(exported, inputs, outputs, path, self.how.truncate_double)
        return path

    def write_piece(self, piece: Piece, values: dict[str, Any]) -> Path:
        inputs, outputs = [node.name for node in piece.inputs], [f"{node.name}:out" for node in piece.outputs]
        axes = [dynamic_axes(node.meta["val"]) for node in piece.inputs]
        return self.write(trace(piece.module, [values[name] for name in inputs], axes), inputs, outputs)

    def partition(self, exported: Any) -> None:
        cutter = Cutter(exported)
        interpreter = torch.fx.Interpreter(cutter.module, garbage_collect_values=False)
        interpreter.run(*[example.clone() for example in self.examples])
        values = {node.name: value for node, value in interpreter.env.items()}

        def probe(piece: Piece) -> str | None:
            try:
                self.write_piece(piece, values)
            except UnsupportedError as fault:
                return str(fault)
            return None

        kept = [str(each).removeprefix("torch.ops.") for each in self.how.torch_executed_ops]
        pieces = cutter.cut(probe, kept, 1 if self.how.require_full_compilation else self.how.min_block_size)
        self.stages = [self.stage_of(piece, values) for piece in pieces]
        self.state = [path.removeprefix("wrapped.") for path in cutter.state]
        # Decomposing may rename the symbols.
        self.extents = [extents_of(node.meta["val"], values[node.name]) for node in cutter.inputs]
        self.wiring.inputs, self.wiring.outputs = names_of(cutter.inputs), names_of(cutter.outputs)
        self.wiring.stages = [(names_of(piece.inputs), names_of(piece.outputs)) for piece in pieces]
        reasons = {name: reason for stage in self.stages for name, reason in stage.reasons.items()}
        listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        if reasons and self.how.require_full_compilation:
            raise UnsupportedError(f"require_full_compilation is set, and kiln cannot take:{listed}")
        if reasons:
            logger.warning("These stay in PyTorch:%s", listed)

    def stage_of(self, piece: Piece, values: dict[str, Any]) -> Stage:
        extents = [extents_of(node.meta.get("val"), values[node.name]) for node in piece.inputs]
        types = [getattr(values[node.name], "dtype", None) for node in piece.outputs]
        stage = Stage(piece.module, names_of(piece.inputs), extents, types, piece.operators, reasons=piece.reasons)
        try:
            stage.onnx = None if piece.reasons else self.write_piece(piece, values)
        except UnsupportedError as fault:
            stage.reasons = dict.fromkeys(piece.operators, f"its run was refused as a whole: {fault}")
        return stage

    def shapes_at(self, stage: Stage, shapes: Sequence[Sequence[int]]) -> dict[str, Sequence[int]]:
        """Of the stage's inputs, where the module's have `shapes`. An extent that data decides is the example's."""
        symbols = {
            symbol: size
            for extents, shape in zip(self.extents, shapes, strict=True)
            for (symbol, _), size in zip(extents, shape, strict=True)
            if symbol is not None and not symbol.is_number
        }

        def size_of(symbol: Any, real: int) -> int:
            return real if symbol is None or not (size := symbol.subs(symbols)).is_number else int(size)

        return {
            name: [size_of(*extent) for extent in extents]
            for name, extents in zip(stage.inputs, stage.extents, strict=True)
        }

    def record(self, batches: Iterable[Sequence[Any]], role: str = "data") -> None:
        """Saves what each of kiln's stages gets, as its `data` or its `validation`. The batches are read once."""

        def save_and_run(stage: Stage, number: int, *tensors: Tensor) -> Sequence[Any]:
            if folder := getattr(stage, role):
                save_batch(folder, number, stage.inputs, tensors)
            is_read = stage is not self.stages[-1]
            results: Sequence[Any] = stage.eager(*tensors) if is_read else [None] * len(stage.output_types)
            return results

        for stage in self.stages:
            setattr(stage, role, self.folder.new() if stage.onnx and stage.inputs else None)
        with for_inference(nn.ModuleList([self.module, *(stage.eager for stage in self.stages)])):
            for number, batch in enumerate(batches):
                tensors = [a.to(b, copy=True) for a, b in zip(batch, self.examples, strict=True)]
                self.wiring.check([tensor.shape for tensor in tensors])
                self.wiring.run([functools.partial(save_and_run, stage, number) for stage in self.stages], tensors)


def snapshot(stages: Sequence[Stage]) -> list[Any]:
    """Copies of the stages that stay in PyTorch, which share no tensor with the module. None for the others."""
    return copy.deepcopy([None if stage.onnx else stage.eager for stage in stages])


def names_of(nodes: Iterable[torch.fx.Node]) -> list[str]:
    return [node.name for node in nodes]
