"""From a clamped float to its nearest byte, in fewer instructions than the steps would take."""

from tilestep.passes.mlir.kernels.arithmetic import intrinsic
from tilestep.passes.mlir.kernels.builder import Value, Values, constant, current_frame, op, type_of
from tilestep.schedules.formula import ROUND_ODD, ROUNDINGS, Formula, Step, bound_at

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ODD_ROUNDER, _ODD_ROUNDER_BITS = ROUNDER + 1, 0x4B400001  # with which ties go to odd
_TO_BYTE = ("arith.trunci", "i8"), ("arith.fptosi", "i32")
_AVX512_LANES, _USUAL_ROUNDING = 16, 4


def nearest_byte(formula: Formula, step: Step, values: Values) -> Value | None:
    """None unless the step ends such a chain. `values` are those of the steps before it."""
    for kind in _TO_BYTE:
        if (step.op, step.type) != kind:
            return None
        step = formula[step.args[0]]
    if step.op not in ROUNDINGS or step.type != "f32":
        return None
    (position,) = step.args
    outer = bound_at(formula, position)
    if outer is None or (inner := bound_at(formula, outer.of)) is None:
        return None
    low, high = max(outer.low, inner.low), min(outer.high, inner.high)
    if max(abs(low), abs(high)) >= ROUNDER / 3:
        return None
    clamped, frame = values[position], current_frame()
    lanes = clamped.type.shape[0]
    is_wide = (
        frame.pipeline.has_intrinsics and frame.isa.name == "avx512" and lanes == _AVX512_LANES
    )
    is_odd = step.op == ROUND_ODD
    if is_wide and outer.high == 255 and inner.low >= 0:
        # The store saturates, and too large a float converts to a large unsigned number.
        most, x = constant(255, "i32", lanes), values[outer.of]
        whole = op("arith.minui", most.type, _odd_whole(x) if is_odd else _converted(x), most)
    else:
        whole = _odd_whole(clamped) if is_odd else _in_low_bits(clamped, ROUNDER)
    return op("arith.trunci", type_of("i8", lanes), whole)


def round_odd(x: Value) -> Value:
    rounder = constant(_ODD_ROUNDER, "f32", x.type.shape[0])
    return op("arith.subf", x.type, op("arith.addf", x.type, x, rounder), rounder)


def _in_low_bits(x: Value, rounder: float) -> Value:
    lanes = x.type.shape[0]
    shifted = op("arith.addf", x.type, x, constant(rounder, "f32", lanes))
    return op("arith.bitcast", type_of("i32", lanes), shifted)


def _odd_whole(x: Value) -> Value:
    bits = _in_low_bits(x, _ODD_ROUNDER)
    return op("arith.subi", bits.type, bits, constant(_ODD_ROUNDER_BITS, "i32", x.type.shape[0]))


def _converted(x: Value) -> Value:
    zeros = constant(0, "i32", _AVX512_LANES)
    operands = [x, zeros, constant(-1, "i16"), constant(_USUAL_ROUNDING, "i32")]
    return intrinsic("x86.avx512.mask.cvtps2dq.512", *operands, result=zeros.type)
