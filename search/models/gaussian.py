"""A Gaussian process on how far measurements lie from the prior."""

from collections.abc import Collection, Sequence
from math import log

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate
from tilestep.search.models.base import Surrogate
from tilestep.search.prior.prior import Prior

# It keeps the fastest and the latest, so that its cost does not grow with the search.
_FASTEST, _LATEST = 48, 32
# A candidate that falls behind is timed briefly, and says little about those near the best.
_NOISE_BEHIND = 0.15
# Measurements that the prior's own spread counts for, against this task's.
_FAITH = 4


class GaussianProcess(Surrogate):
    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self._times: dict[Candidate, float] = {}

    def learn(self, candidate: Candidate, seconds: float) -> None:
        self._times[candidate] = log(seconds)
        if len(self._times) > _FASTEST + _LATEST:
            del self._times[max(list(self._times)[:-_LATEST], key=self._times.__getitem__)]

    def predict(
        self, candidates: Sequence[Candidate], pending: Collection[Candidate] = ()
    ) -> tuple[Array, Array]:
        kernel = self._prior.kernel
        if not self._times:
            return self._prior.scores(candidates), np.full(len(candidates), kernel.spread)
        mean, cross, explained, scale = self._conditioned(candidates, pending)
        variance = 1 + kernel.spread**2 - (explained * cross).sum(1)
        behind = (mean - min(self._times.values())).clip(0)
        variance = variance.clip(0) + kernel.noise**2 + (_NOISE_BEHIND * behind) ** 2
        return mean, np.sqrt(scale * variance)

    def draws(self, candidates: Sequence[Candidate], count: int, seed: int) -> Array:
        """Rows of what all their true times may be together. It must have learned one."""
        mean, cross, explained, scale = self._conditioned(candidates, ())
        own = 1 + self._prior.kernel.spread**2 * self._prior.correlation(candidates, candidates)
        covariance = scale * (own - explained @ cross.T)
        return np.random.default_rng(seed).multivariate_normal(
            mean, covariance, count, check_valid="ignore", method="eigh"
        )

    def _conditioned(
        self, candidates: Sequence[Candidate], pending: Collection[Candidate]
    ) -> tuple[Array, Array, Array, float]:
        """The mean; the covariance with the known ones, and that over their own; and its scale."""
        prior, spread, noise = self._prior, self._prior.kernel.spread, self._prior.kernel.noise
        known, count = [*self._times, *pending], len(self._times)
        times = np.array([*self._times.values()])
        errors = times - prior.scores(known[:count])
        offset = float(np.median(errors))
        behind = np.pad(times - times.min(), (0, len(pending)))
        # The 1 is the covariance of a constant, by which this machine is faster or slower.
        own = 1 + spread**2 * prior.correlation(known, known)
        own += np.diag(noise**2 + (_NOISE_BEHIND * behind) ** 2)
        cross = 1 + spread**2 * prior.correlation(candidates, known)
        solved = np.linalg.solve(own[:count, :count], errors - offset)
        mean = prior.scores(candidates) + offset + cross[:, :count] @ solved
        scale = (_FAITH + (errors - offset) @ solved) / (_FAITH + count - 1)
        return mean, cross, cross @ np.linalg.inv(own), float(scale)
