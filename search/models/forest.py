"""A random forest that learns how far measurements lie from the one-shot model."""

from collections import deque
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from math import log
from threading import Thread
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.space import MOST_REMEMBERED, Candidate
from tilestep.search.models.features import features

_TREES = 16
_LEAST_SAMPLES = 4
_OWN_SAMPLES, _OTHER_SAMPLES = 250, 150
_OWN_WEIGHT = 5.0

Sample = tuple[list[float], float]


@cache
def _import_early() -> None:
    """scikit-learn takes a second to import: do that while the first trials run."""
    Thread(target=import_module, args=["sklearn.ensemble"]).start()


class Forest:
    """One task's model. `shared` holds the samples of all tasks of the run, which it learns too."""

    def __init__(self, seed: int, shared: list[tuple["Forest", Sample]]) -> None:
        self._seed, self._shared = seed, shared
        self._own: deque[Sample] = deque(maxlen=_OWN_SAMPLES)
        self._count = 0
        self._features: dict[Candidate, list[float]] = {}
        self._trees: list[Any] = []
        self._fitted_on = 0
        _import_early()

    def learn(self, candidate: Candidate, seconds: float) -> None:
        sample = (self._features_of(candidate), log(seconds / candidate.prior))
        self._own.append(sample)
        self._count += 1
        self._shared.append((self, sample))
        del self._shared[: -4 * _OTHER_SAMPLES]

    def predict(self, candidates: Sequence[Candidate]) -> tuple[Array, Array]:
        """The logarithm of each one's seconds, and the trees' disagreement about it."""
        self._refit()
        priors = np.log([candidate.prior for candidate in candidates])
        if not self._trees:
            residuals = [residual for _, residual in self._own]
            return priors + (np.mean(residuals) if residuals else 0), np.zeros(len(priors))
        rows = np.array([self._features_of(candidate) for candidate in candidates], np.float32)
        votes = np.array([tree.predict(rows, check_input=False) for tree in self._trees])
        return priors + votes.mean(0), votes.std(0)

    def _features_of(self, candidate: Candidate) -> list[float]:
        if candidate not in self._features:
            if len(self._features) > MOST_REMEMBERED:
                self._features.clear()
            self._features[candidate] = features(candidate)
        return self._features[candidate]

    def _refit(self) -> None:
        """Less often as samples grow, so that the model's share of the time stays small."""
        if self._count - self._fitted_on <= 0.08 * len(self._own):
            return
        others = [sample for owner, sample in self._shared if owner is not self][-_OTHER_SAMPLES:]
        own = self._own
        if len(own) + len(others) < _LEAST_SAMPLES:
            return
        from sklearn.ensemble import RandomForestRegressor

        rows, residuals = zip(*own, *others, strict=True)
        forest = RandomForestRegressor(_TREES, max_features=0.5, random_state=self._seed)
        forest.fit(rows, residuals, [_OWN_WEIGHT] * len(own) + [1.0] * len(others))
        self._trees, self._fitted_on = forest.estimators_, self._count
