"""`softmax(score(Q·Kᵀ))·V`, with no more than a small block of the scores in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

from tilestep.passes.mlir.kernels import few_queries, many_queries
from tilestep.passes.mlir.kernels.attention_parts import Formulas, heads_of
from tilestep.passes.mlir.kernels.builder import (
    current_frame,
    is_less,
    negated,
    when,
)
from tilestep.passes.mlir.kernels.fused import under_common_names
from tilestep.passes.mlir.kernels.stepped_attention import FEWEST_ROWS, SteppedAttention
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.attention.family import AttentionPlan
from tilestep.schedules.attention.problem import (
    DEPTH,
    FEATURE,
    GROUP,
    KEY,
    QUERY,
    AttentionProblem,
    Mask,
)
from tilestep.schedules.attention.tiling import Tiling, usual_tiling
from tilestep.schedules.conv.steps import LONGEST_BLOCK
from tilestep.schedules.cpu.target import InstructionSet, Target
from tilestep.schedules.formula import instructions_of
from tilestep.schedules.sizes import is_open, typical

_SOFTMAX = 20  # instructions for each score


@dataclass(frozen=True)
class Attention:
    """If its queries are counted only at run time, it has a kernel for few and one for many."""

    formulas: Formulas
    mask: Mask = "none"
    tiling: Tiling | None = None

    def workload(self, extents: Mapping[str, int]) -> AttentionProblem:
        own = (extents[axis] for axis in (GROUP, QUERY, KEY, DEPTH, FEATURE))
        heads, group, queries, keys, depth, features = prod(heads_of(extents).values()), *own
        is_paired = self.formulas.slope is not None
        return AttentionProblem(heads, group, queries, keys, depth, features, self.mask, is_paired)

    def planned(self, plan: AttentionPlan) -> Self:
        return replace(self, tiling=plan.tiling)

    def gains_by_int16(self, extents: Mapping[str, int]) -> bool:
        is_sized = not is_open(extents[DEPTH], extents[FEATURE]) and extents[DEPTH] <= LONGEST_BLOCK
        return is_sized and min(typical(extents[axis]) for axis in (QUERY, KEY)) >= FEWEST_ROWS

    def in_int16(self, extents: Mapping[str, int], target: Target, bits: int) -> SteppedAttention:
        return SteppedAttention.of(self, self.formulas, extents, target, bits)

    def describe(self, extents: Mapping[str, int]) -> str:
        return str(self.workload(extents))

    def operations(self, extents: Mapping[str, int]) -> float:
        each = extents[DEPTH] + extents[FEATURE] + instructions_of(self.formulas.score) + _SOFTMAX
        return self.workload(extents).scores * each

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        tiling, queries = self._tiling(extents, isa), extents[QUERY]
        few = few_queries.scratch(tiling.few, extents, tiling.fewest, isa, threads)
        many = many_queries.scratch(tiling.many, extents, isa, threads)
        return few + many if is_open(queries) else few if queries < tiling.fewest else many

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None:
        tiling = self._tiling(extents, current_frame().isa)
        sizes, views = under_common_names(extents, [result, *sources])
        are_few = tiling.fewest > 0 and is_less(sizes[QUERY], tiling.fewest)
        for _ in when(are_few):
            few_queries.emit(self.formulas, tiling.few, sizes, views, scratch, threads)
        for _ in when(negated(are_few)):
            many_queries.emit(self.formulas, tiling.many, sizes, views, scratch, threads)

    def _tiling(self, extents: Mapping[str, int], isa: InstructionSet) -> Tiling:
        channels = max(extents[DEPTH], extents[FEATURE])
        return self.tiling or usual_tiling(isa, extents[GROUP], channels)
