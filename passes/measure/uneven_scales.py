"""Scales that make a check's random data as uneven as a trained network's.

They are powers of two, so a kernel that keeps channels apart rounds just as it does without them.
One that adds a faint channel to a loud one loses the faint one.
"""

from math import sqrt

import numpy as np

from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.elements import Array, is_float, size_of
from tilestep.schedules.formula import Formula, Step

_OCTAVES = 14
_OCTAVES_IN_F16 = 4
_SCALE_FREE_OPS = {"input", "const"} | {
    f"arith.{name}"
    for name in ("addf", "subf", "negf", "maximumf", "minimumf", "cmpf", "select", "extf", "truncf")
}


def channel_scales(problem: Problem, rng: np.random.Generator) -> Array:
    """What the weights of each input channel lose and its inputs gain, on the axes g and c."""
    shape = problem.groups, problem.channels
    can_trade = problem.weights is not None and all(
        is_float(operand.type) and _varies(operand.strides, "gc", shape)
        for operand in (problem.image, problem.weights)
    )
    return _drawn(problem, rng, shape) if can_trade else np.ones((1, 1))


def filter_scales(problem: Problem, rng: np.random.Generator) -> Array:
    """Of each filter and of what is added to its sums, on the axes g and k.

    Filters stay even under an epilogue that would drown a faint one, and so hide its faults.
    """
    shape = problem.groups, problem.filters
    can_fade = problem.weights is not None and all(
        is_float(operand.type) and _varies(operand.strides, "gk", shape)
        for operand in (problem.weights, *problem.extras)
    )
    can_fade &= _keeps_scale(problem.epilogue)
    return _drawn(problem, rng, shape) if can_fade else np.ones((1, 1))


def step_scale(problem: Problem, extra: int) -> float:
    """For an extra that multiplies integer sums, so that few of their steps saturate."""
    formula = problem.epilogue
    factors = (formula[step.args[1]] for step in formula if step.op == "vector.fma")
    first = next(factors, None)
    if is_float(problem.compute) or first != Step("input", "f32", literal=str(extra + 1)):
        return 1
    weight = 1 << 8 * size_of((problem.weights or problem.image).type)
    return 1 / (weight * sqrt(problem.taps * problem.channels))


def _varies(strides: dict[str, int], axes: str, shape: tuple[int, int]) -> bool:
    return all(extent == 1 or axis in strides for axis, extent in zip(axes, shape, strict=True))


def _keeps_scale(epilogue: Formula) -> bool:
    """Whether faint inputs give a result as faint, as with a bias, a residual and any ReLU."""
    for step in epilogue:
        numbers = [epilogue[arg].number for arg in step.args if epilogue[arg].op == "const"]
        is_by_a_number = step.op == "arith.mulf" and bool(numbers)
        is_offset = step.op in ("arith.addf", "arith.subf") and any(numbers)
        if is_offset or not (is_by_a_number or step.op in _SCALE_FREE_OPS):
            return False
    return True


def _drawn(problem: Problem, rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    formulas = problem.widen_image, problem.widen_weights, problem.epilogue
    has_f16 = any(step.type == "f16" for formula in formulas for step in formula)
    octaves = rng.integers(0, _OCTAVES_IN_F16 if has_f16 else _OCTAVES, shape, endpoint=True)
    return np.asarray(0.5 ** (octaves - octaves.min()))
