"""Gathers measurements to learn from: each algorithm, then varied steps from the fastest."""

import numpy as np

from tilestep.schedules.protocols import Candidate
from tilestep.schedules.space import leaders
from tilestep.search.strategies.base import Strategy

_ALGORITHMS = 5
_AT_RANDOM = 0.08
_ATTEMPTS = 30
_TEMPERATURE = 0.1


class Survey(Strategy):
    def ask(self, budget_left: float) -> Candidate | None:
        openings = leaders(self.guesses)[:_ALGORITHMS]
        steps = (self._step() for _ in range(_ATTEMPTS))
        return self.first_open(openings) or self.first_open(steps) or self.any_open()

    def _step(self) -> Candidate:
        ranked, random = self.history.ranked(), self.random
        if not ranked or random.random() < _AT_RANDOM:
            return self.space.draw(random)
        candidate = ranked[min(len(ranked) - 1, int(random.expovariate(0.6)))][0]
        attention = [stage.attention for stage in self.space.stages]
        for stage in random.choices(range(len(attention)), attention, k=random.choice([1, 1, 2])):
            if others := [c for c in self.space.alternatives(candidate, stage) if c != candidate]:
                scores = self.prior.scores(others)
                chances = np.exp((scores.min() - scores) / _TEMPERATURE).tolist()
                (candidate,) = random.choices(others, chances)
        return candidate
