"""Winograd's two transforms, around the product. A thread takes a few channels of one tile."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod

from tilestep.passes.gpu.kernels.calls import KernelCalls, unravel
from tilestep.passes.gpu.kernels.formulas import number
from tilestep.passes.gpu.kernels.grid import GridAxis
from tilestep.passes.gpu.kernels.maps import each_piece
from tilestep.passes.gpu.kernels.operands import GpuOperands, Sink, padding_of, source_of
from tilestep.passes.gpu.kernels.outliers import Corner, Guard
from tilestep.passes.gpu.kernels.product import product
from tilestep.passes.gpu.kernels.teams import LaneTeam
from tilestep.passes.gpu.kernels.tensors import GpuTensor, Pieces, Position
from tilestep.passes.mlir.kernels.arithmetic import select
from tilestep.passes.mlir.kernels.builder import Ix, Value, Values, both, is_less, least, most, when
from tilestep.passes.mlir.kernels.transforms import apply
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.conv.transformed import Matrix
from tilestep.schedules.gpu.defaults import power_over
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.winograd import GpuWinogradNest

_THREADS = 128
_VALUES_A_THREAD = 40  # more would leave few threads, and fill their registers


def winograd(calls: KernelCalls, plan: GpuPlan, operands: GpuOperands, sink: Sink) -> None:
    nest = plan.nest
    assert isinstance(nest, GpuWinogradNest)
    tiles = operands.temporaries["tiles"].laid_out(plan.problem.image.strides)
    products = operands.temporaries["products"].laid_out(plan.problem.output.strides)
    width = min(plan.vector, 1 << (_VALUES_A_THREAD // nest.batches).bit_length() - 1)
    count = gcd(width, nest.channels)
    lanes = min(power_over(nest.channels // count), nest.most_weighed_together)
    guard = Guard(plan, operands, ceil_div(nest.channels // count, lanes))
    _transform_inputs(calls, nest, operands.image.along("c", count), tiles, lanes, guard)
    product(calls, plan, replace(operands, image=tiles), products.store)
    _transform_outputs(calls, nest, products, sink, width, guard)


def _transform_inputs(
    calls: KernelCalls,
    nest: GpuWinogradNest,
    image: Pieces,
    tiles: GpuTensor,
    lanes: int,
    guard: Guard,
) -> None:
    """So many `lanes` of a workgroup take neighbouring pieces of one tile's channels."""
    together = min(nest.extents["p"], max(1, min(_THREADS, calls.gpu.most_threads) // lanes))
    sizes = (nest.channels // image.count, lanes), (nest.extents["p"], together)
    grid = [ceil_div(*pair) for pair in sizes]
    pieces, all_tiles = (GridAxis(extent, round_up(extent, step)) for extent, step in sizes)
    with calls.kernel(lanes * together, prod(grid)) as (workgroup, thread):
        (part, block), (lane, own) = unravel(workgroup, grid), unravel(thread, [lanes, together])
        piece, tile = part * lanes + lane, block * together + own
        position = {"c": pieces.clamp(piece), "w": all_tiles.clamp(tile)}
        nearest, patch = _patch_of(nest, image, position)
        points = _transformed(patch, [f.input_matrix for f in nest.filterings])
        for _ in when(both(pieces.holds(piece), all_tiles.holds(tile))):
            for point, values in enumerate(points):
                tiles.store({**position, "g": point}, "c", values)
        energies = guard.energies(nearest, position["c"])
        energies = [select(pieces.holds(piece), each, number(0)) for each in energies]
        team = LaneTeam(thread, lane, lanes, 1, lanes * together, guard.count)
        totals = team.totals("sum", energies)
        for _ in when(both(is_less(lane, 1), all_tiles.holds(tile))):
            for e, total in enumerate(totals):
                guard.notes.store({"w": tile, "part": part, "e": e}, "", [total])


def _patch_of(
    nest: GpuWinogradNest, image: Pieces, position: Position
) -> tuple[list[Values], list[Values]]:
    """A tile's inputs twice. Outside the image, one has the nearest pixel and one the padding."""
    sample, *corner = _corner_of(nest, position["w"])
    rows, columns = (
        [
            (most(0, least(at, f.window.size - 1)), is_inside)
            for at, is_inside in (source_of(f.window, first + i, True) for i in range(f.points))
        ]
        for f, first in zip(nest.filterings, corner, strict=True)
    )
    start, nearest, padded = image.distance({"n": sample, "c": position["c"]}), [], []
    for h, has_h in rows:
        for w, has_w in columns:
            nearest.append(values := image.load(start + image.distance({"h": h, "w": w})))
            is_inside, padding = both(has_h, has_w), padding_of(nest.task.problem)
            padded.append([select(is_inside, value, padding) for value in values])
    return nearest, padded


def _transform_outputs(
    calls: KernelCalls,
    nest: GpuWinogradNest,
    products: GpuTensor,
    sink: Sink,
    width: int,
    guard: Guard,
) -> None:
    extents = {a: nest.problem.extents[a] for a in "kw"}
    for position, _, count in each_piece(calls, extents, products, width * (extents["k"] > 1) or 1):
        sample, top, left = corner = _corner_of(nest, position["w"])
        points = [products.load({**position, "g": i}, "k", count) for i in range(nest.batches)]
        down, across = (GridAxis(f.window.out, f.tiles * f.outputs) for f in nest.filterings)
        outputs = _transformed(points, [f.output_matrix for f in nest.filterings])
        for i, values in enumerate(guard.mended(outputs, position, corner)):
            row, column = divmod(i, nest.filterings[1].outputs)
            h, w = top + row, left + column
            for _ in when(both(not row or down.holds(h), not column or across.holds(w))):
                sink({"n": sample, "h": h, "w": w, "k": position["k"]}, "k", values)


def _corner_of(nest: GpuWinogradNest, tile: Ix) -> Corner:
    rows, columns = nest.filterings
    across, down, sample = unravel(tile, [columns.tiles, rows.tiles, nest.task.problem.batch])
    return sample, down * rows.outputs, across * columns.outputs


def _transformed(patch: Sequence[Values], matrices: Sequence[Matrix]) -> list[Values]:
    """`down × patch × acrossᵀ` for each lane. Both patches lie row by row."""
    down, across = matrices
    width = len(across[0])

    def of_lane(lane: Sequence[Value]) -> Values:
        half = zip(*(apply(down, lane[j::width]) for j in range(width)), strict=True)
        return [value for row in half for value in apply(across, row)]

    return list(map(list, zip(*map(of_lane, zip(*patch, strict=True)), strict=True)))
