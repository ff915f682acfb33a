"""Winograd's transforms of one tile, with vectors along the channels."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations, product

from tilestep.passes.mlir.kernels.arithmetic import (
    add,
    element_in,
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
    is_less,
    least,
    loop,
    most,
    op,
    opaque,
    type_of,
    when,
)
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.transformed import Matrix
from tilestep.schedules.conv.winograd import Filtering, phases_at
from tilestep.schedules.elements import is_float
from tilestep.schedules.sizes import is_at_most

Filterings = tuple[Filtering, Filtering]


@routine
def transform_input(
    filterings: Filterings,
    image: View,
    corner: tuple[Ix, Ix],
    lanes: int,
    valid: int,
    vectors: int,
    result: View,
    last_column: View,
    extend: str = "",
) -> None:
    """One phase of the tile whose first input is at `corner`. What lies outside reads as zero.

    With an op to `extend` them, the image is of bytes, and each lane holds two in 16 bits each.
    """
    count = 2 if extend else 1

    def load(place: View) -> Value:
        loaded = place.load("c", count * lanes, count * valid)
        return op(extend, type_of("i16", 2 * lanes), loaded) if extend else loaded

    rows, columns = (_Edge(f, start) for f, start in zip(filterings, corner, strict=True))
    offsets = [
        [row * image.stride("h") for row in rows.inputs],
        [column * image.stride("w") for column in columns.inputs],
    ]
    last_i, last_j = (filtering.points - 1 for filtering in filterings)
    down_to, across_to = (filtering.places for filtering in filterings)
    for c in map(opaque, loop(0, vectors * lanes, lanes)):
        lines = [image.at(c=count * c) + offset for offset in offsets[0]]
        halfway = []
        for j, offset in enumerate(offsets[1]):
            inputs = [load(line + offset) for line in lines]
            inputs = list(map(masked, inputs, rows.inside))
            down = apply(filterings[0].input_matrix, inputs)
            halfway.append([masked(value, columns.inside[j]) for value in down])
        for i, row in enumerate(zip(*halfway, strict=True)):
            for j, value in enumerate(apply(filterings[1].input_matrix, row)):
                view = last_column if j == last_j and i < last_i else result
                words = op("vector.bitcast", type_of(view.type, lanes), value) if extend else value
                view.at(c=c, i=down_to[i], j=across_to[j]).store(words, "c", valid)


def first_output(filtering: Filtering, tile: Ix) -> Ix:
    gap = filtering.gap
    return tile // gap * (gap * filtering.outputs) + tile % gap


def nearest_input(filtering: Filtering, start: Ix, step: int, slack: int = 0) -> Ix:
    """The input so far into the tile at `start`, or else the nearest one that the tile reads.

    `slack` is how much later than its first input `start` may lie.
    """
    window, gap, at = filtering.window, filtering.gap, start + step
    first = 0 if gap == 1 else (start + window.pad * gap) % gap
    if not is_at_most(window.pad, step):
        at = most(at, first)
    if _may_pass_the_end(filtering, step + slack) or not (gap == 1 or is_at_most(gap, window.size)):
        last = window.size - 1
        at = least(at, last if gap == 1 else most(0, last - (last + gap - first) % gap))
    return at


def _may_pass_the_end(filtering: Filtering, step: int) -> bool:
    window = filtering.window
    return not is_at_most(filtering.last_start * window.stride - window.pad + step, window.size - 1)


class _Edge:
    """The inputs of a tile along one axis. Only those that can fall outside are guarded."""

    def __init__(self, filtering: Filtering, start: Ix) -> None:
        window, slack = filtering.window, filtering.phases - 1
        pace = window.stride * filtering.gap
        steps = range(0, filtering.points * pace, pace)
        self.inputs = [nearest_input(filtering, start, step, slack) for step in steps]
        # Past an unpadded end the last input is repeated. No output needs what lies there, but a
        # drop to zero from a large mean would coarsen the whole tile.
        self.inside = [
            both(
                is_at_most(window.pad, step) or is_less(-1, start + step),
                window.ends_inside
                or not _may_pass_the_end(filtering, step + slack)
                or is_less(start + step, window.size),
            )
            for step in steps
        ]


@routine
def transform_output(
    filterings: Filterings,
    products: View,
    remaining: tuple[Ix, Ix],
    lanes: int,
    valid: int,
    vectors: Ix,
    output: View,
    epilogue: Epilogue,
    accumulates: bool,
) -> None:
    """`remaining` is how many rows and columns the output has from this tile on."""
    rows, columns = filterings
    exists = [
        [_exists(f, i, left) for i in range(f.outputs)]
        for f, left in zip(filterings, remaining, strict=True)
    ]
    for k in loop(0, vectors * lanes, lanes):
        sums, place, finish = products.at(k=k), output.at(k=k), epilogue.at({"k": k})
        halfway = [
            apply(
                rows.output_matrix,
                [sums.at(i=i, j=j).load("k", lanes, lanes) for i in rows.places],
            )
            for j in columns.places
        ]
        for h, row in enumerate(zip(*halfway, strict=True)):
            for _ in when(exists[0][h]):
                for w, total in enumerate(apply(columns.output_matrix, row)):
                    for _ in when(exists[1][w]):
                        at = {"h": h * rows.gap, "w": w * columns.gap}
                        pixel = place.at(at)
                        if accumulates:
                            total = add(total, pixel.load("k", lanes, valid))
                        pixel.store(finish.at(at).apply(total, "k", valid), "k", valid)


def _exists(filtering: Filtering, output: int, remaining: Ix) -> Condition:
    """It is tested only if the last tile may lack it."""
    gap = filtering.gap
    last = (filtering.window.out - 1) % (filtering.outputs * gap)
    return is_at_most(output * gap + gap - 1, last) or is_less(output * gap, remaining)


@routine
def transform_filters(
    filterings: Filterings, taps: View, channels: int, lanes: int, count: int, result: View
) -> None:
    """The first `count` filters of one block. In `result`, `p` counts the products of a tile."""
    rows, columns = filterings
    points = product(range(rows.points), range(columns.points))
    places = [(i, j, phase) for i, j in points for phase in phases_at(rows, columns, i, j)]
    whole = count // lanes * lanes
    for c in loop(0, channels):
        for start, stop, valid in ((0, whole, lanes), (whole, count, count - whole)):
            for k in loop(start, stop, lanes):
                source, target = taps.at(c=c, k=k), result.at(c=c, k=k)
                loaded = [
                    [source.at(r=r, s=s).load("k", lanes, valid) for r in range(rows.window.kernel)]
                    for s in range(columns.window.kernel)
                ]
                for a, b in product(range(rows.phases), range(columns.phases)):
                    halfway = [apply(rows.phase_matrix(a), column) for column in loaded]
                    for i, row in enumerate(zip(*halfway, strict=True)):
                        for j, value in enumerate(apply(columns.phase_matrix(b), row)):
                            if (i, j, (a, b)) in places:
                                place = target.at(p=places.index((i, j, (a, b))))
                                place.store(value, "k", lanes)


def apply(matrix: Matrix, values: Sequence[Value]) -> Values:
    """`matrix × values`, sharing the work of rows or columns that differ only in signs."""
    rows, values = [list(row) for row in matrix], list(values)
    if len(rows) < len(values):
        for a, b in _mirrored([list(column) for column in zip(*rows, strict=True)]):
            values[a], values[b] = add(values[a], values[b]), subtract(values[a], values[b])
            for row in rows:
                row[a], row[b] = (row[a] + row[b]) / 2, (row[a] - row[b]) / 2
    results: dict[int, Value] = {}
    for a, b in _mirrored(rows):
        even = _combination([(x + y) / 2 for x, y in zip(rows[a], rows[b], strict=True)], values)
        odd = [(x - y) / 2 for x, y in zip(rows[a], rows[b], strict=True)]
        scale = next(x for x in reversed(odd) if x)
        if not is_float(element_in(values[0])) and any(x % scale for x in odd):
            scale = Fraction(1)
        rest = _combination([x / scale for x in odd], values)
        results[a], results[b] = (_combination([1, s], [even, rest]) for s in (scale, -scale))
    return [results[i] if i in results else _combination(row, values) for i, row in enumerate(rows)]


def _mirrored(lines: list[list[Fraction]]) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    sizes = [[(abs(x.numerator), x.denominator) for x in line] for line in lines]
    for a, b in combinations(range(len(lines)), 2):
        is_free = sizes[a] == sizes[b] and not any({a, b} & set(pair) for pair in pairs)
        if is_free and lines[a] not in (lines[b], [-x for x in lines[b]]):
            pairs.append((a, b))
    return pairs


def _combination(coefficients: Sequence[Fraction | int], values: Sequence[Value]) -> Value:
    terms = [(c, value) for c, value in zip(coefficients, values, strict=True) if c]
    if not terms:
        return like(values[0], 0)
    (first, total), *others = sorted(terms, key=lambda term: (term[0] != 1, abs(term[0]) == 1))
    assert is_float(element_in(total)) or all(c == int(c) for c, _ in terms)
    if first != 1:
        total = multiply(total, like(total, float(first)))
    for coefficient, value in others:
        if abs(coefficient) == 1:
            total = (add if coefficient == 1 else subtract)(total, value)
        else:
            total = fma(value, like(value, float(coefficient)), total)
    return total
