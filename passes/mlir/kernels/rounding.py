"""From a clamped float to its nearest byte, in fewer instructions than the steps would take."""

from mlir import ir
from mlir.dialects import llvm

from tilestep.passes.mlir.kernels.builder import Value, Values, constant, current_frame, op, type_of
from tilestep.schedules.formula import Formula, Step, bound_at

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_TO_BYTE = ("arith.trunci", "i8"), ("arith.fptosi", "i32"), ("math.roundeven", "f32")
_AVX512_LANES, _USUAL_ROUNDING = 16, 4


def nearest_byte(formula: Formula, step: Step, values: Values) -> Value | None:
    """None unless the step ends such a chain. `values` are those of the steps before it."""
    for kind in _TO_BYTE:
        if (step.op, step.type) != kind:
            return None
        position = step.args[0]
        step = formula[position]
    outer = bound_at(formula, position)
    if outer is None or (inner := bound_at(formula, outer.of)) is None:
        return None
    low, high = max(outer.low, inner.low), min(outer.high, inner.high)
    if max(abs(low), abs(high)) >= ROUNDER / 3:
        return None
    clamped, frame = values[position], current_frame()
    lanes = clamped.type.shape[0]
    is_wide = frame.native and frame.isa.name == "avx512" and lanes == _AVX512_LANES
    if is_wide and outer.high == 255 and inner.low >= 0:
        # The store saturates, and too large a float converts to a large unsigned number.
        most = constant(255, "i32", lanes)
        whole = op("arith.minui", most.type, _converted(values[outer.of]), most)
    else:
        shifted = op("arith.addf", clamped.type, clamped, constant(ROUNDER, "f32", lanes))
        whole = op("arith.bitcast", type_of("i32", lanes), shifted)
    return op("arith.trunci", type_of("i8", lanes), whole)


def _converted(x: Value) -> Value:
    zeros = constant(0, "i32", _AVX512_LANES)
    operands = [x, zeros, constant(-1, "i16"), constant(_USUAL_ROUNDING, "i32")]
    name, bundles = "llvm.x86.avx512.mask.cvtps2dq.512", ir.DenseI32ArrayAttr.get([])
    return llvm.call_intrinsic(zeros.type, name, operands, [], bundles)
