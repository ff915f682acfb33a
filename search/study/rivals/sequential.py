"""One decision at a time, by prediction plus uncertainty."""

from collections.abc import Iterator

from tilestep.schedules.protocols import Candidate
from tilestep.search.prior.guesses import OPENING, opening
from tilestep.search.strategies.base import Guided

_ANCHORS = 3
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
        backed_up = self._back_up(boldness)
        if backed_up is None:
            return self.any_open()
        changed, candidate = backed_up
        # One surprise a trial: the later decisions are made by prediction more than by curiosity.
        for stage in range(changed + 1, len(self.space.stages)):
            others = filter(self.history.is_open, self.space.alternatives(candidate, stage))
            candidate = self.most_promising([*dict.fromkeys([candidate, *others])], boldness / 4)
        self._gain = self.expected_improvement(candidate)
        return candidate

    def expected_gain(self) -> float:
        return (self._gain + super().expected_gain()) / 2

    def _back_up(self, boldness: float) -> tuple[int, Candidate] | None:
        """Among the good schedules, the savepoint with the most promising untried decision."""
        ranked = [candidate for candidate, _ in self.history.ranked()[:100]]
        # The runners-up are the best of other algorithms and register tiles, not near copies.
        leaders = {c.parts[0]: c for c in reversed(ranked)}.values()
        anchors = sorted({*sorted(leaders, key=ranked.index)[:2], *ranked[:2]}, key=ranked.index)
        hopefuls = dict.fromkeys(self.guesses[:_HOPEFULS], len(self.space.stages))
        for group in (anchors[:_ANCHORS], ranked[: 4 * _ANCHORS]):
            steps = hopefuls | {
                candidate: stage
                for anchor in group
                for stage in range(len(self.space.stages))
                for candidate in self.space.alternatives(anchor, stage)
            }
            if untried := list(filter(self.history.is_open, steps)):
                chosen = self.most_promising(untried, boldness)
                return steps[chosen], chosen
        return None
