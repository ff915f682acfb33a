"""Winograd's two transforms, around the product. A thread takes a few channels of one tile."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from tilestep.passes.gpu.kernels.calls import Calls, unravel
from tilestep.passes.gpu.kernels.formulas import add, fma, multiply, number, subtract
from tilestep.passes.gpu.kernels.grid import Cover
from tilestep.passes.gpu.kernels.maps import Lookup, each_piece
from tilestep.passes.gpu.kernels.operands import Operands, Sink, padding_of, source_of, storing
from tilestep.passes.gpu.kernels.product import product
from tilestep.passes.gpu.kernels.tensors import Tensor
from tilestep.passes.mlir.kernels.builder import Ix, Value, Values, both, when
from tilestep.schedules.conv.transformed import Matrix
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.winograd import WinogradNest

_VALUES_A_THREAD = 40  # more would leave few threads, and fill their registers


def winograd(calls: Calls, plan: GpuPlan, operands: Operands, sink: Sink) -> None:
    nest = plan.nest
    assert isinstance(nest, WinogradNest)
    tiles = operands.temporaries["tiles"].laid_out(plan.problem.image.strides)
    products = operands.temporaries["products"].laid_out(plan.problem.output.strides)
    width = min(plan.vector, 1 << (_VALUES_A_THREAD // nest.batches).bit_length() - 1)
    _transform_inputs(calls, nest, operands.image, tiles, width)
    product(calls, plan, replace(operands, image=tiles), storing(products))
    _transform_outputs(calls, nest, products, sink, width)


def _transform_inputs(
    calls: Calls, nest: WinogradNest, image: Tensor, tiles: Tensor, width: int
) -> None:
    source, extents = nest.task.problem, {a: nest.problem.extents[a] for a in "cw"}
    for position, _, count in each_piece(calls, extents, tiles, width * (extents["c"] > 1) or 1):
        sample, *corner = _corner_of(nest, position["w"])
        rows, columns = (
            [
                source_of(f.window, first + point, f.tiles * f.outputs > f.window.out)
                for point in range(f.points)
            ]
            for f, first in zip(nest.filterings, corner, strict=True)
        )
        pieces = image.along("c", count)
        start = pieces.distance({"n": sample, "c": position["c"]})
        patch = [
            pieces.load(
                start + pieces.distance({"h": h, "w": w}), both(has_h, has_w), *padding_of(source)
            )
            for h, has_h in rows
            for w, has_w in columns
        ]
        for point, values in enumerate(
            _transformed(patch, [f.input_matrix for f in nest.filterings])
        ):
            storing(tiles)({**position, "g": point}, "c", values)


def _transform_outputs(
    calls: Calls, nest: WinogradNest, products: Tensor, sink: Sink, width: int
) -> None:
    extents = {a: nest.problem.extents[a] for a in "kw"}
    for position, _, count in each_piece(calls, extents, products, width * (extents["k"] > 1) or 1):
        sample, top, left = _corner_of(nest, position["w"])
        points = [
            Lookup(products).load({**position, "g": i}, "k", count) for i in range(nest.batches)
        ]
        down, across = (Cover(f.window.out, f.tiles * f.outputs) for f in nest.filterings)
        for i, values in enumerate(
            _transformed(points, [f.output_matrix for f in nest.filterings])
        ):
            row, column = divmod(i, nest.filterings[1].outputs)
            h, w = top + row, left + column
            for _ in when(both(not row or down.holds(h), not column or across.holds(w))):
                sink({"n": sample, "h": h, "w": w, "k": position["k"]}, "k", values)


def _corner_of(nest: WinogradNest, tile: Ix) -> tuple[Ix, Ix, Ix]:
    """The sample of a tile, and its first output's row and column."""
    rows, columns = nest.filterings
    across, down, sample = unravel(tile, [columns.tiles, rows.tiles, nest.task.problem.batch])
    return sample, down * rows.outputs, across * columns.outputs


def _transformed(patch: Sequence[Values], matrices: Sequence[Matrix]) -> list[Values]:
    """`down × patch × acrossᵀ` for each lane. Both patches lie row by row."""
    down, across = matrices
    width = len(across[0])

    def of_lane(lane: Sequence[Value]) -> Values:
        half = [[_combined(row, lane[j::width]) for j in range(width)] for row in down]
        return [_combined(column, line) for line in half for column in across]

    return list(map(list, zip(*map(of_lane, zip(*patch, strict=True)), strict=True)))


def _combined(coefficients: Sequence[Fraction], values: Sequence[Value]) -> Value:
    pairs = ((float(c), x) for c, x in zip(coefficients, values, strict=True))
    (factor, total), *terms = sorted((p for p in pairs if p[0]), key=lambda pair: pair[0] != 1)
    total = total if factor == 1 else multiply(total, number(factor))
    for factor, value in terms:
        if abs(factor) == 1:
            total = (add if factor > 0 else subtract)(total, value)
        else:
            total = fma(value, number(factor), total)
    return total
