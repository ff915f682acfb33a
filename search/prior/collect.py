"""Measures a task for the prior to learn from."""

from tilestep.schedules.backend import Backend
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.families import all_families
from tilestep.search.budget import Budget, spend
from tilestep.search.prior.prior import Prior
from tilestep.search.store import Store
from tilestep.search.strategies.survey import Survey
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

_BUDGET = Budget(seconds=7, trials=30)
_RACE_SECONDS = 1.3


def collect(task: Task, backend: Backend, store: Store, prior: Prior) -> None:
    """A trial's time is good to a few percent, too coarse a label. So all are raced at the end."""
    history = recorded_history(task, all_families(), backend, store)
    tuner = Tuner(history, backend, store, Survey, 0, {}, prior)
    spend(_BUDGET, {tuner: 1}, [], backend, lambda *_: None)
    if history.needs_race:
        candidates = [candidate for candidate, _ in history.ranked()]
        times = backend.race([task], {task: [c.schedule for c in candidates]}, _RACE_SECONDS)
        tuner.settle(candidates, times[task] if isinstance(times, dict) else times)
