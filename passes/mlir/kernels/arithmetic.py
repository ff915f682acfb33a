"""Emits a formula on vectors."""

import math
from collections.abc import Callable
from functools import cache, reduce

import numpy as np
from mlir import ir
from mlir.dialects import llvm

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Value,
    Values,
    constant,
    current_frame,
    integer,
    op,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.rounding import ROUNDER, nearest_byte, round_odd
from tilestep.passes.mlir.kernels.view import shuffle
from tilestep.schedules.elements import Array, size_of
from tilestep.schedules.formula import ROUND_ODD, Formula, FormulaBuilder, Step

_EQUAL, _GREATER, _LESS, _AT_MOST = 1, 2, 4, 5
_UNORDERED_GREATER, _UNORDERED_LESS, _UNORDERED = 9, 11, 14
DECAY = "tilestep.decay"  # a step that is `math.exp` of what is known not to be positive

# Fitted to eʳ over |r| ≤ ln 2 / 2, to 1.1e-7 of its value.
_EXP_SERIES = 1, 1, 0.49999231, 0.16667115, 0.04189027, 0.008312508
_PIECES, _ERF_WIDTH, _ERF_DEGREE = 16, 17 / 64, 5


def emit_formula(formula: Formula, read: Callable[[int], Value], lanes: int) -> Value:
    if any(step.op == "math.erf" for step in formula):
        formula = without_divisions(formula, lambda users: users == {"math.erf"})
    values: Values = []
    for step in formula:
        if step.op == "input":
            values.append(read(int(step.literal)))
        elif step.op == "const":
            values.append(constant(step.number, step.type, lanes))
        elif (byte := nearest_byte(formula, step, values)) is not None:
            values.append(byte)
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


def without_divisions(formula: Formula, may_round: Callable[[set[str]], bool]) -> Formula:
    """Multiplies by a constant's inverse instead, where the ops that use the quotient allow it."""
    steps, placed = FormulaBuilder(), list[int]()
    for position, step in enumerate(formula):
        name, args = step.op, [placed[arg] for arg in step.args]
        if (name, step.type) == ("arith.divf", "f32") and _is_number(
            divisor := formula[step.args[1]]
        ):
            users = {user.op for user in formula if position in user.args}
            if 1e-30 < abs(divisor.number) < 1e30 and may_round(users):
                name, args[1] = "arith.mulf", steps.add("const", "f32", literal=1 / divisor.number)
        placed.append(steps.add(name, step.type, *args, literal=step.literal))
    return steps.finish(placed[-1])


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


def _kind(value: Value) -> str:
    return "i" if isinstance(getattr(value.type, "element_type", None), ir.IntegerType) else "f"


def add(a: Value, b: Value) -> Value:
    return op(f"arith.add{_kind(a)}", a.type, a, b)


def subtract(a: Value, b: Value) -> Value:
    return op(f"arith.sub{_kind(a)}", a.type, a, b)


def multiply(a: Value, b: Value) -> Value:
    return op(f"arith.mul{_kind(a)}", a.type, a, b)


def divide(a: Value, b: Value) -> Value:
    return op("arith.divf", a.type, a, b)


def square_root(x: Value) -> Value:
    return op("math.sqrt", x.type, x)


def fma(a: Value, b: Value, total: Value) -> Value:
    return op("vector.fma", a.type, a, b, total) if _kind(a) == "f" else add(multiply(a, b), total)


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


def larger(value: Value, best: Value) -> Value:
    """One instruction, which passes over a value that is NaN."""
    return _select(_compare(_GREATER, value, best), value, best)


def first(value: Value, count: Ix, otherwise: float) -> Value:
    """So many of its lanes, and a number in the others."""
    flags = op("vector.create_mask", type_of("i1", value.type.shape[0]), value_of(count))
    return _select(flags, value, like(value, otherwise))


def in_every_lane(value: Value, combine: Callable[[Value, Value], Value], span: int = 0) -> Value:
    """The total of all lanes, or of each `span` of neighbours."""
    lanes = value.type.shape[0]
    block = (span or lanes) // 2
    while block:
        value = combine(value, shuffle(value, value, [i ^ block for i in range(lanes)]))
        block //= 2
    return value


