"""Emits a formula on vectors."""

import math
from collections.abc import Callable

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Value,
    Values,
    constant,
    current_frame,
    integer,
    op,
    type_of,
)
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import Formula, Step

_GREATER, _LESS, _UNORDERED_GREATER, _UNORDERED_LESS, _UNORDERED = 2, 4, 9, 11, 14


def emit_formula(formula: Formula, read: Callable[[int], Value], lanes: int) -> Value:
    values: Values = []
    for step in formula:
        if step.op == "input":
            values.append(read(int(step.literal)))
        elif step.op == "const":
            values.append(constant(step.number, step.type, lanes))
        else:
            args = sorted(step.args, key=lambda arg: formula[arg].op == "const")
            other = formula[args[-1]]
            if step.op in ("arith.maximumf", "arith.minimumf") and _is_number(other):
                # Against a number, this is the one instruction that x86 has for it.
                test = _UNORDERED_GREATER if step.op == "arith.maximumf" else _UNORDERED_LESS
                a, b = (values[arg] for arg in args)
                values.append(_select(_compare(test, a, b), a, b))
            else:
                values.append(_emit_step(step, [values[arg] for arg in step.args], lanes))
    return values[-1]


def _is_number(step: Step) -> bool:
    return step.op == "const" and not math.isnan(step.number)


def _emit_step(step: Step, args: Values, lanes: int) -> Value:
    result = type_of(step.type, lanes)
    if step.op in ("arith.cmpf", "arith.cmpi"):
        return op(step.op, result, *args, predicate=integer(int(step.literal)))
    if step.op in _EXPANDED and step.type == "f32":
        return _EXPANDED[step.op](*args)
    if step.op in _EXPANDED and step.type != "f64":
        wide = op("arith.extf", type_of("f32", lanes), *args)
        return op("arith.truncf", result, _EXPANDED[step.op](wide))
    return op(step.op, result, *args)


def add(a: Value, b: Value) -> Value:
    return op("arith.addf", a.type, a, b)


def subtract(a: Value, b: Value) -> Value:
    return op("arith.subf", a.type, a, b)


def multiply(a: Value, b: Value) -> Value:
    return op("arith.mulf", a.type, a, b)


def fma(a: Value, b: Value, total: Value) -> Value:
    return op("vector.fma", a.type, a, b, total)


def like(vector: Value, number: float) -> Value:
    return constant(number, str(vector.type.element_type), vector.type.shape[0])


def masked(value: Value, is_kept: Condition, otherwise: float = 0) -> Value:
    """Without a branch, which LLVM would make of a choice between vectors by one flag."""
    if isinstance(is_kept, bool):
        return value if is_kept else like(value, otherwise)
    lanes, element = value.type.shape[0], str(value.type.element_type)
    if otherwise or current_frame().isa.has_masks:
        flags = op("vector.broadcast", type_of("i1", lanes), is_kept)
        return _select(flags, value, like(value, otherwise))
    word = f"i{8 * size_of(element)}"
    wide = type_of(word, lanes)
    ones = op("vector.broadcast", wide, op("arith.extsi", type_of(word), is_kept))
    bits = op("arith.andi", wide, op("arith.bitcast", wide, value), ones)
    return op("arith.bitcast", value.type, bits)


def extreme(kind: str, value: Value, best: Value) -> Value:
    """The float `max` or `min` that keeps a NaN, without the cost of ordering the two zeros."""
    better = _select(_compare(_GREATER if kind == "max" else _LESS, value, best), value, best)
    return _select(_compare(_UNORDERED, value, value), value, better)


def _compare(predicate: int, a: Value, b: Value) -> Value:
    return op("arith.cmpf", type_of("i1", a.type.shape[0]), a, b, predicate=integer(predicate))


def _select(condition: Value, a: Value, b: Value) -> Value:
    return op("arith.select", a.type, condition, a, b)


def _polynomial(x: Value, *coefficients: float) -> Value:
    """Lowest power first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, like(x, coefficient))
    return total


def _exp(x: Value) -> Value:
    """2ⁿ·eʳ with |r| ≤ ln 2 / 2. LLVM would call the C library once a lane."""
    lanes = x.type.shape[0]
    x = _select(_compare(_UNORDERED_GREATER, x, like(x, -104)), x, like(x, -104))
    x = _select(_compare(_UNORDERED_LESS, x, like(x, 89)), x, like(x, 89))
    rounder = like(x, 1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
    shifted = fma(x, like(x, 1 / math.log(2)), rounder)
    n = subtract(shifted, rounder)
    coarse = round(math.log(2) * 2**12) / 2**12
    r = fma(n, like(x, coarse - math.log(2)), fma(n, like(x, -coarse), x))
    result = _polynomial(r, *(1 / math.factorial(power) for power in range(7)))
    bits = type_of("i32", lanes)
    # Two factors, each with half of n plus the exponent's bias, reach the ends of the range.
    biased = op("arith.bitcast", bits, shifted)
    biased = op("arith.subi", bits, biased, constant(0x4B400000 - 254, "i32", lanes))
    half = op("arith.shrsi", bits, biased, constant(1, "i32", lanes))
    for exponent in (half, op("arith.subi", bits, biased, half)):
        power = op("arith.shli", bits, exponent, constant(23, "i32", lanes))
        result = multiply(result, op("arith.bitcast", x.type, power))
    return result


def _odd_function(x: Value, series: tuple[float, ...], far: Callable[[Value], Value]) -> Value:
    """A series near zero, where `far` of the magnitude would lose its relative accuracy."""
    magnitude = op("math.absf", x.type, x)
    near = multiply(x, _polynomial(multiply(x, x), *series))
    signed = op("math.copysign", x.type, far(magnitude), x)
    return _select(_compare(_LESS, magnitude, like(x, 0.25)), near, signed)


def _reciprocal(x: Value) -> Value:
    return op("arith.divf", x.type, like(x, 1), x)


def _tanh(x: Value) -> Value:
    def far(a: Value) -> Value:
        return _polynomial(_reciprocal(add(_exp(add(a, a)), like(a, 1))), 1, -2)

    return _odd_function(x, (1, -1 / 3, 2 / 15, -17 / 315), far)


def _erf(x: Value) -> Value:
    def far(a: Value) -> Value:
        """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
        t = _reciprocal(_polynomial(a, 1, 0.3275911))
        terms = (0, -0.254829592, 0.284496736, -1.421413741, 1.453152027, -1.061405429)
        return fma(
            _polynomial(t, *terms), _exp(multiply(a, op("arith.negf", a.type, a))), like(a, 1)
        )

    series = tuple(term * 2 / math.sqrt(math.pi) for term in (1, -1 / 3, 1 / 10, -1 / 42))
    return _odd_function(x, series, far)


_EXPANDED: dict[str, Callable[[Value], Value]] = {
    "math.exp": _exp,
    "math.tanh": _tanh,
    "math.erf": _erf,
}
