"""Deals the positions of several axes out to workers, as one run of numbers."""

from collections.abc import Mapping

from tilestep.passes.mlir.kernels.builder import Ix, run_time
from tilestep.schedules.sizes import is_open


def share_of(worker: Ix, workers: Ix, count: Ix) -> tuple[Ix, Ix]:
    """A worker's first number, and the one after its last."""
    if workers == 1:
        return 0, count
    return run_time(worker) * count // workers, run_time(worker + 1) * count // workers


def unravelled(number: Ix, counts: Mapping[str, int]) -> dict[str, Ix]:
    """The last axis runs fastest."""
    position: dict[str, Ix] = {}
    for axis in list(counts)[:0:-1]:
        count = run_time(counts[axis]) if is_open(counts[axis]) else counts[axis]
        position[axis], number = number % count, number // count
    return position | dict.fromkeys(list(counts)[:1], number)
