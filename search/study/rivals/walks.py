"""Walks from the best schedule so far, in steps that shorten as the budget runs out."""

import numpy as np

from tilestep.schedules.protocols import Candidate
from tilestep.search.strategies.base import Guided, Strategy

_SECOND_STEPS = 2
_CONSIDERED = 48


class RandomWalk(Strategy):
    def ask(self, budget_left: float) -> Candidate | None:
        return next(iter(_steps(self, budget_left)), None)


class GuidedWalk(Guided):
    """Of many steps that the random walk might take, the one that the model likes best."""

    def ask(self, budget_left: float) -> Candidate | None:
        steps = _steps(self, budget_left)[:_CONSIDERED]
        return self.most_promising(steps, self.boldness(budget_left)) if steps else None


def _steps(walk: Strategy, budget_left: float) -> list[Candidate]:
    """Open candidates within two decisions of the best, drawn the sooner the nearer they are."""
    if walk.history.best is None:
        return [*filter(None, [walk.first_open(walk.guesses) or walk.any_open()])]
    best = walk.history.winner
    near = walk.neighbours(best)
    for waypoint in walk.random.sample(near, min(len(near), _SECOND_STEPS)):
        near += walk.neighbours(waypoint)
    near = list(filter(walk.history.is_open, dict.fromkeys(near)))
    if not near:
        return [*filter(None, [walk.any_open()])]
    distances = walk.prior.distance([best], near)[0]
    reach = (0.2 + 0.5 * budget_left) * float(np.median(distances)) + 1e-6
    chance = np.random.default_rng(walk.random.getrandbits(32)).gumbel(size=len(near))
    return [near[i] for i in np.argsort(distances / reach - chance)]
