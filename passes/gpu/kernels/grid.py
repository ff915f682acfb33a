"""Where a thread of a scheduled kernel stands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilestep.passes.gpu.kernels.calls import KernelCalls, unravel
from tilestep.passes.mlir.kernels.builder import Condition, Ix, is_less, least
from tilestep.schedules.gpu.plan import GpuPlan


@dataclass(frozen=True)
class Seat:
    block_k: Ix
    block_p: Ix
    share: Ix  # of a split reduction
    batch: Ix
    thread: Ix
    thread_k: Ix
    thread_p: Ix


@contextmanager
def seated(calls: KernelCalls, plan: GpuPlan) -> Iterator[Seat]:
    with calls.kernel(plan.threads, plan.workgroups) as (workgroup, thread):
        order = -1 if plan.nest.is_planar else 1
        k, p = unravel(thread, [plan.threads_k, plan.threads_p][::order])[::order]
        block_k, block_p, share, batch = unravel(workgroup, plan.grid)
        yield Seat(block_k, block_p, share, batch, thread, k, p)


@dataclass(frozen=True)
class GridAxis:
    """An axis that the grid may overshoot. Threads past it repeat the last, and store nothing."""

    extent: int
    covered: int

    def clamp(self, at: Ix) -> Ix:
        return least(at, self.extent - 1) if self.covered > self.extent else at

    def holds(self, at: Ix) -> Condition:
        return self.covered <= self.extent or is_less(at, self.extent)
