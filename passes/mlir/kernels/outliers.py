"""Finds the tiles that are too uneven for Winograd, and sums those in the plain way."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from math import prod

from mlir import ir

from tilestep.passes.mlir.kernels.arithmetic import (
    Test,
    add,
    compare,
    fma,
    like,
    masked,
    multiply,
    subtract,
)
from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Value,
    Values,
    both,
    constant,
    current_frame,
    fold,
    is_less,
    least,
    loop,
    most,
    op,
    opaque,
    run_time,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.transforms import Filterings, nearest_input
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.outliers import LEAST_ENERGY, MOST_UNEVEN, core_patches, places_read
from tilestep.schedules.conv.winograd import Filtering
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import is_at_most

_LONGEST_CHAIN = 7  # of sums that wait for each other
NARROW_PIXEL = 8  # channels, up to which a row of pixels is weighed as one run


@routine
def judge_tile(
    filterings: Filterings,
    image: View,
    corner: tuple[Ix, Ix],
    channels: int,
    factors: View | None,
    verdict: View,
) -> None:
    """Notes whether the tile whose first input is at `corner` is even.

    `factors` are the `channel_weights`, repeated for a whole row of a tile of narrow pixels.
    """
    rows, columns = (
        {i: nearest_input(f, start, i * f.gap) * image.stride(axis) for i in places_read(f)}
        for f, start, axis in zip(filterings, corner, "hw", strict=True)
    )
    patches, across = core_patches(*filterings), filterings[1]
    rest = [at for at in product(rows, columns) if not any(at in patch for patch in patches)]
    *cores, others = ([image + rows[i] + columns[j] for i, j in own] for own in (*patches, rest))
    are_runs = image.stride("w") == channels and max(columns) * across.gap < len(columns)
    if are_runs and channels <= NARROW_PIXEL:
        first = nearest_input(across, corner[1], 0)
        live = run_time((nearest_input(across, corner[1], max(columns)) + 1 - first) * channels)
        runs = [image.at(w=first).laid_out({"c": 1}) + row for row in rows.values()]
        (of_tile,) = map(_sum_of_lanes, _energies([runs], len(columns) * channels, factors, live))
        of_cores = list(map(_sum_of_lanes, _energies(cores, channels, factors)))
    else:
        parts = _energies([*cores, others], channels, factors)
        *of_cores, of_tile = map(_sum_of_lanes, [*parts[:-1], reduce(add, parts)])
    is_even = tile_is_even(filterings, corner, of_cores, of_tile)
    flag = constant(0, "i1") if is_even is False else is_even
    note = op("arith.uitofp", type_of(verdict.type), flag)
    op("memref.store", None, note, verdict.buffer, value_of(verdict.offset))


def tile_is_even(
    filterings: Filterings, corner: Sequence[Ix], of_cores: Values, of_tile: Value
) -> Condition:
    """From the sums of squares of its cores and of itself. `corner` is its first input."""
    pixels = prod(len(places_read(filtering)) for filtering in filterings)
    is_even: Condition = reduce(both, map(_has_no_empty_window, filterings, corner))
    for patch, own in zip(core_patches(*filterings), of_cores, strict=True):
        margin = subtract(multiply(own, like(own, MOST_UNEVEN * pixels / len(patch))), of_tile)
        # Windows that hold a NaN have nothing to lose.
        tests = compare(Test.AT_LEAST, margin, like(own, 0)), compare(Test.UNORDERED, own, own)
        is_even = both(is_even, op("arith.ori", type_of("i1"), *tests))
    return is_even


def _energies(
    groups: list[list[View]], length: int, factors: View | None, live: Ix | None = None
) -> Values:
    """Of each group's runs of so many channels, lane by lane. Only the `live` first ones exist."""
    element = groups[0][0].type
    lanes = min(
        current_frame().isa.vector_bytes // size_of(element), 1 << (length - 1).bit_length()
    )

    def energy(runs: list[View], c: Ix, valid: Ix) -> Value:
        chains = [constant(LEAST_ENERGY, element, lanes)] * max(1, len(runs) // _LONGEST_CHAIN)
        for i, run in enumerate(runs):
            value = run.at(c=c).load("c", lanes, valid)
            chains[i % len(chains)] = fma(value, value, chains[i % len(chains)])
        return reduce(add, chains)

    def add_vector(valid: int, c: Ix, totals: Values) -> Values:
        own = [energy(runs, c, valid if live is None else live - c) for runs in groups]
        if factors is None:
            return list(map(add, own, totals))
        factor = factors.at(c=c).load("c", lanes, valid)
        squared = multiply(factor, factor)
        return [fma(each, squared, total) for each, total in zip(own, totals, strict=True)]

    whole, zeros = length // lanes * lanes, [constant(0, element, lanes)] * len(groups)
    totals = fold(0, whole, lanes, zeros, lambda c, sums: add_vector(lanes, opaque(c), sums))
    return add_vector(length - whole, whole, totals) if whole < length else totals


def is_even(verdict: View) -> Condition:
    return compare(Test.GREATER, verdict.scalar(), constant(0, verdict.type))


def _has_no_empty_window(filtering: Filtering, start: Ix) -> Condition:
    """One that lies wholly in the padding holds no core."""
    window, span = filtering.window, (filtering.window.kernel - 1) * filtering.gap
    last = (window.out - 1) * window.stride - window.pad
    own_last = start + (filtering.outputs - 1) * window.stride * filtering.gap
    return both(
        is_at_most(window.pad, span) or is_less(-1, start + span),
        is_at_most(last, window.size - 1) or is_less(least(own_last, last), window.size),
    )


def _sum_of_lanes(vector: Value) -> Value:
    kind, order = map(ir.Attribute.parse, ("#vector.kind<add>", "#arith.fastmath<reassoc>"))
    return op("vector.reduction", vector.type.element_type, vector, kind=kind, fastmath=order)


@routine
def sum_plainly(
    filterings: Filterings,
    image: View,
    corner: tuple[Ix, Ix],
    channels: int,
    weights: View,
    lanes: int,
    valid: int,
    sums: View,
) -> None:
    """One vector of filters for a whole tile. Each output goes to the point of its own place."""
    rows, columns = filterings

    def source(filtering: Filtering, start: Ix, output: Ix, tap: Ix) -> tuple[Ix, Condition]:
        at, size = start + output * filtering.window.stride * filtering.gap, filtering.window.size
        at += tap * filtering.gap
        is_inside = not filtering.window.is_padded or both(is_less(-1, at), is_less(at, size))
        return most(0, least(at, size - 1)), is_inside

    def add_tap(i: Ix, tap: Ix, totals: Values) -> Values:
        r, s = tap // columns.window.kernel, tap % columns.window.kernel
        h, has_row = source(rows, corner[0], i, r)
        across = (source(columns, corner[1], j, s) for j in range(columns.outputs))
        pixels = [(image.at(h=h, w=w), both(has_row, has_column)) for w, has_column in across]

        def add_channel(c: Ix, totals: Values) -> Values:
            weight = weights.at(r=r, s=s, c=c).load("k", lanes, valid)
            inputs = (masked(view.at(c=c).load("", lanes, 1), has) for view, has in pixels)
            return [fma(x, weight, total) for x, total in zip(inputs, totals, strict=True)]

        return fold(0, channels, 1, totals, add_channel)

    zeros = [constant(0, sums.type, lanes)] * columns.outputs
    for i in loop(0, rows.outputs):
        totals = fold(0, rows.window.kernel * columns.window.kernel, 1, zeros, partial(add_tap, i))
        for j, total in enumerate(totals):
            sums.at(i=i, j=j).store(total, "k", lanes)


@routine
def store_sums(
    gaps: tuple[int, int],
    counts: tuple[Ix, Ix],
    sums: View,
    lanes: int,
    valid: int,
    output: View,
    epilogue: Epilogue,
    accumulates: bool,
) -> None:
    """So many rows and columns of what `sum_plainly` left."""
    for i in loop(0, counts[0]):
        for j in loop(0, counts[1]):
            at = {"h": i * gaps[0], "w": j * gaps[1]}
            total = sums.at(i=i, j=j).load("k", lanes, lanes)
            if accumulates:
                total = add(total, output.at(at).load("k", lanes, valid))
            output.at(at).store(epilogue.at(at).apply(total, "k", valid), "k", valid)
