"""The baseline: every decision drawn uniformly from its stage."""

from tilestep.schedules.protocols import Candidate
from tilestep.search.strategies.base import Strategy


class PureRandom(Strategy):
    def ask(self, budget_left: float) -> Candidate | None:
        return self.any_open()
