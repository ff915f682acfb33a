"""Notes what a strategy does in its transactions, as trials for the store."""

from dataclasses import replace
from time import perf_counter

from tilestep.schedules.backend import Rival
from tilestep.schedules.guide import Ending, Guide
from tilestep.schedules.measurement import Measurement, Timed
from tilestep.schedules.protocols import Depth
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.trial import Trial


class Journal(Guide):
    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._since = perf_counter()
        self._trials: list[Trial] = []
        self._endings: list[Ending] = []

    def start_clock(self) -> None:
        """The next run's cost counts from now."""
        self._since = perf_counter()

    def ran(
        self, schedule: Schedule, depth: Depth | None, rival: Rival | None, outcome: Measurement
    ) -> None:
        cost = perf_counter() - self._since
        if depth is None:
            candidate = self.space.complete(schedule)
            if isinstance(outcome, Timed) and outcome.misses is None:
                outcome = replace(outcome, misses=candidate.family.misses(candidate.plan))
            self._trials.append(Trial("measure", candidate.schedule, outcome, cost))
        else:
            self._trials.append(Trial("probe", schedule, outcome, cost, depth, rival))
        self.start_clock()

    def ended(self, ending: Ending) -> None:
        self._endings.append(ending)

    def take_trials(self) -> list[Trial]:
        trials, self._trials = self._trials, []
        return trials

    def take_endings(self) -> tuple[Ending, ...]:
        endings, self._endings = self._endings, []
        return tuple(endings)
