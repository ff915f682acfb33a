"""Cheaper steps for the activations that multiply a value by a gate between 0 and 1.

x × (1 / (1 + e⁻ʸ))    →    x / (1 + e⁻ʸ), with a shorter exponential
x × (min(y, n) / n)    →    x × (min(y, n) × (1 / n))
"""

from functools import lru_cache

import numpy as np

from tilestep.passes.mlir.kernels.functions import EXP_OF_SIGMOID
from tilestep.schedules.formula import Formula, FormulaBuilder, Step, bound_at


@lru_cache(maxsize=256)
def with_cheap_gates(formula: Formula) -> Formula:
    steps, placed = FormulaBuilder(), list[int]()
    denominators: dict[int, int] = {}  # of the sigmoids, by their old positions
    for position, step in enumerate(formula):
        name, args = step.op, [placed[arg] for arg in step.args]
        if (y := _input_of_sigmoid(formula, step)) is not None:
            power = steps.add(EXP_OF_SIGMOID, "f32", placed[y])
            denominators[position] = args[1] = steps.add("arith.addf", "f32", power, args[0])
        elif name == "arith.mulf" and (gates := [x for x in step.args if x in denominators]):
            name, args = "arith.divf", [args[step.args[0] == gates[0]], denominators[gates[0]]]
        elif top := _top_of_ramp(formula, position):
            name, args[1] = "arith.mulf", steps.add("const", "f32", literal=1 / top)
        placed.append(steps.add(name, step.type, *args, literal=step.literal))
    return steps.finish(placed[-1])


def _input_of_sigmoid(formula: Formula, step: Step) -> int | None:
    if (step.op, step.type) != ("arith.divf", "f32"):
        return None
    numerator, total = (formula[arg] for arg in step.args)
    if not _is_one(numerator) or total.op != "arith.addf":
        return None
    power, other = sorted((formula[arg] for arg in total.args), key=_is_one)
    if power.op != "math.exp" or not _is_one(other):
        return None
    exponent = formula[power.args[0]]
    return exponent.args[0] if exponent.op == "arith.negf" else None


def _top_of_ramp(formula: Formula, position: int) -> float | None:
    """If this step divides a value by its upper bound, and a product would reach 1 exactly too."""
    if ((step := formula[position]).op, step.type) != ("arith.divf", "f32"):
        return None
    bound, divisor = bound_at(formula, step.args[0]), formula[step.args[1]]
    if not bound or divisor.op != "const" or not 1 < divisor.number == bound.high < 1e30:
        return None
    # Anything else, such as a floor, might make much of the last bit.
    is_gate = {user.op for user in formula if position in user.args} == {"arith.mulf"}
    reaches_one = np.float32(bound.high) * np.float32(1 / bound.high) == 1
    return bound.high if is_gate and reaches_one else None


def _is_one(step: Step) -> bool:
    return step.op == "const" and step.number == 1