def are_at_most(value: Value, bound: float) -> Value:
    """Whether all its lanes are. A NaN is not."""
    flags, every = _compare(_AT_MOST, value, like(value, bound)), "#vector.kind<and>"
    return op("vector.reduction", type_of("i1"), flags, kind=ir.Attribute.parse(every))


def where_positive(test: Value, value: Value) -> Value:
    """And 0 in the other lanes."""
    return _select(_compare(_GREATER, test, like(test, 0)), value, like(value, 0))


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


def _exp_parts(x: Value, bias: int) -> tuple[Value, Value, Value]:
    """eʳ, n and a float with n + bias in its low bits, where eˣ = 2ⁿ·eʳ and |r| ≤ ln 2 / 2."""
    rounder = like(x, ROUNDER + bias)
    shifted = fma(x, like(x, 1 / math.log(2)), rounder)
    n = subtract(shifted, rounder)
    coarse = round(math.log(2) * 2**12) / 2**12
    r = fma(n, like(x, coarse - math.log(2)), fma(n, like(x, -coarse), x))
    return _polynomial(r, *_EXP_SERIES), n, shifted


def _as_exponent(bits: Value) -> Value:
    lanes = bits.type.shape[0]
    moved = op("arith.shli", bits.type, bits, constant(23, "i32", lanes))
    return op("arith.bitcast", type_of("f32", lanes), moved)


def _bits(x: Value) -> Value:
    return op("arith.bitcast", type_of("i32", x.type.shape[0]), x)


def at_least(x: Value, bound: float) -> Value:
    """It keeps a NaN, as `_at_most` does."""
    return _select(_compare(_UNORDERED_GREATER, x, like(x, bound)), x, like(x, bound))


def _at_most(x: Value, bound: float) -> Value:
    return _select(_compare(_UNORDERED_LESS, x, like(x, bound)), x, like(x, bound))


def decay(x: Value) -> Value:
    """eˣ for x ≤ 0. It is 0 from about where it would be subnormal."""
    result, _, shifted = _exp_parts(at_least(x, -88), bias=127)
    return multiply(result, _as_exponent(_bits(shifted)))


def _exp(x: Value) -> Value:
    """LLVM would call the C library once a lane."""
    lanes = x.type.shape[0]
    result, n, shifted = _exp_parts(_at_most(at_least(x, -104), 89), bias=0)
    if _is_avx512(x):
        every_lane, usual_rounding = constant(-1, "i16"), constant(4, "i32")
        return _intrinsic("mask.scalef.ps.512", result, n, result, every_lane, usual_rounding)
    bits = type_of("i32", lanes)
    # Two factors, each with half of n plus the exponent's bias, reach the ends of the range.
    biased = op("arith.subi", bits, _bits(shifted), constant(0x4B400000 - 254, "i32", lanes))
    half = op("arith.shrsi", bits, biased, constant(1, "i32", lanes))
    for exponent in (half, op("arith.subi", bits, biased, half)):
        result = multiply(result, _as_exponent(exponent))
    return result


def _log(x: Value) -> Value:
    """n·ln 2 + ln m with √½ ≤ m < √2, where ln m = 2 artanh((m - 1) / (m + 1))."""
    lanes, bits = x.type.shape[0], type_of("i32", x.type.shape[0])
    is_subnormal = _compare(_LESS, x, like(x, 2.0**-126))
    normal = _bits(_select(is_subnormal, multiply(x, like(x, 2.0**23)), x))
    above_root = op("arith.subi", bits, normal, constant(0x3F3504F3, "i32", lanes))
    n = op("arith.shrsi", bits, above_root, constant(23, "i32", lanes))
    m = op("arith.bitcast", x.type, op("arith.subi", bits, normal, _bits(_as_exponent(n))))
    s = divide(subtract(m, like(x, 1)), add(m, like(x, 1)))
    near = multiply(s, _polynomial(multiply(s, s), 2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))
    n = add(op("arith.sitofp", x.type, n), _select(is_subnormal, like(x, -23), like(x, 0)))
    result = _select(_compare(_LESS, x, like(x, math.inf)), fma(n, like(x, math.log(2)), near), x)
    undefined = _select(_compare(_EQUAL, x, like(x, 0)), like(x, -math.inf), like(x, math.nan))
    return _select(_compare(_GREATER, x, like(x, 0)), result, undefined)


