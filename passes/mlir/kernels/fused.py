"""What a CPU asks of a kernel that stands for several ops."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self, runtime_checkable

from tilestep.passes.graph.nodes import Fusion
from tilestep.passes.mlir.kernels.builder import as_size, run_time
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.protocols import FamilyPlan
from tilestep.schedules.sizes import is_open, typical
from tilestep.schedules.workload import Workload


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


@runtime_checkable
class TunedFusion(CpuFusion, Protocol):
    """It runs by a rule, unless it is given a plan."""

    def workload(self, extents: Mapping[str, int]) -> Workload: ...

    def planned(self, plan: FamilyPlan) -> Self: ...


def under_common_names(
    extents: Mapping[str, int], views: Sequence[View]
) -> tuple[dict[str, int], list[View]]:
    """Each layer's cache has unknowns of its own. With those renamed, the layers share code."""

    def renamed(numbers: Mapping[str, int], prefix: str) -> dict[str, int]:
        return {
            axis: as_size(run_time(n), f"{prefix}_{place}", typical(n)) if is_open(n) else n
            for place, (axis, n) in enumerate(numbers.items())
        }

    moved = [view.laid_out(renamed(view.strides, f"stride_{i}")) for i, view in enumerate(views)]
    return renamed(extents, "extent"), moved
