"""The products of queries and keys, three channels in two multiplications.

    q₀·k₀ + q₁·k₁ = (q₀ + k₁)(q₁ + k₀) − q₀·q₁ − k₀·k₁

With each query scaled to the length of the longest key, this rounds by about 2⁻²⁴ of the product
of the two lengths. A softmax feels only the absolute error of its logits, so a tile is paired just
when that product is small. Infinities and NaNs fail the test too.
"""

from dataclasses import dataclass

from tilestep.passes.mlir.kernels.arithmetic import (
    add,
    are_at_most,
    at_least,
    divide,
    extreme,
    first,
    fma,
    in_every_lane,
    like,
    multiply,
    square_root,
    subtract,
)
from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Value,
    Values,
    both,
    constant,
    fold,
    loop,
)
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.cpu.target import Target

LANES = ROWS = 16  # a tile is one vector of queries by so many keys
_LARGEST_LOGIT = 256.0  # that the lengths may allow
_SMALLEST_SQUARE, _LARGEST_SQUARE = 1e-12, 1e12  # of a length, so that no scale overflows
_LEAST_DEPTH, _LEAST_QUERIES = 24, 96  # which pay for the corrections


def has_spare_adders(target: Target) -> bool:
    """There Whisper's encoder gains 5%. Only AVX-512 can broadcast a key within the add."""
    return (target.cpu, target.isa.name) == ("znver4", "avx512")


def is_worth_pairing(queries: int, depth: int) -> bool:
    return queries >= _LEAST_QUERIES and depth >= _LEAST_DEPTH


@dataclass(frozen=True)
class Pairs:
    """Channel c pairs with c + depth // 3, and the last third is multiplied plainly."""

    depth: int
    keys: View  # rows of `depth` numbers
    notes: View  # the square of the longest key's length, and then each key's correction

    def measure_keys(self, count: int) -> None:
        half, zero = self.depth // 3, constant(0, "f32", LANES)

        def dot(a: View, b: View, length: int) -> Value:
            total = zero
            for start in range(0, length, LANES):
                valid = min(LANES, length - start)
                total = fma(_load(a + start, valid), _load(b + start, valid), total)
            return in_every_lane(total, add)

        def one_key(key: Ix, longest: Values) -> Values:
            row = self.keys + key * self.depth
            _store(self.notes + 1 + key, dot(row, row + half, half), 1)
            return [extreme("max", dot(row, row, self.depth), longest[0])]

        _store(self.notes, fold(0, count, 1, [like(zero, _SMALLEST_SQUARE)], one_key)[0], 1)

    def measure_queries(self, queries: View, count: Ix, slope: float) -> tuple[Condition, Value]:
        """Whether these may be paired, and their scales. `slope` turns a product into a logit."""

        def square(c: Ix, total: Values) -> Values:
            return [fma(line := _line(queries, c), line, total[0])]

        (own,) = fold(0, self.depth, 1, [constant(0, "f32", LANES)], square)
        own, longest = at_least(first(own, count, 0), _SMALLEST_SQUARE), _splat(self.notes)
        bound = min((_LARGEST_LOGIT / slope) ** 2, _LARGEST_SQUARE)
        are_modest = are_at_most(add(own, longest), _LARGEST_SQUARE)
        is_safe = both(are_modest, are_at_most(multiply(own, longest), bound))
        return is_safe, square_root(divide(longest, own))

    def balance(self, queries: View, scales: Value) -> Value:
        """Scales the queries in place. Returns their corrections, negated."""
        for c in loop(0, self.depth):
            _store(queries.at(line=c), multiply(_line(queries, c), scales), LANES)

        def pair(c: Ix, total: Values) -> Values:
            return [fma(_line(queries, c), _line(queries, c + self.depth // 3), total[0])]

        zero = constant(0, "f32", LANES)
        return subtract(zero, fold(0, self.depth // 3, 1, [zero], pair)[0])

    def multiply(self, key: Ix, queries: View, corrections: Value) -> Values:
        """The scaled products with each of `ROWS` keys."""
        half, rows = self.depth // 3, [self.keys + (key + r) * self.depth for r in range(ROWS)]
        sums = [subtract(corrections, _splat(self.notes + 1 + key + r)) for r in range(ROWS)]

        def step(c: Ix, sums: Values) -> Values:
            q0, q1, q2 = (_line(queries, c + i * half) for i in range(3))
            numbers = ([_splat(row + c + i * half) for i in range(3)] for row in rows)
            return [
                fma(add(k1, q0), add(k0, q1), fma(k2, q2, total))
                for (k0, k1, k2), total in zip(numbers, sums, strict=True)
            ]

        sums = fold(0, half, 1, sums, step)
        for c in range(3 * half, self.depth):
            line = _line(queries, c)
            sums = [fma(_splat(row + c), line, x) for row, x in zip(rows, sums, strict=True)]
        return sums


def _load(view: View, valid: int) -> Value:
    return view.laid_out({"lane": 1}).load("lane", LANES, valid)


def _store(view: View, value: Value, valid: int) -> None:
    view.laid_out({"lane": 1}).store(value, "lane", valid)


def _line(queries: View, channel: Ix) -> Value:
    return _load(queries.at(line=channel), LANES)


def _splat(view: View) -> Value:
    return view.load("", LANES, LANES)
