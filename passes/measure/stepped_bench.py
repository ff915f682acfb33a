"""A stepped layer is checked against the plain one, on the weights that its steps stand for."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.measure.kernel import Kernel
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.conv.stepped import Words
from tilestep.schedules.conv.steps import SteppedProblem, real, rounded
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed


class SteppedBench(ConvBench):
    def __init__(self, task: Task[SteppedProblem]) -> None:
        super().__init__(Task(task.problem.plain, task.target, task.threads, task.cold))
        self._stepped, self.rounding_bound = task.problem, task.problem.rounding_bound
        if not self._stepped.rounds_weights:  # then nothing balances its channels
            self._channel_scales = np.ones((1, 1))

    def check(self, kernel: Kernel) -> float | Failed:
        if self._stepped.rounds_weights:
            return super().check(kernel)
        return super().check(replace(kernel, prepack=lambda _: kernel.prepack(self._records)))

    @cached_property
    def _records(self) -> Array:
        steps = self._stepped.steps
        records = rounded(super()._logical_weights(), steps, *Words(steps, None).weight_limits)
        if steps.has_offsets:
            records["offset"] = records["scale"] * self._rng.integers(-3, 4, records.shape)
        return records

    def _logical_weights(self) -> Array:
        if self._stepped.rounds_weights:
            return super()._logical_weights()
        return real(self._records, self._stepped.channels)
