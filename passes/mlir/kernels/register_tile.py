"""The register tile: a block of outputs that stays in registers through its whole reduction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from math import inf, prod
from typing import NamedTuple

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    either,
    fold,
    is_less,
    least,
    loop,
    when,
)
from tilestep.passes.mlir.kernels.dot_products import dot
from tilestep.passes.mlir.kernels.edges import Edges, VectorLoader, output_places
from tilestep.passes.mlir.kernels.elementwise import single_numbers
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.long_sums import in_stretches, stretches_for
from tilestep.passes.mlir.kernels.product_order import (
    BY_INPUT,
    STREAMING_PIXELS,
    STREAMING_PIXELS_PAST_ALL_TAPS,
    STREAMING_WEIGHTS,
    Product,
    in_order,
)
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.unrounded import Unrounded
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.watched import Watched
from tilestep.schedules.conv.blocks import block_of, offset_of, without_block
from tilestep.schedules.conv.plan import vectors_in
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.cpu.dots import Instruction
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of
from tilestep.schedules.sizes import typical


@dataclass(frozen=True)
class TapRun:
    """Evenly spaced taps along one axis, under which the same pixels of the tile have an input."""

    first: int
    count: int  # 0: given at run time
    pixels: tuple[tuple[int, int], ...]  # each one's position, and its input under the first tap
    tap_step: int = 1
    input_step: int = 1


# Adds all channels under one tap to the sums. It gets the products of the first channel.
ChannelSum = Callable[["TileShape", Sequence[Product], "Operands", Values], Values]


@dataclass(frozen=True)
class TileShape:
    compute: str
    vector: str
    lanes: int
    sizes: dict[str, int]  # along n, g, k, d, h, w
    taps: dict[str, tuple[TapRun, ...]]  # along d, h, w
    unroll: dict[str, int] = field(default_factory=dict)
    combine: str = "sum"
    padded_weights: bool = True  # so their last vector needs no mask
    fetches_output: int = 0  # if positive, with what the epilogue reads, before the reduction
    pixel_step: int = 1  # between the inputs of neighbouring lanes, for vectors along w
    widen: Formula = ()  # each pixel as it is loaded
    neutral: float = 0.0
    instruction: Instruction | None = None
    # Of a sum so long that it goes in stretches: the most terms along d, h, w and c.
    most_terms: dict[str, int] = field(default_factory=dict)
    channel_sum: ChannelSum | None = None  # a frozen value, in place of the plain loop

    def valid_lanes(self, position: int) -> int:
        return min(self.lanes, self.sizes[self.vector] - position)


class Lines(NamedTuple):
    start: View
    offsets: tuple[int, ...]
    are_wanted: int


class Operands(NamedTuple):
    image: View
    weights: View | None
    ahead: tuple[View, ...] = ()  # streams to prefetch
    edges: Edges = ()
    fetched: Lines | None = None  # before the reduction begins

    def at(self, axis: str, inputs: Ix, taps: Ix) -> "Operands":
        tap = {TAP_OF.get(axis, axis): taps}
        ahead = tuple(stream.at(tap) for stream in self.ahead)
        edges = tuple(edge.moved(inputs) if edge.axis == axis else edge for edge in self.edges)
        weights = self.weights and self.weights.at(tap)
        return Operands(self.image.at({axis: inputs}), weights, ahead, edges, self.fetched)

    def within_block(self) -> "Operands":
        image, *ahead = (v.laid_out(without_block(v.strides)) for v in (self.image, *self.ahead))
        return self._replace(image=image, ahead=tuple(ahead))


class Epilogue(NamedTuple):
    formula: Formula
    extras: dict[int, View]  # by the formula's input number

    @staticmethod
    def of(formula: Formula, extras: list[View]) -> "Epilogue":
        return Epilogue(formula, {i: extras[i - 1] for i in inputs_of(formula) if i})

    def at(self, position: Mapping[str, Ix]) -> "Epilogue":
        return Epilogue(self.formula, {i: view.at(position) for i, view in self.extras.items()})

    def after(self, *first: tuple[str, int | View]) -> "Epilogue":
        """With integer ops on the sums before it, each with a number or with a further extra."""
        steps, extras = FormulaBuilder(), dict(self.extras)
        total = steps.input("i32", 0)
        for name, other in first:
            if isinstance(other, View):
                extras[number := max([0, *extras]) + 1] = other
                total = steps.add(name, "i32", total, steps.input("i32", number))
            else:
                total = steps.add(name, "i32", total, steps.add("const", "i32", literal=other))
        inputs = [total, *(-1 for _ in range(max([0, *extras])))]
        for number, view in self.extras.items():
            inputs[number] = steps.input(view.type, number)
        return Epilogue(steps.finish(steps.inline(self.formula, inputs)), extras)

    def apply(
        self, total: Value, axis: str, valid: Ix, loaded: Mapping[int, Value] | None = None
    ) -> Value:
        lanes, known = total.type.shape[0], {0: total, **(loaded or {})}

        def read(i: int) -> Value:
            return known[i] if i in known else self.extras[i].load(axis, lanes, valid)

        return emit_formula(self.formula, read, lanes)


_Taps = list[tuple[int, tuple[tuple[int, int], ...]]]  # each with the pixels that it meets
_Jam = dict[str, _Taps]  # by axis, those that are unrolled into one step
_Slots = dict[tuple[int, ...], int]
_Body = Callable[[Ix, int, Values], Values]
_AXES, _SUMMED_AXES = "gndhwk", "dhwc"
_BLOCKS_AHEAD = 2


@routine
def register_tile(
    shape: TileShape,
    operands: Operands,
    counts: dict[str, Ix],
    output: View,
    epilogue: Epilogue,
    resumes: Ix,
    finishes: Ix,
) -> None:
    """`counts` holds the channels, and the taps of each axis that is cut short at run time.

    A tile that `resumes` adds to the output. Only one that `finishes` applies the epilogue.
    """
    slots, whole = _slots(shape)
    places = output_places(operands.edges, shape.vector, shape.lanes, whole)
    positions, valid = zip(*places, strict=True)

    for _ in when(is_less(0, shape.fetches_output)):
        for view in (output, *epilogue.extras.values()):
            line = CACHE_LINE // size_of(view.type)
            offsets = {offset_of(view.strides, at) // line for at, _ in whole}
            for offset in sorted(offsets) if view.stride("w") else ():
                (view + offset * line).prefetch()
    if lines := operands.fetched:
        for _ in when(is_less(0, lines.are_wanted)):
            for offset in lines.offsets:
                (lines.start + offset).prefetch()

    def so_far() -> Values:
        return [output.at(at).load(shape.vector, shape.lanes, n) for at, n in places]

    neutrals = [constant(shape.neutral, shape.compute, shape.lanes)] * len(slots)
    start = neutrals if shape.most_terms else either(is_less(0, resumes), so_far, neutrals)
    sums = own = _reduce(shape, slots, SPATIAL_AXES, {}, operands, counts, start)
    if shape.most_terms:
        sums = either(is_less(0, resumes), lambda: list(map(arithmetic.add, own, so_far())), own)

    numbers = single_numbers(epilogue.extras, shape.lanes)

    def finish(slot: int) -> Value:
        return epilogue.at(positions[slot]).apply(sums[slot], shape.vector, valid[slot], numbers)

    if not isinstance(finishes, int):
        sums = either(is_less(0, finishes), lambda: [finish(s) for s in slots.values()], sums)
    # Partial sums and what lies past an edge are overwritten, and so must not be noted.
    target = output if finishes == 1 and not operands.edges else View(*output.parts)
    for slot, (position, lanes) in list(enumerate(places))[:: -1 if operands.edges else 1]:
        value = finish(slot) if finishes == 1 else sums[slot]
        target.at(position).store(value, shape.vector, lanes)
    if target is not output and isinstance(output, Watched):
        for _ in when(is_less(0, finishes)):
            for value, lanes in zip(so_far(), valid, strict=True):
                output.note(value, lanes)


@routine
def register_tile_in_parts(
    shape: TileShape, operands: Operands, channels: Ix, part: int, output: View
) -> None:
    """Each `part` channels are summed from zero, so one large term coarsens only its own part."""
    slots, places = _slots(shape)
    zeros = [constant(0, shape.compute, shape.lanes)] * len(slots)
    is_even = isinstance(channels, int) and channels % part == 0
    for first in loop(0, channels, part):
        counts = {"c": part if is_even else least(part, channels - first)}
        sums = _reduce(
            shape, slots, SPATIAL_AXES, {}, operands.at("c", first, first), counts, zeros
        )

        def with_earlier_parts(sums: Values = sums) -> Values:
            earlier = (output.at(at).load(shape.vector, shape.lanes, n) for at, n in places)
            return list(map(arithmetic.add, sums, earlier))

        totals = either(is_less(0, first), with_earlier_parts, sums)
        for total, (position, lanes) in zip(totals, places, strict=True):
            output.at(position).store(total, shape.vector, lanes)


def _slots(shape: TileShape) -> tuple[_Slots, list[tuple[dict[str, int], int]]]:
    """The number of each register of sums; and for each, its position and its valid lanes."""
    steps = (
        range(0, shape.sizes.get(a, 1), shape.lanes if a == shape.vector else 1) for a in _AXES
    )
    slots = {place: slot for slot, place in enumerate(product(*steps))}
    positions = [dict(zip(_AXES, place, strict=True)) for place in slots]
    return slots, [(at, shape.valid_lanes(at[shape.vector])) for at in positions]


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
            places = output_places(operands.edges, "k", shape.lanes, _slots(shape)[1])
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
