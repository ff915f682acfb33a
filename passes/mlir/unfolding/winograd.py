"""Winograd's algorithm as linalg ops: the transforms, with a matrix product between them."""

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np
from mlir import ir
from mlir.dialects import arith, math, memref

from tilestep.passes.graph.access import Linear
from tilestep.passes.mlir import generics
from tilestep.passes.mlir.generics import Indexed, Maker, along
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    both,
    constant,
    is_less,
    least,
    type_of,
    value_of,
)
from tilestep.passes.mlir.reader.access import element_of
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.passes.mlir.unfolding.nest import LabelledOp
from tilestep.schedules.conv.problem import TAP_OF, Problem
from tilestep.schedules.conv.winograd import Filtering, Winograd
from tilestep.schedules.elements import Array, dtype_of, is_float, size_of
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import is_open

STAGE = "tilestep.stage"
# Tile `t` has the point `x, y`, the phase `p, q`, the input `i, j` and the output `a, b`.
_PRODUCT = "xytkpqc"
_NARROW = "f16", "bf16", "f32"


def filterings_of(schedule: Schedule, problem: Problem) -> dict[str, Filtering]:
    """Along `h` and `w`. There are none for another algorithm, or a filter of an unknown size."""
    algorithm, (_, rows, columns) = schedule.algorithm, problem.windows
    if not isinstance(algorithm, Winograd) or is_open(rows.kernel, columns.kernel):
        return {}
    return {"h": Filtering(rows, algorithm.height), "w": Filtering(columns, algorithm.width)}


