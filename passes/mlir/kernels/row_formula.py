"""Formulas that also reduce a row, as softmax and the norms do, and their division into passes.

    softmax = exp(x - reduce.max(x)) / reduce.sum(exp(x - reduce.max(x)))

A reduction's value is the same for the whole row, so each level of them takes one pass over it.
"""

from collections.abc import Collection
from dataclasses import dataclass

from tilestep.passes.graph.reductions import NEUTRALS, ROUGH_MAX, SUM, part_of, softmax_logits
from tilestep.passes.mlir.kernels.functions import DECAY
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of

_COSTLY = DECAY, "math.exp", "math.tanh", "math.erf", "arith.divf"


def cheapened(formula: Formula) -> Formula:
    """With the shortcuts that the ranges of its values allow."""
    steps, placed = FormulaBuilder(), list[int]()
    for position, step in enumerate(formula):
        args = [placed[arg] for arg in step.args]
        if (logits := softmax_logits(formula, position)) is not None:
            top = steps.add(ROUGH_MAX, "f32", placed[logits])
            power = steps.add(DECAY, "f32", steps.add("arith.subf", "f32", placed[logits], top))
            placed.append(_times_inverse(steps, power, steps.add(SUM, "f32", power)))
        elif step.op == "arith.divf" and _is_root_of_row(formula, step.args[1]):
            placed.append(_times_inverse(steps, *args))
        else:
            placed.append(steps.add(step.op, step.type, *args, literal=step.literal))
    return steps.finish(placed[-1])


def _is_root_of_row(formula: Formula, position: int) -> bool:
    """The inverse of a square root neither overflows nor loses digits."""
    is_root = (formula[position].op, formula[position].type) == ("math.sqrt", "f32")
    return is_root and any(step.op in NEUTRALS for step in part_of(formula, position, {}))


def _times_inverse(steps: FormulaBuilder, value: int, divisor: int) -> int:
    inverse = steps.add("arith.divf", "f32", steps.add("const", "f32", literal=1.0), divisor)
    return steps.add("arith.mulf", "f32", value, inverse)


@dataclass(frozen=True)
class Pass:
    """In its formulas, input `-1 - i` is step i of the row, and input `STORED` is the result's."""

    reductions: dict[int, tuple[str, Formula]]  # by step: the kind, and the term of an element
    stores: Formula | None  # what it leaves in the result
    derived: dict[int, Formula]  # the row's steps that follow from its reductions

    @property
    def inputs(self) -> set[int]:
        terms = [term for _, term in self.reductions.values()]
        return {i for each in (*terms, self.stores or ()) for i in inputs_of(each)}


STORED = 1 << 20


def passes_of(formula: Formula, uniform: Collection[int]) -> list[Pass]:
    """`uniform` are the inputs that are one number. A costly step may wait in the result."""
    levels: list[int] = []
    fixed, of_row = set[int](), dict[int, int]()
    for position, step in enumerate(formula):
        levels.append(max((levels[arg] for arg in step.args), default=0) + (step.op in NEUTRALS))
        if step.op == "input":
            fixed.update([position] * (int(step.literal) in uniform))
        elif step.op not in NEUTRALS and fixed.issuperset(step.args):
            fixed.add(position)
        elif step.op in NEUTRALS or all(arg in fixed or arg in of_row for arg in step.args):
            of_row[position] = -1 - position

    terms = [step.args[0] for step in formula if step.op in NEUTRALS]
    costly = [
        term
        for term in terms
        if formula[term].op in _COSTLY and term not in of_row and formula[term].type == "f32"
        if STORED in inputs_of(part_of(formula, len(formula) - 1, of_row | {term: STORED}))
    ]
    kept = costly[-1] if costly and formula[-1].type == "f32" else None

    passes, given = [], dict(of_row)
    for level in range(1, levels[-1] + 1):
        own = {i: formula[i] for i in of_row if levels[i] == level}
        reductions = {
            i: (step.op, part_of(formula, step.args[0], given))
            for i, step in own.items()
            if step.op in NEUTRALS
        }
        derived = {
            i: part_of(formula, i, {j: n for j, n in of_row.items() if j != i})
            for i in own
            if i not in reductions
        }
        stores = None
        if kept is not None and levels[kept] == level - 1:
            stores = part_of(formula, kept, given)
            given[kept] = STORED
        passes.append(Pass(reductions, stores, derived))
    return [*passes, Pass({}, part_of(formula, len(formula) - 1, given), {})]
