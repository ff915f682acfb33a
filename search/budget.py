"""Spends one budget across many tasks, where the expected gain in total time is largest."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from math import inf
from statistics import fmean
from typing import Protocol, runtime_checkable

from tilestep.schedules.backend import Backend
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.measurement import Failed
from tilestep.search.prices import whole_price
from tilestep.search.strategies.base import BudgetLeft
from tilestep.search.tuner import Tuner

# Without a stated budget, the search goes on for at most so long once every task has a kernel:
# seconds, more seconds for each task, and calls of all the kernels.
_SECONDS, _SECONDS_A_TASK, _CALLS = 8.0, 0.5, 50
# A task ends sooner if its best run, kept up for as long again as the search has lasted, would
# save less than this share of the total.
_WORTHWHILE, _LEAST_HORIZON = 0.012, 10.0
_STEPS_A_VISIT = 6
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
        self._counted_from, self._unserved = self._started, list(counts)  # with no kernel yet
        self._times: dict[Tuner, float] = {}
        self._total = 0.0
        self._is_open_ended = budget == Budget()
        self._seconds = (
            _SECONDS + _SECONDS_A_TASK * len(counts) if self._is_open_ended else budget.seconds
        )
        self._trials = inf if budget.trials is None else budget.trials
        self.race_seconds = min(
            _LONGEST_RACE * len(counts) ** 0.5, _RACE_SHARE * (self._seconds or 3.0 * len(counts))
        )
        if self._seconds is not None:
            # A race takes longer than it times: its finalists must be verified first.
            kept = 1.2 * self.race_seconds + 0.1 * len(counts)
            self._seconds = max(self._seconds / 2, self._seconds - kept)

    def spent(self) -> float:
        left = self.seconds_left()
        by_time = 0 if left == inf else 1 - left / self._allowed()
        if self._trials == inf:
            return by_time
        shares = (
            min(1, t.history.count / self._trials) if self._trials else 1 for t in self.counts
        )
        return max(by_time, fmean(shares))

    def seconds_left(self) -> float:
        if self._is_open_ended and self._unserved:
            self._unserved = [
                t for t in self._unserved if self.priority(t)[0] and self.is_active(t)
            ]
            self._counted_from = time.perf_counter()
        return self._allowed() - (time.perf_counter() - self._counted_from)

    def trials_left(self, tuner: Tuner) -> float:
        return self._trials - tuner.history.count

    def left_for(self, tuner: Tuner) -> BudgetLeft:
        """A task may expect the share of the search that it has of the time."""
        seconds, share = self.seconds_left(), self._share_of(tuner)
        own = seconds * (share or 1 / len(self.counts))
        return BudgetLeft(max(0, 1 - self.spent()), self.trials_left(tuner), seconds, own)

    def is_active(self, tuner: Tuner) -> bool:
        if tuner.is_exhausted or self.trials_left(tuner) <= 0:
            return False
        if not (self._is_open_ended and tuner.history.best):
            return True
        horizon = max(_LEAST_HORIZON, time.perf_counter() - self._started)
        return self.priority(tuner)[1] * horizon > _WORTHWHILE * self._total

    def priority(self, tuner: Tuner) -> tuple[bool, float]:
        """Seconds saved for each second of search. A task with no kernel yet comes first."""
        history, count = tuner.history, self.counts[tuner]
        if history.best is None:
            return history.count < 8, count * tuner.task.problem.flops * (history.count < 8)
        cost = 0.05 + min(0.5, whole_price(history))
        return False, self._time_of(tuner) * tuner.expected_gain() / cost

    def _allowed(self) -> float:
        extra = _CALLS * self._total * self._is_open_ended
        return inf if self._seconds is None else self._seconds + extra

    def _share_of(self, tuner: Tuner) -> float:
        return (seconds := self._time_of(tuner)) and seconds / self._total

    def _time_of(self, tuner: Tuner) -> float:
        """It also brings the total up to date."""
        seconds = self.counts[tuner] * tuner.history.best_seconds if tuner.history.best else 0
        self._total += seconds - self._times.get(tuner, 0)
        self._times[tuner] = seconds
        return seconds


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
        (tuner, *others), is_first = nlargest(2, active, key=purse.priority), False
        for following in others:
            following.prepare_first()
        # Coming back to a task costs its buffers and its reference, so stay for a while.
        for _ in range(_STEPS_A_VISIT if tuner.history.best else 1):
            if purse.is_active(tuner) and (tuner.history.best is None or purse.spent() < 1):
                tuner.step(purse.left_for(tuner))
                observe(tuner, min(1, purse.spent()))
