"""`result = formula(sources)` between any layouts: packing, transposing, and pointwise ops."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    Value,
    Values,
    are_positive,
    choose,
    current_frame,
    is_less,
    least,
    loop,
    most,
    negated,
    op,
    type_of,
    when,
)
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.near_gathers import gatherer
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.view import View, pick, scaled, shuffle
from tilestep.schedules.conv.blocks import Block, block_of, without_block
from tilestep.schedules.conv.plan import MAX_SHUFFLED_STRIDE
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of
from tilestep.schedules.sizes import is_open, typical

# Below this many elements, waking a thread costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 14
_MANY_THREADS = 4
_ROWS_OF_TABLE = 8  # that share the work on one vector of its offsets


class Table(NamedTuple):
    """Integers along one axis. Each, times the scale, is an offset in elements."""

    view: View
    axis: str
    scale: int = 1


class Lookup(NamedTuple):
    """A source that is read through tables along some axes, as resizing is."""

    view: View
    tables: tuple[Table, ...] = ()


ElementSource = View | Lookup


def copy(extents: Mapping[str, int], result: View, source: View, threads: int = 1) -> None:
    """Converts between two float types or two signed integer types on the way."""
    steps = FormulaBuilder()
    cast = steps.finish(steps.cast(steps.input(source.type, 0), result.type))
    elementwise(extents, result, cast, [source], threads)


def elementwise(
    extents: Mapping[str, int],
    result: View,
    formula: Formula,
    sources: Sequence[ElementSource],
    threads: int = 1,
    is_backwards: bool = False,
) -> None:
    """The result must not overlap a source: edge tiles overlap, and so are written twice."""
    if 0 in extents.values():
        return
    used = {i: sources[i] for i in inputs_of(formula)}
    lookups = {i: s if isinstance(s, Lookup) else Lookup(s) for i, s in used.items()}
    for view in (result, *(lookup.view for lookup in lookups.values())):
        if (block := block_of(view.strides)) and extents[block.axis] > block.size:
            outer, count = f"blocks of {block.axis}", extents[block.axis] // block.size
            extents = {**extents, block.axis: block.size, outer: count}
            result = _split(result, block, outer)
            lookups = {i: s._replace(view=_split(s.view, block, outer)) for i, s in lookups.items()}
    merged = merge_axes(extents, result, list(lookups.values()))
    workers = workers_for(prod(merged.values()), threads)
    # A library that was tuned for one thread may be given many.
    expected = _MANY_THREADS if typical(threads) == 1 and workers != 1 else typical(threads)
    in_parallel(
        workers,
        _elementwise,
        workers,
        1 if workers == 1 else expected,
        merged,
        result,
        formula,
        lookups,
        is_backwards,
    )


def _split(view: View, block: Block, outer: str) -> View:
    """With the blocks as an axis of their own, whether or not this view lies in such blocks."""
    if block.key in view.strides:
        return view.laid_out(without_block(view.strides) | {outer: view.strides[block.key]})
    return view.laid_out({**view.strides, outer: block.size * view.stride(block.axis)})


def single_numbers(views: Mapping[int, View], lanes: int) -> dict[int, Value]:
    """Of those that never move. After each store, LLVM would load and convert them again."""
    fixed = {i: view for i, view in views.items() if not any(view.strides.values())}
    return {i: view.load("", lanes, lanes) for i, view in fixed.items()}


def workers_for(elements: int, threads: int) -> Ix:
    return choose(is_less(elements, _PARALLEL_ELEMENTS), 1, threads)


def merge_axes(extents: Mapping[str, int], result: View, sources: list[Lookup]) -> dict[str, int]:
    """The axes from outermost to innermost in the result, with gapless neighbours as one."""
    views = [result, *(source.view for source in sources)]
    tabled = {table.axis for source in sources for table in source.tables}
    merged: list[tuple[str, int]] = []
    for axis in sorted((a for a in extents if extents[a] != 1), key=result.stride):
        if merged:
            inner, extent = merged[-1]
            is_gapless = all(view.stride(axis) == view.stride(inner) * extent for view in views)
            if is_gapless and not {axis, inner} & tabled:
                merged[-1] = inner, extent * extents[axis]
                continue
        merged.append((axis, extents[axis]))
    return dict(reversed(merged)) or {"": 1}


def _elementwise(
    worker: Ix,
    workers: Ix,
    expected_workers: int,
    extents: dict[str, int],
    result: View,
    formula: Formula,
    sources: dict[int, Lookup],
    is_backwards: bool,
) -> None:
    isa, widest = current_frame().isa, max(size_of(step.type) for step in formula)
    inner, views = list(extents)[-1], [result, *(x.view for x in sources.values())]
    has_gaps = any(x.stride(inner) not in (0, 1) for x in views)
    is_plain = not (has_gaps or any(x.tables for x in sources.values()))
    fills_bytes = widest == 1 and is_plain and (isa.has_masks or not is_open(extents[inner]))
    lanes = isa.vector_bytes // (1 if fills_bytes else max(widest, 4))
    across = _axis_across(extents, inner, result, list(sources.values()))
    sides = extents[inner], extents.get(across, 1)
    if not is_open(*sides):
        lanes = min(lanes, 1 << (max(sides) - 1).bit_length())

    def emit(across: str, valid: Ix) -> None:
        steps = {inner: lanes} | ({across: lanes} if across else {})
        order = [axis for axis in extents if axis not in steps] + [across] * bool(across) + [inner]
        if across and typical(extents[inner]) > typical(extents[across]):
            order[-2:] = inner, across
        has_table = any(table.axis == inner for x in sources.values() for table in x.tables)
        rows = order[-2] if has_table and len(order) > 1 else ""
        steps |= {rows: _ROWS_OF_TABLE} if rows else {}
        counts = {axis: ceil_div(extents[axis], steps.get(axis, 1)) for axis in order}
        ample = (axis for axis in order if typical(counts[axis]) >= 4 * expected_workers)
        shared = next(ample, max(order, key=lambda axis: typical(counts[axis])))
        numbers = single_numbers({i: x.view for i, x in sources.items() if not x.tables}, lanes)

        def positions(axis: str) -> Iterator[Ix]:
            step, count = steps.get(axis, 1), counts[axis]
            ends = (worker * count // workers, (worker + 1) * count // workers)
            last = most(0, extents[axis] - step) if extents[axis] % step else None
            first, stop = ends if axis == shared else (0, count)
            for trip in loop(first, stop):
                index = first + stop - 1 - trip if is_backwards and axis == order[0] else trip
                yield index * step if last is None else least(index * step, last)

        def walk(axes: list[str], result: View, sources: dict[int, Lookup]) -> None:
            if axes:
                axis, *rest = axes
                for index in positions(axis):
                    moved = {i: _move(s, axis, index, axis in steps) for i, s in sources.items()}
                    walk(rest, result.at({axis: index}), moved)
            elif across:
                sizes = {a: lanes if is_open(extents[a]) else min(lanes, extents[a]) for a in steps}
                _transposing_tile(result, formula, sources, lanes, inner, across, sizes)
            else:
                readers = {i: _reader(s, inner, lanes, valid) for i, s in sources.items()}
                for row in loop(0, least(_ROWS_OF_TABLE, extents[rows]) if rows else 1):
                    views = {i: _move(s, rows, row, False).view for i, s in sources.items()}
                    value = emit_formula(formula, partial(_read, numbers, readers, views), lanes)
                    result.at({rows: row}).store(value, inner, valid)

        walk(order, result, sources)

    # Whole vectors need sides that are as long. Shorter ones go under a mask, which may be slow.
    fills_vectors = are_positive(*(side - lanes + 1 for side in sides if is_open(side)))
    if is_open(*sides) and isa.has_masks and not across:
        fills_vectors = False
    for _ in when(fills_vectors):
        emit(across, lanes if is_open(extents[inner]) else min(lanes, extents[inner]))
    for _ in when(negated(fills_vectors)):
        emit("", least(lanes, extents[inner]))


def _axis_across(extents: dict[str, int], inner: str, result: View, sources: list[Lookup]) -> str:
    """The axis along which a source is contiguous, if that source is best read that way."""
    if result.stride(inner) != 1 or any(source.tables for source in sources):
        return ""
    for source in sources:
        if typical(source.view.stride(inner)) > MAX_SHUFFLED_STRIDE:
            return next((axis for axis in extents if typical(source.view.stride(axis)) == 1), "")
    return ""


def _move(source: Lookup, axis: str, index: Ix, is_vector_axis: bool) -> Lookup:
    view, tables = source.view.at({axis: index}), []
    for table in source.tables:
        moved = table._replace(view=table.view.at({axis: index}))
        if table.axis != axis or is_vector_axis:
            tables.append(moved)
        else:
            entry = op("arith.index_cast", type_of("index"), moved.view.scalar())
            view += Index(entry) * table.scale
    return Lookup(view, tuple(tables))


def _read(
    numbers: dict[int, Value],
    readers: dict[int, Callable[[View], Value]],
    views: dict[int, View],
    i: int,
) -> Value:
    return numbers[i] if i in numbers else readers[i](views[i])


def _reader(source: Lookup, axis: str, lanes: int, valid: Ix) -> Callable[[View], Value]:
    """Of a vector, from the source's view or from one that has moved along another axis."""
    if (table := next((each for each in source.tables if each.axis == axis), None)) is None:
        return lambda view: view.load(axis, lanes, valid)
    offsets = scaled(table.view.load(axis, lanes, valid), table.scale)
    if table.scale == 1:
        return gatherer(source.view.type, offsets, valid)
    return lambda view: view.gather(offsets, valid)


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
        if view.stride(inner) == 1 and typical(view.stride(across)) > MAX_SHUFFLED_STRIDE:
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
