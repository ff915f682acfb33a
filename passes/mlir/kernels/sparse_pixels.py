"""Pixels that are nearly all zeros, as after some ReLUs, are summed from a list of the rest.

The guard would refuse to pair most of them, and plain FMAs would spend their time on the zeros.
The lists follow their panel. An entry is the offset of a channel's line, and the input there.
"""

from functools import reduce

from tilestep.passes.mlir.kernels.arithmetic import Test, add, compare, fma, like, select, subtract
from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    Value,
    Values,
    choose,
    constant,
    fold,
    loop,
    op,
    type_of,
    value_of,
    when,
)
from tilestep.passes.mlir.kernels.panels import HEADER, STRONG
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.view import View

# With one input in so many, a list beside a neighbour's pairs is still cheaper than plain FMAs.
_SPARSE = 10
_LEAST_DEPTH = 128
_CHAINS, _LONGEST_CHAIN = 4, 512  # of sums that wait for each other


def most_listed(depth: int) -> int:
    return min(depth // _SPARSE, _CHAINS * _LONGEST_CHAIN) if depth >= _LEAST_DEPTH else 0


def lines_for_lists(depth: int) -> int:
    return most_listed(depth) and 2 * (most_listed(depth) + _CHAINS)


def _list_of(panel: View, depth: int, lane: Ix) -> View:
    start = panel.at(c=HEADER + depth) + lane * lines_for_lists(depth)
    return start.laid_out({"entry": 2})


@routine
def list_pixels(depth: int, panel: View) -> None:
    """In a balanced panel. A pixel with a list of n inputs gets -1 - n as its strong ones."""
    lanes = panel.stride("c")
    one = constant(1, "f32", lanes)

    def count(c: Ix, counts: Values) -> Values:
        is_live = _is_live(panel.at(c=c).load("lane", lanes, lanes))
        return [*counts[1:], add(counts[0], select(is_live, one, like(one, 0)))]

    counts = reduce(add, fold(HEADER, HEADER + depth, 1, [like(one, 0)] * _CHAINS, count))
    is_sparse = compare(Test.AT_MOST, counts, like(one, most_listed(depth)))
    strong = panel.at(c=STRONG).load("lane", lanes, lanes)
    marks = select(is_sparse, subtract(like(one, -1), counts), strong)
    panel.at(c=STRONG).store(marks, "lane", lanes)
    for lane in loop(0, lanes):
        for _ in when(is_listed(panel.at(lane=lane))):
            _fill(_list_of(panel, depth, lane), depth, panel.at(lane=lane))


def _fill(entries: View, depth: int, pixel: View) -> None:
    def write(entry: Ix, line: Ix, value: Value) -> None:
        offset = op("arith.index_cast", type_of("i32"), value_of(line * pixel.stride("c")))
        for word, bits in enumerate((op("arith.bitcast", value.type, offset), value)):
            place = entries.at(entry=entry) + word
            op("memref.store", None, bits, place.buffer, value_of(place.offset))

    def one_channel(c: Ix, carried: Values) -> Values:
        """Without a branch: a zero is overwritten by the next input."""
        write(end := Index(carried[0]), c, value := pixel.at(c=c).scalar())
        return [value_of(end + choose(_is_live(value), 1, 0))]

    (end,) = fold(HEADER, HEADER + depth, 1, [value_of(0)], one_channel)
    for spare in range(_CHAINS - 1):
        write(Index(end, spare), STRONG, constant(0, "f32"))


def is_listed(pixel: View) -> Value:
    return compare(Test.LESS, pixel.at(c=STRONG).scalar(), constant(0, "f32"))


def listed_sum(depth: int, pixels: View, lane: Ix, filters: View, following: View) -> Value:
    """It fetches the same lines of the `following` filters, which no hardware could foresee."""
    lanes, entries = filters.stride("c"), _list_of(pixels, depth, lane)
    mark = op("arith.fptosi", type_of("i32"), pixels.at(c=STRONG, lane=lane).scalar())

    def with_entry(entry: View, total: Value) -> Value:
        offset = _as_index(op("arith.bitcast", mark.type, entry.scalar()))
        (following + offset).prefetch()
        weights = (filters + offset).load("lane", lanes, lanes)
        return fma((entry + 1).load("", lanes, 1), weights, total)

    def some(first: Ix, sums: Values) -> Values:
        return [with_entry(entries.at(entry=first + i), total) for i, total in enumerate(sums)]

    zeros = [constant(0, "f32", lanes)] * _CHAINS
    return reduce(add, fold(0, -1 - _as_index(mark), _CHAINS, zeros, some))


def _is_live(value: Value) -> Value:
    return compare(Test.UNORDERED_UNEQUAL, value, like(value, 0))


def _as_index(word: Value) -> Index:
    return Index(op("arith.index_cast", type_of("index"), word))
