"""Elementwise arithmetic as plain data: the epilogue of a convolution, or a widening cast."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, isnan
from typing import NamedTuple

from tilestep.schedules.elements import is_float, size_of


@dataclass(frozen=True)
class Step:
    """An MLIR scalar op on earlier steps, or one of the leaves `input` and `const`.

    `literal` holds an input's position, a constant's value or a comparison's predicate.
    """

    op: str
    type: str
    args: tuple[int, ...] = ()
    literal: str = ""

    @property
    def number(self) -> float | int:
        return float(self.literal) if is_float(self.type) else int(self.literal)


# The last step is the result.
Formula = tuple[Step, ...]
# The predicates of `arith.cmpf`, ordered and not.
_GREATER, _LESS = (2, 3, 9, 10), (4, 5, 11, 12)
# Our own op, for floats under 2²²: to the nearest whole number, with ties to the odd one.
ROUND_ODD = "tilestep.roundodd"
ROUNDINGS = "math.roundeven", ROUND_ODD


def identity(element: str) -> Formula:
    return (Step("input", element, literal="0"),)


def constant(element: str, value: float | int | str) -> Formula:
    return (Step("const", element, literal=str(value)),)


def inputs_of(formula: Formula) -> list[int]:
    return [int(step.literal) for step in formula if step.op == "input"]


class FormulaBuilder:
    """Collects steps, each distinct one once, and refers to them by position."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._positions: dict[Step, int] = {}

    def add(self, op: str, element: str, *args: int, literal: object = "") -> int:
        step = Step(op, element, args, str(literal))
        if step not in self._positions:
            self._positions[step] = len(self.steps)
            self.steps.append(step)
        return self._positions[step]

    def input(self, element: str, position: int) -> int:
        return self.add("input", element, literal=position)

    def cast(self, value: int, element: str) -> int:
        """Convert between two float types or two signed integer types."""
        source = self.steps[value].type
        if source == element:
            return value
        direction = "ext" if size_of(element) > size_of(source) else "trunc"
        suffix = "f" if is_float(element) else "si" if direction == "ext" else "i"
        return self.add(f"arith.{direction}{suffix}", element, value)

    def inline(self, formula: Formula, inputs: Sequence[int]) -> int:
        """Append `formula` with its inputs bound to the given steps."""
        placed: list[int] = []
        for step in formula:
            if step.op == "input":
                placed.append(inputs[int(step.literal)])
            else:
                args = (placed[arg] for arg in step.args)
                placed.append(self.add(step.op, step.type, *args, literal=step.literal))
        return placed[-1]

    def finish(self, result: int) -> Formula:
        """The steps that `result` needs, and no others."""
        needed = {result}
        for position in range(result, -1, -1):
            if position in needed:
                needed.update(self.steps[position].args)
        order = {old: new for new, old in enumerate(sorted(needed))}
        return tuple(
            replace(self.steps[old], args=tuple(order[arg] for arg in self.steps[old].args))
            for old in order
        )


def part_of(formula: Formula, position: int) -> Formula:
    """The formula of one of its steps."""
    steps = FormulaBuilder()
    steps.steps = list(formula)
    return steps.finish(position)


class Bound(NamedTuple):
    of: int  # the step whose value it keeps between the two ends
    low: float
    high: float


def bound_at(formula: Formula, position: int) -> Bound | None:
    """If this step is the larger or smaller of a float and a number, whatever it makes of NaN."""
    step = formula[position]
    if step.op in ("arith.maximumf", "arith.maxnumf", "arith.minimumf", "arith.minnumf"):
        pair, is_floor = step.args, step.op.startswith("arith.max")
    elif step.op == "arith.select" and (test := formula[step.args[0]]).op == "arith.cmpf":
        pair = step.args[1:]
        if {*test.args} != {*pair} or int(test.literal) not in (*_GREATER, *_LESS):
            return None
        is_floor = (int(test.literal) in _GREATER) == (test.args == pair)
    else:
        return None
    value, end = sorted(pair, key=lambda arg: formula[arg].op == "const")
    if formula[end].op != "const" or isnan(number := formula[end].number):
        return None
    return Bound(value, number, inf) if is_floor else Bound(value, -inf, number)


def bind_first_input(formula: Formula, value: str) -> Formula:
    """`formula` with input 0 fixed to a constant."""
    return tuple(
        Step("const", step.type, literal=value)
        if step.op == "input" and step.literal == "0"
        else step
        for step in formula
    )


def instructions_of(formula: Formula) -> int:
    """About how many it takes for each element, with its loads."""
    return sum(_INSTRUCTIONS.get(step.op, 1) for step in formula)


_INSTRUCTIONS = {"const": 0, "arith.divf": 8, "math.sqrt": 8, "math.rsqrt": 16}
_INSTRUCTIONS |= dict.fromkeys(("math.exp", "math.log", "math.tanh", "math.erf"), 16)
_INSTRUCTIONS |= dict.fromkeys(("math.sin", "math.cos"), 16)
