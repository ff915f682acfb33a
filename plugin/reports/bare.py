"""A layer without its init and epilogue, in a form that a peer can run too."""

from dataclasses import replace
from math import sqrt

import numpy as np

from tilestep.schedules.conv.problem import WEIGHT_AXES, Operand, Problem
from tilestep.schedules.formula import Formula, FormulaBuilder, identity

MIDDLE_STEP = 128


def at_its_precision(problem: Problem) -> Problem | None:
    """None for a type that is not compared."""
    is_narrow = problem.constant_weights and problem.weights and problem.weights.type == "i8"
    if is_narrow and problem.image.type == "i8":
        epilogue = _requantising(scale_of_sums(problem))
        return _narrow(problem, "i8", _widening("i8", "arith.extui", "i32"), epilogue)
    if problem.is_of_bf16:
        return _narrow(problem, "bf16", _widening("bf16", "arith.extf", "f32"), identity("f32"))
    return bare(problem) if problem.image.type == problem.compute == "f32" else None


def scale_of_sums(problem: Problem) -> float:
    """It spreads the sums of random bytes over the steps of a byte."""
    return float(np.float32(1 / (256 * sqrt(problem.taps * problem.channels))))


def is_channels_last(problem: Problem) -> bool:
    return problem.output.stride("w") != 1


def bare(problem: Problem) -> Problem:
    """Without init or epilogue, and with both activations in one of the two usual layouts."""
    order = "ndhwg{}" if is_channels_last(problem) else "ng{}dhw"
    sizes = problem.batch, problem.groups, problem.channels, problem.filters, problem.windows
    weights_order = "gkqrsc" if order[-1] == "}" and not problem.constant_weights else "gkcqrs"
    return Problem(
        *sizes,
        Operand.dense("f32", problem.image_extents, order.format("c")),
        Operand.dense("f32", problem.weight_extents, weights_order),
        Operand.dense("f32", problem.output_extents, order.format("k")),
        problem.constant_weights,
    )


def _narrow(problem: Problem, element: str, widen: Formula, epilogue: Formula) -> Problem:
    return replace(
        bare(problem),
        image=Operand.dense(element, problem.image_extents, "ndhwgc"),
        weights=Operand.dense(element, problem.weight_extents, WEIGHT_AXES),
        output=Operand.dense(epilogue[-1].type, problem.output_extents, "ndhwgk"),
        widen_image=widen,
        widen_weights=problem.widen_weights,
        epilogue=epilogue,
    )


def _widening(element: str, op: str, compute: str) -> Formula:
    steps = FormulaBuilder()
    return steps.finish(steps.add(op, compute, steps.input(element, 0)))


def _requantising(scale: float) -> Formula:
    steps = FormulaBuilder()
    value = steps.add("arith.sitofp", "f32", steps.input("i32", 0))
    operands = {"mulf": scale, "addf": MIDDLE_STEP, "maximumf": 0, "minimumf": 255}
    for name, number in operands.items():
        constant = steps.add("const", "f32", literal=float(number))
        value = steps.add(f"arith.{name}", "f32", value, constant)
    whole = steps.add("arith.fptosi", "i32", steps.add("math.roundeven", "f32", value))
    return steps.finish(steps.cast(whole, "i8"))
