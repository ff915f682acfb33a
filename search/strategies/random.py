"""The baseline: every decision drawn uniformly from its stage."""

from random import Random

from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import STAGES, Candidate, Space
from tilestep.search.strategies.base import Strategy

_DRAWS = 200


def draw(space: Space, random: Random) -> Candidate:
    candidate = space.complete(Schedule((space.algorithms[0],)))
    for stage in range(len(STAGES)):
        options = list(STAGES[stage].options(space, candidate.plan))
        if options:
            candidate = space.substitute(candidate, stage, random.choice(options)) or candidate
    return candidate


class PureRandom(Strategy):
    def ask(self, budget_left: float) -> Candidate | None:
        draws = (draw(self.space, self.random) for _ in range(_DRAWS))
        return next(filter(self.history.is_open, draws), None)
