"""A sum, a maximum or a minimum of any term along any axes, in vectors and on all threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from tilestep.passes.mlir.kernels.rows import reduce_rows
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.formula import Formula, Step, identity, instructions_of
from tilestep.schedules.sizes import typical


@dataclass(frozen=True)
class Totals:
    kind: str  # one of the reductions of `row_formula.py`
    term: Formula
    reduced: tuple[str, ...]

    def describe(self, extents: Mapping[str, int]) -> str:
        length = prod(extents[axis] for axis in self.reduced)
        rows = prod(extents.values()) // length
        return f"{self.kind.removeprefix('reduce.')} {rows} rows of {length}"

    def operations(self, extents: Mapping[str, int]) -> float:
        return prod(extents.values()) * (1 + instructions_of(self.term))

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        axis = self._axis_of_parts(extents, views[1:])
        return extents[axis] if axis else 0

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None:
        term, reduced = self.term, self.reduced
        if axis := self._axis_of_parts(extents, sources):
            parts, others = scratch.laid_out({axis: 1}), [a for a in reduced if a != axis]
            reduce_rows(self._formula(term), extents, others, parts, sources, threads)
            term, reduced, extents, sources = (
                identity(result.type),
                (axis,),
                {axis: extents[axis]},
                [parts],
            )
        reduce_rows(self._formula(term), extents, reduced, result, sources, threads)

    def _formula(self, term: Formula) -> Formula:
        return *term, Step(self.kind, term[-1].type, (len(term) - 1,))

    def _axis_of_parts(self, extents: Mapping[str, int], sources: Sequence[View]) -> str:
        """One total is first found in parts, which threads share and whose latencies overlap."""
        if not 1 < len(self.reduced) == len(extents):
            return ""
        return max(extents, key=lambda axis: max(typical(x.stride(axis)) for x in sources))
