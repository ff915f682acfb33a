"""One decision at a time, by prediction plus uncertainty."""

from collections.abc import Iterator

from tilestep.schedules.protocols import Candidate
from tilestep.search.prior.guesses import OPENING, opening
from tilestep.search.strategies.base import Guided
from tilestep.search.strategies.neighbourhood import departure, neighbourhood

_HOPEFULS = 60


class Sequential(Guided):
    _opening: Iterator[Candidate] | None = None
    _gain = 0.1

    def ask(self, budget_left: float) -> Candidate | None:
        if len(self.history.measured) + len(self.history.pending) < OPENING:
            self._opening = self._opening or opening(self.space, self.guesses, self.prior)
            if guess := self.first_open(self._opening):
                return guess
        boldness = self.boldness(budget_left)
        pool = neighbourhood(self.history, self.guesses[:_HOPEFULS], has_bands=False)
        if not pool:
            return self.any_open()
        candidate = self.most_promising(list(pool), boldness)
        changed = departure(candidate, pool[candidate])
        # One surprise a trial: the later decisions are made by prediction more than by curiosity.
        for stage in range(changed + 1, len(self.space.stages)):
            others = filter(self.history.is_open, self.space.alternatives(candidate, stage))
            candidate = self.most_promising([*dict.fromkeys([candidate, *others])], boldness / 4)
        self._gain = self.expected_improvement(candidate)
        return candidate

    def expected_gain(self) -> float:
        return (self._gain + super().expected_gain()) / 2
