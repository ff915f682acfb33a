"""The register tile of paired products: a panel of pixels by a panel of filters."""

from dataclasses import dataclass
from functools import partial
from itertools import product

from mlir import ir

from tilestep.passes.mlir.kernels.arithmetic import Test, add, compare, fma, multiply
from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    Value,
    Values,
    constant,
    either,
    fold,
    is_less,
    least,
    loop,
    op,
    type_of,
    value_of,
    when,
)
from tilestep.passes.mlir.kernels.panels import CORRECTION, HEADER, SCALE, STEP, STRONG
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.tile_sums import unrolled
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import typical

_PLAIN_ROWS = 4  # enough to keep the FMA units busy


@dataclass(frozen=True)
class PairedShape:
    rows: int
    depth: int
    longest_sum: int  # channels that are summed from zero
    unroll: int
    fetches_output: int


@routine
def register_tile_paired(
    shape: PairedShape,
    pixels: View,
    filters: View,
    ahead: tuple[View, ...],
    fetched: tuple[View, ...],
    result: View,
) -> None:
    """`ahead` are streams to prefetch, and of each of `fetched` it asks for a line a row."""
    rows = shape.rows
    for _ in when(is_less(0, shape.fetches_output)):
        for view, row in product(fetched, range(rows)):
            view.at(t=row).prefetch()
    unsafe = _with_fewer_strong(pixels, _vector(filters, STRONG)) % (1 << rows)
    for _ in when(is_less(unsafe, (1 << rows) - 1)):
        _sum_pairs(shape, pixels, filters, ahead, result)
    for _ in when(is_less(0, unsafe)):
        _sum_plainly(unsafe, shape.depth, shape.longest_sum, pixels, filters, result)


def _with_fewer_strong(pixels: View, need: Value) -> Index:
    """A bit for each pixel that has fewer strong inputs than that."""
    lanes = pixels.stride("c")
    flags = compare(Test.LESS, _vector(pixels, STRONG), need)
    word = op("vector.bitcast", type_of(f"i{lanes}", 1), flags)
    first = ir.DenseI64ArrayAttr.get([0])
    bits = op("vector.extract", type_of(f"i{lanes}"), word, static_position=first)
    return Index(op("arith.index_castui", type_of("index"), bits))


def _sum_pairs(
    shape: PairedShape, pixels: View, filters: View, ahead: tuple[View, ...], result: View
) -> None:
    rows, depth, unroll = shape.rows, shape.depth, shape.unroll
    lanes, steps = pixels.stride("c"), depth // STEP
    part = round_up(ceil_div(max(1, steps), ceil_div(depth, shape.longest_sum)), unroll)

    def corrections() -> Values:
        own = _vector(filters, CORRECTION)
        sums = [add(own, _splat(pixels, CORRECTION, row)) for row in range(rows)]
        for c in range(HEADER + steps * STEP, HEADER + depth):
            weight = _vector(filters, c)
            sums = [fma(_splat(pixels, c, row), weight, total) for row, total in enumerate(sums)]
        return sums

    def some_steps(origin: Ix, step: Ix, count: int, sums: Values) -> Values:
        first = origin + step
        for stream in ahead:
            line = CACHE_LINE // size_of(stream.type)
            for offset in range(0, count * STEP * typical(stream.stride("c")), line):
                (stream.at(c=first * STEP) + offset).prefetch()
        sums, start = list(sums), first * STEP + HEADER
        inputs, weights = pixels.at(c=start), filters.at(c=start)
        for c in range(0, count * STEP, STEP):
            w0, w1, w2 = (_vector(weights, c + i) for i in range(STEP))
            for row in range(rows):
                x0, x1, x2 = (_splat(inputs, c + i, row) for i in range(STEP))
                sums[row] = fma(add(x0, w1), add(x1, w0), fma(x2, w2, sums[row]))
        return sums

    for first in loop(0, max(1, steps), part):
        zeros = [constant(0, "f32", lanes)] * rows
        sums = either(is_less(first, 1), corrections, zeros)
        count = part if steps and steps % part == 0 else least(part, steps - first)
        sums = unrolled(count, unroll, sums, partial(some_steps, first))
        sums = [_unscaled(total, pixels, filters, row) for row, total in enumerate(sums)]

        def with_earlier_parts(sums: Values = sums) -> Values:
            return [add(x, result.at(t=row).load("k", lanes, lanes)) for row, x in enumerate(sums)]

        for row, total in enumerate(either(is_less(0, first), with_earlier_parts, sums)):
            result.at(t=row).store(total, "k", lanes)


def _shifted(bits: Ix, places: Ix) -> Index:
    return Index(op("arith.shrui", type_of("index"), value_of(bits), value_of(places)))


@routine
def _sum_plainly(
    chosen: Ix, depth: int, part: int, pixels: View, filters: View, result: View
) -> None:
    """Only the pixels whose bits are set change, so none depends on what its neighbours hold."""
    lanes, stop = pixels.stride("c"), HEADER + depth
    zeros = [constant(0, "f32", lanes)] * _PLAIN_ROWS
    for first in loop(0, lanes, _PLAIN_ROWS):
        bits, own = _shifted(chosen, first), pixels.at(lane=first)

        def one_channel(c: Ix, sums: Values, own: View = own) -> Values:
            weight = _vector(filters, c)
            return [fma(_splat(own, c, row), weight, total) for row, total in enumerate(sums)]

        def one_part(c: Ix, totals: Values) -> Values:
            sums = fold(c, least(c + part, stop), 1, zeros, one_channel)
            return list(map(add, sums, totals))

        for _ in when(is_less(0, bits % (1 << _PLAIN_ROWS))):
            for row, total in enumerate(fold(HEADER, stop, part, zeros, one_part)):
                for _ in when(is_less(0, bits // (1 << row) % 2)):
                    result.at(t=first + row).store(_unscaled(total, own, filters, row), "k", lanes)


def _unscaled(total: Value, pixels: View, filters: View, row: Ix) -> Value:
    return multiply(multiply(total, _splat(pixels, SCALE, row)), _vector(filters, SCALE))


def _vector(panel: View, line: Ix) -> Value:
    return panel.at(c=line).load("lane", panel.stride("c"), panel.stride("c"))


def _splat(panel: View, line: Ix, lane: Ix) -> Value:
    return panel.at(c=line, lane=lane).load("", panel.stride("c"), 1)
