"""The schedule that a task gets in the end, and the evidence for it."""

from dataclasses import dataclass
from typing import Literal

from tilestep.schedules.backend import Backend
from tilestep.schedules.measurement import Timed
from tilestep.schedules.schedule import Schedule
from tilestep.search.store import Store
from tilestep.search.trial import History
from tilestep.search.tuner import borrow


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    origin: Literal["measured", "borrowed", "guessed"]
    timed: Timed | None
    trials: int


def choose(history: History, backend: Backend, store: Store) -> Choice:
    if history.best is not None:
        return Choice(history.best[0].schedule, "measured", history.best[1], history.count)
    if borrowed := borrow(history.space, backend, store):
        return Choice(borrowed.schedule, "borrowed", None, history.count)
    return Choice(history.space.first_guess().schedule, "guessed", None, history.count)
