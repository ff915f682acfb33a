"""Notes what a strategy does in its transactions: at once in the history, and later as records."""

from collections.abc import Callable
from dataclasses import replace

from tilestep.schedules.backend import Rival
from tilestep.schedules.guide import Ending, Guide
from tilestep.schedules.measurement import Measurement, Timed
from tilestep.schedules.protocols import Candidate, Depth
from tilestep.schedules.schedule import Schedule
from tilestep.search.trial import History, Trial


class Journal(Guide):
    def __init__(self, history: History, clock: Callable[[], float]) -> None:
        super().__init__(history.space)
        self._history, self._clock, self._since = history, clock, clock()
        # Each with its candidate, unless it is no part of the space.
        self._trials: list[tuple[Trial, Candidate | None]] = []
        self._endings: list[Ending] = []

    @property
    def has_trials(self) -> bool:
        return bool(self._trials)

    def start_clock(self) -> None:
        """The next run's cost counts from now."""
        self._since = self._clock()

    def ran(
        self, schedule: Schedule, depth: Depth | None, rival: Rival | None, outcome: Measurement
    ) -> None:
        cost = self._clock() - self._since
        if depth is None:
            candidate = self.space.complete(schedule)
            if isinstance(outcome, Timed) and outcome.misses is None:
                outcome = replace(outcome, misses=candidate.family.misses(candidate.plan))
            trial = Trial("measure", candidate.schedule, outcome, cost)
        else:
            trial = Trial("probe", schedule, outcome, cost, depth, rival)
        self._trials.append((trial, self._history.add(trial)))
        self.start_clock()

    def ended(self, ending: Ending) -> None:
        self._endings.append(ending)

    def take_trials(self) -> list[tuple[Trial, Candidate | None]]:
        """The last of them gets the endings."""
        trials, self._trials = self._trials, []
        if trials:
            last, candidate = trials[-1]
            trials[-1] = replace(last, endings=self.take_endings()), candidate
            if candidate:
                self._history.trials[-1] = trials[-1][0]
        return trials

    def take_endings(self) -> tuple[Ending, ...]:
        endings, self._endings = self._endings, []
        return tuple(endings)
