"""Monte Carlo tree search over partial schedules: the prior is its policy, a model its value."""

from collections import Counter
from math import sqrt

import numpy as np

from tilestep.schedules.measurement import Measurement
from tilestep.schedules.protocols import Candidate
from tilestep.search.strategies.base import Context, Guided, ModelMaker

_DESCENTS = 40
# A schedule that the prior thinks this much slower is 1/e as likely.
_TEMPERATURE = 0.05
_EXPLORATION = 0.12


class TreeSearch(Guided):
    def __init__(self, context: Context, model: ModelMaker) -> None:
        super().__init__(context, model)
        self._visits: Counter[object] = Counter()
        # The best schedule below each prefix, which stands for it in place of a rollout.
        self._champions: dict[object, tuple[float, Candidate]] = {}

    def ask(self, budget_left: float) -> Candidate | None:
        if self.history.best is None:
            return self.first_open(self.guesses) or self.any_open()
        leaves = (self._descend(self.history.winner, budget_left) for _ in range(_DESCENTS))
        return self.first_open(leaves) or self.any_open()

    def tell(self, candidate: Candidate, outcome: Measurement) -> None:
        super().tell(candidate, outcome)
        for prefix in _prefixes(candidate):
            if outcome.seconds < self._champions.get(prefix, (np.inf,))[0]:
                self._champions[prefix] = outcome.seconds, candidate

    def _descend(self, candidate: Candidate, budget_left: float) -> Candidate:
        """By the PUCT rule. A leaf that is closed counts as a visit, so the next descent turns."""
        for stage in range(len(self.space.stages)):
            options = {c.parts[: stage + 1]: c for c in self.space.alternatives(candidate, stage)}
            options[candidate.parts[: stage + 1]] = candidate
            children = [self._champions.get(p, (0, c))[1] for p, c in options.items()]
            if len(children) > 1:
                scores = self.prior.scores(children)
                policy = np.exp((scores.min() - scores) / _TEMPERATURE)
                visits = np.array([self._visits[prefix] for prefix in options])
                urge = policy / policy.sum() * sqrt(1 + visits.sum()) / (1 + visits)
                values = self.bounds(children, 0)
                choice = values - _EXPLORATION * self.boldness(budget_left) * np.sqrt(urge)
                candidate = children[int(choice.argmin())]
        self._visits.update(_prefixes(candidate))
        return candidate


def _prefixes(candidate: Candidate) -> list[object]:
    return [candidate.parts[: stage + 1] for stage in range(len(candidate.parts))]
