"""The element types of the language, and what each scalar operation means in NumPy and in MLIR."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array

DType = np.dtype[Any]
BOOL, I8, U8, I32, I64, F32, F64 = map(np.dtype, ("?", "i1", "u1", "i4", "i8", "f4", "f8"))
_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


class Refusal(Exception):
    """What the model asks for is invalid or not supported. The caller adds the node's name."""


def is_float(dtype: DType) -> bool:
    return dtype.kind in "fV" and dtype.name in _FLOATS


def arithmetic_type(dtype: DType) -> DType:
    """16-bit floats are computed in f32, and rounded when they are stored."""
    return F32 if dtype.itemsize == 2 and is_float(dtype) else dtype


def scalar_type(dtype: DType) -> str:
    if dtype.kind in "iu":
        return f"i{8 * dtype.itemsize}"
    if dtype != BOOL and not is_float(dtype):
        raise Refusal(f"the type {'string' if dtype.kind == 'O' else dtype.name} is not supported")
    return "i1" if dtype == BOOL else _FLOATS[dtype.name]


def stored_type(dtype: DType) -> str:
    """Booleans lie in memory as bytes, since MLIR's lowering asserts on narrower loads."""
    return "i8" if dtype == BOOL else scalar_type(dtype)


def extremes(dtype: DType) -> tuple[float, float]:
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@dataclass(frozen=True)
class Operation:
    """The MLIR spellings are for floats, for signed integers, and for unsigned ones or booleans."""

    evaluate: Callable[..., Any]
    on_floats: str = ""
    on_signed: str = ""
    on_unsigned: str = ""
    is_test: bool = False

    def spelling(self, dtype: DType) -> str:
        on_integers = self.on_signed if dtype.kind == "i" else self.on_unsigned or self.on_signed
        if spelled := self.on_floats if is_float(dtype) else on_integers:
            return spelled
        raise Refusal(f"it cannot work on the type {dtype.name}")


def _quotient(a: Array, b: Array) -> object:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> object:
    from scipy.special import erf

    return erf(x)


def _test(evaluate: Callable[..., Any], on_floats: str, signed: str, unsigned: str) -> Operation:
    spellings = f"arith.cmpf {on_floats},", f"arith.cmpi {signed},", f"arith.cmpi {unsigned},"
    return Operation(evaluate, *spellings, is_test=True)


_SAME_NAME = "exp log sqrt floor ceil sin cos tan sinh cosh tanh"
OPERATIONS: dict[str, Operation] = {
    "add": Operation(np.add, "arith.addf", "arith.addi"),
    "subtract": Operation(np.subtract, "arith.subf", "arith.subi"),
    "multiply": Operation(np.multiply, "arith.mulf", "arith.muli"),
    "divide": Operation(_quotient, "arith.divf", "arith.divsi", "arith.divui"),
    "floor_divide": Operation(np.floor_divide, "", "arith.floordivsi", "arith.divui"),
    "remainder": Operation(np.fmod, "arith.remf", "arith.remsi", "arith.remui"),
    "minimum": Operation(np.minimum, "arith.minimumf", "arith.minsi", "arith.minui"),
    "maximum": Operation(np.maximum, "arith.maximumf", "arith.maxsi", "arith.maxui"),
    "least_number": Operation(np.fmin, "arith.minnumf"),
    "greatest_number": Operation(np.fmax, "arith.maxnumf"),
    "and": Operation(np.bitwise_and, "", "arith.andi"),
    "or": Operation(np.bitwise_or, "", "arith.ori"),
    "xor": Operation(np.bitwise_xor, "", "arith.xori"),
    "shift_left": Operation(np.left_shift, "", "arith.shli"),
    "shift_right": Operation(np.right_shift, "", "arith.shrsi", "arith.shrui"),
    "equal": _test(np.equal, "oeq", "eq", "eq"),
    "unequal": _test(np.not_equal, "une", "ne", "ne"),
    "less": _test(np.less, "olt", "slt", "ult"),
    "greater": _test(np.greater, "ogt", "sgt", "ugt"),
    "at_most": _test(np.less_equal, "ole", "sle", "ule"),
    "at_most_or_nan": _test(lambda a, b: ~(a > b), "ule", "sle", "ule"),
    "at_least_or_nan": _test(lambda a, b: ~(a < b), "uge", "sge", "uge"),
    "greater_or_nan": _test(lambda a, b: ~(a <= b), "ugt", "sgt", "ugt"),
    "negative": Operation(np.negative, "arith.negf"),
    "abs": Operation(np.abs, "math.absf", "math.absi"),
    "power": Operation(np.power, "math.powf"),
    "copysign": Operation(np.copysign, "math.copysign"),
    "round": Operation(np.rint, "math.roundeven"),
    "rsqrt": Operation(lambda x: 1 / np.sqrt(x), "math.rsqrt"),
    "erf": Operation(_erf, "math.erf"),
    **{name: Operation(getattr(np, name), f"math.{name}") for name in _SAME_NAME.split()},
    **{
        f"a{name}": Operation(getattr(np, f"arc{name}"), f"math.a{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}
