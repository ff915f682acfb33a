"""Attention in which each lane has a query of its own.

The softmax then needs no shuffles, keys and values are read a number at a time, and neither their
count nor the size of a head has to fill a vector. A tile of queries meets the keys block by block,
and rescales its sums whenever its largest score grows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from math import prod

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.arithmetic import add, fma, larger, multiply, subtract
from tilestep.passes.mlir.kernels.attention_parts import (
    LOWEST,
    Formulas,
    heads_of,
    live_keys,
    read_by,
)
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    as_size,
    both,
    choose,
    constant,
    current_frame,
    either,
    fold,
    is_equal,
    is_less,
    least,
    loop,
    most,
    negated,
    run_time,
    when,
)
from tilestep.passes.mlir.kernels.elementwise import elementwise, workers_for
from tilestep.passes.mlir.kernels.functions import decay, reciprocal
from tilestep.passes.mlir.kernels.paired_scores import ROWS, Pairs
from tilestep.passes.mlir.kernels.routine import in_parallel, routine
from tilestep.passes.mlir.kernels.shares import share_of, unravelled
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.attention.problem import DEPTH, FEATURE, GROUP, KEY, QUERY
from tilestep.schedules.attention.tiling import QueryLanes, lanes_of
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.formula import Formula
from tilestep.schedules.sizes import is_open, typical

_LINE = 16  # elements
_OVERRUN = 32  # keys past the last, which a register tile may multiply in vain


def scratch(own: QueryLanes, extents: Mapping[str, int], isa: InstructionSet, threads: int) -> int:
    return sum(_parts(own, extents, isa)) * threads


def emit(
    formulas: Formulas,
    own: QueryLanes,
    extents: dict[str, int],
    views: list[View],
    scratch: View,
    threads: int,
) -> None:
    scores = prod(n for axis, n in extents.items() if axis not in (DEPTH, FEATURE))
    workers = workers_for(scores, threads)
    in_parallel(workers, _many_queries, workers, formulas, own, extents, views, scratch)


def _parts(own: QueryLanes, extents: Mapping[str, int], isa: InstructionSet) -> list[int]:
    """A worker's keys, values, queries, sums, products, scores and notes on the keys."""
    keys = round_up(extents[KEY], _LINE) + _OVERRUN
    rows = extents[DEPTH], extents[FEATURE], own.block + _OVERRUN, own.block
    tiles = (round_up(n * own.vectors * lanes_of(isa), _LINE) for n in rows)
    return [keys * extents[DEPTH], keys * extents[FEATURE], *tiles, keys + _LINE]


