"""Pixels that are mostly zeros, as after a ReLU, are summed by plain FMAs over their other inputs.

Such a pixel is kept as a row of inputs, with a word for each chunk of channels whose bits say which
are live: not zero. Each FMA then loads a weight of its own, so a chunk of a few vectors of filters
stays in L1 while all pixels pass.

A register tile of both kinds of pixel pays for both. So an image is judged as a whole, from a
sample. A pixel alone counts as sparse only if it is nearly empty, when the guard would not pair it.
"""

from typing import NamedTuple

from mlir import ir

from tilestep.passes.mlir.kernels.arithmetic import Test, add, compare, fma, like, masked, multiply
from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    Value,
    Values,
    choose,
    constant,
    either,
    fold,
    is_less,
    loop,
    op,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.paired_stages import TileRange
from tilestep.passes.mlir.kernels.panels import HEADER, SCALE
from tilestep.passes.mlir.kernels.patches import Patch, place_of
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.problem import ceil_div, round_up

CHUNK, LEAST_DEPTH = 64, 128  # channels
LINE, _WORD = 16, 2  # floats
# The most live inputs, as shares of an image, of a pixel, and of a glance at a pixel's first ones.
_LIVE_IN_IMAGE, _LIVE_IN_PIXEL, _LIVE_IN_GLANCE = 0.46, 0.1, 0.3
_SAMPLES, _GLANCE = 16, 4  # pixels, and vectors of each


class SparseRows(NamedTuple):
    """Of one register tile."""

    chosen: View
    words: View  # along `t` and `chunk`
    inputs: View  # along `t` and `c`

    @staticmethod
    def size(depth: int, rows: int) -> int:
        return LINE + _room_for_words(depth, rows) + rows * _pitch(depth)

    @staticmethod
    def at(start: View, depth: int, rows: int) -> "SparseRows":
        words = (start + LINE).laid_out({"chunk": rows * _WORD, "t": _WORD})
        inputs = (words + _room_for_words(depth, rows)).laid_out({"t": _pitch(depth), "c": 1})
        return SparseRows(start.laid_out({}), words, inputs)

    def bits(self) -> Index:
        """One for each row that is sparse."""
        return _load_word(self.chosen)


class Fetch(NamedTuple):
    """These lines for each row."""

    start: View
    offsets: tuple[int, ...]


def _room_for_words(depth: int, rows: int) -> int:
    return round_up(ceil_div(depth, CHUNK) * rows * _WORD, LINE)


def _pitch(depth: int) -> int:
    """An odd count of lines keeps the rows out of each other's sets."""
    return round_up(depth, CHUNK) + LINE


