"""Winograd's minimal filtering on bytes, exactly: transformed in 16 bits, and summed in 32.

The matrices are scaled to whole numbers, so each output comes out as a multiple of itself. Sums may
wrap on the way. The multiple's odd part has an inverse modulo 2³², and the rest is a shift.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from math import gcd, lcm, prod

from tilestep.schedules.conv.blocks import Block
from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.family import WordFamily
from tilestep.schedules.conv.multiply import DOT
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import WEIGHT_AXES, Operand, Problem, Task
from tilestep.schedules.conv.transformed import Matrix
from tilestep.schedules.conv.winograd import (
    Filtering,
    Winograd,
    WinogradNest,
    undominated,
    usable_nests,
)
from tilestep.schedules.cpu.dots import Instruction, dot_instruction
from tilestep.schedules.formula import identity
from tilestep.schedules.schedule import Syntax

_MOST_POINTS = 6  # further ones are fractions
_LONGEST_ROW = 15  # its square times a weight still fits 16 bits
_MOST_VARIANTS, _LEAST_CHANNELS = 4, 16


@dataclass(frozen=True)
class DotWinograd(Winograd):
    """As `Winograd`, on pairs of channels in 16-bit integers."""

    family = "dot_winograd"

    def __str__(self) -> str:
        return f"dot_winograd({self.height},{self.width})"


class WholeFiltering(Filtering):
    """Its outputs are `multiple` times the true ones."""

    @cached_property
    def _plain(self) -> Filtering:
        return Filtering(self.window, self.outputs)

    @cached_property
    def multiple(self) -> int:
        return lcm(*(x.denominator for row in self._plain.filter_matrix for x in row))

    @cached_property
    def _deferred(self) -> list[int]:
        """For each point, a factor that would make its weights too large, and so comes later."""
        rows = ([int(x * self.multiple) for x in row] for row in self._plain.filter_matrix)
        return [gcd(*row) if sum(map(abs, row)) > _LONGEST_ROW else 1 for row in rows]

    @cached_property
    def filter_matrix(self) -> Matrix:
        pairs = zip(self._plain.filter_matrix, self._deferred, strict=True)
        return tuple(tuple(x * Fraction(self.multiple, n) for x in row) for row, n in pairs)

    @cached_property
    def output_matrix(self) -> Matrix:
        return tuple(
            tuple(x * n for x, n in zip(row, self._deferred, strict=True))
            for row in self._plain.output_matrix
        )


class DotWinogradNest(WinogradNest):
    """Its problem has one word for each two channels."""

    multiply = DOT

    @cached_property
    def instruction(self) -> Instruction | None:
        return dot_instruction(self.task.target, 2)

    @cached_property
    def problem(self) -> Problem:
        source = self.task.problem
        sized = replace(source, channels=source.channels // 2, widen_image=identity("i32"))
        return replace(sized, weights=Operand.dense("i32", sized.weight_extents, WEIGHT_AXES))

    @cached_property
    def filterings(self) -> tuple[Filtering, Filtering]:
        rows, columns = (WholeFiltering(f.window, f.outputs) for f in super().filterings)
        return rows, columns

    @property
    def multiple(self) -> int:
        return prod(WholeFiltering(f.window, f.outputs).multiple for f in self.filterings)

    @property
    def longest_sum(self) -> int:
        return self.depth

    def type_objection(self) -> str | None:
        problem = self.task.problem
        types = problem.image.type, problem.weights and problem.weights.type, problem.compute
        if types != ("i8", "i8", "i32") or not problem.constant_weights or problem.accumulate:
            return "it needs a tensor of bytes, constant weights of 8 bits, and sums of 32"
        if len(problem.widen_image) != 2 or problem.pad_value != "0":
            return "it needs padding with bytes of 0, and no zero point"
        if problem.channels % 2 or problem.image.stride("c") != 1 or problem.image.block:
            return "it needs an even count of channels, which lie last"
        return None if self.instruction else "this CPU has no dot product of 16-bit integers"

    def objection(self) -> str | None:
        if reason := super().objection():
            return reason
        if any(f.window.stride > 1 or f.points > _MOST_POINTS for f in self.filterings):
            return f"it needs a stride of 1, and at most {_MOST_POINTS} inputs a side in a tile"
        growths = (
            prod(max(sum(map(abs, row)) for row in matrix) for matrix in matrices)
            for matrices in zip(
                *((f.input_matrix, f.filter_matrix) for f in self.filterings), strict=True
            )
        )
        if next(growths) * 255 >= 1 << 15 or next(growths) * 128 >= 1 << 15:
            return "its transformed values might not fit 16 bits"
        largest = 255 * 128 * self.task.problem.channels * self.problem.taps
        is_too_deep = largest * (self.multiple & -self.multiple) >= 1 << 31
        return "with so many channels its results might not fit 32 bits" if is_too_deep else None

    def plan_objection(self, plan: Plan) -> str | None:
        return "pack(image): it reads the bytes where they lie" if "image" in plan.packs else None

    def follows_blocks(self, plan: Plan, block: Block) -> bool:
        return plan.has_vectors_of(block)


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    """A step takes half the channels of a dot product of bytes, where the CPU has one."""
    if task.problem.image.type != "i8":
        return []
    nests = usable_nests(task, DotWinograd)
    rival = task.problem.flops // (4 if dot_instruction(task.target, 4) else 2)
    paying = [n for n in nests if n.flops < rival and task.problem.channels >= _LEAST_CHANNELS]
    return [
        nest.algorithm
        for nest in undominated(paying, len(paying))[:_MOST_VARIANTS] or nests[:is_forced]
    ]


_WORDS = {"dot_winograd": Syntax(DotWinograd, "[0-9]{1,9},[0-9]{1,9}", "dot_winograd(4,4)")}
FAMILY = WordFamily("dot_winograd", DotWinogradNest, _WORDS, _variants)
