"""Emits a formula on scalars, in the few ops that every API has and computes alike."""

import math
from collections.abc import Callable, Mapping

from tilestep.passes.gpu.kernels.tensors import select
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    fold,
    integer,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.long_sums import in_stretches, stretches_for
from tilestep.schedules.elements import LONGEST_PLAIN_SUM
from tilestep.schedules.formula import Formula, Step

_GREATER, _LESS, _UNORDERED = 2, 4, 14
_NEAR = 0.25  # to where a series takes over, since the function would lose its digits


def emit_formula(
    formula: Formula,
    read: Callable[[int], Value],
    result: int = -1,
    known: Mapping[int, Value] | None = None,
) -> Value:
    """The value of one step. Only what that needs is emitted, and no step that is `known`."""
    values, result = dict(known or {}), result % len(formula)
    needed = {result}
    for position in range(result, -1, -1):
        if position in needed and position not in values:
            needed.update(formula[position].args)
    for position in sorted(needed - values.keys()):
        step = formula[position]
        if step.op == "input":
            values[position] = read(int(step.literal))
        else:
            values[position] = _emit_step(step, [values[arg] for arg in step.args])
    return values[result]


def _emit_step(step: Step, args: list[Value]) -> Value:
    if step.op == "const":
        return constant(step.number, step.type)
    if step.op in _EXPANDED:
        return _EXPANDED[step.op](*args)
    literal = {"predicate": integer(int(step.literal))} if step.op.startswith("arith.cmp") else {}
    return op(step.op, type_of(step.type), *args, **literal)


def number(value: float) -> Value:
    return constant(value, "f32")


def add(a: Value, b: Value) -> Value:
    return op("arith.addf", a.type, a, b)


def subtract(a: Value, b: Value) -> Value:
    return op("arith.subf", a.type, a, b)


def multiply(a: Value, b: Value) -> Value:
    return op("arith.mulf", a.type, a, b)


def fma(a: Value, b: Value, total: Value) -> Value:
    return op("math.fma", a.type, a, b, total)


def _divide(a: Value, b: Value) -> Value:
    return op("arith.divf", a.type, a, b)


def compare(predicate: int, a: Value, b: Value) -> Value:
    return op("arith.cmpf", type_of("i1"), a, b, predicate=integer(predicate))


def _extreme(predicate: int, keeps_nan: bool) -> Callable[[Value, Value], Value]:
    def extreme(a: Value, b: Value) -> Value:
        tested = a if keeps_nan else b
        tests = compare(predicate, a, b), compare(_UNORDERED, tested, tested)
        return select(op("arith.ori", type_of("i1"), *tests), a, b)

    return extreme


def reduction(
    kind: str, trips: int, terms: int, start: Values, body: Callable[[Ix, Values], Values]
) -> Values:
    """A loop whose trips each take so many terms. A long sum goes in stretches."""
    is_long = kind == "sum" and trips * terms > LONGEST_PLAIN_SUM
    return in_stretches(
        trips,
        stretches_for(trips, terms) if is_long else [],
        start,
        lambda first, count, sums: fold(first, first + count, 1, sums, body),
        start,
    )


def _polynomial(x: Value, *coefficients: float) -> Value:
    """Lowest power first."""
    total = number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, number(coefficient))
    return total


def _unary(name: str, x: Value) -> Value:
    return op(name, x.type, x)


def _with_series(x: Value, series: tuple[float, ...], far: Value) -> Value:
    """The series is in odd powers."""
    near = multiply(x, _polynomial(multiply(x, x), *series))
    return select(compare(_LESS, _unary("math.absf", x), number(_NEAR)), near, far)


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return select(compare(_LESS, x, number(0)), _unary("arith.negf", magnitude), magnitude)


def _tanh(x: Value) -> Value:
    decay = _unary("math.exp", multiply(_unary("math.absf", x), number(-2)))
    far = _divide(subtract(number(1), decay), add(number(1), decay))
    return _with_series(x, (1, -1 / 3, 2 / 15, -17 / 315), _with_sign_of(x, far))


def _erf(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
    t = _divide(number(1), _polynomial(_unary("math.absf", x), 1, 0.3275911))
    terms = 0, -0.254829592, 0.284496736, -1.421413741, 1.453152027, -1.061405429
    decay = _unary("math.exp", multiply(x, _unary("arith.negf", x)))
    series = tuple(term * 2 / math.sqrt(math.pi) for term in (1, -1 / 3, 1 / 10, -1 / 42))
    return _with_series(x, series, _with_sign_of(x, fma(_polynomial(t, *terms), decay, number(1))))


def _log(x: Value) -> Value:
    """Near 1 the hardware's has an absolute error. There it is 2 artanh((x - 1) / (x + 1))."""
    ratio = _divide(subtract(x, number(1)), add(x, number(1)))
    return _with_series(ratio, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9, 2 / 11), _unary("math.log", x))


COMBINE = {"sum": add, "max": _extreme(_GREATER, True), "min": _extreme(_LESS, True)}
_EXPANDED: dict[str, Callable[..., Value]] = {
    "arith.maximumf": COMBINE["max"],
    "arith.minimumf": COMBINE["min"],
    "arith.maxnumf": _extreme(_GREATER, False),
    "arith.minnumf": _extreme(_LESS, False),
    "vector.fma": fma,
    "math.rsqrt": lambda x: _divide(number(1), _unary("math.sqrt", x)),
    "math.tanh": _tanh,
    "math.erf": _erf,
    "math.log": _log,
}
