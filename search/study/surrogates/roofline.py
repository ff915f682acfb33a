"""The classical model: llvm-mca's throughput against the bytes that each cache level moves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilestep.schedules.backend import Backend, Inspects
from tilestep.schedules.cpu.cost import bytes_moved
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError
from tilestep.schedules.protocols import Candidate


@dataclass(frozen=True)
class Roofline:
    backend: Backend

    @property
    def _inspector(self) -> Inspects:
        if not isinstance(self.backend, Inspects):
            raise InputError(f"the backend {self.backend.name} cannot show its machine code")
        return self.backend

    def throughput_seconds(self, candidate: Candidate) -> float:
        """If every load hit, and every register tile ran at the pace of its inner loop."""
        plan, task = candidate.plan, candidate.plan.nest.task
        lanes = plan.lanes / task.target.lanes(plan.problem.compute)
        pace = self._inspector.inner_loop(task, candidate.schedule).share_of_peak * lanes
        products = plan.issued_flops / (self.backend.peak(task) * pace * plan.workers)
        return float(products + candidate.cost.transforms)

    def intensity_seconds(self, candidate: Candidate) -> float:
        """If only the slowest way between two cache levels set the pace."""
        bandwidths = self._inspector.bandwidths(candidate.plan.nest.task)
        return float(np.divide(bytes_moved(candidate.plan), bandwidths).max())

    def scores(self, candidates: Sequence[Candidate]) -> Array:
        throughput = np.array([*map(self.throughput_seconds, candidates)])
        intensity = np.array([*map(self.intensity_seconds, candidates)])
        # The roof is flat for most schedules. Of those, the one that moves least is the safest.
        return np.asarray(np.log(np.maximum(throughput, intensity) + 0.01 * intensity))
