"""`softmax(score(Q·Kᵀ))·V`, with no more than a small block of the scores in memory.

Each lane has a query of its own. The softmax then needs no shuffles, keys and values are read a
number at a time, and neither their count nor the size of a head has to fill a vector. A tile of
queries meets the keys block by block, and rescales its sums whenever its largest score grows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from math import prod

import numpy as np

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.arithmetic import add, fma, larger, multiply, subtract
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    as_size,
    both,
    constant,
    current_frame,
    either,
    fold,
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
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.formula import Formula, inputs_of, instructions_of
from tilestep.schedules.sizes import typical

# Any other axis counts heads or samples.
QUERY, KEY, DEPTH, FEATURE = "query", "key", "depth", "feature"

_VECTORS = 2  # of queries in a tile
_BLOCK = 96  # keys; with a tile's queries and sums, their scores stay in the L1 cache
_UNROLL = 4
_SOFTMAX = 20  # instructions for each score
_LINE = 16  # elements


@dataclass(frozen=True)
class Attention:
    """In each formula input i is source i - 1. Input 0 is a product's sum, in the last two."""

    query: Formula
    key: Formula
    value: Formula
    score: Formula
    epilogue: Formula
    zeroes_nan: bool  # whether a query whose weights are NaN, as all masked ones are, gives zeros
    slope: float | None = None  # of the score in the product, if products may be paired

    def describe(self, extents: Mapping[str, int]) -> str:
        sizes = f"{extents[QUERY]}x{extents[KEY]} depth {extents[DEPTH]}"
        return f"attention {sizes} heads {prod(_heads(extents).values())}"

    def operations(self, extents: Mapping[str, int]) -> float:
        scores = prod(_heads(extents).values()) * extents[QUERY] * extents[KEY]
        return scores * (extents[DEPTH] + extents[FEATURE] + instructions_of(self.score) + _SOFTMAX)

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        return sum(_parts(extents, isa)) * threads

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None:
        workers = workers_for(
            prod(_heads(extents).values()) * extents[QUERY] * extents[KEY], threads
        )
        views = [result, *sources]
        in_parallel(workers, _attention, workers, self, dict(extents), views, scratch)


def _heads(extents: Mapping[str, int]) -> dict[str, int]:
    return {a: n for a, n in extents.items() if a not in (QUERY, KEY, DEPTH, FEATURE)}


def _width(isa: InstructionSet) -> int:
    return _VECTORS * isa.vector_bytes // 4


def _tile_rows(isa: InstructionSet) -> int:
    return 8 if isa.registers >= 32 else 6


