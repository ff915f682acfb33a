"""Writes a function of linalg ops, for layers in the forms that other pipelines give them."""

import re
from math import prod

import numpy as np


class Function:
    """`@main` on tensors of f32. An op's indices are written like "n c h+r w+s"."""

    def __init__(self, **sizes):
        self.sizes, self.shapes, self.arguments, self.constants = sizes, {}, [], []
        self._lines, self._rng = ["%zero = arith.constant 0.0 : f32"], np.random.default_rng(0)

    def type(self, value):
        return f"tensor<{''.join(f'{n}'.partition('/')[0] + 'x' for n in self.shapes[value])}f32>"

    def shape(self, indices):
        sums = ([self.sizes[axis] for axis in index.split("+")] for index in indices.split())
        return [sum(each) - len(each) + 1 if each[1:] else each[0] for each in sums]

    def argument(self, shape):
        self.arguments.append(self._name(shape))
        return self.arguments[-1]

    def constant(self, shape):
        values = self._rng.uniform(-1, 1, shape) / prod(shape) ** 0.25
        self.constants.append(values.astype(np.float32))
        return self.op(shape, f'arith.constant dense<"0x{self.constants[-1].tobytes().hex()}"> : ')

    def op(self, shape, text):
        """The text ends where the result's type follows."""
        name = self._name(shape)
        self._lines.append(f"{name} = {text}{self.type(name)}")
        return name

    def empty(self, shape):
        """A dynamic size is the first argument's, and one such as "?/8" counts its tiles."""
        if not (dynamic := [n for n in shape if isinstance(n, str)]):
            return self.op(shape, "tensor.empty() : ")
        tiles = f"affine_map<(n) -> (n ceildiv {dynamic[0][2:] or 1})>"
        first, name = self.arguments[0], f"%size{len(self._lines)}"
        self._lines += [
            f"{name}_at = arith.constant {self.shapes[first].index('?')} : index",
            f"{name}_all = tensor.dim {first}, {name}_at : {self.type(first)}",
            f"{name} = affine.apply {tiles}({name}_all)",
        ]
        return self.op(shape, f"tensor.empty({name}) : ")

    def filled(self, shape, number="0.0"):
        room = self.empty(shape)
        self._lines.append(f"{room}_with = arith.constant {number} : f32")
        return self.op(shape, f"linalg.fill ins({room}_with : f32) outs({self._typed(room)}) -> ")

    def generic(self, indices, inputs, body, init=None):
        """`indices` is like "m k, k n -> m n". The body reads %a, %b, %c and %out, and makes %y."""
        maps = [each.split() for each in re.split(",|->", indices)]
        axes = list(dict.fromkeys(re.findall(r"\w+", " ".join([*maps[-1], indices]))))
        init = init or self.empty(self.shape(" ".join(maps[-1])))
        written = ", ".join(f"affine_map<({', '.join(axes)}) -> ({', '.join(m)})>" for m in maps)
        kinds = ", ".join('"parallel"' if axis in maps[-1] else '"reduction"' for axis in axes)
        elements = "".join(f"%{name}: f32, " for name in "abc"[: len(inputs)])
        return self.op(
            self.shapes[init],
            f"linalg.generic {{indexing_maps = [{written}], iterator_types = [{kinds}]}} "
            f"ins({self._typed(*inputs)}) outs({self._typed(init)}) {{\n"
            f"^bb0({elements}%out: f32):\n{body}\nlinalg.yield %y : f32\n}} -> ",
        )

    def product(self, indices, a, b, init=None):
        init = init or self.filled(self.shape(indices.partition("->")[2]))
        body = "%term = arith.mulf %a, %b : f32\n%y = arith.addf %out, %term : f32"
        return self.generic(indices, [a, b], body, init)

    def named(self, name, a, b, shape):
        init = self._typed(self.filled(shape))
        return self.op(shape, f"linalg.{name} ins({self._typed(a, b)}) outs({init}) -> ")

    def bias_and_relu(self, x, indices, along):
        body = "%sum = arith.addf %a, %b : f32\n%y = arith.maximumf %sum, %zero : f32"
        bias = self.constant(self.shape(along))
        return self.generic(f"{indices}, {along} -> {indices}", [x, bias], body)

    def pad(self, x, amounts):
        places = ", ".join(f"%i{i}: index" for i in range(len(amounts)))
        return self.op(
            [n + 2 * more if more else n for n, more in zip(self.shapes[x], amounts, strict=True)],
            f"tensor.pad {x} low{amounts} high{amounts} {{\n^bb0({places}):\n"
            f"tensor.yield %zero : f32\n}} : {self.type(x)} to ",
        )

    def pack(self, x, tiles, order=None):
        """`tiles` maps dimensions to their inner sizes."""
        order = order or list(range(len(self.shapes[x])))
        outer = list(self.shapes[x])
        for dim, tile in tiles.items():
            outer[dim] = f"?/{tile}" if outer[dim] == "?" else -(-outer[dim] // tile)
        room = self.empty(shape := [*(outer[dim] for dim in order), *tiles.values()])
        layout = f"padding_value(%zero : f32) {_layout(tiles, order)}"
        return self.op(shape, f"linalg.pack {x} {layout} into {room} : {self.type(x)} -> ")

    def unpack(self, x, tiles, shape, order=None):
        layout = _layout(tiles, order or list(range(len(shape))))
        return self.op(
            shape, f"linalg.unpack {x} {layout} into {self.empty(shape)} : {self.type(x)} -> "
        )

    def softmax(self, x):
        shape = self.shapes[x]
        operands = f"ins({self._typed(x)}) outs({self._typed(self.empty(shape))})"
        return self.op(shape, f"linalg.softmax dimension({len(shape) - 1}) {operands} -> ")

    def layer_norm(self, x):
        """Of a matrix with the axes `m` and `n`."""
        rows, share = self.shapes[x][:1], f"%share = arith.constant {1 / self.sizes['n']:e} : f32"
        add = f"{share}\n%part = arith.mulf %term, %share : f32\n%y = arith.addf %out, %part : f32"
        mean = self.generic("m n -> m", [x], add.replace("%term", "%a"), self.filled(rows))
        centred = self.generic("m n, m -> m n", [x, mean], "%y = arith.subf %a, %b : f32")
        square = f"%term = arith.mulf %a, %a : f32\n{add}"
        variance = self.generic("m n -> m", [centred], square, self.filled(rows))
        scale = """%least = arith.constant 1.0e-5 : f32
            %sum = arith.addf %b, %least : f32
            %inverse = math.rsqrt %sum : f32
            %y = arith.mulf %a, %inverse : f32"""
        return self.generic("m n, m -> m n", [centred, variance], scale)

    def returning(self, *values):
        arguments = ", ".join(f"{name}: {self.type(name)}" for name in self.arguments)
        body = "\n".join([*self._lines, f"return {self._typed(*values)}"])
        return (
            f"func.func @main({arguments}) -> ({', '.join(map(self.type, values))}) {{\n{body}\n}}"
        )

    def _name(self, shape):
        self.shapes[name := f"%v{len(self.shapes)}"] = list(shape)
        return name

    def _typed(self, *values):
        return f"{', '.join(values)} : {', '.join(map(self.type, values))}"


def _layout(tiles, order):
    return (
        f"outer_dims_perm = {order} inner_dims_pos = {[*tiles]} inner_tiles = {[*tiles.values()]}"
    )
