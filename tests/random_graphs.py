"""Seeded random graphs of views, broadcasts, concatenations, reductions and products, with shared and repeated values.

python tests/random_graphs.py FIRST COUNT   checks that fused equals unfused equals ONNX Runtime
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import kit

UNFUSED = (
    "-simplify=off -conv-as-matmul=off -attention=decomposed -sink-views=off -fold-affine=off "
    "-merge-products=off -fuse=off -reuse-memory=off"
)


class Builder:
    """Each `add_` method adds a node on a value of the given shape, and returns its result's name and shape."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.values, self.inputs = [], [], [], {}

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def noise(self, shape, scale=1.0):
        return np.asarray(self.random.standard_normal(shape) * scale, np.float32)

    def leaf(self, shape, scale=1.0):
        if self.random.random() < 0.7:
            return self.constant(self.noise(shape, scale))
        self.inputs[name := f"x{len(self.inputs)}"] = self.noise(shape, scale)
        return name

    def node(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def axis(self, shape):
        return int(self.random.integers(len(shape)))

    def add_unary(self, x, shape):
        return self.node(self.pick(["Relu", "Tanh", "Neg", "Sigmoid", "Abs", "Identity", "Erf"]), x), shape

    def add_binary(self, x, shape):
        def suits(other):
            return len(other) <= len(shape) and all(b in (1, a) for a, b in zip(shape[::-1], other[::-1], strict=False))

        other = self.pick([name for name, its in self.values if suits(its)])
        if self.random.random() < 0.4:
            other = self.leaf([self.pick([1, extent]) for extent in shape[self.axis(shape) :]])
        return self.node(self.pick(["Add", "Mul", "Sub", "Max"]), *self.pick([(x, other), (other, x)])), shape

    def add_transpose(self, x, shape):
        order = self.random.permutation(len(shape)).tolist()
        return self.node("Transpose", x, perm=order), [shape[axis] for axis in order]

    def add_reshape(self, x, shape):
        rest, result = int(np.prod(shape)), []
        for _ in range(self.random.integers(4)):
            result.append(self.pick([n for n in range(1, 13) if rest % n == 0]))
            rest //= result[-1]
        return self.node("Reshape", x, self.constant([*result, rest])), [*result, rest]

    def add_slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 1, 2, -1])
        start, end = int(self.random.integers(shape[axis])), 1000 * step
        kept = len(range(shape[axis])[start:end:step])
        return self.node("Slice", x, *(self.constant([n]) for n in (start, end, axis, step))), replaced(
            shape, axis, kept
        )

    def add_concat(self, x, shape):
        axis = self.axis(shape)
        alike = [
            (name, its)
            for name, its in self.values
            if len(its) == len(shape) and replaced(its, axis, 0) == replaced(shape, axis, 0)
        ]
        pieces = [(x, shape)] + [self.pick(alike) for _ in range(self.random.integers(1, 3))]
        return self.node("Concat", *(name for name, _ in pieces), axis=axis), replaced(
            shape, axis, sum(its[axis] for _, its in pieces)
        )

    def add_rotation(self, x, shape):
        axis = self.axis(shape)
        middle, along = self.constant([self.random.integers(shape[axis])]), self.constant([axis])
        head = self.node("Slice", x, self.constant([0]), middle, along)
        tail = self.node("Slice", x, middle, self.constant([1000]), along)
        return self.add_binary(self.node("Concat", self.node("Neg", tail), head, axis=axis), shape)

    def add_growing_concat(self, x, shape):
        axis, pieces = self.axis(shape), [x, self.add_unary(x, shape)[0]]
        self.values.append((self.node("Concat", *pieces, axis=axis), replaced(shape, axis, 2 * shape[axis])))
        pieces.insert(self.pick([0, 2]), self.add_binary(x, shape)[0])
        return self.node("Concat", *pieces, axis=axis), replaced(shape, axis, 3 * shape[axis])

    def add_group_norm(self, x, shape):
        if len(shape) < 3:
            return self.add_softmax(x, shape)
        groups = self.pick([n for n in range(1, shape[1] + 1) if shape[1] % n == 0])
        grouped = self.node("Reshape", x, self.constant([shape[0], groups, -1]))
        norm = self.node("InstanceNormalization", grouped, self.leaf([groups]), self.leaf([groups]), epsilon=1.0)
        return self.node("Reshape", norm, self.constant(shape)), shape

    def add_expand(self, x, shape):
        result = [self.pick([1, 3]) if extent == 1 else extent for extent in [1, *shape][len(shape) > 3 :]]
        return self.node("Expand", x, self.constant(result)), result

    def add_reduce(self, x, shape):
        axes = {self.axis(shape), self.axis(shape)}
        result = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
        reduced = self.node(self.pick(["ReduceMean", "ReduceMax"]), x, self.constant(sorted(axes)))
        return self.pick([(reduced, result), (self.node("Add", x, reduced), shape)])

    def add_softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.axis(shape)), shape

    def add_gather(self, x, shape):
        axis = self.axis(shape)
        return self.node(
            "Gather", x, self.constant(self.random.integers(-shape[axis], shape[axis], 3)), axis=axis
        ), replaced(shape, axis, 3)

    def add_scatter(self, x, shape):
        row = self.constant([[self.random.integers(shape[0])]])
        return self.node("ScatterND", x, row, self.leaf([1, *shape[1:]])), shape

    def add_running_sum(self, x, shape):
        return self.node("Tanh", self.node("CumSum", x, self.constant(self.axis(shape)))), shape

    def add_product(self, x, shape):
        width = self.pick([1, 4, 8, shape[-1]])
        product = self.node("MatMul", x, self.leaf([shape[-1], width], shape[-1] ** -0.5))
        return self.pick([product, self.node("Add", product, self.leaf([width]))]), [*shape[:-1], width]

    def add_attention(self, x, shape):
        if len(shape) < 2:
            return self.add_product(x, shape)
        keys = self.node(
            "Transpose", self.node("Tanh", x), perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        )
        scores = self.node("Mul", self.node("MatMul", x, keys), self.constant(np.float32(1 / shape[-1])))
        return self.node("MatMul", self.node("Softmax", scores), x), shape

    def add_convolution(self, x, shape):
        if len(shape) != 4:
            return self.add_product(x, shape)
        taps, groups = self.pick([1, 3]), self.pick([1, shape[1]])
        filters = self.leaf([shape[1], shape[1] // groups, taps, taps], (shape[1] // groups) ** -0.5 / taps)
        joined = self.random.integers(taps // 2 + 1, size=4).tolist()
        x = self.node("Pad", x, self.constant([0, 0, *joined[:2], 0, 0, *joined[2:]]))
        pads = [taps // 2 - pad for pad in joined]
        return self.node("Conv", x, filters, self.leaf([shape[1]]), group=groups, pads=pads), shape

    def graph(self, rank=None):
        extents = [1, 2, 2, 2, 3] if rank else [1, 2, 3, 4, 6, 16]
        shape = [self.pick(extents) for _ in range(rank or self.pick([2, 3, 4, 4]))]
        self.inputs["x0"] = self.noise(shape)
        self.values.append(("x0", shape))
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")] + [self.add_binary] * 3
        for _ in range(self.random.integers(4, 24)):
            name, shape = self.pick(moves)(*self.pick(self.values[-3:] * 3 + self.values))
            if np.prod(shape) < 20000 and max(shape) < 1000:
                self.values.append((name, list(shape)))
        outputs = {self.values[-1][0], self.pick(self.values)[0], self.pick(self.values)[0]} - {"x0"}
        declared = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in self.inputs.items()
        ]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in sorted(outputs)]
        return helper.make_graph(self.nodes, "random", declared, results, self.weights)


def replaced(shape, axis, extent):
    return [*shape[:axis], extent, *shape[axis + 1 :]]


def make(seeds, rank=None):
    """Several graphs side by side in one model, since starting a process costs more than running one."""
    graph, inputs = helper.make_graph([], "random", [], []), {}
    for seed in seeds:
        builder = Builder(seed)
        graph.MergeFrom(onnx.compose.add_prefix_graph(builder.graph(rank), f"seed{seed}."))
        inputs |= {f"seed{seed}.{name}": array for name, array in builder.inputs.items()}
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), inputs


def check(seeds, rank=None):
    model, inputs = make(seeds, rank)
    expected = kit.referee(model, inputs)
    for route in ("", UNFUSED):
        actual = kit.run(model, inputs, "--threads", 1, "--route", route, "--max-rank", 12)
        for name, want in expected.items():
            assert actual[name].shape == want.shape, name
            np.testing.assert_allclose(
                actual[name], want, 1e-4, 1e-4 * max(1, np.abs(want).max()), err_msg=f"{name} {route}"
            )


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with ThreadPoolExecutor() as pool:
        list(pool.map(check, (range(seed, seed + 20) for seed in range(first, first + count, 20))))
    print(f"{count} graphs agree")
