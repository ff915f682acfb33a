"""The exponential, the logarithm and their kin in f64, to within a few of its last bits."""

import math
from decimal import Decimal

from tilestep.passes.mlir.kernels.arithmetic import (
    Test,
    add,
    at_least,
    at_most,
    compare,
    divide,
    fma,
    lanes_of,
    like,
    multiply,
    polynomial,
    select,
    subtract,
)
from tilestep.passes.mlir.kernels.builder import Value, op, type_of
from tilestep.passes.mlir.kernels.functions import WAVES, VectorFunction, tanh

_FRACTION, _BIAS = 52, 1023
_ROUNDER, _ROUNDER_BITS, _ROOT_OF_HALF_BITS = 1.5 * 2**52, 0x4338 << 48, 0x3FE6A09E667F3BCD
# The first part is so short that its products with exponents are exact.
_LOG_2 = round(math.log(2) * 2**32) / 2**32
_LOG_2_REST = float(Decimal(2).ln() - Decimal(_LOG_2))


def _as(element: str, x: Value) -> Value:
    return op("arith.bitcast", type_of(element, lanes_of(x)), x)


def _shifted(name: str, bits: Value, count: int) -> Value:
    return op(f"arith.{name}", bits.type, bits, like(bits, count))


def _exp(x: Value) -> Value:
    """2ⁿ·eʳ with |r| ≤ ln 2 / 2. Two factors, each with half of n, reach the ends of the range."""
    x = at_most(at_least(x, -746), 710)
    rounded = fma(x, like(x, 1 / math.log(2)), like(x, _ROUNDER))
    n, bits = subtract(rounded, like(x, _ROUNDER)), _as("i64", rounded)
    r = fma(n, like(x, -_LOG_2_REST), fma(n, like(x, -_LOG_2), x))
    result = polynomial(r, *(1 / math.factorial(i) for i in range(14)))
    biased = subtract(bits, like(bits, _ROUNDER_BITS - 2 * _BIAS))
    half = _shifted("shrui", biased, 1)
    for exponent in (half, subtract(biased, half)):
        result = multiply(result, _as("f64", _shifted("shli", exponent, _FRACTION)))
    return result


def _log(x: Value) -> Value:
    """n·ln 2 + ln m with √½ ≤ m < √2, where ln m = 2 artanh((m - 1) / (m + 1))."""
    is_subnormal = compare(Test.LESS, x, like(x, 2.0 ** (1 - _BIAS)))
    bits = _as("i64", select(is_subnormal, multiply(x, like(x, 2.0**_FRACTION)), x))
    whole = _shifted("shrsi", subtract(bits, like(bits, _ROOT_OF_HALF_BITS)), _FRACTION)
    m = _as("f64", subtract(bits, _shifted("shli", whole, _FRACTION)))
    s = divide(subtract(m, like(x, 1)), add(m, like(x, 1)))
    near = multiply(s, polynomial(multiply(s, s), *(2 / (2 * i + 1) for i in range(11))))
    origin = select(is_subnormal, like(x, _ROUNDER + _FRACTION), like(x, _ROUNDER))
    n = subtract(_as("f64", add(whole, like(bits, _ROUNDER_BITS))), origin)
    result = fma(n, like(x, _LOG_2), fma(n, like(x, _LOG_2_REST), near))
    result = select(compare(Test.LESS, x, like(x, math.inf)), result, x)
    undefined = select(compare(Test.EQUAL, x, like(x, 0)), like(x, -math.inf), like(x, math.nan))
    return select(compare(Test.GREATER, x, like(x, 0)), result, undefined)


def _tanh(x: Value) -> Value:
    series = [1.0]
    for n in range(1, 11):  # since its derivative is 1 - tanh²
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * n + 1))
    return tanh(x, _exp, tuple(series))


IN_F64: dict[str, VectorFunction] = {"math.exp": _exp, "math.log": _log, "math.tanh": _tanh} | WAVES
