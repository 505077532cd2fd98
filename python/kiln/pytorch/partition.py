"""Cutting an exported graph into runs of nodes that kiln takes, and runs that stay in PyTorch."""

import itertools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from kiln.pytorch.export import quietly

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


@dataclass
class Piece:
    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    operators: list[str]
    reasons: dict[str, str]
    """Why it stays in PyTorch, by operator. Empty for a piece that kiln takes."""


def is_mutation(node: fx.Node) -> bool:
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def is_mutated(node: fx.Node) -> bool:
    return any(is_mutation(user) and user.args[0] is node for user in node.users)


class Cutter:
    def __init__(self, exported: Any) -> None:
        with quietly():
            self.module = exported.run_decompositions({}).module(check_guards=False)
        self.inputs = [node for node in self.module.graph.nodes if node.op == "placeholder"]
        self.outputs = list(self.module.graph.output_node().args[0])
        # Weights and arithmetic on sizes are repeated in each piece that needs them, so only tensors pass between.
        self.repeated: set[fx.Node] = set()
        self.state = [node.target for node in self.module.graph.find_nodes(op="get_attr") if is_mutated(node)]
        self.units: list[list[fx.Node]] = []
        unit_of: dict[fx.Node, list[fx.Node]] = {}
        for node in self.module.graph.nodes:
            if self.is_repeatable(node):
                self.repeated.add(node)
            elif node.target is operator.getitem and node.args[0] in unit_of:
                unit_of[node.args[0]].append(node)
            elif node.op not in ("placeholder", "output") and not str(node.target).startswith("aten._assert"):
                self.units.append(unit_of.setdefault(node, [node]))

    def is_repeatable(self, node: fx.Node) -> bool:
        if node.op == "get_attr":
            return node not in self.outputs and not any(map(is_mutation, node.users))
        is_size = node.target is torch.ops.aten.sym_size.int
        return isinstance(node.meta.get("val"), SYMBOLIC) and (is_size or set(node.all_input_nodes) <= self.repeated)

    def extract(self, units: list[list[fx.Node]], reasons: dict[str, str]) -> Piece:
        own = [node for unit in units for node in unit]
        needed, inputs, pending = set(own), set[fx.Node](), list(own)
        while pending:
            for source in set(pending.pop().all_input_nodes) - needed:
                (needed if source in self.repeated else inputs).add(source)
                pending += [source] if source in self.repeated else []
        graph = fx.Graph()
        ordered = [node for node in self.module.graph.nodes if node in inputs]
        copies = {node: graph.placeholder(node.name) for node in ordered}
        for node in self.module.graph.nodes:
            if node in needed:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        members = set(own)
        outputs = [node for node in own if not members.issuperset(node.users)]
        graph.output(tuple(copies[node] for node in outputs))
        return Piece(
            fx.GraphModule(self.module, graph), ordered, outputs, [str(unit[0].target) for unit in units], reasons
        )

    def evident_reason(self, unit: list[fx.Node], kept: Collection[str]) -> str | None:
        head = unit[0]
        crossing = [node for node in (*head.all_input_nodes, *(unit[1:] or unit)) if node not in self.repeated]
        if str(head.target) in kept or str(getattr(head.target, "overloadpacket", "")) in kept:
            return "it is in torch_executed_ops"
        if is_mutation(head) or head.op == "get_attr":
            return "it is state, or changes a tensor in place"
        if not all(isinstance(node.meta.get("val"), Tensor) for node in crossing):
            return "it reads or gives something that is no tensor"
        return None

    def cut(self, probe: Callable[[Piece], str | None], kept: Collection[str], smallest: int) -> list[Piece]:
        """`probe` says why kiln cannot take a piece. It is asked once for each operator, types and settings."""
        verdicts: dict[str, str | None] = {}
        reasons: list[str | None] = []
        for unit in self.units:
            types = fx.map_arg(unit[0].args, lambda node: getattr(node.meta.get("val"), "dtype", None))
            key = str((unit[0].target, [each for each in types if isinstance(each, (torch.dtype, str))]))
            evident = self.evident_reason(unit, kept)
            if not evident and key not in verdicts:
                verdicts[key] = probe(self.extract([unit], {})) if len(self.units) >= smallest else None
            reasons.append(evident or verdicts[key])
        for indices in runs([not reason for reason in reasons]):
            if len(indices) < smallest:
                for index in indices:
                    reasons[index] = reasons[index] or "its run is shorter than min_block_size"
        return [
            self.extract(
                [self.units[index] for index in indices],
                {str(self.units[index][0].target): reason for index in indices if (reason := reasons[index])},
            )
            for indices in runs([not reason for reason in reasons])
        ]


def runs(kinds: list[bool]) -> list[list[int]]:
    return [list(indices) for _, indices in itertools.groupby(range(len(kinds)), kinds.__getitem__)]