@routine
def sift(
    patch: Patch,
    lanes: int,
    together: int,
    rows: TileRange,
    image: View,
    factors: View,
    result: SparseRows,
) -> None:
    """Finds and keeps the sparse pixels. An image has `together` pixels, or 0 if there is none."""
    vectors = patch.channels // lanes
    seen = min(vectors, _GLANCE)

    def glance(t: Ix, first: Ix) -> Ix:
        pixel, _ = patch.under_tap(image, place_of(patch.extents, t), patch.taps // 2)
        return _count(_live_bits(pixel.at(c=first * lanes), seen * lanes))

    def is_sparse_image(number: Ix) -> Values:
        def one_sample(i: Ix, live: Values) -> Values:
            t = number * together + (2 * i + 1) * together // (2 * _SAMPLES)
            return [value_of(Index(live[0]) + glance(t, i % (vectors // seen) * seen))]

        live = Index(fold(0, _SAMPLES, 1, [value_of(0)], one_sample)[0])
        return [is_less(live, int(_LIVE_IN_IMAGE * _SAMPLES * seen * lanes))]

    def one_row(done: Ix, carried: Values) -> Values:
        """From the last row down, so that the first gets the lowest bit."""
        (chosen, judged, is_thin), t = carried, rows.at(row := rows.size - 1 - done)
        if together:
            is_new = is_less(number := t // together, Index(judged))
            (is_thin,) = either(is_new, lambda: is_sparse_image(number), [is_thin])
            judged = value_of(number)
        most_seen = choose(is_thin, CHUNK, int(_LIVE_IN_GLANCE * seen * lanes))
        own = result.inputs.at(t=row), result.words.at(t=row)
        (live,) = either(
            is_less(glance(t, 0), most_seen + 1),
            lambda: [value_of(_keep(patch, lanes, t, image, factors, *own))],
            [value_of(patch.depth)],
        )
        most = choose(is_thin, patch.depth, int(_LIVE_IN_PIXEL * patch.depth))
        bit = choose(is_less(Index(live), most + 1), 1, 0)
        return [value_of(2 * Index(chosen) + bit), judged, is_thin]

    start = [value_of(0), value_of(rows.first + rows.size), constant(0, "i1")]
    # A network is timed on blank weights, whose results are zeros where real ones need not be.
    has_weights = is_less(0, _live_bits(factors, lanes))
    (chosen,) = either(has_weights, lambda: fold(0, rows.size, 1, start, one_row)[:1], start[:1])
    _store_word(result.chosen, Index(chosen))


def _keep(
    patch: Patch, lanes: int, t: Ix, image: View, factors: View, inputs: View, words: View
) -> Ix:
    """A pixel's inputs times their factors, and its words. Returns how many are live."""
    place, channels = place_of(patch.extents, t), patch.channels
    whole = channels // lanes * lanes
    for tap in loop(0, patch.taps):
        source, is_inside = patch.under_tap(image, place, tap)
        for start, stop, valid in ((0, whole, lanes), (whole, channels, channels - whole)):
            for c in loop(start, stop, lanes):
                at = tap * channels + c
                pair = (x.load("c", lanes, valid) for x in (source.at(c=c), factors.at(c=at)))
                inputs.at(c=at).store(masked(multiply(*pair), is_inside), "c", valid)

    def one_chunk(chunk: Ix, live: Values, count: int = CHUNK) -> Values:
        _store_word(words.at(chunk=chunk), bits := _live_bits(inputs.at(c=chunk * CHUNK), count))
        return [value_of(Index(live[0]) + _count(bits))]

    chunks, rest = divmod(patch.depth, CHUNK)
    live = fold(0, chunks, 1, [value_of(0)], one_chunk)
    return Index((one_chunk(chunks, live, rest) if rest else live)[0])


@routine
def sum_live_inputs(
    rows: SparseRows,
    filters: View,
    vectors: int,
    chunk: Ix,
    fetches: tuple[Fetch, ...],
    result: View,
) -> None:
    """Adds one chunk to the sums of the sparse rows, for so many panels of filters along `K`."""
    lanes, words = filters.stride("c"), rows.words.at(chunk=chunk)
    scales = [filters.at(K=i, c=SCALE).load("lane", lanes, lanes) for i in range(vectors)]
    zeros, weights = [constant(0, "f32", lanes)] * vectors, filters.at(c=HEADER + chunk * CHUNK)

    def one_row(_: Ix, left: Values) -> Values:
        row = _lowest(Index(left[0]))
        for start, offsets in fetches:
            first = start.at(t=row)
            for offset in offsets:
                (first + offset).prefetch()
        inputs, bits = rows.inputs.at(t=row, c=chunk * CHUNK), _load_word(words.at(t=row))

        def one_input(carried: Values) -> Values:
            """Two sets of sums take turns, so that even few filters keep the FMA units busy."""
            bits, sums, others = Index(carried[0]), carried[1 : 1 + vectors], carried[1 + vectors :]
            value, line = inputs.at(c=(c := _lowest(bits))).load("", lanes, 1), weights.at(c=c)
            loaded = (line.at(K=i).load("lane", lanes, lanes) for i in range(vectors))
            sums = [fma(value, weight, total) for weight, total in zip(loaded, sums, strict=True)]
            return [_without_lowest(bits), *others, *sums]

        count, none = _count(bits), [value_of(bits), *zeros, *zeros]
        odd = either(is_less(0, count % 2), lambda: one_input(none), none)
        sums = fold(0, count // 2, 1, odd, lambda _, each: one_input(one_input(each)))[1:]
        own = result.at(t=row)
        places = [own.at(k=i * lanes) for i in range(vectors)]
        earlier = either(
            is_less(0, chunk), lambda: [place.load("k", lanes, lanes) for place in places], zeros
        )
        totals = map(fma, map(add, sums[:vectors], sums[vectors:]), scales, earlier)
        for place, total in zip(places, totals, strict=True):
            place.store(total, "k", lanes)
        return [_without_lowest(Index(left[0]))]

    fold(0, _count(chosen := rows.bits()), 1, [value_of(chosen)], one_row)


def _live_bits(inputs: View, count: int) -> Index:
    """Of up to a chunk of inputs. A NaN is live."""
    values = inputs.laid_out({"c": 1}).load("c", count, count)
    flags = compare(Test.UNORDERED_UNEQUAL, values, like(values, 0))
    return _as_index(flags, f"i{count}")


def _count(bits: Index) -> Index:
    return _of_word("math.ctpop", bits)


def _lowest(bits: Index) -> Index:
    return _of_word("math.cttz", bits)


def _without_lowest(bits: Index) -> Value:
    return op("arith.andi", type_of("index"), value_of(bits), value_of(bits - 1))


def _of_word(name: str, bits: Index) -> Index:
    return Index(op("arith.index_cast", type_of("index"), op(name, type_of("i64"), _as_word(bits))))


def _load_word(place: View) -> Index:
    return _as_index(place.laid_out({"c": 1}).load("c", _WORD, _WORD), "i64")


def _store_word(place: View, bits: Index) -> None:
    word = op("vector.broadcast", type_of("i64", 1), _as_word(bits))
    place.laid_out({"c": 1}).store(op("vector.bitcast", type_of("f32", _WORD), word), "c", _WORD)


def _as_word(bits: Index) -> Value:
    return op("arith.index_cast", type_of("i64"), value_of(bits))


def _as_index(vector: Value, word: str) -> Index:
    """All its bits."""
    one, first = op("vector.bitcast", type_of(word, 1), vector), ir.DenseI64ArrayAttr.get([0])
    bits = op("vector.extract", type_of(word), one, static_position=first)
    return Index(op("arith.index_castui", type_of("index"), bits))
