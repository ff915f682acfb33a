"""Strategies that never look at a measurement: they go down a list."""

from collections.abc import Iterator

from tilestep.schedules.space import Candidate
from tilestep.search.models.roofline import Roofline
from tilestep.search.prior.guesses import ranked_pool, shortlist
from tilestep.search.strategies.base import Context, Strategy


class ByPrior(Strategy):
    _order: Iterator[Candidate] | None = None

    def ask(self, budget_left: float) -> Candidate | None:
        self._order = self._order or self._ranking()
        return self.first_open(self._order)

    def _ranking(self) -> Iterator[Candidate]:
        return shortlist(self.guesses, self.prior)


class ByRoofline(ByPrior):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.backend is not None
        self._roofline = Roofline(context.backend)

    def _ranking(self) -> Iterator[Candidate]:
        return iter(ranked_pool(self.space, self._roofline.scores))
