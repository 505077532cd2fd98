"""A part that stays in PyTorch is saved as the text that torch.fx prints. That is parsed here, and never executed.

It may call PyTorch's operators and do arithmetic on sizes, and nothing else.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx, nn

from kiln.errors import UsageError

Values = dict[str, Any]
Expression = Callable[[Values], Any]

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
FUNCTIONS: dict[str, Any] = {each.__name__: each for each in (abs, complex, max, min, pow, round, slice, torch.device)}
FUNCTIONS |= {
    f"math{joint}{name}": getattr(math, name) for name in ("ceil", "floor", "sqrt", "trunc") for joint in "._"
}
FUNCTIONS |= {f"torch.{name}": each for name, each in vars(torch).items() if name.startswith(("sym_", "_sym_"))}
FUNCTIONS |= {"torch.Size": torch.Size, "torch.device": torch.device}
CONSTANTS: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "Ellipsis": Ellipsis}
CONSTANTS |= {
    f"torch.{name}": each
    for name, each in vars(torch).items()
    if isinstance(each, (torch.dtype, torch.layout, torch.memory_format))
}
HIGHER_ORDER = "associative_scan auto_functionalized auto_functionalized_v2 cond flex_attention map_impl scan".split()
HIGHER_ORDER += "while_loop with_effects wrap_with_autocast wrap_with_set_grad_enabled".split()
# The operators of PyTorch's own that reach files, other processes or the interpreter.
REFUSED = ("aten.from_file", "aten.save", "debugprims.", "prim.", "c10d", "_c10d", "symm_mem.", "profiler.", "inductor")


def refusal(node: ast.AST) -> UsageError:
    return UsageError(f"its graph has `{ast.unparse(node)[:80]}`, which is no operation on tensors")


def dotted(node: ast.expr) -> str:
    """Such as self.layers.0.weight, where the text has getattr(self.layers, "0").weight."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))], []):
            return f"{dotted(owner)}.{name}"
    raise refusal(node)


def operator_named(node: ast.expr) -> Any:
    match dotted(node).split("."):
        case ["torch", "ops", "higher_order", name] if name in HIGHER_ORDER:
            return getattr(torch.ops.higher_order, name)
        case ["torch", "ops", library, name, overload] if not f"{library}.{name}".startswith(REFUSED):
            try:
                found = getattr(getattr(torch._ops._OpNamespace(library), name), overload)
            except AttributeError:
                raise UsageError(f"it needs the operator {library}.{name}; import what defines that first") from None
            if isinstance(found, torch._ops.OpOverload):
                return found
    raise refusal(node)


class SavedGraph(nn.Module):
    """`members` are the tensors and the nested graphs that the text reads from `self`, by path."""

    def __init__(self, code: str, members: Mapping[str, Any]) -> None:
        super().__init__()
        self.code, self.slots = code, dict[str, str]()
        for index, (path, member) in enumerate(members.items()):
            self.slots[path] = f"member{index}"
            (self.add_module if isinstance(member, SavedGraph) else self.register_buffer)(f"member{index}", member)
        self.steps: list[tuple[list[str], Expression]] = []
        self.operations: list[str] = []
        # torch.fx puts a line before the function for each operator that it should not trace into.
        functions = [each for each in ast.parse(code).body if not ast.unparse(each).startswith("torch.fx._symbolic")]
        match functions:
            case [ast.FunctionDef("forward", arguments, body, [])]:
                self.arguments = [each.arg for each in arguments.args[1:]]
            case _:
                raise UsageError("its graph is not one function named forward")
        self.known = set(self.arguments)
        for statement in body:
            self.read_statement(statement)

    @classmethod
    def of(cls, module: "fx.GraphModule | SavedGraph") -> "SavedGraph":
        if isinstance(module, SavedGraph):
            return module
        members = {
            node.target: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")
        }
        return cls(module.code, {a: cls.of(b) if isinstance(b, fx.GraphModule) else b for a, b in members.items()})

    def members(self) -> dict[str, Any]:
        return {path: getattr(self, slot) for path, slot in self.slots.items()}

    def __reduce__(self) -> Any:
        return SavedGraph, (self.code, self.members())

    def read_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                names = [dotted(target) for target in targets]
                self.steps.append((names, self.read(value)))
                self.known.update(names)
                self.operations += names if isinstance(value, ast.Call) else []
            case ast.Return(ast.expr() as value):
                self.steps.append((["return"], self.read(value)))
            case ast.Pass():
                pass
            case _:
                raise refusal(statement)

    def read(self, node: ast.expr | None) -> Expression:
        match node:
            case None:
                return lambda _: None
            case ast.Constant(value):
                return lambda _: value
            case ast.Name(name) if name in self.known:
                return operator.itemgetter(name)
            case ast.Name() | ast.Attribute() | ast.Call(ast.Name("getattr")):
                return self.read_name(node)
            case ast.Tuple(items):
                return self.read_call(lambda *each: each, items)
            case ast.List(items):
                return self.read_call(lambda *each: list(each), items)
            case ast.Dict(keys, items):
                pairs = [(self.read(key), self.read(item)) for key, item in zip(keys, items, strict=True)]
                return lambda values: {key(values): item(values) for key, item in pairs}
            case ast.Slice(lower, upper, step):
                return self.read_call(slice, [lower, upper, step])
            case ast.Subscript(whole, index):
                return self.read_call(operator.getitem, [whole, index])
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
                return self.read_call(OPERATORS[type(sign)], [operand])
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in OPERATORS:
                return self.read_call(OPERATORS[type(sign)], [left, right])
            case ast.Call(function, arguments, keywords) if all(keyword.arg for keyword in keywords):
                return self.read_call(FUNCTIONS.get(dotted(function)) or operator_named(function), arguments, keywords)
        raise refusal(node)

    def read_name(self, node: ast.expr) -> Expression:
        name = dotted(node)
        if name.startswith("self.") and name.removeprefix("self.") in self.slots:
            slot = self.slots[name.removeprefix("self.")]
            return lambda values: getattr(values["self"], slot)
        constant = CONSTANTS[name] if name in CONSTANTS else operator_named(node)
        return lambda _: constant

    def read_call(self, function: Callable[..., Any], arguments: Any, keywords: Any = ()) -> Expression:
        positional, named = list(map(self.read, arguments)), {each.arg: self.read(each.value) for each in keywords}
        return lambda values: function(*[a(values) for a in positional], **{a: b(values) for a, b in named.items()})

    def forward(self, *inputs: Any) -> Any:
        values = dict(zip(self.arguments, inputs, strict=True), self=self)
        for names, expression in self.steps:
            values.update(dict.fromkeys(names, expression(values)))
        return values["return"]
