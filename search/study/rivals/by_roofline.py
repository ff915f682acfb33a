"""Goes down the roofline model's ranking."""

from collections.abc import Iterator

from tilestep.schedules.protocols import Candidate
from tilestep.search.prior.guesses import ranked_pool
from tilestep.search.strategies.base import Context
from tilestep.search.strategies.ranked import ByPrior
from tilestep.search.study.surrogates.roofline import Roofline


class ByRoofline(ByPrior):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.backend is not None
        self._roofline = Roofline(context.backend)

    def _ranking(self) -> Iterator[Candidate]:
        return iter(ranked_pool(self.space, self._roofline.scores))
