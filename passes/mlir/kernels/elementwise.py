"""`result = formula(sources)` between any layouts: packing, transposing, and pointwise ops."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from tilestep.passes.mlir.kernels.arithmetic import emit_formula
from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    Value,
    Values,
    current_frame,
    least,
    loop,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.view import View, pick, shuffle
from tilestep.schedules.conv.plan import MAX_SHUFFLED_STRIDE
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of

# Below this many elements, waking a thread costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 14


class Lookup(NamedTuple):
    """A source that is read through a table of i32 offsets along some axes, as resizing is."""

    view: View
    tables: dict[str, View]


Source = View | Lookup


def copy(extents: Mapping[str, int], result: View, source: View, threads: int = 1) -> None:
    """Converts between two float types or two signed integer types on the way."""
    steps = FormulaBuilder()
    cast = steps.finish(steps.cast(steps.input(source.type, 0), result.type))
    elementwise(extents, result, cast, [source], threads)


def elementwise(
    extents: Mapping[str, int],
    result: View,
    formula: Formula,
    sources: Sequence[Source],
    threads: int = 1,
) -> None:
    """The result must not overlap a source: edge tiles overlap, and so are written twice."""
    if 0 in extents.values():
        return
    used = {i: sources[i] for i in inputs_of(formula)}
    lookups = {i: s if isinstance(s, Lookup) else Lookup(s, {}) for i, s in used.items()}
    merged = _merge_axes(extents, result, list(lookups.values()))
    workers = threads if prod(merged.values()) >= _PARALLEL_ELEMENTS else 1
    in_parallel(workers, _elementwise, workers, merged, result, formula, lookups)


def _merge_axes(extents: Mapping[str, int], result: View, sources: list[Lookup]) -> dict[str, int]:
    """The axes from outermost to innermost in the result, with gapless neighbours as one."""
    views = [result, *(source.view for source in sources)]
    looked_up = {axis for source in sources for axis in source.tables}
    merged: list[tuple[str, int]] = []
    for axis in sorted((a for a in extents if extents[a] > 1), key=result.stride):
        if merged:
            inner, extent = merged[-1]
            is_gapless = all(view.stride(axis) == view.stride(inner) * extent for view in views)
            if is_gapless and not {axis, inner} & looked_up:
                merged[-1] = inner, extent * extents[axis]
                continue
        merged.append((axis, extents[axis]))
    return dict(reversed(merged)) or {"": 1}


def _elementwise(
    worker: Ix,
    workers: int,
    extents: dict[str, int],
    result: View,
    formula: Formula,
    sources: dict[int, Lookup],
) -> None:
    widest = max(size_of(step.type) for step in formula)
    lanes = current_frame().isa.vector_bytes // max(widest, 4)
    inner = list(extents)[-1]
    across = _axis_across(extents, inner, result, list(sources.values()))
    lanes = min(lanes, 1 << (max(extents[inner], extents.get(across, 1)) - 1).bit_length())
    steps = {inner: lanes} | ({across: lanes} if across else {})
    order = [axis for axis in extents if axis not in steps] + [across] * bool(across) + [inner]
    if across and extents[inner] > extents[across]:
        order[-2:] = inner, across
    counts = {axis: ceil_div(extents[axis], steps.get(axis, 1)) for axis in order}
    shared = next(
        (a for a in order if counts[a] >= 4 * workers), max(order, key=counts.__getitem__)
    )

    def positions(axis: str) -> Iterator[Ix]:
        step, count = steps.get(axis, 1), counts[axis]
        start, stop = (
            (0, count)
            if axis != shared
            else (worker * count // workers, (worker + 1) * count // workers)
        )
        for index in loop(start, stop):
            overlaps = extents[axis] % step
            yield least(index * step, max(0, extents[axis] - step)) if overlaps else index * step

    def walk(axes: list[str], result: View, sources: dict[int, Lookup]) -> None:
        if not axes:
            sizes = {axis: min(lanes, extents[axis]) for axis in steps}
            if across:
                _transposing_tile(result, formula, sources, lanes, inner, across, sizes)
            else:
                value = emit_formula(
                    formula, lambda i: _read(sources[i], inner, lanes, sizes[inner]), lanes
                )
                result.store(value, inner, sizes[inner])
            return
        axis, *rest = axes
        for index in positions(axis):
            moved = {i: _move(s, axis, index, axis in steps) for i, s in sources.items()}
            walk(rest, result.at({axis: index}), moved)

    walk(order, result, sources)


def _axis_across(extents: dict[str, int], inner: str, result: View, sources: list[Lookup]) -> str:
    """The axis along which a source is contiguous, if that source is best read that way."""
    if result.stride(inner) != 1 or any(source.tables for source in sources):
        return ""
    for source in sources:
        if source.view.stride(inner) > MAX_SHUFFLED_STRIDE:
            return next((axis for axis in extents if source.view.stride(axis) == 1), "")
    return ""


def _move(source: Lookup, axis: str, index: Ix, is_vector_axis: bool) -> Lookup:
    view, tables = source.view.at({axis: index}), dict(source.tables)
    if axis in tables:
        tables[axis] += index
        if not is_vector_axis:
            view += Index(op("arith.index_cast", type_of("index"), tables.pop(axis).scalar()))
    return Lookup(view, tables)


def _read(source: Lookup, axis: str, lanes: int, valid: int) -> Value:
    if axis in source.tables:
        offsets = source.tables[axis].laid_out({axis: 1}).load(axis, lanes, valid)
        return source.view.gather(offsets, valid)
    return source.view.load(axis, lanes, valid)


def _transposing_tile(
    result: View,
    formula: Formula,
    sources: dict[int, Lookup],
    lanes: int,
    inner: str,
    across: str,
    sizes: dict[str, int],
) -> None:
    """Compute vectors along `across`, and turn them to lie along `inner`."""
    rows, columns = sizes[inner], sizes[across]

    def along_across(view: View) -> Values:
        if view.stride(inner) == 1 and view.stride(across) > MAX_SHUFFLED_STRIDE:
            lines = [view.at({across: j}).load(inner, lanes, rows) for j in range(columns)]
            return _transpose(lines, rows)
        return [view.at({inner: i}).load(across, lanes, columns) for i in range(rows)]

    loaded = {position: along_across(source.view) for position, source in sources.items()}
    values = [
        emit_formula(formula, {p: vectors[i] for p, vectors in loaded.items()}.__getitem__, lanes)
        for i in range(rows)
    ]
    if rows <= MAX_SHUFFLED_STRIDE and result.stride(across) == rows:
        # So few rows interleave into whole vectors.
        for start in range(0, rows * columns, lanes):
            places = [min(start + lane, rows * columns - 1) for lane in range(lanes)]
            vector = pick(values, [(place % rows, place // rows) for place in places])
            (result + start).store(vector, inner, min(lanes, rows * columns - start))
    else:
        for j, vector in enumerate(_transpose(values, columns)):
            result.at({across: j}).store(vector, inner, rows)


def _transpose(rows: Values, count: int) -> Values:
    """The first `count` columns. Each round swaps blocks twice as long as the round before."""
    lanes = rows[0].type.shape[0]
    current: list[Value | None] = [*rows, *[None] * (lanes - len(rows))]
    block = 1
    while block < lanes:
        for top in (i for i in range(lanes) if not i & block):
            a, b = current[top], current[top + block]
            if a is not None:
                b = a if b is None else b
                low = [lanes + i - block if i & block else i for i in range(lanes)]
                high = [lanes + i if i & block else i + block for i in range(lanes)]
                current[top], current[top + block] = shuffle(a, b, low), shuffle(a, b, high)
        block *= 2
    return current[:count]
