"""The schedule that a task gets in the end, and the evidence for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilestep.schedules.backend import Backend
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.families import families_for
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.search.pieces import recorded_paces
from tilestep.search.prior.guesses import ranked_pool
from tilestep.search.prior.paces import PacedPrior, Paces
from tilestep.search.prior.prior import Prior, shipped_prior
from tilestep.search.store import Store
from tilestep.search.trial import History
from tilestep.search.warm_start import borrow

# Giving up the descents that fall this far behind changed the first choice on 1 of 154 layers.
_BEHIND = 0.08


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    origin: Literal["measured", "borrowed", "guessed"]
    timed: Timed | None
    trials: int


def choose(
    history: History,
    backend: Backend,
    store: Store,
    prior: Callable[[], Prior] = shipped_prior,
    paces: Callable[[Store, str, int, Target], Paces] = recorded_paces,
) -> Choice:
    """The prior and the times of pieces are read only if the task has no record to go by."""
    if history.best is not None:
        return Choice(history.best[0].schedule, "measured", history.best[1], history.count)
    space = history.space
    borrowed = borrow(space, backend, store)
    if borrowed and borrowed not in history.measured:
        return Choice(borrowed.schedule, "borrowed", None, history.count)
    suited = prior().suited_to(next(iter(families_for(space.task).values())))
    paced = PacedPrior(suited, paces(store, backend.name, backend.version, space.task.target))

    def scores(candidates: Sequence[Candidate]) -> Array:
        algorithms = (candidate.plan.nest.algorithm for candidate in candidates)
        return np.asarray(paced.scores(candidates) + [each.least_gain for each in algorithms])

    # Without trees, the default rules know more of the loops than the lowest score does.
    has_trees = bool(suited.trained.trees)
    guesses = ranked_pool(space, scores, margin=_BEHIND) if has_trees else space.first_guesses()
    for guess in (guesses[i] for i in scores(guesses).argsort(kind="stable")):
        if not isinstance(history.measured.get(guess), Failed):
            return Choice(guess.schedule, "guessed", None, history.count)
    raise TilestepError(f"{space.task.problem}: its first guesses are recorded as failed; tune it")
