"""Seeded random graphs that take any shape, and do all they can with it.

python tests/shifting_graphs.py FIRST COUNT   checks that a class's plan gives what each shape's own plan does
"""

import sys

import numpy as np

import kiln
from kit import DEVICE, assert_close, floats, gaussian, ints, make_model

LEAST, GREATEST = (1, 1, 6), (12, 70, 6)


class Builder:
    """Each `add_` method takes a tensor of rank 3, whatever its extents, and gives another."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.lines, self.weights = [], {}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def axis(self):
        return self.pick(0, 1, 1, 2)

    def constant(self, array):
        self.weights[name := f"c{len(self.weights)}"] = array
        return name

    def ints(self, *values):
        return self.constant(ints(*values))

    def node(self, operator, *inputs):
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def extent(self, x, axis):
        return self.node(f"Shape<start={axis}, end={axis + 1}>", x)

    def along(self, vector, axis):
        return self.node("Reshape", vector, self.ints(*(-1 if each == axis else 1 for each in range(3))))

    def positions(self, x, axis):
        end = self.node("Squeeze", self.extent(x, axis))
        return self.node("Range", self.constant(np.array(0)), end, self.constant(np.array(1)))

    def add_unary(self, x):
        return self.node(self.pick("Tanh", "Neg", "Sigmoid"), x)

    def add_transpose(self, x):
        return self.node(f"Transpose<perm={self.random.permutation(3).tolist()}>", x)

    def add_reshape(self, x):
        return self.node("Reshape", x, self.ints(*self.pick((0, -1, 1), (0, 1, -1), (1, -1, 1), (-1, 1, 0))))

    def add_reinterpretation(self, x):
        return self.node("Reshape", self.add_transpose(x), self.node("Shape", x))

    def add_slice(self, x):
        start, end, step = self.pick((0, 20, 1), (-9, 999, 1), (0, 999, 2), (-1, -999, -1), (-1, 999, 1), (0, 1, 1))
        return self.node("Slice", x, self.ints(start), self.ints(end), self.ints(self.axis()), self.ints(step))

    def add_concat(self, x):
        return self.node(f"Concat<axis={self.axis()}>", x, self.add_unary(x))

    def add_pad(self, x):
        mode = self.pick("constant", "edge")
        return self.node(f'Pad<mode="{mode}">', x, self.ints(*self.random.integers(3, size=6)))

    def add_softmax(self, x):
        return self.node(f"Softmax<axis={self.axis()}>", x)

    def add_centring(self, x):
        return self.node("Add", x, self.node(f"ReduceMean<axes=[{self.axis()}]>", self.add_unary(x)))

    def add_attention(self, x):
        x = self.node("Slice", x, self.ints(0, 0), self.ints(100, 100), self.ints(1, 2))
        scores = self.node("MatMul", x, self.node("Transpose<perm=[0,2,1]>", x))
        if self.pick(True, False):
            scores = self.node("Trilu<upper=0>", scores, self.constant(np.array(self.pick(0, 30))))
        return self.node("MatMul", self.node("Softmax", scores), x)

    def add_running_sum(self, x):
        return self.node("Tanh", self.node("CumSum", x, self.constant(np.array(self.axis()))))

    def add_positions(self, x):
        axis = self.axis()
        return self.node("Add", x, self.along(self.node("Sin", self.node("Cast<to=1>", self.positions(x, axis))), axis))

    def add_window(self, x):
        axis = self.axis()
        is_near = self.node("Less", self.positions(x, axis), self.ints(self.pick(5, 40, 9999)))
        return self.node("Where", self.along(is_near, axis), x, self.constant(floats(0.5)))

    def add_table(self, x):
        axis, table = self.axis(), self.constant(gaussian(3000))
        if self.pick(True, False):
            return self.node("Add", x, self.along(self.node("Gather", table, self.positions(x, axis)), axis))
        return self.node("Add", x, self.node("Gather", table, self.extent(x, axis)))

    def add_comparison(self, x):
        holds = self.node(self.pick("Equal", "Less"), self.extent(x, self.axis()), self.ints(self.pick(6, 11, 33, 50)))
        return self.node("Add", x, self.node("Cast<to=1>", holds))

    def add_scaling(self, x):
        return self.node("Div", x, self.node("Sqrt", self.node("Cast<to=1>", self.extent(x, self.axis()))))

    def add_pooling(self, x):
        return self.node(f"AveragePool<kernel_shape=[3], pads=[1,1], strides=[{self.pick(1, 2)}]>", x)

    def build(self):
        """Two layers that are alike, so that the second is among the nodes that a new shape does not lower."""
        methods = [name for name in dir(self) if name.startswith("add_")]
        layer, state, x = [self.pick(*methods) for _ in range(self.pick(2, 3, 4))], self.random.bit_generator.state, "x"
        for _ in range(2):
            self.random.bit_generator.state = state
            for name in layer:
                x = getattr(self, name)(x)
        text = f"(float[B,L,6] x) => (float[?,?,?] y) {{ {'  '.join(self.lines)}  y = Identity({x}) }}"
        return make_model(text, self.weights).SerializeToString()


def check(seed, shape_count=12):
    model, random = Builder(seed).build(), np.random.default_rng(seed)
    alone = kiln.load(model, device="cpu")
    try:
        alone(gaussian(*GREATEST))
    except kiln.Error:  # it has outgrown its table
        return
    shared = kiln.load(model, device=DEVICE, min_shapes={"x": LEAST}, max_shapes={"x": GREATEST})
    special = [(6, 6, 6), (11, 11, 6), (3, 33, 6), (2, 50, 6)]
    for shape in special + [random.integers(LEAST, np.add(GREATEST, 1)) for _ in range(shape_count)]:
        x = gaussian(*shape)
        assert_close(shared(x), alone(x), 1e-3)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for each in range(first, first + count):
        print(each, flush=True)
        check(each, 40)