def _parts(extents: Mapping[str, int], isa: InstructionSet) -> list[int]:
    """A worker's keys, values, queries, sums, products, scores and notes on the keys."""
    keys = round_up(extents[KEY], _tile_rows(isa) * _LINE // 2)
    rows = extents[DEPTH], extents[FEATURE], _BLOCK, _BLOCK
    tiles = (round_up(n * _width(isa), _LINE) for n in rows)
    return [keys * extents[DEPTH], keys * extents[FEATURE], *tiles, round_up(keys + 1, _LINE)]


def _attention(
    worker: Ix,
    workers: Ix,
    kernel: Attention,
    extents: dict[str, int],
    views: list[View],
    scratch: View,
) -> None:
    isa = current_frame().isa
    width, lanes = _width(isa), _width(isa) // _VECTORS
    depth, features = {DEPTH: extents[DEPTH]}, {FEATURE: extents[FEATURE]}
    *starts, size = accumulate(_parts(extents, isa), initial=0)
    layouts = [{KEY: extents[DEPTH], DEPTH: 1}, {KEY: extents[FEATURE], FEATURE: 1}]
    layouts += [{axis: width, QUERY: 1} for axis in (DEPTH, FEATURE, KEY, KEY)] + [{}]
    own = scratch + worker * size
    parts = [(own + at).laid_out(layout) for at, layout in zip(starts, layouts, strict=True)]
    keys, values, queries, sums, *_, notes = parts

    heads, tiles = _heads(extents), ceil_div(extents[QUERY], width)
    first, stop = map(run_time, share_of(worker, workers, prod(heads.values()) * tiles))
    divisor = most(1, tiles)
    for head in loop(first // divisor, (stop + divisor - 1) // divisor):
        position = unravelled(head, heads)
        of_head = [view.at(position) for view in views]
        elementwise({KEY: extents[KEY]} | depth, keys, kernel.key, of_head)
        elementwise({KEY: extents[KEY]} | features, values, kernel.value, of_head)
        if kernel.slope:
            Pairs(extents[DEPTH], keys, notes).measure_keys(extents[KEY])
        for tile in loop(most(0, first - head * tiles), least(tiles, stop - head * tiles)):
            result, *sources = (view.at({QUERY: tile * width}) for view in of_head)
            left = (
                width
                if extents[QUERY] % width == 0
                else least(width, extents[QUERY] - tile * width)
            )
            count = as_size(left, "queries", min(width, typical(extents[QUERY])))
            elementwise({QUERY: count} | depth, queries, kernel.query, [result, *sources])
            is_wide = is_less(lanes, left)
            for vectors, condition in ((_VECTORS, is_wide), (1, negated(is_wide))):
                for _ in when(condition):
                    sizes = {QUERY: count, KEY: extents[KEY]} | depth | features
                    scoring = {i: sources[i - 1] for i in inputs_of(kernel.score) if i}
                    _tile(
                        kernel.score,
                        kernel.zeroes_nan,
                        kernel.slope,
                        vectors,
                        sizes,
                        parts,
                        scoring,
                    )
            elementwise({QUERY: count} | features, result, kernel.epilogue, [sums, *sources])


@routine
def _tile(
    score: Formula,
    zeroes_nan: bool,
    slope: float | None,
    vectors: int,
    extents: dict[str, int],
    parts: list[View],
    scoring: dict[int, View],
) -> None:
    """Leaves the weighted means of the values in the sums."""
    _, values, _, sums, products, scores, _ = parts
    isa = current_frame().isa
    lanes, rows = isa.vector_bytes // 4, _tile_rows(isa)
    zero, one = constant(0, "f32", lanes), constant(1, "f32", lanes)
    tile = _Tile(vectors, lanes)
    compute_products = _multiplier(tile, slope, extents, parts)
    scores = products if len(score) == 1 else scores
    for feature in loop(0, extents[FEATURE]):
        tile.store(sums.at({FEATURE: feature}), [zero] * vectors)

    def block(start: Ix, state: Values) -> Values:
        count = least(_BLOCK, extents[KEY] - start)
        compute_products(start, count)
        if len(score) > 1:
            is_by_query = any(view.stride(QUERY) for view in scoring.values())
            sizes = {KEY: as_size(count, "keys", _BLOCK)}
            sizes[QUERY] = extents[QUERY] if is_by_query else vectors * lanes
            inputs = [
                scoring.get(i, products).at({KEY: start if i else 0})
                for i in range(1 + max(scoring, default=0))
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
    lowest = constant(float(np.finfo(np.float32).min), "f32", lanes)
    totals = fold(0, extents[KEY], _BLOCK, [lowest] * vectors + [zero] * vectors, block)[vectors:]
    totals = either(is_less(0, extents[KEY]), lambda: totals, [one] * vectors)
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
    depth, rows = extents[DEPTH], _tile_rows(current_frame().isa)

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

        whole = count // _UNROLL * _UNROLL
        sums = fold(whole, count, 1, fold(0, whole, _UNROLL, sums, steps(_UNROLL)), steps(1))
        for row, place in enumerate(places):
            own = sums[row * self.vectors : (row + 1) * self.vectors]
            # Added only now, so that each block is summed from zero.
            self.store(place, list(map(fma, self.load(place), scales, own)) if scales else own)

    def _number(self, view: View) -> Value:
        return view.load(QUERY, self.lanes, self.lanes)
