"""Evaluates formulas in NumPy. Its table also says which ops a formula may hold."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array, dtype_of, is_float
from tilestep.schedules.formula import ROUND_ODD, ROUNDINGS, Formula, Step


def _unsigned(x: Array) -> Array:
    return x if x.dtype == np.bool_ else x.view(f"u{x.dtype.itemsize}")


def _signed(x: Array) -> Array:
    return -x.astype(np.int8) if x.dtype == np.bool_ else x


def _same(x: Array) -> Array:
    return x


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x.astype(np.float64))


def _truncated_quotient(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


_ORDERS = (np.equal, np.greater, np.greater_equal, np.less, np.less_equal, np.not_equal)
_INTEGER_ORDERS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def _compare_floats(predicate: int, a: Array, b: Array) -> Any:
    """MLIR numbers them: false, six ordered tests, ordered, six unordered, unordered, true."""
    unordered = np.isnan(a) | np.isnan(b)
    if 1 <= predicate <= 6:
        return _ORDERS[predicate - 1](a, b) & ~unordered
    if 8 <= predicate <= 13:
        return _ORDERS[predicate - 8](a, b) | unordered
    return {0: unordered & False, 7: ~unordered, 14: unordered, 15: unordered | True}[predicate]


def _compare_integers(predicate: int, a: Array, b: Array) -> Any:
    if predicate >= 6:
        return _INTEGER_ORDERS[predicate - 4](_unsigned(a), _unsigned(b))
    return _INTEGER_ORDERS[predicate](_signed(a), _signed(b))


# Kernels may run these on the idle lanes of a vector too, so none of them can trap.
VECTOR_OPS: dict[str, Callable[..., Any]] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.cmpf": _compare_floats,
    "arith.cmpi": _compare_integers,
    "arith.select": np.where,
    "arith.extf": _same,
    "arith.truncf": _same,
    "arith.extsi": _signed,
    "arith.extui": _unsigned,
    "arith.trunci": _same,
    "arith.sitofp": _signed,
    "arith.uitofp": _unsigned,
    "arith.fptosi": np.trunc,
    "vector.fma": lambda a, b, c: a * b + c,
    "math.roundeven": np.rint,
    ROUND_ODD: lambda x: np.rint(x.astype(np.float64) - 1) + 1,
    "math.absf": np.abs,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.exp": np.exp,
    "math.log": np.log,
    "math.tanh": np.tanh,
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.erf": _erf,
}
# These are folded on constants and indices, but never emitted.
FOLDED_OPS: dict[str, Callable[..., Any]] = VECTOR_OPS | {
    "arith.index_cast": _signed,
    "arith.divsi": _truncated_quotient,
    "arith.divui": lambda a, b: _unsigned(a) // _unsigned(b),
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.remsi": np.fmod,
    "arith.remui": lambda a, b: _unsigned(a) % _unsigned(b),
    "math.powf": np.power,
}


def evaluate_step(step: Step, args: Sequence[Array], *, exact: bool = False) -> Array:
    """With `exact`, floats stay in f64 whatever the step's type."""
    dtype = np.dtype(np.float64) if exact and is_float(step.type) else dtype_of(step.type)
    if step.op == "const":
        return np.asarray(step.number).astype(dtype_of(step.type)).astype(dtype)
    with np.errstate(all="ignore"):
        result = FOLDED_OPS[step.op](*([int(step.literal)] if step.literal else []), *args)
        if step.op == "arith.trunci" and step.type == "i1":
            result = result & 1
        return np.asarray(result).astype(dtype, copy=False)


def evaluate(
    formula: Formula, inputs: Sequence[Array], *, exact: bool = False, nudge: float = 0
) -> Array:
    """`nudge` is added to each value that is about to be rounded to a whole number."""
    last_use = {arg: position for position, step in enumerate(formula) for arg in step.args}
    values: dict[int, Array] = {}
    for position, step in enumerate(formula):
        if step.op == "input":
            given = inputs[int(step.literal)]
            widens = exact and is_float(step.type)
            values[position] = given.astype(np.float64, copy=False) if widens else given
        else:
            args = [values[arg] for arg in step.args]
            args = [args[0] + nudge] if nudge and step.op in ROUNDINGS else args
            values[position] = evaluate_step(step, args, exact=exact)
        for arg in set(step.args):
            if last_use[arg] == position:
                del values[arg]
    return values[len(formula) - 1]
