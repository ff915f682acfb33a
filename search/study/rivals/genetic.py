"""A steady-state genetic search, whose genes are the stages."""

from tilestep.schedules.protocols import Candidate
from tilestep.search.strategies.base import Strategy

_POPULATION, _FOUNDERS = 8, 6
_ATTEMPTS = 50


class Genetic(Strategy):
    def ask(self, budget_left: float) -> Candidate | None:
        population = [candidate for candidate, _ in self.history.ranked()[:_POPULATION]]
        if not population:
            return self.first_open(self.guesses) or self.any_open()
        if len(population) < _FOUNDERS:
            return self.any_open()
        children = (self._child(population, budget_left) for _ in range(_ATTEMPTS))
        return self.first_open(children) or self.any_open()

    def _child(self, population: list[Candidate], budget_left: float) -> Candidate:
        # Each parent wins a tournament of two.
        child, other = (
            population[min(self.random.choices(range(len(population)), k=2))] for _ in range(2)
        )
        for stage in range(len(self.space.stages)):
            options = self.space.alternatives(child, stage)
            if self.random.random() < 0.1 + 0.15 * budget_left:
                child = self.random.choice(options or [child])
            elif self.random.random() < 0.5:
                child = next((c for c in options if c.parts[stage] == other.parts[stage]), child)
        return child