def _many_queries(
    worker: Ix,
    workers: Ix,
    formulas: Formulas,
    own: QueryLanes,
    extents: dict[str, int],
    views: list[View],
    scratch: View,
) -> None:
    isa = current_frame().isa
    width, lanes = own.vectors * lanes_of(isa), lanes_of(isa)
    depth, features = {DEPTH: extents[DEPTH]}, {FEATURE: extents[FEATURE]}
    *starts, size = accumulate(_parts(own, extents, isa), initial=0)
    layouts = [{KEY: extents[DEPTH], DEPTH: 1}, {KEY: extents[FEATURE], FEATURE: 1}]
    layouts += [{axis: width, QUERY: 1} for axis in (DEPTH, FEATURE, KEY, KEY)] + [{}]
    mine = scratch + worker * size
    parts = [(mine + at).laid_out(layout) for at, layout in zip(starts, layouts, strict=True)]
    keys, values, queries, sums, *_, notes = parts

    heads, tiles, group = heads_of(extents), ceil_div(extents[QUERY], width), extents[GROUP]
    first, stop = map(run_time, share_of(worker, workers, prod(heads.values()) * tiles * group))
    turns = most(1, tiles * group)
    for head in loop(first // turns, (stop + turns - 1) // turns):
        position = unravelled(head, heads)
        of_head = [view.at(position) for view in views]
        elementwise({KEY: extents[KEY]} | depth, keys, formulas.key, of_head)
        elementwise({KEY: extents[KEY]} | features, values, formulas.value, of_head)
        if formulas.slope:
            Pairs(extents[DEPTH], keys, notes).measure_keys(extents[KEY])
        for turn in loop(most(0, first - head * turns), least(turns, stop - head * turns)):
            # From both ends in turn, so that a causal mask leaves all workers as much to do.
            number = turn // group
            tile = choose(is_equal(number % 2, 0), number // 2, run_time(tiles - 1) - number // 2)
            of_tile = [view.at({GROUP: turn % group, QUERY: tile * width}) for view in of_head]
            is_whole = extents[QUERY] % width == 0
            left = width if is_whole else least(width, run_time(extents[QUERY]) - tile * width)
            count = as_size(left, "queries", min(width, typical(extents[QUERY])))
            elementwise({QUERY: count} | depth, queries, formulas.query, of_tile)
            masks = read_by(formulas.mask, of_tile)
            span = tuple(
                map(run_time, live_keys(formulas.mask, masks, extents[KEY], {QUERY: left}))
            )
            scoring = formulas.score, formulas.zeroes_nan, formulas.slope
            sizes = {QUERY: count} | depth | features
            short = _short_tile(own, extents[QUERY], lanes)
            is_wide = short == own.vectors or (tiles != 1 and is_less(short * lanes, left))
            for vectors, condition in ((own.vectors, is_wide), (short, negated(is_wide))):
                for _ in when(condition):
                    sources = read_by(formulas.score, of_tile)
                    register_tile_of_queries(scoring, own, vectors, sizes, span, parts, sources)
            elementwise(
                {QUERY: count} | features, of_tile[0], formulas.epilogue, [sums, *of_tile[1:]]
            )


def _short_tile(own: QueryLanes, queries: int, lanes: int) -> int:
    """The vectors of a second register tile, for the last queries."""
    if is_open(queries):
        return ceil_div(own.vectors, 2)
    return ceil_div(queries, lanes) % own.vectors or own.vectors


@routine
def register_tile_of_queries(
    scoring: tuple[Formula, bool, float | None],
    own: QueryLanes,
    vectors: int,
    extents: dict[str, int],
    span: tuple[Ix, ...],
    parts: list[View],
    sources: dict[int, View],
) -> None:
    """Leaves the weighted means of the values in the sums."""
    _, values, _, sums, products, scores, _ = parts
    (score, zeroes_nan, slope), (first_key, last_key) = scoring, span
    lanes, rows = lanes_of(current_frame().isa), own.rows
    zero, one = constant(0, "f32", lanes), constant(1, "f32", lanes)
    tile = _Tile(vectors, lanes, rows, own.unroll)
    compute_products = _multiplier(tile, slope, extents, parts)
    scores = products if len(score) == 1 else scores
    for feature in loop(0, extents[FEATURE]):
        tile.store(sums.at({FEATURE: feature}), [zero] * vectors)

    def block(start: Ix, state: Values) -> Values:
        count = least(own.block, last_key - start)
        compute_products(start, count)
        if len(score) > 1:
            is_by_query = any(view.stride(QUERY) for view in sources.values())
            sizes = {KEY: as_size(count, "keys", own.block)}
            sizes[QUERY] = extents[QUERY] if is_by_query else vectors * lanes
            inputs = [
                sources.get(i, products).at({KEY: start if i else 0})
                for i in range(1 + max(sources, default=0))
            ]
            elementwise(sizes, scores, score, inputs)

        def grow(key: Ix, tops: Values) -> Values:
            return list(map(larger, tile.load(scores.at({KEY: key})), tops))

        def weigh(key: Ix, totals: Values) -> Values:
            shifted = map(subtract, tile.load(scores.at({KEY: key})), tops)
            tile.store(scores.at({KEY: key}), weights := list(map(decay, shifted)))
            return list(map(add, weights, totals))

        tops = fold(0, count, 1, state[:vectors], grow)
        scales = list(map(decay, map(subtract, state[:vectors], tops)))
        totals = fold(0, count, 1, [zero] * vectors, weigh)
        whole = extents[FEATURE] // rows * rows
        for first, stop, step in (
            (0, whole, rows),
            (whole, extents[FEATURE], extents[FEATURE] - whole),
        ):
            for feature in loop(first, stop, step) if first < stop else ():
                factors = values.at({KEY: start, FEATURE: feature})
                tile.multiply(
                    factors, scores, sums.at({FEATURE: feature}), FEATURE, step, KEY, count, scales
                )
        return [*tops, *map(fma, state[vectors:], scales, totals)]

    # A finite start keeps a block whose keys are all masked from giving -inf - -inf.
    lowest = constant(LOWEST, "f32", lanes)
    blank = [lowest] * vectors + [zero] * vectors
    totals = fold(first_key, last_key, own.block, blank, block)[vectors:]
    totals = either(is_less(0, last_key), lambda: totals, [one] * vectors)
    inverses = list(map(reciprocal, totals))
    for feature in loop(0, extents[FEATURE]):
        means = list(map(multiply, tile.load(sums.at({FEATURE: feature})), inverses))
        if zeroes_nan:
            means = list(map(arithmetic.where_positive, totals, means))
        tile.store(sums.at({FEATURE: feature}), means)


def _multiplier(
    tile: "_Tile", slope: float | None, extents: dict[str, int], parts: list[View]
) -> Callable[[Ix, Ix], None]:
    """Readies a tile's queries. The result multiplies them by so many keys from a given one on."""
    keys, _, queries, _, products, _, notes = parts
    depth, rows = extents[DEPTH], tile.rows

    def plainly(start: Ix, count: Ix) -> None:
        for key in loop(0, count, rows):
            factors, result = keys.at({KEY: start + key}), products.at({KEY: key})
            tile.multiply(factors, queries, result, KEY, rows, DEPTH, depth)

    if not slope:
        return plainly
    pairs, starts = Pairs(depth, keys, notes), range(0, tile.vectors * tile.lanes, tile.lanes)
    columns = [(queries + at).laid_out({"line": queries.stride(DEPTH)}) for at in starts]
    measures = [
        pairs.measure_queries(column, extents[QUERY] - at, slope)
        for column, at in zip(columns, starts, strict=True)
    ]
    is_safe, scales = reduce(both, (flag for flag, _ in measures)), [x for _, x in measures]
    corrections = either(is_safe, lambda: list(map(pairs.balance, columns, scales)), scales)
    inverses = list(map(reciprocal, scales))

    def either_way(start: Ix, count: Ix) -> None:
        for _ in when(is_safe):
            for i, at in enumerate(starts):
                for key in loop(0, count, ROWS):
                    sums = pairs.multiply(start + key, columns[i], corrections[i])
                    for row, total in enumerate(sums):
                        place = products.at({KEY: key + row, QUERY: at})
                        place.store(multiply(total, inverses[i]), QUERY, tile.lanes)
        for _ in when(negated(is_safe)):
            plainly(start, count)

    return either_way


@dataclass(frozen=True)
class _Tile:
    """The vectors that hold one number for each query."""

    vectors: int
    lanes: int
    rows: int
    unroll: int

    def load(self, view: View) -> Values:
        return [
            (view + i * self.lanes).load(QUERY, self.lanes, self.lanes) for i in range(self.vectors)
        ]

    def store(self, view: View, values: Values) -> None:
        for i, value in enumerate(values):
            (view + i * self.lanes).store(value, QUERY, self.lanes)

    def multiply(
        self,
        factors: View,
        operand: View,
        result: View,
        axis: str,
        rows: int,
        summed: str,
        count: Ix,
        scales: Values | None = None,
    ) -> None:
        """`result = result × scales + Σ factors × operand`, for some rows along `axis`."""
        places = [result.at({axis: row}) for row in range(rows)]
        sums = [constant(0, "f32", self.lanes)] * (rows * self.vectors)

        def steps(many: int) -> Callable[[Ix, Values], Values]:
            def trip(start: Ix, sums: Values) -> Values:
                for index in (start + i for i in range(many)):
                    vectors = self.load(operand.at({summed: index}))
                    numbers = (
                        self._number(factors.at({summed: index, axis: row})) for row in range(rows)
                    )
                    pairs = ((number, vector) for number in numbers for vector in vectors)
                    sums = [fma(*pair, total) for pair, total in zip(pairs, sums, strict=True)]
                return sums

            return trip

        whole = count // self.unroll * self.unroll
        sums = fold(0, whole, self.unroll, sums, steps(self.unroll))
        sums = fold(whole, count, 1, sums, steps(1))
        for row, place in enumerate(places):
            own = sums[row * self.vectors : (row + 1) * self.vectors]
            # Added only now, so that each block is summed from zero.
            self.store(place, list(map(fma, self.load(place), scales, own)) if scales else own)

    def _number(self, view: View) -> Value:
        return view.load(QUERY, self.lanes, self.lanes)
