"""Seeded random chains of the blocks that passes rewrite: norms, layers, enlargements, rolls, windows and gates.

python tests/random_blocks.py FIRST COUNT   checks them against ONNX Runtime, in FP32 and in FP16
"""

import sys

import numpy as np

import kit

TO_PLANES, TO_PIXELS = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"


class Builder:
    """Each `add_` method takes an image with its channels last, and returns the name and shape of another."""

    def __init__(self, seed, kind):
        self.random, self.kind, self.prefix = np.random.default_rng(seed), kind, f"s{seed}_"
        self.lines, self.weights, self.images = [], {}, []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def node(self, operator, *inputs):
        self.lines.append(f"{self.prefix}v{len(self.lines)} = {operator}({', '.join(inputs)})")
        return self.lines[-1].split()[0]

    def constant(self, array):
        name = f"{self.prefix}w{len(self.weights)}"
        self.weights[name] = array
        return name

    def noise(self, *shape, scale=1.0):
        return self.constant((self.random.standard_normal(shape) * scale).astype(np.float16).astype(self.kind))

    def ints(self, *values):
        return self.constant(kit.ints(*values))

    def sliced(self, x, axis, start, end):
        return self.node("Slice", x, self.ints(start), self.ints(end), self.ints(axis))

    def add_layer(self, x, shape, width=None):
        width = width or self.pick([1, 16, 21, 32, 32, 64])
        y = self.node("MatMul", x, self.noise(shape[3], width, scale=shape[3] ** -0.5))
        return self.pick([y, self.node("Add", y, self.noise(width))]), (*shape[:3], width)

    def add_norm(self, x, shape):
        if shape[3] == 1:
            return x, shape
        y = self.node("LayerNormalization<epsilon=0.01>", x, self.noise(shape[3]), self.noise(shape[3]))
        return y, shape

    def add_mlp(self, x, shape):
        norm, _ = self.add_norm(x, shape)
        y, _ = self.add_layer(*self.add_activation(*self.add_layer(norm, shape)), shape[3])
        return self.node("Add", y, self.pick([x, norm])), shape

    def add_activation(self, x, shape):
        return self.node(self.pick(["Relu", "Tanh", "LeakyRelu"]), x), shape

    def add_enlargement(self, x, shape):
        n, h, w, c = shape
        h, w = h * self.pick([1, 2, 2, 3]), w * 2 + self.pick([0, 0, 1])
        resize = f'Resize<mode="{self.pick(["nearest", "linear", "linear"])}", nearest_mode="floor">'
        y = self.node(resize, self.node(TO_PLANES, x), "", "", self.ints(n, c, h, w))
        return self.node(TO_PIXELS, y), (n, h, w, c)

    def add_roll(self, x, shape):
        for axis in [1, 2]:
            x = self.node(f"Concat<axis={axis}>", self.sliced(x, axis, 1, 99), self.sliced(x, axis, 0, 1))
        return x, shape

    def add_windows(self, x, shape):
        n, h, w, c = shape
        x = self.node("Pad", x, self.ints(0, 0, 0, 0, 0, h % 2, w % 2, 0))
        down, across = (h + 1) // 2, (w + 1) // 2
        x = self.node("Transpose<perm=[0,1,3,2,4,5]>", self.node("Reshape", x, self.ints(n, down, 2, across, 2, c)))
        x, _ = self.add_layer(self.node("Reshape", x, self.ints(-1, 2, 2, c)), shape, c)
        x = self.node("Transpose<perm=[0,1,3,2,4,5]>", self.node("Reshape", x, self.ints(n, down, across, 2, 2, c)))
        x = self.node("Reshape", x, self.ints(n, 2 * down, 2 * across, c))
        return self.sliced(self.sliced(x, 1, 0, h), 2, 0, w), shape

    def add_gate(self, x, shape):
        mean = self.node("ReduceMean", x, self.ints(1, 2))
        return self.add_layer(self.node("Mul", x, self.node("Sigmoid", mean)), shape)

    def add_sum(self, x, shape):
        return self.node("Add", x, self.pick([name for name, other in self.images if other == shape])), shape

    def add_concatenation(self, x, shape):
        name, other = self.pick([image for image in self.images if image[1][:3] == shape[:3]])
        halves = [self.sliced(x, 3, 0, shape[3] // 2), self.sliced(x, 3, shape[3] // 2, 999)]
        pieces = self.pick([[x, name], [name, x], [*halves, name]])
        return self.node("Concat<axis=3>", *pieces), (*shape[:3], shape[3] + other[3])

    def graph(self):
        """The input's name and shape, and the outputs' names."""
        shape = (self.pick([1, 2]), self.pick([4, 5, 12]), self.pick([4, 7, 12]), self.pick([16, 32]))
        self.images.append((f"{self.prefix}x", shape))
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")] + [self.add_layer] * 2
        for _ in range(self.random.integers(3, 10)):
            image = self.pick(moves)(*self.pick(self.images[-1:] * 12 + self.images))
            if np.prod(image[1]) < 100000:
                self.images.append(image)
        ends = {self.images[-1][0], self.pick(self.images[-1:] * 8 + self.images)[0]}
        return self.images[0], [self.node(self.pick(["Identity", TO_PLANES]), name) for name in sorted(ends)]


def make(seeds, kind):
    """Several graphs side by side in one model. Its numbers are the same in either type."""
    lines, weights, inputs, outputs = [], {}, {}, []
    for seed in seeds:
        builder = Builder(seed, kind)
        (name, shape), ends = builder.graph()
        inputs[name] = kit.gaussian(*shape, seed=seed).astype(np.float16).astype(kind)
        lines, weights, outputs = lines + builder.lines, weights | builder.weights, outputs + ends
    spelled = "float" if kind == np.float32 else "float16"
    ports = ", ".join(f"{spelled}{list(array.shape)} {name}" for name, array in inputs.items())
    results = ", ".join(f"{spelled}[?,?,?,?] {name}" for name in outputs)
    return kit.make_model(f"({ports}) => ({results}) {{ {'  '.join(lines)} }}", weights, opset=18), inputs


def check(seeds):
    expected = kit.referee(*make(seeds, np.float32))
    for kind, limit in [(np.float32, 1e-4), (np.float16, 1e-2)]:
        actual = kit.run(*make(seeds, kind), "--threads", 1)
        for name, want in expected.items():
            assert actual[name].shape == want.shape, name
            assert kit.rel(actual[name], want) < limit, f"{name} in {kind.__name__}"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for start in range(first, first + count, 20):
        check(range(start, start + 20))
    print(f"{count} graphs agree")
