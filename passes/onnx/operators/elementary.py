"""Functions that the C library would compute an element at a time, from those that kernels have."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from math import comb, factorial, inf, log, nan, pi, tan

from tilestep.passes.onnx.language.elements import F32, F64, is_float
from tilestep.passes.onnx.language.scalars import Operand, Scalar, apply, cast, equal, lift, where

_MOST_MULTIPLIES = 8  # that a whole power is spelled out in
_HUGE = 1e9  # beside whose square a one does not count
_abs, _sqrt = partial(apply, "abs"), partial(apply, "sqrt")


def log_of_one_plus(x: Scalar) -> Scalar:
    """MLIR lowers its own op to the plain formula. This is Kahan's, which undoes the rounding."""
    u = x + 1
    plain = apply("log", u)
    return where(equal(u, 1), x, where(u < 2, plain * (x / (u - 1)), plain))


def exp_minus_one(x: Scalar) -> Scalar:
    u = apply("exp", x)
    return where(equal(u, 1), x, where(apply("abs", x) < 1, (u - 1) * (x / apply("log", u)), u - 1))


def power(base: Scalar, given: Operand) -> Scalar:
    """In f64, the product with the logarithm keeps every digit of an f32."""
    exponent = lift(given, base.dtype)
    if exponent.op == "constant" and exponent.literal in range(1, _MOST_MULTIPLIES + 1):
        return reduce(lambda a, b: a * b, [base] * int(exponent.literal))
    dtype = base.dtype if is_float(base.dtype) else F64
    x, y = cast(base, dtype), cast(exponent, dtype)
    if dtype != F32 or not (x.needs_run or y.needs_run):
        return apply("power", x, y)
    size = cast(apply("exp", cast(y, F64) * apply("log", cast(_abs(x), F64))), F32)
    is_odd, is_whole = equal(y - 2 * apply("floor", y / 2), 1), equal(apply("floor", y), y)
    size = where(is_odd & ((x < 0) | (1 / x < 0)), -size, size)
    size = where(~is_whole & (x < 0) & (x > -inf), nan, size)
    return where(equal(y, 0) | equal(x, 1) | (equal(_abs(y), inf) & equal(x, -1)), 1, size)


def has_short_quotient(a: Scalar, b: Scalar) -> Scalar:
    return (_abs(a) < _abs(b) * 2.0**26) & (_abs(b) < inf)


def short_remainder(a: Scalar, b: Scalar) -> Scalar:
    """Of two f32 with a short quotient, for which every step is exact in f64."""

    def of_magnitude(size: Scalar) -> Scalar:
        x, y = cast(size, F64), cast(_abs(b), F64)
        return cast(x - apply("floor", x / y) * y, F32)

    return _odd(of_magnitude)(a)


def _odd_series(x: Scalar, terms: Iterable[float]) -> Scalar:
    """`terms` are those of x³, x⁵ and so on."""
    *others, last = terms
    rest = reduce(lambda rest, term: rest * (x * x) + term, others[::-1], lift(last, x.dtype))
    return x + x * (x * x) * rest


def _atan(a: Scalar) -> Scalar:
    """The series takes its distance from a multiple of π / 4."""
    is_steep, is_middling = a > tan(3 * pi / 8), a > tan(pi / 8)
    over = where(is_steep, -1, where(is_middling, a - 1, a))
    under = where(is_steep, a, where(is_middling, a + 1, 1))
    near = _odd_series(over / under, ((-1) ** i / (2 * i + 1) for i in range(1, 9)))
    return near + where(is_steep, pi / 2, where(is_middling, lift(pi / 4), 0))


def _small_angle(x: Scalar) -> Scalar:
    """asin x up to a half. Beyond that it is half of acos |x|."""
    sine = where(_abs(x) > 0.5, _sqrt(0.5 - 0.5 * _abs(x)), x)
    return _odd_series(sine, (comb(2 * i, i) / 4**i / (2 * i + 1) for i in range(1, 10)))


def _asin(a: Scalar) -> Scalar:
    return where(a > 0.5, pi / 2 - 2 * _small_angle(a), _small_angle(a))


def _acos(x: Scalar) -> Scalar:
    angle = _small_angle(x)
    return where(x > 0.5, 2 * angle, where(x < -0.5, pi - 2 * angle, pi / 2 - angle))


def _half_exponentials(a: Scalar, sign: int) -> Scalar:
    """(eᵃ ± e⁻ᵃ) / 2, which is finite for a little longer than eᵃ is."""
    grown = apply("exp", where(a > 88, a * 0.5, a))
    return where(a > 88, grown * 0.5 * grown, grown * 0.5 + 0.5 * sign / grown)


def _sinh(a: Scalar) -> Scalar:
    near = _odd_series(a, (1 / factorial(n) for n in (3, 5, 7, 9)))
    return where(a < 1, near, _half_exponentials(a, -1))


def _area(a: Scalar, excess: Scalar) -> Scalar:
    """log(1 + excess), where that sum tends to 2a."""
    return log_of_one_plus(where(a > _HUGE, a, excess)) + where(a > _HUGE, lift(log(2)), 0)


def _odd(of_magnitude: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    def function(x: Scalar) -> Scalar:
        size = of_magnitude(_abs(x))
        return where(x < 0, -size, where(equal(x, 0), x, size))

    return function


_IN_F32: dict[str, Callable[[Scalar], Scalar]] = {
    "atan": _odd(_atan),
    "asin": _odd(_asin),
    "acos": _acos,
    "sinh": _odd(_sinh),
    "cosh": lambda x: _half_exponentials(_abs(x), 1),
    "asinh": _odd(lambda a: _area(a, a + a * a / (1 + _sqrt(1 + a * a)))),
    "acosh": lambda x: _area(x, x - 1 + _sqrt(x - 1) * _sqrt(x + 1)),
    "atanh": _odd(lambda a: 0.5 * log_of_one_plus(2 * a / (1 - a))),
}


def elementary(name: str, x: Scalar) -> Scalar:
    is_spelled = name in _IN_F32 and x.dtype == F32 and x.needs_run
    return _IN_F32[name](x) if is_spelled else apply(name, x)
