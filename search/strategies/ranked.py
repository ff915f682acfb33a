"""A strategy that never looks at a measurement: it goes down the prior's list."""

from collections.abc import Iterator

from tilestep.schedules.protocols import Candidate
from tilestep.search.prior.guesses import shortlist
from tilestep.search.strategies.base import Strategy


class ByPrior(Strategy):
    _order: Iterator[Candidate] | None = None

    def ask(self, budget_left: float) -> Candidate | None:
        self._order = self._order or self._ranking()
        return self.first_open(self._order)

    def _ranking(self) -> Iterator[Candidate]:
        return shortlist(self.guesses, self.prior)
