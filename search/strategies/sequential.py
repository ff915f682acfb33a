"""The default strategy: one decision at a time, by prediction plus uncertainty."""

from collections import Counter
from collections.abc import Sequence
from math import log
from statistics import NormalDist

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Measurement, Timed
from tilestep.schedules.space import MOST_REMEMBERED, STAGES, Candidate
from tilestep.search.models.forest import Forest
from tilestep.search.strategies.base import Context, Strategy
from tilestep.search.strategies.random import draw

# How much an option that was never measured on this task may surprise, as a share of the time.
# The trees cannot disagree about what none of them has seen.
_SURPRISE = {"algorithm": 0.10, "vector": 0.10, "pack": 0.06, "parallel": 0.06, "prefetch": 0.06}
_USUAL_SURPRISE = 0.03
_ANCHORS = 3
_RIVAL_FAMILY = 1.6


class Sequential(Strategy):
    probes = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._forest = Forest(self.random.getrandbits(31), context.shared.setdefault("samples", []))
        self._seen: Counter[tuple[object, ...]] = Counter()
        self._options: dict[Candidate, list[tuple[object, ...]]] = {}
        self._surprises = np.array([_SURPRISE.get(s.name, _USUAL_SURPRISE) for s in STAGES])
        self._gain = 0.1
        self._guesses: list[Candidate] | None = None

    def ask(self, budget_left: float) -> Candidate | None:
        if guess := self._untried_guess():
            return guess
        boldness = 0.5 + 1.5 * budget_left
        backed_up = self._back_up(boldness)
        if backed_up is None:
            draws = (draw(self.space, self.random) for _ in range(100))
            return next(filter(self.history.is_open, draws), None)
        changed, candidate = backed_up
        # One surprise a trial: the later decisions are made by prediction more than by curiosity.
        for stage in range(changed + 1, len(STAGES)):
            options = [
                candidate,
                *filter(self.history.is_open, self.space.alternatives(candidate, stage)),
            ]
            candidate = options[int(np.argmin(self._bounds(options, boldness / 4)))]
        self._gain = self._expected_improvement(candidate)
        return candidate

    def tell(self, candidate: Candidate, outcome: Measurement) -> None:
        self._seen.update(self._options_of(candidate))
        if isinstance(outcome, Timed):
            self._forest.learn(candidate, outcome.seconds)
        elif self.history.best:
            self._forest.learn(candidate, 2 * self.history.best[1].seconds)

    def expected_gain(self) -> float:
        return (self._gain + super().expected_gain()) / 2

    def _untried_guess(self) -> Candidate | None:
        """The first guess of each family that may compete: the model compares families poorly."""
        tried = {candidate.schedule.family for candidate in self.history.measured}
        if self._guesses is None:
            self._guesses = self.space.first_guesses()
        close = (c for c in self._guesses if c.prior < _RIVAL_FAMILY * self._guesses[0].prior)
        return next(
            (c for c in close if c.schedule.family not in tried and self.history.is_open(c)), None
        )

    def _back_up(self, boldness: float) -> tuple[int, Candidate] | None:
        """Among the good schedules, the savepoint with the most promising untried decision."""
        ranked = [candidate for candidate, _ in self.history.ranked()]
        # The runners-up are the best of other algorithms and register tiles, not near copies.
        leaders = {c.parts[0]: c for c in reversed(ranked)}.values()
        anchors = sorted({*sorted(leaders, key=ranked.index)[:2], *ranked[:2]}, key=ranked.index)
        for group in (anchors[:_ANCHORS], ranked[: 4 * _ANCHORS]):
            steps = {
                candidate: stage
                for anchor in group
                for stage in range(len(STAGES))
                for candidate in self.space.alternatives(anchor, stage)
                if self.history.is_open(candidate)
            }
            if steps:
                chosen = list(steps)[int(np.argmin(self._bounds(list(steps), boldness)))]
                return steps[chosen], chosen
        return None

    def _bounds(self, candidates: Sequence[Candidate], boldness: float) -> Array:
        """The acquisition rule: a lower confidence bound on the logarithm of the time."""
        mean, deviation = self._predict(candidates)
        bounds: Array = mean - boldness * deviation
        return bounds

    def _predict(self, candidates: Sequence[Candidate]) -> tuple[Array, Array]:
        mean, disagreement = self._forest.predict(candidates)
        counts = np.array([[self._seen[key] for key in self._options_of(c)] for c in candidates])
        unfamiliar = ((self._surprises / (1 + 2 * counts)) ** 2).sum(1)
        return mean, np.sqrt(np.minimum(disagreement, 0.1) ** 2 / 2 + unfamiliar)

    def _options_of(self, candidate: Candidate) -> list[tuple[object, ...]]:
        if candidate not in self._options:
            if len(self._options) > MOST_REMEMBERED:
                self._options.clear()
            family = candidate.schedule.family
            self._options[candidate] = [(family, i, str(p)) for i, p in enumerate(candidate.parts)]
        return self._options[candidate]

    def _expected_improvement(self, candidate: Candidate) -> float:
        if self.history.best is None:
            return 1.0
        (mean,), (deviation,) = self._predict([candidate])
        z = (log(self.history.best[1].seconds) - mean) / deviation
        return float(deviation * (z * NormalDist().cdf(z) + NormalDist().pdf(z)))
