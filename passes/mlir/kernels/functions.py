"""The exponential and its kin in f32, from plain arithmetic. A GPU brings its own exponential."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import numpy as np
from mlir import ir

from tilestep.passes.mlir.kernels.arithmetic import (
    Test,
    add,
    are_at_most,
    at_least,
    at_most,
    compare,
    divide,
    fma,
    intrinsic,
    lanes_of,
    like,
    multiply,
    polynomial,
    select,
    subtract,
)
from tilestep.passes.mlir.kernels.builder import (
    Value,
    Values,
    branch_of,
    constant,
    current_frame,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.rounding import ROUNDER, round_odd
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import ROUND_ODD

VectorFunction = Callable[[Value], Value]
DECAY = "tilestep.decay"  # a step that is `math.exp` of what is known not to be positive
EXP_OF_SIGMOID = "tilestep.exp_of_sigmoid"  # the e⁻ˣ of 1 / (1 + e⁻ˣ)

# Fitted to eʳ over |r| ≤ ln 2 / 2, to 1.1e-7 of its value.
_EXP_SERIES = 1, 1, 0.49999231, 0.16667115, 0.04189027, 0.008312508
# And to 2ᶠ over 0 ≤ f ≤ 1, to 8.3e-8.
_POWER_SERIES = 1, 0.6931513, 0.24016444, 0.05579991, 0.009017029, 0.0018671305
# And over |f| ≤ 1/2, to 9.1e-8.
_CENTRED_POWER_SERIES = 1, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727
# f(x) / x as a ratio of two polynomials in x², to 1.4e-8, and the x from which f rounds to 1.
_ERF_RATIO = (
    (1.1283791, 0.18789987, 0.052479982, 0.0036740203, 0.00028567627, 2.1082574e-6),
    (1, 0.4998548, 0.11312985, 0.014785074, 0.0011455215, 3.873176e-5),
    3.85,
)
_TANH_RATIO = (
    (1, 0.134132475, 0.00353402668, 2.12510422e-5, 1.42692276e-8),
    (1, 0.467465699, 0.0260227509, 0.000334886456, 8.14512305e-7),
    8.5,
)
_TANH_SERIES = 1, -1 / 3, 2 / 15, -17 / 315
_DOWNWARDS = 9  # how `vreduceps` is to round, with no exception
_PIECES, _ERF_WIDTH, _ERF_DEGREE = 16, 17 / 64, 5
# The first three are so short that their products with the turns of the largest angle are exact.
_PARTS_OF_PI = {
    32: (201 / 2**6, 2029 / 2**21, 1297 / 2**33, 5.126565838509123e-12),
    64: (105414357 / 2**25, 17871969 / 2**53, 27665971 / 2**81, 3.2892513872648515e-26),
}


def _exp_parts(x: Value, bias: int) -> Values:
    """eʳ, n and a float with n + bias in its low bits, where eˣ = 2ⁿ·eʳ and |r| ≤ ln 2 / 2."""
    rounder = like(x, ROUNDER + bias)
    shifted = fma(x, like(x, 1 / math.log(2)), rounder)
    n = subtract(shifted, rounder)
    coarse = round(math.log(2) * 2**12) / 2**12
    r = fma(n, like(x, coarse - math.log(2)), fma(n, like(x, -coarse), x))
    return [polynomial(r, *_EXP_SERIES), n, shifted]


def _as_exponent(bits: Value) -> Value:
    lanes = bits.type.shape[0]
    moved = op("arith.shli", bits.type, bits, constant(23, "i32", lanes))
    return op("arith.bitcast", type_of("f32", lanes), moved)


def _bits(x: Value) -> Value:
    return op("arith.bitcast", type_of("i32", x.type.shape[0]), x)


def decay(x: Value) -> Value:
    """eˣ for x ≤ 0. It is 0 from about where it would be subnormal."""
    result, _, shifted = _exp_parts(at_least(x, -88), bias=127)
    return multiply(result, _as_exponent(_bits(shifted)))


def _exp(x: Value) -> Value:
    """LLVM would call the C library once a lane."""
    lanes = x.type.shape[0]
    result, n, shifted = _exp_parts(at_most(at_least(x, -104), 89), bias=0)
    if _is_avx512(x):
        return _in_every_lane("scalef", result, n)
    bits = type_of("i32", lanes)
    # Two factors, each with half of n plus the exponent's bias, reach the ends of the range.
    biased = op("arith.subi", bits, _bits(shifted), constant(0x4B400000 - 254, "i32", lanes))
    half = op("arith.shrsi", bits, biased, constant(1, "i32", lanes))
    for exponent in (half, op("arith.subi", bits, biased, half)):
        result = multiply(result, _as_exponent(exponent))
    return result


def _exp_of_sigmoid(x: Value) -> Value:
    """In half the instructions. It is e⁻ʸ for a y that may differ from x in its last bit."""
    if not _is_avx512(x):
        x, rate = at_most(at_least(x, -88.75), 88), like(x, -1 / math.log(2))  # infinite, and 0
        shifted = fma(x, rate, rounder := like(x, ROUNDER + 127))
        fraction = fma(x, rate, subtract(rounder, shifted))
        return multiply(polynomial(fraction, *_CENTRED_POWER_SERIES), _as_exponent(_bits(shifted)))
    power = multiply(x, like(x, -1 / math.log(2)))
    fraction = _in_every_lane("reduce", power, constant(_DOWNWARDS, "i32"))  # 0 of an infinity
    return _in_every_lane("scalef", polynomial(fraction, *_POWER_SERIES), power)


def _in_every_lane(instruction: str, x: Value, other: Value) -> Value:
    every_lane, rounding = constant(-1, "i16"), constant(4, "i32")  # the usual one
    return intrinsic(f"x86.avx512.mask.{instruction}.ps.512", x, other, x, every_lane, rounding)


def _log(x: Value) -> Value:
    """n·ln 2 + ln m with √½ ≤ m < √2, where ln m = 2 artanh((m - 1) / (m + 1))."""
    lanes, bits = x.type.shape[0], type_of("i32", x.type.shape[0])
    is_subnormal = compare(Test.LESS, x, like(x, 2.0**-126))
    normal = _bits(select(is_subnormal, multiply(x, like(x, 2.0**23)), x))
    above_root = op("arith.subi", bits, normal, constant(0x3F3504F3, "i32", lanes))
    n = op("arith.shrsi", bits, above_root, constant(23, "i32", lanes))
    m = op("arith.bitcast", x.type, op("arith.subi", bits, normal, _bits(_as_exponent(n))))
    s = divide(subtract(m, like(x, 1)), add(m, like(x, 1)))
    near = multiply(s, polynomial(multiply(s, s), 2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))
    n = add(op("arith.sitofp", x.type, n), select(is_subnormal, like(x, -23), like(x, 0)))
    result = select(compare(Test.LESS, x, like(x, math.inf)), fma(n, like(x, math.log(2)), near), x)
    undefined = select(compare(Test.EQUAL, x, like(x, 0)), like(x, -math.inf), like(x, math.nan))
    return select(compare(Test.GREATER, x, like(x, 0)), result, undefined)


def _is_avx512(x: Value) -> bool:
    """A module for the user's own pipeline gets no intrinsics."""
    frame = current_frame()
    return frame.pipeline.has_intrinsics and frame.isa.name == "avx512" and lanes_of(x) == _PIECES


