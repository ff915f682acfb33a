"""The fast Fourier transform, of any length.

A power of two takes Stockham's passes, which need no reordering. By Bluestein's identity, any other
length is a convolution with a chirp, which takes two transforms of a larger power of two.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilestep.passes.onnx.language.elements import F64, DType
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    clamp,
    equal,
    lift,
    minimum,
    where,
)
from tilestep.passes.onnx.language.statements import (
    Buffer,
    Variable,
    as_long_as,
    each,
    each_position,
    power_of_two_from,
    when,
)

# Rows are interleaved, so that vector instructions work across them, as long as they fit a cache.
_MOST_ROWS, _CACHED = 16, 1 << 15
_FINE_BITS = 6


@dataclass(frozen=True)
class Complex:
    real: Scalar
    imaginary: Scalar

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: "Complex") -> "Complex":
        a, b, c, d = self.real, self.imaginary, other.real, other.imaginary
        return Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)

    def mapped(self, function: Callable[[Scalar], Scalar]) -> "Complex":
        return Complex(function(self.real), function(self.imaginary))


class _Numbers:
    """Complex ones, with their real and imaginary parts apart."""

    def __init__(self, count: Size, dtype: DType) -> None:
        self._reals, self._imaginaries = Buffer([count], dtype), Buffer([count], dtype)

    def __getitem__(self, place: Size) -> Complex:
        return Complex(self._reals[place], self._imaginaries[place])

    def __setitem__(self, place: Size, value: Complex) -> None:
        self._reals[place], self._imaginaries[place] = value.real, value.imaginary


class _Roots:
    """exp(-2πik / order) for k below a count, as the product of two entries of short tables."""

    def __init__(self, order: Scalar, count: Scalar) -> None:
        def table(size: Scalar, step: int) -> _Numbers:
            numbers = _Numbers(size, F64)
            with each(size) as i:
                angle = cast(i * step, F64) / cast(order, F64) * (-2 * math.pi)
                numbers[i] = Complex(apply("cos", angle), apply("sin", angle))
            return numbers

        step = 1 << _FINE_BITS
        self._fine = table(minimum(count, step), 1)
        self._coarse = table((count + step - 1) // step, step)

    def __getitem__(self, k: Scalar) -> Complex:
        coarse = self._coarse[apply("shift_right", k, _FINE_BITS)]
        return coarse * self._fine[k & (1 << _FINE_BITS) - 1]


class _Passes:
    """Transforms interleaved rows, to and fro between the halves of `data`."""

    def __init__(self, size: Scalar, most_rows: Scalar, dtype: DType) -> None:
        self._size, self._half = size, size * most_rows + 16  # halves avoid each other's cache sets
        self.data, self._twiddles = _Numbers(2 * self._half, dtype), _Numbers(size // 2, dtype)
        roots = _Roots(size, size // 2)
        with each(size // 2) as k:
            self._twiddles[k] = roots[k]

    def run(self, start: Size, rows: Size) -> Scalar:
        """The rows start at 0, or where an earlier run left them. Returns where they end up."""
        here, pairs, span = Variable(start), Variable(1), Variable(self._size // 2)
        with as_long_as(lambda: span.value > 0):
            source, step, middle = here.value, span.value, self._size // 2 * rows
            target, width = self._half - source, step * rows
            # Decimation in time writes two separate stretches, which LLVM can see and vectorise.
            with each(pairs.value) as p:
                twiddle = self._twiddles[p * step]
                with each(width) as q:
                    even, low = source + 2 * p * width + q, target + p * width + q
                    a, b = self.data[even], self.data[even + width] * twiddle
                    self.data[low], self.data[low + middle] = a + b, a - b
            here.set(target)
            pairs.set(2 * pairs.value)
            span.set(apply("shift_right", step, 1))
        return here.value


def transform(
    rows: Size,
    length: Size,
    counts: tuple[Size, Size],
    dtype: DType,
    read: Callable[[Scalar, Scalar], Complex],
    write: Callable[[Scalar, Scalar, Complex], None],
) -> None:
    """Forward, and unscaled. `read` and `write` take a row, and a sample or a frequency of it.

    `counts` says how many of each there are. Later samples are 0.
    """
    given, wanted = counts
    is_chirped = ~equal(power_of_two_from(length), length)
    size = power_of_two_from(where(is_chirped, 2 * length - 1, length))
    group = clamp(minimum(rows, _CACHED // size), 1, _MOST_ROWS)
    passes, zero = _Passes(size, group, dtype), Complex(lift(0, dtype), lift(0, dtype))
    data = passes.data
    chirp, spectrum = (_Numbers(where(is_chirped, n, 0), dtype) for n in (length, size))
    roots = _Roots(lift(2 * length), where(is_chirped, 2 * length, 0))
    with when(is_chirped):
        with each(size) as i:
            data[i] = zero
        with each(length) as i:
            chirp[i] = roots[apply("remainder", i * i, 2 * length)]
            data[i] = data[-i & size - 1] = chirp[i].conjugate()
        start = passes.run(0, 1)
        with each(size) as i:
            spectrum[i] = data[start + i].mapped(lambda part: part / cast(size, dtype))

    with each((rows + group - 1) // group) as number:
        first = number * group
        count = minimum(rows - first, group)
        with each_position([count, given]) as (row, i):
            data[i * count + row] = read(first + row, i)
        with each((size - given) * count) as i:
            data[given * count + i] = zero
        with when(is_chirped), each_position([given, count]) as (i, row):
            data[i * count + row] = data[i * count + row] * chirp[i]
        end = Variable(passes.run(0, count))
        with when(is_chirped):  # the inverse transform is the forward one between two conjugations
            with each_position([size, count]) as (i, row):
                place = end.value + i * count + row
                data[place] = (data[place] * spectrum[i]).conjugate()
            end.set(passes.run(end.value, count))
            with each_position([wanted, count]) as (i, row):
                place = end.value + i * count + row
                data[place] = data[place].conjugate() * chirp[i]
        with each_position([count, wanted]) as (row, i):
            write(first + row, i, data[end.value + i * count + row])
