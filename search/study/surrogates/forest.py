"""Ensembles of trees that learn how far measurements lie from the prior."""

from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Collection, Sequence
from math import log
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate
from tilestep.search.models.base import Surrogate
from tilestep.search.models.coordinates import features
from tilestep.search.strategies.base import Context

_TREES = 16
_LEAST_SAMPLES = 4
_OWN_SAMPLES, _OTHER_SAMPLES = 250, 150
_OWN_WEIGHT = 5.0

TimedRow = tuple[Array, float]


class _Ensemble(Surrogate):
    """One task's model. It also learns the samples of the run's other tasks."""

    def __init__(self, context: Context) -> None:
        self._prior, self._seed = context.prior, context.random.getrandbits(31)
        self._shared: list[tuple[Surrogate, TimedRow]] = context.shared.setdefault("samples", [])
        self._own: deque[TimedRow] = deque(maxlen=_OWN_SAMPLES)
        self._seen: Counter[object] = Counter()
        self._count = self._fitted_on = 0
        self._fitted: Any = None

    @abstractmethod
    def _fit(self, rows: Array, errors: Array, weights: Array) -> Any: ...

    @abstractmethod
    def _votes(self, rows: Array) -> Array:
        """A row for each member of the ensemble."""

    def learn(self, candidate: Candidate, seconds: float) -> None:
        sample = features([candidate])[0], log(seconds) - self._prior.scores([candidate])[0]
        self._own.append(sample)
        self._count += 1
        self._seen.update(_options_of(candidate))
        self._shared.append((self, sample))
        del self._shared[: -4 * _OTHER_SAMPLES]

    def predict(
        self, candidates: Sequence[Candidate], pending: Collection[Candidate] = ()
    ) -> tuple[Array, Array]:
        self._refit()
        if self._fitted is None:
            votes = np.full((1, len(candidates)), np.mean([error for _, error in self._own] or 0))
        else:
            votes = self._votes(features(candidates))
        counts = np.array([[self._seen[key] for key in _options_of(c)] for c in candidates])
        # The trees cannot disagree about what none of them has seen.
        surprises = np.array([stage.surprise for stage in candidates[0].family.stages])
        unfamiliar = ((surprises / (1 + 2 * counts)) ** 2).sum(1)
        deviation = np.sqrt(np.minimum(votes.std(0), 0.1) ** 2 / 2 + unfamiliar)
        return self._prior.scores(candidates) + votes.mean(0), deviation

    def _refit(self) -> None:
        """Less often as samples grow, so that the model's share of the time stays small."""
        if self._count - self._fitted_on <= 0.08 * len(self._own):
            return
        others = [sample for owner, sample in self._shared if owner is not self][-_OTHER_SAMPLES:]
        if len(self._own) + len(others) >= _LEAST_SAMPLES:
            rows, errors = map(np.array, zip(*self._own, *others, strict=True))
            weights = np.array([_OWN_WEIGHT] * len(self._own) + [1.0] * len(others))
            self._fitted, self._fitted_on = self._fit(rows, errors, weights), self._count


class Forest(_Ensemble):
    def _fit(self, rows: Array, errors: Array, weights: Array) -> Any:
        from sklearn.ensemble import RandomForestRegressor

        forest = RandomForestRegressor(_TREES, max_features=0.5, random_state=self._seed)
        return forest.fit(rows, errors, weights).estimators_

    def _votes(self, rows: Array) -> Array:
        return np.array([tree.predict(rows, check_input=False) for tree in self._fitted])


class Boosting(_Ensemble):
    """XGBoost. It has one vote, so its uncertainty is that of the untried options alone."""

    def _fit(self, rows: Array, errors: Array, weights: Array) -> Any:
        import xgboost

        settings = {"max_depth": 3, "eta": 0.2, "lambda": 5, "nthread": 1, "seed": self._seed}
        return xgboost.train(settings, xgboost.DMatrix(rows, errors, weight=weights), _TREES)

    def _votes(self, rows: Array) -> Array:
        return np.array([self._fitted.inplace_predict(rows)])


def _options_of(candidate: Candidate) -> list[object]:
    if "options" not in candidate.notes:
        family = candidate.schedule.family
        candidate.notes["options"] = [(family, i, str(p)) for i, p in enumerate(candidate.parts)]
    return list(candidate.notes["options"])