def reciprocal(x: Value) -> Value:
    return divide(like(x, 1), x)


def _saturating(above: Sequence[float], below: Sequence[float], end: float, x: Value) -> Value:
    square = at_most(multiply(x, x), end**2)
    ratio = divide(multiply(x, polynomial(square, *above)), polynomial(square, *below))
    return at_most(at_least(ratio, -1), 1)


def tanh(x: Value, exp: VectorFunction, series: tuple[float, ...] = _TANH_SERIES) -> Value:
    """A series near zero, where the quotient would lose its relative accuracy."""
    magnitude = op("math.absf", x.type, x)
    near = multiply(x, polynomial(multiply(x, x), *series))
    size = polynomial(reciprocal(add(exp(add(magnitude, magnitude)), like(x, 1))), 1, -2)
    if lanes_of(x):
        signed = op("math.copysign", x.type, size, x)
    else:  # Vulkan has no such instruction
        signed = select(compare(Test.LESS, x, like(x, 0)), op("arith.negf", x.type, size), size)
    return select(compare(Test.LESS, magnitude, like(x, 0.25)), near, signed)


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
    place = at_most(multiply(magnitude, like(x, 1 / _ERF_WIDTH)), _PIECES - 1)
    shifted = add(place, like(x, ROUNDER))
    offset = subtract(place, subtract(shifted, like(x, ROUNDER)))
    rows = (ir.DenseElementsAttr.get(row, type=x.type) for row in _erf_pieces()[::-1])
    tables = (op("arith.constant", x.type, value=row) for row in rows)
    picked = (intrinsic("x86.avx512.permvar.sf.512", table, _bits(shifted)) for table in tables)
    return op("math.copysign", x.type, reduce(lambda total, c: fma(total, offset, c), picked), x)


def erf(x: Value) -> Value:
    return _erf_by_pieces(x) if _is_avx512(x) else _saturating(*_ERF_RATIO, x)


def _wave(name: str, x: Value) -> Value:
    """`sin(x + turn × π)`, which is ±sin r for an r within π / 2. The C library takes a large x."""
    turn, width = 0.5 * (name == "math.cos"), x.type.element_type.width
    rounder, largest, terms = (ROUNDER, 6000, 7) if width == 32 else (1.5 * 2**52, 5e7, 11)

    def bits(value: Value) -> Value:
        return op("arith.bitcast", type_of(f"i{width}", lanes_of(x)), value)

    def reduced() -> Values:
        shifted = add(fma(x, like(x, 1 / math.pi), like(x, turn)), like(x, rounder))
        n, r = subtract(subtract(shifted, like(x, rounder)), like(x, turn)), x
        for part in _PARTS_OF_PI[width]:
            r = fma(n, like(x, -part), r)
        series = ((-1) ** i / math.factorial(2 * i + 1) for i in range(terms))
        size = bits(multiply(r, polynomial(multiply(r, r), *series)))
        sign = op("arith.shli", size.type, bits(shifted), like(size, width - 1))
        return [op("arith.bitcast", x.type, op("arith.xori", size.type, size, sign))]

    is_small = are_at_most(op("math.absf", x.type, x), largest)
    return branch_of(is_small, [x.type], reduced, lambda: [op(name, x.type, x)])[0]


WAVES: dict[str, VectorFunction] = {name: partial(_wave, name) for name in ("math.sin", "math.cos")}
EXPANDED: dict[str, VectorFunction] = {
    DECAY: decay,
    EXP_OF_SIGMOID: _exp_of_sigmoid,
    ROUND_ODD: round_odd,
    "math.exp": _exp,
    "math.log": _log,
    "math.tanh": partial(_saturating, *_TANH_RATIO),
    "math.erf": erf,
    **WAVES,
}
