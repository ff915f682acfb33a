"""What the graph asks of a kernel that stands for several ops and needs no schedule."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.cpu.target import InstructionSet


class FusedKernel(Hashable, Protocol):
    """It holds no sizes, so a library and a rehearsal at typical sizes use the same."""

    def describe(self, extents: Mapping[str, int]) -> str:
        """For a profile."""

    def operations(self, extents: Mapping[str, int]) -> float:
        """About how many instructions it takes, were each for one element."""

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        """How many f32 elements it needs. Only the layouts of the result and the sources count."""

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None: ...
