"""Emits a formula on vectors."""

import math
from collections.abc import Callable

from tilestep.passes.mlir.kernels.arithmetic import (
    Test,
    compare,
    select,
)
from tilestep.passes.mlir.kernels.builder import (
    Value,
    Values,
    constant,
    integer,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.double_functions import IN_F64
from tilestep.passes.mlir.kernels.functions import EXPANDED
from tilestep.passes.mlir.kernels.gates import with_cheap_gates
from tilestep.passes.mlir.kernels.rounding import nearest_byte
from tilestep.schedules.formula import Formula, FormulaBuilder, Step


def emit_formula(formula: Formula, read: Callable[[int], Value], lanes: int) -> Value:
    if any(step.op == "math.erf" for step in formula):
        formula = without_divisions(formula, lambda users: users == {"math.erf"})
    formula = with_cheap_gates(formula)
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
                test = (
                    Test.UNORDERED_GREATER if step.op == "arith.maximumf" else Test.UNORDERED_LESS
                )
                a, b = (values[arg] for arg in args)
                values.append(select(compare(test, a, b), a, b))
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
    if step.op in EXPANDED and step.type == "f32":
        return EXPANDED[step.op](*args)
    if step.op in IN_F64 and step.type == "f64":
        return IN_F64[step.op](*args)
    if step.op in EXPANDED and step.type != "f64":
        wide = op("arith.extf", type_of("f32", lanes), *args)
        return op("arith.truncf", result, EXPANDED[step.op](wide))
    return op(step.op, result, *args)
