"""Spends one budget across many tasks, where the expected gain in total time is largest."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean
from typing import Protocol, runtime_checkable

from tilestep.schedules.backend import Backend
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.measurement import Failed
from tilestep.search.tuner import Tuner

SECONDS_A_TASK = 10.0
# Without a stated budget, a task ends after this many measurements in a row gain less than 1%.
_PATIENCE = 30
_RACE_SHARE = 0.1
_LONGEST_RACE = 1.0


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None  # of the whole run
    trials: int | None = None  # for each task, recorded ones included

    def less(self, seconds: float) -> "Budget":
        """What is left after that long. One trial always runs, so it never reaches nothing."""
        left = None if self.seconds is None else max(self.seconds - seconds, 1e-3)
        return Budget(left, self.trials)


# Told the task just stepped, and the share of the budget that is spent.
Observer = Callable[[Tuner, float], None]


class Purse:
    """What is left of a budget, and which task should get the next of it."""

    def __init__(self, budget: Budget, counts: Mapping[Tuner, float]) -> None:
        self.counts, self._started = counts, time.perf_counter()
        self._is_open_ended = budget == Budget()
        self._seconds = SECONDS_A_TASK * len(counts) if self._is_open_ended else budget.seconds
        self._trials = inf if budget.trials is None else budget.trials
        self.race_seconds = min(
            _LONGEST_RACE * len(counts) ** 0.5, _RACE_SHARE * (self._seconds or 3.0 * len(counts))
        )
        if self._seconds is not None:
            # A race takes longer than it times: its finalists must be verified first.
            kept = 1.2 * self.race_seconds + 0.1 * len(counts)
            self._seconds = max(self._seconds / 2, self._seconds - kept)

    def spent(self) -> float:
        by_time = 0 if self._seconds is None else 1 - self.seconds_left() / self._seconds
        if self._trials == inf:
            return by_time
        shares = (
            min(1, t.history.count / self._trials) if self._trials else 1 for t in self.counts
        )
        return max(by_time, fmean(shares))

    def seconds_left(self) -> float:
        return inf if self._seconds is None else self._seconds - time.perf_counter() + self._started

    def trials_left(self, tuner: Tuner) -> float:
        return self._trials - tuner.history.count

    def is_active(self, tuner: Tuner) -> bool:
        is_stale = self._is_open_ended and tuner.history.since_gain >= _PATIENCE
        return not (tuner.is_exhausted or is_stale or self.trials_left(tuner) <= 0)

    def priority(self, tuner: Tuner) -> tuple[bool, float]:
        """Seconds saved for each second of search. A task with no kernel yet comes first."""
        history, count = tuner.history, self.counts[tuner]
        if history.best is None:
            return history.count < 8, count * tuner.task.problem.flops * (history.count < 8)
        cost = 0.05 + min(0.5, fmean(trial.cost for trial in history.trials[-8:]))
        return False, count * history.best[1].seconds * tuner.expected_gain() / cost


@runtime_checkable
class Delegates(Protocol):
    """A backend whose machines run the trials by themselves."""

    def run_trials(self, purse: Purse, observe: Observer) -> None: ...


def spend(
    budget: Budget,
    counts: Mapping[Tuner, float],
    networks: Sequence[Sequence[Task]],
    backend: Backend,
    observe: Observer,
) -> None:
    """`counts` says how often each task runs. A network lists tasks in the order they run."""
    purse = Purse(budget, counts)
    (backend.run_trials if isinstance(backend, Delegates) else _run_trials)(purse, observe)

    # One lucky timing must not pick the winner, so the finalists are timed again.
    tuners = {tuner.task: tuner for tuner in counts if tuner.history.best}
    for network in networks:
        ready = [task for task in network if task in tuners]
        if any(tuners[task].history.needs_race for task in ready):
            finalists = {task: tuners[task].finalists() for task in ready}
            schedules = {task: [c.schedule for c in each] for task, each in finalists.items()}
            times = backend.race(
                ready, schedules, purse.race_seconds * len(finalists) / len(counts)
            )
            for task, candidates in finalists.items():
                tuners[task].settle(candidates, times if isinstance(times, Failed) else times[task])
                observe(tuners[task], 1)


def _run_trials(purse: Purse, observe: Observer) -> None:
    is_first = True
    while (active := list(filter(purse.is_active, purse.counts))) and (
        is_first or purse.spent() < 1
    ):
        tuner, is_first = max(active, key=purse.priority), False
        # Coming back to a task costs its buffers and its reference, so stay for a few trials.
        for _ in range(4 if tuner.history.best else 1):
            if purse.is_active(tuner) and (tuner.history.best is None or purse.spent() < 1):
                tuner.step(
                    max(0, 1 - purse.spent()), purse.trials_left(tuner), purse.seconds_left()
                )
                observe(tuner, min(1, purse.spent()))
