"""Spends one budget across many tasks, where the expected gain in total time is largest."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from tilestep.schedules.backend import Backend
from tilestep.schedules.measurement import Failed
from tilestep.schedules.problem import Task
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


# Told the task just stepped, and the share of the budget that is spent.
Observer = Callable[[Tuner, float], None]


def spend(
    budget: Budget,
    counts: Mapping[Tuner, float],
    networks: Sequence[Sequence[Task]],
    backend: Backend,
    observe: Observer,
) -> None:
    """`counts` says how often each task runs. A network lists tasks in the order they run."""
    started = time.perf_counter()
    is_open_ended = budget == Budget()
    seconds = SECONDS_A_TASK * len(counts) if is_open_ended else budget.seconds
    race_seconds = min(
        _LONGEST_RACE * len(counts) ** 0.5, _RACE_SHARE * (seconds or 3.0 * len(counts))
    )
    trials = float("inf") if budget.trials is None else budget.trials

    def spent() -> float:
        by_trials = fmean(min(1, tuner.history.count / trials) for tuner in counts) if trials else 1
        if seconds is None:
            return by_trials
        # A race takes longer than it times: its finalists must be verified first.
        search_seconds = max(seconds / 2, seconds - 1.2 * race_seconds - 0.1 * len(counts))
        return max(by_trials, (time.perf_counter() - started) / search_seconds)

    def is_active(tuner: Tuner) -> bool:
        is_stale = is_open_ended and tuner.history.since_gain >= _PATIENCE
        return not (tuner.is_exhausted or is_stale or tuner.history.count >= trials)

    def priority(tuner: Tuner) -> tuple[bool, float]:
        """Seconds saved for each second of search. A task with no kernel yet comes first."""
        history = tuner.history
        if history.best is None:
            return history.count < 8, counts[tuner] * tuner.task.problem.flops * (history.count < 8)
        cost = 0.05 + min(0.5, fmean(trial.cost for trial in history.trials[-8:]))
        return False, counts[tuner] * history.best[1].seconds * tuner.expected_gain() / cost

    is_first = True
    while (active := list(filter(is_active, counts))) and (is_first or spent() < 1):
        tuner, is_first = max(active, key=priority), False
        # Coming back to a task costs its buffers and its reference, so stay for a few trials.
        for _ in range(4 if tuner.history.best else 1):
            if is_active(tuner) and (tuner.history.best is None or spent() < 1):
                tuner.step(max(0, 1 - spent()), trials - tuner.history.count)
                observe(tuner, min(1, spent()))

    # One lucky timing must not pick the winner, so the finalists are timed again.
    tuners = {tuner.task: tuner for tuner in counts if tuner.history.best}
    for network in networks:
        ready = [task for task in network if task in tuners]
        if any(tuners[task].history.needs_race for task in ready):
            finalists = {task: tuners[task].finalists() for task in ready}
            schedules = {task: [c.schedule for c in each] for task, each in finalists.items()}
            times = backend.race(ready, schedules, race_seconds * len(finalists) / len(counts))
            for task, candidates in finalists.items():
                tuners[task].settle(candidates, times if isinstance(times, Failed) else times[task])
                observe(tuners[task], 1)
