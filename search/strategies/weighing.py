"""Rates the runs that a search could make next, by their expected gain for each second."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import erfc, pi, sqrt

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate
from tilestep.search.models.forecast import Forecaster, RunDepth

# The seconds that a run would cost, or None if it cannot be made.
Pricing = Callable[[Candidate, RunDepth], float | None]
# A kernel that has never run is now and then this much further from its forecast than is expected.
_RARELY, _FAR = 0.03, 0.08
_BLIND = 0.01  # what any run is taken to reveal, by a search that ignores uncertainty


@dataclass(frozen=True)
class Run:
    candidate: Candidate
    depth: RunDepth
    price: float
    gain: float  # as a share of the best time
    worth: float  # of that gain, at this point of the budget
    # The logarithm of its time against the best, and the standard deviation of that.
    mean: float
    deviation: float

    @property
    def rate(self) -> float:
        return self.worth / self.price


class Weigher:
    def __init__(
        self,
        model: Forecaster,
        depths: Iterable[RunDepth],
        pricing: Pricing,
        share: float,
        is_curious: bool = True,
    ) -> None:
        """`share` is what is left of the budget."""
        self._is_curious = is_curious
        self._model, self._depths, self._pricing, self._share = model, [*depths], pricing, share
        self._runs: dict[Candidate, list[Run]] = {}
        self._lead = 0.0  # of the most promising candidate over the best whole run

    def ranked(self, candidates: Iterable[Candidate]) -> list[Run]:
        candidates = list(dict.fromkeys(candidates))
        if unrated := [candidate for candidate in candidates if candidate not in self._runs]:
            self._rate(unrated)
        runs = sorted((r for c in candidates for r in self._runs[c]), key=lambda run: -run.rate)
        # The first band on a kernel makes the others cheap, though each adds less than the last.
        kernels: dict[str, list[int]] = {}
        for place, run in enumerate(runs):
            if run.depth == "band" and self._model.has_no_band(run.candidate):
                kernels.setdefault(run.candidate.band_code, []).append(place)
        for places in kernels.values():
            worth = sum(runs[place].worth / rank for rank, place in enumerate(places, 1))
            runs[places[0]] = replace(runs[places[0]], worth=worth)
        return sorted(runs, key=lambda run: -run.rate)

    def _rate(self, candidates: list[Candidate]) -> None:
        forecast, share = self._model.predict(candidates, self._depths), self._share
        self._lead = min(self._lead, float(forecast.mean.min()))
        self._runs |= {candidate: [] for candidate in candidates}
        is_new = np.array([self._model.is_unseen_kernel(candidate) for candidate in candidates])
        for depth in self._depths:
            news = forecast.news[depth] if self._is_curious else np.full(len(candidates), _BLIND)
            gains = worth = _expected_gain(-forecast.mean, news)
            if len(self._depths) > 1:
                # Any run may show a better schedule than the favourite. That is worth less when
                # little budget is left to make use of it.
                beyond = _expected_gain(self._lead - forecast.mean, news)
                beyond += _RARELY * is_new * _expected_gain(self._lead - forecast.mean, news + _FAR)
                worth = min(1, 4 * share) * beyond
                if depth == "whole":
                    # It also banks a gain. Early on, a later find would likely make that needless.
                    doubt = min(0.7, 2 * share) * forecast.deviation
                    worth += max(0.25, 1 - share) * np.maximum(-forecast.mean - doubt, 0)
                else:
                    gains = beyond
            rows = np.array([gains, worth, forecast.mean, forecast.deviation]).T.tolist()
            for candidate, numbers in zip(candidates, rows, strict=True):
                if price := self._pricing(candidate, depth):
                    self._runs[candidate].append(Run(candidate, depth, price, *numbers))


def _expected_gain(lead: Array, deviation: Array) -> Array:
    """The mean of the positive part of a normal variable."""
    deviation = np.maximum(deviation, 1e-9)
    z = lead / deviation
    chance = np.array([erfc(value) / 2 for value in (-z / sqrt(2)).tolist()])
    return np.asarray(lead * chance + deviation * np.exp(-z * z / 2) / sqrt(2 * pi))
