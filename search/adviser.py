"""The optimiser's model, for transactions that are made by hand."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, hypot

import numpy as np

from tilestep.schedules.backend import Rival
from tilestep.schedules.elements import Array
from tilestep.schedules.guide import Guide, NextDecision
from tilestep.schedules.measurement import Measurement
from tilestep.schedules.protocols import Candidate, Depth
from tilestep.schedules.schedule import Schedule
from tilestep.search.models.forecast import Forecaster
from tilestep.search.prior.prior import Prior
from tilestep.search.trial import History, Trial

# How far this machine's pace may be from the prior's, until one whole run has shown it.
_UNKNOWN_PACE = 0.4


class Adviser(Guide):
    """It starts from the records, and learns from each run. It stores nothing."""

    def __init__(self, history: History, prior: Prior) -> None:
        super().__init__(history.space)
        self._history, self._prior = history, prior

    def next_decisions(self, schedule: Schedule, passed: frozenset[str]) -> list[NextDecision]:
        """The most promising first."""
        model = Forecaster(self._history, self._prior) if self._history.best else None
        rated = []
        for option in super().next_decisions(schedule, passed):
            prefix, decided = schedule.then(*option.decisions), passed | {option.stage}
            mean, deviation = self._predict(model, self._reachable(model, prefix, decided))
            best = int(mean.argmin())
            seconds, uncertainty = exp(mean[best]), float(deviation[best])
            rated.append(replace(option, seconds=seconds, uncertainty=uncertainty))
        return sorted(rated, key=lambda option: option.seconds or 0)

    def ran(
        self, schedule: Schedule, depth: Depth | None, rival: Rival | None, outcome: Measurement
    ) -> None:
        if depth is None:
            self._history.add(Trial("measure", schedule, outcome))
        elif rival is not None:
            self._history.add(Trial("probe", schedule, outcome, depth=depth, rival=rival))

    def _reachable(
        self, model: Forecaster | None, prefix: Schedule, passed: frozenset[str]
    ) -> list[Candidate]:
        """The end of a greedy descent from the prefix, and the fastest runs that begin with it."""
        space = self.space
        start = space.complete(prefix)
        decided = [i for i, s in enumerate(space.stages) if s.name in passed or s.part_of(prefix)]
        ran = [
            candidate
            for candidate in self._history.ranked_by_any_depth()
            if all(candidate.parts[stage] == start.parts[stage] for stage in decided)
        ]
        while (following := space.next_options(prefix, passed))[1]:
            stage, options = following
            mean, _ = self._predict(model, [space.complete(prefix.then(*o)) for o in options])
            prefix = prefix.then(*options[int(mean.argmin())])
            passed |= {space.stages[stage].name}
        return [space.complete(prefix), *ran[:3]]

    def _predict(
        self, model: Forecaster | None, candidates: Sequence[Candidate]
    ) -> tuple[Array, Array]:
        """The logarithm of each one's seconds, and its standard deviation."""
        if model is None or self._history.best is None:
            deviation = hypot(_UNKNOWN_PACE, self._prior.kernel.spread)
            return self._prior.scores(candidates), np.full(len(candidates), deviation)
        forecast = model.predict(candidates)
        return np.log(self._history.best_seconds) + forecast.mean, forecast.deviation