class WinogradStages:
    """Integers stay exact, as they are computed in f64."""

    def __init__(self, nest: LabelledOp, filterings: Mapping[str, Filtering], new: Maker) -> None:
        self._source, self._positions = Structured(nest.op), nest.positions
        self._axes = {str(loop): axis for axis, loop in nest.loops.items()}
        self._filterings, self._new = filterings, new
        self._element = "f32" if element_of(self._source.operands[-1]) in _NARROW else "f64"
        sizes = generics.loop_sizes(self._source)
        self._sizes = {axis: sizes.get(str(nest.loops.get(axis)), 1) for axis in "nhwkc"}
        self._tiles: dict[str, Ix] = {}
        for (axis, f), (point, phase, output) in zip(
            filterings.items(), (("x", "p", "a"), ("y", "q", "b")), strict=True
        ):
            span = f.outputs * f.gap
            self._tiles[axis] = (self._sizes[axis] + (span - 1)) // span * f.gap
            self._sizes |= {point: f.points, phase: f.phases, output: f.outputs}
        self._sizes["t"] = self._sizes["n"] * self._tiles["h"] * self._tiles["w"]

    def emit(self, multiply: Callable[[LabelledOp], ir.Value]) -> ir.Value:
        """In the place of the op. Returns the output."""
        inputs, filters = self._transform_input(), self._transform_filter()
        product = self._stage("product", _PRODUCT, [inputs, filters], "xytk")
        sums = multiply(LabelledOp(product, {axis: _PRODUCT.index(axis) for axis in "tkc"}))
        output = self._transform_output(along(sums, "xytk"))
        self._source.op.erase()
        return output

    def _transform_input(self) -> Indexed:
        axes, (image, dims) = "xytpqcij", self._operand("image")

        def pixel() -> ir.Value:
            at = generics.places(axes)
            rows, tile = at["t"] // self._tiles["w"], {"w": at["t"] % self._tiles["w"]}
            at["n"], tile["h"] = rows // self._tiles["h"], rows % self._tiles["h"]
            is_read: bool | ir.Value = True
            for (axis, f), (phase, step) in zip(
                self._filterings.items(), (("p", "i"), ("q", "j")), strict=True
            ):
                first = tile[axis] // f.gap * (f.outputs * f.gap) + tile[axis] % f.gap
                place = (first + at[step] * f.gap) * f.window.stride + at[phase]
                last = (self._sizes[axis] - 1) * f.window.stride
                last += (f.window.kernel - 1) * f.window.dilation
                at[axis], is_read = least(place, last), both(is_read, is_less(place, last + 1))
            spatial = {name: axis for axis in "hw" for name in (axis, TAP_OF[axis])}
            indices = [
                next((at[spatial[a]] for a in dim.terms if a in spatial), None)
                or sum(at[a] * n for a, n in dim.terms.items() if a in "nc")
                for dim in dims
            ]
            element = generics.element_at(
                image, [i + d.offset for i, d in zip(indices, dims, strict=True)]
            )
            return arith.select(is_read, self._factor("image", element), constant(0, self._element))

        matrices = self._matrices(lambda f: f.input_matrix, "xi", "yj")
        stage = self._stage("input transform", axes, matrices, "xytpqc", pixel)
        return along(generics.written(stage), "xytpqc")

    def _transform_filter(self) -> Indexed:
        axes, (weights, dims) = "xypqckrs", self._operand("weights")

        def weight() -> ir.Value:
            at = generics.places(axes)
            indices = [sum(at[a] for a in d.terms if a in "ckrs") + d.offset for d in dims]
            return self._factor("weights", generics.element_at(weights, indices))

        matrices = self._matrices(
            lambda f: list(map(f.phase_matrix, range(f.phases))), "pxr", "qys"
        )
        stage = self._stage("filter transform", axes, matrices, "xypqck", weight)
        return along(generics.written(stage), "xypqck")

    def _transform_output(self, sums: Indexed) -> ir.Value:
        matrices = self._matrices(lambda f: f.output_matrix, "ax", "by")
        tiles = generics.written(
            self._stage("output transform", "tabkxy", [*matrices, sums], "tabk")
        )
        output = self._operand("output")
        axes = [axis for dim in output.dims for axis in dim.terms]

        def add(total: ir.Value) -> ir.Value:
            at = dict.fromkeys("nhwk", 0) | generics.places(axes)
            tile, inside = at["n"], []
            for axis, f in self._filterings.items():
                own = at[axis] // (f.outputs * f.gap) * f.gap + at[axis] % f.gap
                tile = tile * self._tiles[axis] + own
                inside.append(at[axis] // f.gap % f.outputs)
            term = generics.element_at(tiles, [tile, *inside, at["k"]])
            if is_float(str(total.type)):
                return arith.addf(total, _as_float(term, str(total.type)))
            whole = arith.fptosi(type_of("i64"), math.roundeven(term))
            return arith.addi(total, arith.trunci(total.type, whole))

        return generics.written(generics.generic(axes, [output], add))

    def _operand(self, name: str) -> Indexed:
        """Indexed by the schedule's axes. A loop that is none of those runs once."""
        value, dims = generics.operands_of(self._source)[self._positions[name]]
        axes = {loop: Linear.of(axis) for loop, axis in self._axes.items()}
        return Indexed(value, [dim.substitute(axes) for dim in dims])

    def _factor(self, name: str, element: ir.Value) -> ir.Value:
        """What the op's body makes of an element, before it multiplies."""
        block, (total,) = self._source.block, self._source.yielded
        own, addition = block.arguments[self._positions[name]], total.owner
        (product,) = (
            x for x in addition.operands if x != block.arguments[len(block.arguments) - 1]
        )
        (factor,) = (x for x in product.owner.operands if generics.depends_on(x, own))
        given = {own: element}
        for argument, (value, dims) in zip(
            block.arguments, generics.operands_of(self._source), strict=True
        ):
            if not dims:
                is_array = isinstance(value.type, ir.ShapedType)
                given[argument] = generics.element_at(value, []) if is_array else value
        return _as_float(generics.replayed(block, given, factor), self._element)

    def _matrices(self, matrix_of: Callable[[Filtering], object], *axes: str) -> list[Indexed]:
        arrays = (
            np.array(matrix_of(f), dtype_of(self._element)) for f in self._filterings.values()
        )
        return [along(self._table(array), own) for array, own in zip(arrays, axes, strict=True)]

    def _table(self, array: Array) -> ir.Value:
        element = type_of(self._element)
        if not generics.is_memref(self._source.operands[-1]):
            kind = ir.RankedTensorType.get(array.shape, element)
            return arith.constant(kind, ir.DenseElementsAttr.get(array, type=kind))
        buffer = self._new(array.shape, element)
        for place, number in np.ndenumerate(array):
            memref.store(constant(float(number), self._element), buffer, list(map(value_of, place)))
        return buffer

    def _stage(
        self, name: str, axes: str, factors: list[Indexed], kept: str, *more: Callable[[], ir.Value]
    ) -> ir.Operation:
        """Sums the product of the factors, and of what `more` emit, over the axes not kept."""
        room = self._new([self._sizes[axis] for axis in kept], type_of(self._element))
        zeros = along(generics.filled(room, constant(0, self._element)), kept)

        def body(*elements: ir.Value) -> ir.Value:
            terms = [*elements[:-1], *(emit() for emit in more)]
            return arith.addf(elements[-1], reduce(arith.mulf, terms))

        stage = generics.generic(axes, [*factors, zeros], body)
        stage.attributes[STAGE] = ir.StringAttr.get(name)
        return stage


def _as_float(value: ir.Value, element: str) -> ir.Value:
    own = str(value.type)
    if own == element:
        return value
    if not is_float(own):
        return arith.sitofp(type_of(element), value)
    convert = arith.extf if size_of(own) < size_of(element) else arith.truncf
    return convert(type_of(element), value)
