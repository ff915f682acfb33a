"""The text under which a problem's records are stored.

These encoders are frozen: other text would orphan every record. A new field of `Problem` is added
here by hand, and only where it differs from the value that older problems had.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from tilestep.schedules.formula import ROUND_ODD, Formula

if TYPE_CHECKING:
    from tilestep.schedules.conv.problem import Operand, Problem, Window

# For the test of a clip that keeps NaN, the opposite test of one that does not.
_OPPOSITE_TESTS = {"10": "11", "12": "9"}


def problem_key(problem: Problem) -> str:
    fields = {
        "batch": problem.batch,
        "groups": problem.groups,
        "channels": problem.channels,
        "filters": problem.filters,
        "windows": list(map(_window, problem.windows)),
        "image": _operand(problem.image),
        "weights": problem.weights and _operand(problem.weights),
        "output": _operand(problem.output),
        "constant_weights": problem.constant_weights,
        "combine": problem.combine,
        "pad_value": problem.pad_value,
        "accumulate": problem.accumulate,
        "widen_image": _formula(problem.widen_image),
        "widen_weights": _formula(problem.widen_weights),
        "epilogue": _formula(problem.epilogue),
        "extras": list(map(_operand, problem.extras)),
    }
    return msgspec.json.encode(fields).decode()


def sizes_key(problem: Problem) -> str:
    windows = list(map(_window, problem.windows))
    sizes = problem.batch, problem.groups, problem.channels, problem.filters, windows
    kind = problem.compute, problem.combine, problem.weights is None, problem.constant_weights
    return msgspec.json.encode((sizes, kind)).decode()


def _window(window: Window) -> dict[str, int]:
    names = "size", "out", "kernel", "stride", "dilation", "pad", "spread"
    return {name: getattr(window, name) for name in names}


def _operand(operand: Operand) -> dict[str, object]:
    return {"type": operand.type, "layout": operand.layout}


def _formula(formula: Formula) -> list[dict[str, object]]:
    steps = _alike_in_work(formula)
    return [{"op": s.op, "type": s.type, "args": s.args, "literal": s.literal} for s in steps]


def _alike_in_work(formula: Formula) -> Formula:
    """Layers share records whichever way they round a tie, and whatever a clip makes of NaN."""
    steps = list(formula)
    for position, step in enumerate(formula):
        if step.op == ROUND_ODD:
            steps[position] = replace(step, op="math.roundeven")
        elif step.op == "arith.select" and (test := formula[step.args[0]]).op == "arith.cmpf":
            flag, kept, bound = step.args
            is_own = sum(flag in other.args for other in formula) == 1
            if is_own and test.args == (kept, bound) and test.literal in _OPPOSITE_TESTS:
                steps[flag] = replace(test, literal=_OPPOSITE_TESTS[test.literal])
                steps[position] = replace(step, args=(flag, bound, kept))
    return tuple(steps)
