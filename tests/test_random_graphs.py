"""Random graphs of convolutions, views and elementwise ops, against their stock lowering."""

from random import Random

import pytest
from support import check_lowering, tensor, window

MAP = "affine_map<(n, c, h, w) -> ({})>"
WHOLE = MAP.format("n, c, h, w")


class Function:
    """Any earlier value may be read again, so chains fork and join."""

    def __init__(self, random):
        self.random, self.lines, self.arguments = random, [], []
        self.values = [self.argument(random.randint(1, 2), random.choice([3, 8]), 6, 6)]

    def argument(self, *shape):
        self.arguments.append(f"%a{len(self.arguments)}: {tensor(*shape)}")
        return f"%a{len(self.arguments) - 1}", shape

    def emit(self, text, *shape):
        self.lines.append(f"%v{len(self.lines)} = {text.replace('RESULT', tensor(*shape))}")
        return f"%v{len(self.lines) - 1}", shape

    def parameter(self, *shape):
        if self.random.random() < 0.3:
            return self.argument(*shape)

        def nested(sizes):
            return (
                [nested(sizes[1:]) for _ in range(sizes[0])]
                if sizes
                else round(self.random.uniform(-1, 1), 3)
            )

        return self.emit(f"arith.constant dense<{nested(shape)}> : RESULT", *shape)

    def like(self, shape):
        return self.random.choice(
            [v for v in self.values if v[1] == shape] or [self.parameter(*shape)]
        )

    def empty(self, *shape):
        return self.emit("tensor.empty() : RESULT", *shape)

    def pad(self, x):
        n, c, h, w = x[1]
        body = "^bb0(%i: index, %j: index, %k: index, %l: index): tensor.yield %zero : f32"
        return self.emit(
            f"tensor.pad {x[0]} low[0, 0, 1, 0] high[0, 0, 1, 2] {{ {body} }} : {tensor(*x[1])} to RESULT",
            n,
            c,
            h + 2,
            w + 2,
        )

    def convolution(self, x):
        kernel, filters = self.random.choice([1, 3]), self.random.choice([x[1][1], 6, 17])
        n, c, h, w = x[1]
        image, weights = (
            self.pad(x) if kernel == 3 else x,
            self.parameter(filters, c, kernel, kernel),
        )
        operands = f"{typed('ins', image, weights)} {typed('outs', self.like((n, filters, h, w)))}"
        return self.emit(
            f"linalg.conv_2d_nchw_fchw {window([1, 1])} {operands} -> RESULT", n, filters, h, w
        )

    def elementwise(self, x):
        other, indices = self.random.choice(
            [
                (self.like(x[1]), "n, c, h, w"),
                (self.parameter(x[1][1]), "c"),
                (self.parameter(x[1][3]), "w"),
            ]
        )
        name = self.random.choice(["addf", "subf", "mulf", "maximumf"])
        operands = ", ".join(self.random.sample(["%p", "%q"], 2))
        kinds = ", ".join(['"parallel"'] * 4)
        return self.emit(
            f"linalg.generic {{indexing_maps = [{WHOLE}, {MAP.format(indices)}, {WHOLE}], iterator_types = [{kinds}]}}"
            f" {typed('ins', x, other)} {typed('outs', self.empty(*x[1]))} {{ ^bb0(%p: f32, %q: f32, %o: f32):"
            f" %r = arith.{name} {operands} : f32 linalg.yield %r : f32 }} -> RESULT",
            *x[1],
        )

    def transpose(self, x):
        order = [0, *self.random.sample([1, 2, 3], 3)]
        shape = [x[1][i] for i in order]
        return self.emit(
            f"linalg.transpose {typed('ins', x)} {typed('outs', self.empty(*shape))} permutation = {order}",
            *shape,
        )

    def slice(self, x):
        n, c, h, w = x[1]
        sizes = [n, max(1, c - 1), (h + 1) // 2, w]
        return self.emit(
            f"tensor.extract_slice {x[0]}[0, {c - sizes[1]}, 0, 0] {sizes} [1, 1, 2, 1] : {tensor(*x[1])} to RESULT",
            *sizes,
        )

    def reshape(self, x):
        n, c, h, w = x[1]
        flat = self.emit(
            f"tensor.collapse_shape {x[0]} [[0], [1, 2], [3]] : {tensor(*x[1])} into RESULT",
            n,
            c * h,
            w,
        )
        shape = self.random.choice([[n, h, c, w], [n, c, h, w]])
        return self.emit(
            f"tensor.expand_shape {flat[0]} [[0], [1, 2], [3]] output_shape {shape} : {tensor(*flat[1])} into RESULT",
            *shape,
        )

    def concat(self, x):
        dim, other = self.random.choice([1, 1, 2]), self.like(x[1])
        shape = [size * (1 + (i == dim)) for i, size in enumerate(x[1])]
        return self.emit(
            f"tensor.concat dim({dim}) {x[0]}, {other[0]} : ({tensor(*x[1])}, {tensor(*x[1])}) -> RESULT",
            *shape,
        )

    def overwrite(self, x):
        return self.emit(f"tensor.insert %zero into {x[0]}[%c0, %c0, %c0, %c0] : RESULT", *x[1])

    def text(self, steps):
        kinds = [self.convolution, self.elementwise] * 3
        kinds += [self.pad, self.transpose, self.slice, self.reshape, self.concat, self.overwrite]
        for _ in range(steps):
            self.values.append(
                self.random.choice(kinds)(
                    self.random.choice(self.values[-1:] * 6 + self.values[-4:])
                )
            )
        results = dict([self.random.choice(self.values[1:]), self.values[-1]])
        types = ", ".join(tensor(*shape) for shape in results.values())
        head = ["%zero = arith.constant 0.0 : f32", "%c0 = arith.constant 0 : index"]
        body = "\n".join([*head, *self.lines, f"return {', '.join(results)} : {types}"])
        return f"func.func @main({', '.join(self.arguments)}) -> ({types}) {{\n{body}\n}}"


def typed(keyword, *values):
    names, types = (
        ", ".join(name for name, _ in values),
        ", ".join(tensor(*shape) for _, shape in values),
    )
    return f"{keyword}({names} : {types})"


@pytest.mark.parametrize("seed", range(16))
def test_a_random_graph(seed):
    text = Function(Random(seed)).text(9)
    check_lowering(
        text, convolutions=text.count("linalg.conv"), schedule="direct", threads=1 + seed % 2
    )
