"""Softmax, the norms and their like: a few rows at a time, through all passes while in cache.

Vectors lie along the axis that is contiguous in the result. If a row runs along that axis, its
lanes are combined at the end of each pass. Otherwise each lane has a row of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import NamedTuple

from tilestep.passes.graph.reductions import MAX, MIN, NEUTRALS, ROUGH_MAX, SUM, softmax_logits
from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    current_frame,
    either,
    fold,
    is_less,
    least,
    loop,
    negated,
    when,
)
from tilestep.passes.mlir.kernels.elementwise import Lookup, copy, merge_axes, workers_for
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.long_sums import at_most, in_stretches, stretches_for
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.row_formula import STORED, Pass, cheapened, passes_of
from tilestep.passes.mlir.kernels.shares import share_of, unravelled
from tilestep.passes.mlir.kernels.view import View, shuffle
from tilestep.schedules.arrangement import BY_RULE, Walk
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.formula import Formula, instructions_of
from tilestep.schedules.sizes import is_open, typical

_TOGETHER = 4  # rows, or vectors of rows, whose latencies overlap
_LONG_ROW = 2048  # elements, from which a row goes alone so as to stay in the cache
_MOST_UNROLLED = 3

_Combine = Callable[[Value, Value], Value]
_COMBINE: dict[str, _Combine] = {
    SUM: arithmetic.add,
    MAX: partial(arithmetic.extreme, "max"),
    MIN: partial(arithmetic.extreme, "min"),
    ROUGH_MAX: arithmetic.larger,
}


@dataclass(frozen=True)
class Rows:
    formula: Formula
    reduced: tuple[str, ...]  # the axes of one row
    walk: Walk = BY_RULE

    def walked(self, walk: Walk) -> "Rows":
        return replace(self, walk=walk)

    def describe(self, extents: Mapping[str, int]) -> str:
        steps = range(len(self.formula))
        is_softmax = any(softmax_logits(self.formula, i) is not None for i in steps)
        length = prod(extents[axis] for axis in self.reduced)
        rows = prod(n for axis, n in extents.items() if axis not in self.reduced)
        return f"{'softmax' if is_softmax else 'norm'} {rows} rows of {length}"

    def operations(self, extents: Mapping[str, int]) -> float:
        """What is done once for a row counts once."""
        passes = passes_of(cheapened(self.formula), ())
        terms = [term for each in passes for _, term in each.reductions.values()]
        stored = [each.stores for each in passes if each.stores]
        of_element = sum(1 + instructions_of(formula) for formula in (*terms, *stored))
        of_row = sum(instructions_of(x) for each in passes for x in each.derived.values())
        elements = prod(extents.values())
        return elements * (of_element + of_row / max(1, prod(extents[a] for a in self.reduced)))

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        return prod(extents.values()) if _other_order(extents, views[0], views[1:]) else 0

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None:
        sources, target, threads = list(sources), result, 1 if self.walk.is_alone else threads
        if order := _other_order(extents, result, sources):
            # One transposing copy at the end is cheaper than a gather in every pass.
            strides = {a: prod(extents[b] for b in order[:i]) for i, a in enumerate(order)}
            target = scratch.laid_out(strides)
        uniform = [i for i, view in enumerate(sources) if not any(view.strides.values())]
        passes = passes_of(cheapened(self.formula), uniform)
        workers = workers_for(prod(extents.values()), threads)
        loops = _loops_of(extents, self.reduced, target, sources, typical(threads), len(passes))
        together = min(self.walk.together, loops.lanes) or loops.together
        loops = replace(loops, together=together, is_backwards=self.walk.is_backwards)
        in_parallel(workers, _rows, workers, loops, passes, target, sources)
        if order:
            copy(extents, result, target, threads)


def reduce_rows(
    formula: Formula,
    extents: Mapping[str, int],
    reduced: Sequence[str],
    result: View,
    sources: Sequence[View],
    threads: int,
) -> None:
    """For a formula that gives one value for each row. Vectors follow the widest source."""
    leader = max(sources, key=lambda view: sum(view.stride(axis) != 0 for axis in extents))
    loops = _loops_of(extents, reduced, leader, [*sources, result], typical(threads), passes=1)
    workers = workers_for(prod(extents.values()), threads)
    arguments = replace(loops, stores_once=True), passes_of(formula, ()), result, list(sources)
    in_parallel(workers, _rows, workers, *arguments)


def _other_order(extents: Mapping[str, int], result: View, sources: Sequence[View]) -> list[str]:
    """The axes from the innermost, of a whole source that is contiguous along another axis."""
    inner = min(extents, key=result.stride)
    for view in sources if result.type == "f32" else ():
        if all(map(view.stride, extents)) and typical(view.stride(inner)) > 1:
            order = sorted(extents, key=view.stride)
            return order if view.stride(order[0]) == 1 else []
    return []


@dataclass(frozen=True)
class _Loops:
    kept: dict[str, int]  # from outermost to innermost
    reduced: dict[str, int]
    vector: str
    lanes: int
    span: int  # how many neighbouring lanes belong to one row
    together: int
    stores_once: bool = False  # for each row
    is_backwards: bool = False

    @property
    def is_along_rows(self) -> bool:
        return self.vector in self.reduced


def _loops_of(
    extents: Mapping[str, int],
    axes: Sequence[str],
    result: View,
    sources: list[View],
    threads: int,
    passes: int,
) -> _Loops:
    lanes, lookups = current_frame().isa.vector_bytes // 4, list(map(Lookup, sources))
    kept, reduced = (
        merge_axes({a: n for a, n in extents.items() if (a in axes) == side}, result, lookups)
        for side in (False, True)
    )
    row, vector = list(kept)[-1], list(reduced)[-1]
    span, length = lanes, reduced[vector]
    is_short = not is_open(length) and length < lanes and lanes % length == 0
    is_gapless = all(v.stride(row) == v.stride(vector) * length for v in (result, *sources))
    if row and result.stride(row) < result.stride(vector):
        vector, span = row, 1
    elif row and is_short and is_gapless:
        # As the few channels of a group do, short rows share a vector.
        kept[vector], span = kept.pop(row) * reduced.pop(vector), length
    units = typical(list(kept.values())[-1]) // (lanes if vector in kept else 1)
    is_long = passes > 1 and vector in reduced and typical(prod(reduced.values())) > _LONG_ROW
    most = 1 if is_long else max(1, min(_TOGETHER, units // threads))
    return _Loops(kept, reduced, vector, lanes, span, 1 << most.bit_length() - 1)


class _Slot(NamedTuple):
    """One row, or one vector of rows."""

    views: dict[int, View]  # by input
    valid: Ix


def _rows(
    worker: Ix, workers: Ix, loops: _Loops, passes: list[Pass], result: View, sources: list[View]
) -> None:
    views = dict(enumerate(sources)) | {STORED: result}
    *_, (axis, extent) = loops.kept.items()
    unit = 1 if loops.is_along_rows else loops.lanes
    step = unit * loops.together
    counts = loops.kept | {axis: ceil_div(extent, step)}
    begin, end = share_of(worker, workers, prod(counts.values()))
    for trip in loop(begin, end):
        position = unravelled(begin + end - 1 - trip if loops.is_backwards else trip, counts)
        first = position[axis] * step

        def slot(start: Ix, valid: Ix, position: Mapping[str, Ix] = position) -> _Slot:
            return _Slot({i: v.at({**position, axis: start}) for i, v in views.items()}, valid)

        is_whole = True if extent % step == 0 else is_less(first + step - 1, extent)
        for _ in when(is_whole):
            _run(
                loops, passes, [slot(first + i * unit, loops.lanes) for i in range(loops.together)]
            )
        for _ in when(negated(is_whole)):
            for start in loop(first, extent, unit):
                valid = loops.lanes if loops.is_along_rows else least(loops.lanes, extent - start)
                _run(loops, passes, [slot(start, valid)])


def _run(loops: _Loops, passes: list[Pass], slots: list[_Slot]) -> None:
    # The values of each row's own steps. Rows that run along vectors share one, a few lanes each.
    packed: list[dict[int, Value]] = [{} for _ in range(1 if loops.is_along_rows else len(slots))]
    width = loops.lanes // len(slots)

    def spread(slot: int, step: int) -> Value:
        if not loops.is_along_rows:
            return packed[slot][step]
        value = packed[0][step]
        return value if len(slots) == 1 else shuffle(value, value, [slot * width] * loops.lanes)

    for each in passes:
        known = [
            {i: spread(n, -1 - i) for i in sorted(each.inputs) if i < 0} for n in range(len(slots))
        ]
        once = {loops.vector: 1} if loops.is_along_rows else {}
        swept = replace(loops, reduced=once) if each.stores and loops.stores_once else loops
        totals = _Sweep(swept, each, slots, known).totals()
        for i, (step, (kind, _)) in enumerate(each.reductions.items()):
            own = totals[i :: len(each.reductions)]
            for values, total in zip(
                packed, _across_lanes(loops, own, _COMBINE[kind]), strict=True
            ):
                values[step] = total
        for values in packed:
            for step, formula in each.derived.items():
                read = partial(_read_of_row, values, slots[0], loops.lanes)
                values[step] = emit_formula(formula, read, loops.lanes)


def _read_of_row(values: Mapping[int, Value], slot: _Slot, lanes: int, i: int) -> Value:
    return values[-1 - i] if i < 0 else slot.views[i].load("", lanes, lanes)


def _across_lanes(loops: _Loops, vectors: Values, combine: _Combine) -> Values:
    """Every lane gets the total of its row. Whole vectors of partial totals end up in one."""
    if loops.is_along_rows:
        return [arithmetic.side_by_side(vectors, combine)]
    return [arithmetic.in_every_lane(each, combine, loops.span) for each in vectors]


class _Sweep:
    """One pass over the rows of some slots. Its totals are by slot, and then by reduction."""

    def __init__(
        self, loops: _Loops, own: Pass, slots: list[_Slot], known: list[dict[int, Value]]
    ) -> None:
        self._loops, self._pass, self._slots, self._known = loops, own, slots, known
        self._kinds = [kind for _ in slots for kind, _ in own.reductions.values()]
        element = slots[0].views[STORED].type if loops.stores_once else "f32"
        self._neutrals = [constant(NEUTRALS[kind], element, loops.lanes) for kind in self._kinds]

    def totals(self) -> Values:
        return self._along(list(self._loops.reduced), {}, self._neutrals)

    def _along(self, axes: list[str], position: dict[str, Ix], totals: Values) -> Values:
        if not axes:
            return self._visit(position, totals)
        loops, (axis, *rest) = self._loops, axes
        step = loops.lanes if axis == loops.vector else 1
        trips, left = loops.reduced[axis] // step, loops.reduced[axis] % step

        def trip(index: Ix, totals: Values) -> Values:
            return self._along(rest, position | {axis: index * step}, totals)

        def run(first: Ix, count: Ix, totals: Values) -> Values:
            return fold(first, first + count, 1, totals, trip)

        if not is_open(trips) and trips <= _MOST_UNROLLED and not rest:
            for index in range(trips):
                totals = trip(index, totals)
        else:
            inner = at_most(prod(loops.reduced[a] for a in rest))
            terms = ceil_div(inner, loops.lanes if loops.vector in rest else 1)
            lengths = stretches_for(at_most(trips), terms) if SUM in self._kinds else []
            totals = in_stretches(trips, lengths, totals, run, self._neutrals, self._combined)
        tail = partial(self._visit, position | {axis: trips * step}, totals, left)
        return either(is_less(0, left), tail, totals)

    def _visit(self, position: Mapping[str, Ix], totals: Values, left: int | None = None) -> Values:
        """`left` is the length of a row's last vector, if that is short."""
        vector, lanes = self._loops.vector, self._loops.lanes
        terms, stores = [], []
        for slot, known in zip(self._slots, self._known, strict=True):
            valid = slot.valid if left is None else left
            views = {i: slot.views[i].at(position) for i in sorted(self._pass.inputs) if i >= 0}
            read = (known | {i: v.load(vector, lanes, valid) for i, v in views.items()}).__getitem__
            for kind, formula in self._pass.reductions.values():
                term = emit_formula(formula, read, lanes)
                terms.append(term if left is None else arithmetic.first(term, left, NEUTRALS[kind]))
            if self._pass.stores:
                value = emit_formula(self._pass.stores, read, lanes)
                target = slot.views[STORED].at(position)
                # A watcher must not see what only waits in the result for a later pass.
                stores.append((View(*target.parts) if terms else target, value, valid))
        for view, value, valid in stores:
            view.store(value, vector, valid)
        return self._combined(terms, totals)

    def _combined(self, terms: Values, totals: Values) -> Values:
        triples = zip(self._kinds, terms, totals, strict=True)
        return [_COMBINE[kind](term, total) for kind, term, total in triples]
