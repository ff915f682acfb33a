"""The text under which a problem's records are stored.

These encoders are frozen: other text would orphan every record. A new field of `Problem` is added
here by hand, and only where it differs from the value that older problems had.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from tilestep.schedules.formula import ROUND_ODD, Formula

_SIZES = "batch", "groups", "channels", "filters"
_WINDOW = "size", "out", "kernel", "stride", "dilation", "pad", "spread"
# For the test of a clip that keeps NaN, the opposite test of one that does not.
_OPPOSITE_TESTS = {"10": "11", "12": "9"}


def problem_key(fields: Mapping[str, Any]) -> str:
    members = {
        **{name: fields[name] for name in _SIZES},
        "windows": _windows(fields),
        **{name: _operand(fields[name]) for name in ("image", "weights", "output")},
        **{x: fields[x] for x in ("constant_weights", "combine", "pad_value", "accumulate")},
        **{name: _formula(fields[name]) for name in ("widen_image", "widen_weights", "epilogue")},
        "extras": list(map(_operand, fields["extras"])),
    }
    return msgspec.json.encode(members).decode()


def sizes_key(fields: Mapping[str, Any], kind: object) -> str:
    sizes = *(fields[name] for name in _SIZES), _windows(fields)
    return msgspec.json.encode((sizes, kind)).decode()


def _windows(fields: Mapping[str, Any]) -> list[dict[str, int]]:
    return [{name: getattr(window, name) for name in _WINDOW} for window in fields["windows"]]


def _operand(operand: Any) -> dict[str, object] | None:
    return {"type": operand.type, "layout": operand.layout} if operand else None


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
