"""Thompson sampling: each schedule is run as often as it is likely to be the fastest."""

from tilestep.schedules.protocols import Candidate
from tilestep.search.models.gaussian import GaussianProcess
from tilestep.search.strategies.base import Context, Guided

_HOPEFULS, _NEAR, _DRAWS = 60, 120, 400


class Thompson(Guided):
    model: GaussianProcess

    def __init__(self, context: Context) -> None:
        super().__init__(context, lambda own: GaussianProcess(own.prior))

    def ask(self, budget_left: float) -> Candidate | None:
        """A draw that the best so far wins teaches nothing new, and so it draws again."""
        if self.history.best is None:
            return self.first_open(self.guesses) or self.any_open()
        best = self.history.winner
        near = dict.fromkeys([*self.guesses[:_HOPEFULS], *self.neighbours(best)])
        if not (untried := list(filter(self.history.is_open, near))):
            return self.any_open()
        pool = [best, *(untried[i] for i in self.bounds(untried, 2).argsort()[:_NEAR])]
        winners = self.model.draws(pool, _DRAWS, self.random.getrandbits(31)).argmin(1).tolist()
        waited = next((turn for turn, winner in enumerate(winners) if winner), _DRAWS)
        self.rounds_waited += waited
        return pool[winners[waited] if waited < _DRAWS else 1]
