"""Packs the pixels of a register tile into a panel, and balances each by its own size."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf

from tilestep.passes.mlir.kernels.arithmetic import (
    Test,
    add,
    compare,
    fma,
    like,
    multiply,
    select,
)
from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Value,
    Values,
    constant,
    fold,
    integer,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.panels import (
    CORRECTION,
    HEADER,
    SCALE,
    STEP,
    STRONG,
    STRONG_INPUT,
)
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.view import View, shuffle

# Outside this range, the square of a pixel's size is not to be trusted.
_LEAST_SIZE, _MOST_SIZE = 2.0**-55, 2.0**55
_EXPONENT, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF
_SAME_INTEGER = 0
_CHAINS = 4  # of sums that wait for each other


def start_pixels(lanes: int) -> Values:
    """What `gather_pixels` carries: sums of squares, and the bits that any input has."""
    return [*[constant(0, "f32", lanes)] * _CHAINS, constant(0, "i32", lanes)]


def gather_pixels(
    rows: Sequence[View],
    channels: int,
    factors: View,
    vectors: View,
    carried: Values,
    inside: Sequence[Condition] = (),
) -> Values:
    """Each row's channels, times their factors, become one lane of `vectors`.

    A row that is not `inside` the image gives zeros. Idle lanes repeat the last row.
    """
    lanes = vectors.stride("c")
    keep = _keeper([*inside, *[*inside[-1:]] * (lanes - len(inside))])

    def some(first: Ix, count: int, carried: Values) -> Values:
        *squares, bits = carried
        factor = factors.at(c=first).load("c", lanes, count)
        loaded = [multiply(row.at(c=first).load("c", lanes, count), factor) for row in rows]
        columns = _transposed([*loaded, *loaded[-1:] * (lanes - len(loaded))])
        for c, column in enumerate(map(keep, columns[:count])):
            vectors.at(c=first + c).store(column, "lane", lanes)
            squares[c % _CHAINS] = fma(column, column, squares[c % _CHAINS])
            bits = op("arith.ori", bits.type, bits, op("arith.bitcast", bits.type, column))
        return [*squares, bits]

    whole = channels // lanes * lanes
    carried = fold(0, whole, lanes, carried, lambda first, sums: some(first, lanes, sums))
    return some(whole, channels - whole, carried) if whole < channels else carried


def finish_pixels(depth: int, panel: View, carried: Values) -> None:
    *squares, bits = carried
    lanes = panel.stride("c")
    panel.at(c=SCALE).store(reduce(add, squares), "lane", lanes)
    panel.at(c=STRONG).store(op("arith.bitcast", squares[0].type, bits), "lane", lanes)
    _balance_pixels(depth, panel)


@routine
def _balance_pixels(depth: int, panel: View) -> None:
    """In place. The header arrives with each pixel's sum of squares, and with its bits."""
    lanes, vectors = panel.stride("c"), panel.at(c=HEADER)
    squares, bits = (panel.at(c=line).load("lane", lanes, lanes) for line in (SCALE, STRONG))
    zero, one = like(squares, 0), like(squares, 1)
    size = op("math.sqrt", squares.type, multiply(squares, like(squares, 1 / depth)))
    is_large, is_small = (
        compare(test, size, like(size, limit))
        for test, limit in ((Test.GREATER, _LEAST_SIZE), (Test.LESS, _MOST_SIZE))
    )
    is_usual = op("arith.andi", is_large.type, is_large, is_small)  # and so not NaN
    scale = select(is_usual, _as_float(_only(size, _EXPONENT)), one)
    inverse = op("arith.divf", one.type, one, scale)
    limit = multiply(size, like(size, STRONG_INPUT))

    def some(first: Ix, count: int, carried: Values) -> Values:
        pairs, strong, scaled = carried[:_CHAINS], carried[_CHAINS:], []
        for c in range(count):
            place = vectors.at(c=first + c)
            value, chain = place.load("lane", lanes, lanes), c % _CHAINS
            is_strong = compare(Test.GREATER, op("math.absf", value.type, value), limit)
            strong[chain] = select(is_strong, add(strong[chain], one), strong[chain])
            scaled.append(multiply(value, inverse))
            place.store(scaled[-1], "lane", lanes)
        for i in range(count // STEP):
            pairs[i] = fma(scaled[STEP * i], scaled[STEP * i + 1], pairs[i])
        return [*pairs, *strong]

    trip = STEP * _CHAINS
    whole = depth // trip * trip
    sums = fold(0, whole, trip, [zero] * 2 * _CHAINS, lambda first, sums: some(first, trip, sums))
    sums = some(whole, depth - whole, sums)
    # Under a scale of zero, a pixel of zeros comes out exactly.
    zeros = constant(0, "i32", lanes)
    is_blank = op(
        "arith.cmpi",
        is_usual.type,
        _only(bits, _MAGNITUDE),
        zeros,
        predicate=integer(_SAME_INTEGER),
    )
    strong = select(is_usual, reduce(add, sums[_CHAINS:]), zero)
    header = {
        CORRECTION: op("arith.negf", one.type, reduce(add, sums[:_CHAINS])),
        SCALE: select(is_blank, zero, scale),
        STRONG: select(is_blank, like(one, inf), strong),
    }
    for line, value in header.items():
        panel.at(c=line).store(value, "lane", lanes)


def _keeper(inside: Sequence[Condition]) -> Callable[[Value], Value]:
    if all(flag is True for flag in inside):
        return lambda vector: vector
    flags = [constant(flag, "i1") if isinstance(flag, bool) else flag for flag in inside]
    mask = op("vector.from_elements", type_of("i1", len(flags)), *flags)
    return lambda vector: select(mask, vector, like(vector, 0))


def _transposed(rows: Values) -> Values:
    """First within each four lanes and then between them, as the cheapest shuffles of x86 do."""
    lanes = len(rows)
    fours = range(0, lanes, 4)

    def mixed(rows: Values, apart: int, low: list[int], shift: int) -> Values:
        result = list(rows)
        for top in (i for i in range(lanes) if not i & apart):
            for place, picks in ((top, low), (top + apart, [pick + shift for pick in low])):
                result[place] = shuffle(rows[top], rows[top + apart], picks)
        return result

    rows = mixed(rows, 2, [at + i for at in fours for i in (0, lanes, 1, lanes + 1)], 2)
    rows = mixed(rows, 1, [at + i for at in fours for i in (0, lanes, 1, lanes + 1)], 2)
    for apart in (n for n in (4, 8) if n < lanes):
        rows = mixed(rows, apart, [at + i for at in range(0, 2 * lanes, 8) for i in range(4)], 4)
    return rows


def _only(value: Value, mask: int) -> Value:
    lanes = value.type.shape[0]
    bits = op("arith.bitcast", type_of("i32", lanes), value)
    return op("arith.andi", bits.type, bits, constant(mask, "i32", lanes))


def _as_float(bits: Value) -> Value:
    return op("arith.bitcast", type_of("f32", bits.type.shape[0]), bits)
