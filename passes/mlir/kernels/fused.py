"""What a CPU asks of a kernel that stands for several ops and needs no schedule."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tilestep.passes.graph.nodes import Fusion
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.cpu.target import InstructionSet


class CpuFusion(Fusion, Protocol):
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
