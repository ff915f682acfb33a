"""The steps of a formula that reduce a row, and the softmax that is made of them."""

from collections.abc import Mapping
from dataclasses import replace

from tilestep.schedules.formula import Formula, FormulaBuilder

SUM, MAX, MIN = "reduce.sum", "reduce.max", "reduce.min"
# It may miss a NaN, which reaches the results in another way.
ROUGH_MAX = "reduce.rough_max"
NEUTRALS = {SUM: 0.0, MAX: -float("inf"), ROUGH_MAX: -float("inf"), MIN: float("inf")}


def added_step(formula: Formula) -> int | None:
    """What its last step combines with input 0, the total so far, if it does."""
    args, is_read = formula[-1].args, (formula[0].op, formula[0].literal) == ("input", "0")
    return max(args) if is_read and args.count(0) == 1 else None


def logits_of(formula: Formula, position: int) -> int | None:
    """The step x, if the step at this position is `exp(x - reduce.max(x))`."""
    if formula[position].op != "math.exp":
        return None
    shifted = formula[formula[position].args[0]]
    if shifted.op != "arith.subf":
        return None
    logits, top = shifted.args[0], formula[shifted.args[1]]
    return logits if (top.op, top.args) == (MAX, (logits,)) else None


def softmax_logits(formula: Formula, position: int) -> int | None:
    """The step x, if the step at this position is the softmax of x."""
    if formula[position].op != "arith.divf":
        return None
    power, total = formula[position].args
    is_normalised = (formula[total].op, formula[total].args) == (SUM, (power,))
    return logits_of(formula, power) if is_normalised else None


def part_of(formula: Formula, result: int, given: Mapping[int, int]) -> Formula:
    """What computes one step, if the `given` steps are the inputs of those numbers."""
    steps, placed = FormulaBuilder(), list[int]()
    for position, step in enumerate(formula[: result + 1]):
        if position in given:
            step = replace(step, op="input", args=(), literal=str(given[position]))
        args = (placed[arg] for arg in step.args)
        placed.append(steps.add(step.op, step.type, *args, literal=step.literal))
    return steps.finish(placed[-1])
