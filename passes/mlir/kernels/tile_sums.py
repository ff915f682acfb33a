"""The loops of a register tile's reduction, over its taps and channels."""

from collections.abc import Callable
from itertools import combinations, product
from math import inf, prod

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.builder import Ix, Value, Values, fold, least
from tilestep.passes.mlir.kernels.dot_products import dot
from tilestep.passes.mlir.kernels.edges import VectorLoader, output_places
from tilestep.passes.mlir.kernels.long_sums import in_stretches, stretches_for
from tilestep.passes.mlir.kernels.product_order import (
    BY_INPUT,
    STREAMING_PIXELS,
    STREAMING_PIXELS_PAST_ALL_TAPS,
    STREAMING_WEIGHTS,
    Product,
    in_order,
)
from tilestep.passes.mlir.kernels.tile_shape import Operands, TapRun, TileShape
from tilestep.passes.mlir.kernels.unrounded import Unrounded
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.blocks import block_of
from tilestep.schedules.conv.plan import vectors_in
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import Formula, FormulaBuilder
from tilestep.schedules.sizes import typical

_Taps = list[tuple[int, tuple[tuple[int, int], ...]]]  # each with the pixels that it meets
_Jam = dict[str, _Taps]  # by axis, those that are unrolled into one step
_Slots = dict[tuple[int, ...], int]
_Body = Callable[[Ix, int, Values], Values]
_AXES, _SUMMED_AXES = "gndhwk", "dhwc"
_BLOCKS_AHEAD = 2


def slots_of(shape: TileShape) -> tuple[_Slots, list[tuple[dict[str, int], int]]]:
    """The number of each register of sums; and for each, its position and its valid lanes."""
    steps = (
        range(0, shape.sizes.get(a, 1), shape.lanes if a == shape.vector else 1) for a in _AXES
    )
    slots = {place: slot for slot, place in enumerate(product(*steps))}
    positions = [dict(zip(_AXES, place, strict=True)) for place in slots]
    return slots, [(at, shape.valid_lanes(at[shape.vector])) for at in positions]


def summed(
    shape: TileShape, slots: _Slots, operands: Operands, counts: dict[str, Ix], start: Values
) -> Values:
    return _reduce(shape, slots, SPATIAL_AXES, {}, operands, counts, start)


def _reduce(
    shape: TileShape,
    slots: _Slots,
    axes: str,
    jam: _Jam,
    operands: Operands,
    counts: dict[str, Ix],
    sums: Values,
) -> Values:
    """Loop over the taps of each axis in turn, and innermost over the channels."""
    if not axes and shape.channel_sum:
        products = in_order(_products(shape, slots, jam, 1), (STREAMING_PIXELS,))
        return shape.channel_sum(shape, products, operands, sums)
    if not axes:

        def some_channels(first: Ix, count: Ix, sums: Values) -> Values:
            return _over_channels(shape, slots, jam, operands.at("c", first, first), count, sums)

        if isinstance(image := operands.image, Unrounded):
            places = output_places(operands.edges, "k", shape.lanes, slots_of(shape)[1])
            rows = [at for at, _ in places if at["k"] == 0]
            return image.summed(rows, counts, sums, some_channels)
        block = block_of(operands.image.strides)
        unit = block.size if block and block.axis == "c" else shape.unroll.get("c", 1)
        return in_stretches(counts["c"], _stretches(shape, "c", jam, unit), sums, some_channels)
    axis, runs = axes[0], shape.taps[axes[0]]
    factor = shape.unroll.get(TAP_OF[axis], 1)
    if all(run.count for run in runs) and factor >= sum(run.count for run in runs) > 0:
        taps = [tap for run in runs for tap in _first_taps(run, run.count)]
        return _reduce(shape, slots, axes[1:], jam | {axis: taps}, operands, counts, sums)
    for together in _side_by_side(runs):
        run = together[0]

        def some_taps(first: Ix, count: int, sums: Values, runs: list[TapRun] = together) -> Values:
            moved = operands.at(axis, first * runs[0].input_step, first * runs[0].tap_step)
            inner = jam | {axis: [tap for run in runs for tap in _first_taps(run, count)]}
            return _reduce(shape, slots, axes[1:], inner, moved, counts, sums)

        def stretch(first: Ix, count: Ix, sums: Values, body: _Body = some_taps) -> Values:
            return unrolled(count, factor, sums, lambda at, n, sums: body(first + at, n, sums))

        lengths = _stretches(shape, axis, jam, factor)
        sums = in_stretches(run.count or counts[axis], lengths, sums, stretch)
    return sums


def _stretches(shape: TileShape, axis: str, jam: _Jam, unit: int) -> list[int]:
    if not shape.most_terms:
        return []
    inner = [shape.most_terms[a] for a in _SUMMED_AXES.partition(axis)[2]]
    return stretches_for(shape.most_terms[axis], prod([*inner, *map(len, jam.values())]), unit)


def _over_channels(
    shape: TileShape, slots: _Slots, jam: _Jam, operands: Operands, channels: Ix, sums: Values
) -> Values:
    if (block := block_of(operands.image.strides)) and block.axis == "c":

        def one_block(first: Ix, sums: Values) -> Values:
            inside = operands.at("c", first, first).within_block()
            # The hardware does not follow a walk from block to block.
            coming = operands.image.at(
                c=least(first + _BLOCKS_AHEAD * block.size, channels - block.size)
            )
            pixels = product(*(jam[axis][0][1] for axis in SPATIAL_AXES))
            for (_, z), (_, y), (_, x) in () if operands.edges else pixels:
                coming.at(d=z, h=y, w=x).prefetch(1)
            return _over_channels(shape, slots, jam, inside, block.size, sums)

        return fold(0, channels, block.size, sums, one_block)

    def some(first: Ix, count: int, sums: Values) -> Values:
        return _accumulate(shape, slots, jam, count, operands.at("c", first, first), sums)

    factor = shape.unroll.get("c", 1)
    # At an edge idle sums fill the registers, and LLVM spills if it is given steps to reorder.
    is_edge = all(len(pixels) < shape.sizes["w"] for _, pixels in jam["w"])
    is_rolled = is_edge and channels != factor and not _has_phases(jam["w"])
    return unrolled(channels, 1 if is_rolled else factor, sums, some)