def _is_avx512(x: Value) -> bool:
    """A module for the user's own pipeline gets no intrinsics."""
    frame = current_frame()
    return frame.native and frame.isa.name == "avx512" and x.type.shape[0] == _PIECES


def _intrinsic(name: str, *operands: Value) -> Value:
    called = f"llvm.x86.avx512.{name}"
    return llvm.call_intrinsic(
        operands[0].type, called, list(operands), [], ir.DenseI32ArrayAttr.get([])
    )


def _odd_function(x: Value, series: tuple[float, ...], far: Callable[[Value], Value]) -> Value:
    """A series near zero, where `far` of the magnitude would lose its relative accuracy."""
    magnitude = op("math.absf", x.type, x)
    near = multiply(x, _polynomial(multiply(x, x), *series))
    signed = op("math.copysign", x.type, far(magnitude), x)
    return _select(_compare(_LESS, magnitude, like(x, 0.25)), near, signed)


def reciprocal(x: Value) -> Value:
    return divide(like(x, 1), x)


def _tanh(x: Value) -> Value:
    def far(a: Value) -> Value:
        return _polynomial(reciprocal(add(_exp(add(a, a)), like(a, 1))), 1, -2)

    return _odd_function(x, (1, -1 / 3, 2 / 15, -17 / 315), far)


@cache
def _erf_pieces() -> Array:
    """By power and piece. Piece i is a polynomial around i × the width, and the last is 1."""
    nodes = np.cos(np.pi * (np.arange(_ERF_DEGREE + 1) + 0.5) / (_ERF_DEGREE + 1)) / 2
    values = np.vectorize(math.erf)((nodes[:, None] + np.arange(_PIECES)) * _ERF_WIDTH)
    table = np.linalg.solve(np.vander(nodes, increasing=True), values)
    table[::2, 0], table[:, -1], table[0, -1] = 0, 0, 1
    return table.round(12).astype(np.float32)


def _erf_by_pieces(x: Value) -> Value:
    """Each lane picks its coefficients out of a vector, which takes one instruction."""
    magnitude = op("math.absf", x.type, x)
    place = _at_most(multiply(magnitude, like(x, 1 / _ERF_WIDTH)), _PIECES - 1)
    shifted = add(place, like(x, ROUNDER))
    offset = subtract(place, subtract(shifted, like(x, ROUNDER)))
    rows = (ir.DenseElementsAttr.get(row, type=x.type) for row in _erf_pieces()[::-1])
    tables = (op("arith.constant", x.type, value=row) for row in rows)
    picked = (_intrinsic("permvar.sf.512", table, _bits(shifted)) for table in tables)
    return op("math.copysign", x.type, reduce(lambda total, c: fma(total, offset, c), picked), x)


def _erf(x: Value) -> Value:
    if _is_avx512(x):
        return _erf_by_pieces(x)

    def far(a: Value) -> Value:
        """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
        t = reciprocal(_polynomial(a, 1, 0.3275911))
        terms = (0, -0.254829592, 0.284496736, -1.421413741, 1.453152027, -1.061405429)
        return fma(
            _polynomial(t, *terms), decay(multiply(a, op("arith.negf", a.type, a))), like(a, 1)
        )

    series = tuple(term * 2 / math.sqrt(math.pi) for term in (1, -1 / 3, 1 / 10, -1 / 42))
    return _odd_function(x, series, far)


_EXPANDED: dict[str, Callable[[Value], Value]] = {
    DECAY: decay,
    ROUND_ODD: round_odd,
    "math.exp": _exp,
    "math.log": _log,
    "math.tanh": _tanh,
    "math.erf": _erf,
}