def _has_phases(taps: _Taps) -> bool:
    """Whether they feed separate pixels, as those of a transposed filter do."""
    fed = [{pixel for pixel, _ in pixels} for _, pixels in taps]
    return any(a.isdisjoint(b) for a, b in combinations(fed, 2))


def _side_by_side(runs: tuple[TapRun, ...]) -> list[list[TapRun]]:
    """The phases of a transposed filter share one loop, as one alone has few sums in flight."""
    pixels = [pixel for run in runs for pixel, _ in run.pixels]
    paces = {(run.count, run.tap_step, run.input_step) for run in runs}
    are_phases = len(paces) == 1 and len(set(pixels)) == len(pixels)
    return [list(runs)] if are_phases else [[run] for run in runs]


def _first_taps(run: TapRun, count: int) -> _Taps:
    return [
        (run.first + i * run.tap_step, tuple((p, at + i * run.input_step) for p, at in run.pixels))
        for i in range(count)
    ]


def unrolled(count: Ix, factor: int, sums: Values, body: _Body) -> Values:
    whole = count // factor * factor
    sums = fold(0, whole, factor, sums, lambda first, sums: body(first, factor, sums))
    if isinstance(count, int) and isinstance(whole, int):
        return body(whole, count - whole, sums) if count > whole else sums
    return fold(whole, count, 1, sums, lambda at, sums: body(at, 1, sums)) if factor > 1 else sums


def _products(shape: TileShape, slots: _Slots, jam: _Jam, channels: int) -> list[Product]:
    vector = shape.vector
    along = {axis: sorted({place[_AXES.index(axis)] for place in slots}) for axis in "gnk"}
    products = []
    steps = product(range(channels), jam["d"], jam["h"], jam["w"])
    for step, (c, (q, depths), (r, rows), (s, columns)) in enumerate(steps):
        for g, n, (d, z), (h, y), (w, x), k in product(
            along["g"], along["n"], depths, rows, columns, along["k"]
        ):
            if (slot := slots.get((g, n, d, h, w, k))) is None:
                continue
            pixel = {"n": n, "g": g, "c": c, "d": z, "h": y, "w": x}
            weight = {"g": g, "k": k, "c": c, "q": q, "r": r, "s": s}
            products.append(Product(step, slot, pixel, weight, {"g": g, "k": k, "w": w}[vector]))
    return products


def _accumulate(
    shape: TileShape, slots: _Slots, jam: _Jam, channels: int, operands: Operands, sums: Values
) -> Values:
    """One trip of the innermost loop: each input is loaded once, and meets all of its weights."""
    image, weights, ahead, edges, _ = operands
    vector, lanes, products = shape.vector, shape.lanes, _products(shape, slots, jam, channels)
    for stream in ahead:
        line = CACHE_LINE // size_of(stream.type)
        for (q, _), (r, _), (s, _) in product(*(jam[axis] for axis in SPATIAL_AXES)):
            for offset in range(0, channels * typical(stream.stride("c")), line):
                (stream.at(q=q, r=r, s=s) + offset).prefetch()

    pixels = VectorLoader(image, edges, vector, lanes, shape.pixel_step, shape.neutral, shape.widen)
    if shape.instruction and not shape.widen and image.type != shape.compute:
        pixels.read_words(shape.compute)
    filters = weights and VectorLoader(
        weights, edges, vector, lanes, 1, 0, _to(shape.compute, weights)
    )
    sums = list(sums)
    for _, slot, pixel, weight, lane in in_order(products, _orders(shape, jam)):
        valid = shape.valid_lanes(lane)
        factors = [pixels.read(pixel, lane, valid)]
        if filters:
            factors.append(filters.read(weight, lane, lanes if shape.padded_weights else valid))
        sums[slot] = _combine(shape, factors, sums[slot])
    return sums


def _orders(shape: TileShape, jam: _Jam) -> tuple[str, ...]:
    if shape.vector == "g":
        return (BY_INPUT,)
    if _has_phases(jam["w"]):
        return STREAMING_PIXELS, STREAMING_WEIGHTS, STREAMING_PIXELS_PAST_ALL_TAPS
    pixels, weights = (vectors_in(shape.sizes, a, shape.vector, shape.lanes) for a in ("ndhw", "k"))
    return (STREAMING_PIXELS if pixels >= weights else STREAMING_WEIGHTS,)


def _to(compute: str, view: View) -> Formula:
    steps = FormulaBuilder()
    return (
        steps.finish(steps.cast(steps.input(view.type, 0), compute)) if view.type != compute else ()
    )


def _combine(shape: TileShape, factors: Values, total: Value) -> Value:
    if shape.instruction:
        return dot(shape.instruction, factors[0], factors[1], total)
    if shape.combine == "max" and shape.neutral > -inf:  # of bytes, so none is NaN
        return arithmetic.larger(factors[0], total)
    if shape.combine != "sum":
        return arithmetic.extreme(shape.combine, factors[0], total)
    if len(factors) == 1:
        return arithmetic.add(factors[0], total)
    return arithmetic.fma(factors[0], factors[1], total)
