"""One Gaussian process over the runs of all depths: what a whole run would show, and how surely.

A candidate's error against the prior has two parts, one that its register tile settles and one
for all the rest. A whole run sees both. A band sees both, and a distortion of its own. A register
tile sees the first, and a distortion. The model learns each distortion's size from the schedules
that also ran whole. All times here are logarithms, relative to the best whole run so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log, sqrt
from statistics import fmean
from typing import Literal

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate, Depth
from tilestep.schedules.space import firsts
from tilestep.search.models.distances import weighted
from tilestep.search.prior.prior import Prior
from tilestep.search.trial import History, PartialRun

RunDepth = Depth | Literal["whole"]
DEPTHS: tuple[RunDepth, ...] = ("whole", "band", "tile")

# Of the whole runs, and of the partial ones: its cost must not grow with the search.
_FASTEST, _LATEST = 40, 30
_FASTEST_BANDS, _LATEST_BANDS, _KERNELS = 40, 30, 40
# A candidate that falls behind is timed briefly, and says little about those near the best.
_NOISE_BEHIND = 0.15
# A call this long is timed in a round or two, and so has that many times the usual variance.
_LONG_CALL, _FEW_ROUNDS = 0.02, 4
# Measurements that the prior's own spread counts for, against this task's.
_FAITH = 4
# The share of the prior's variance that the register tile settles.
_OF_TILE = 0.2
# Each depth's distortion until it is learned, and the schedules that this belief counts for.
_DISTORTION: dict[Depth, float] = {"band": 0.035, "tile": 0.08}
_FAITH_IN_DEPTH = 3
# A run that failed counts as this much slower than the best.
_FAILURE = log(2)


@dataclass(frozen=True)
class Forecast:
    """For each of some candidates."""

    mean: Array
    deviation: Array
    # For each depth: the standard deviation of the change in `mean` that one run there would bring.
    news: dict[RunDepth, Array]


@dataclass(frozen=True)
class _Observation:
    candidate: Candidate
    depth: RunDepth
    rival: Candidate | None  # a partial run says only how the candidate compares with its rival
    error: float  # against the prior
    behind: float


class Forecaster:
    """Of the history as it is now, which must have a best run."""

    def __init__(
        self, history: History, prior: Prior, pending: Sequence[tuple[Candidate, RunDepth]] = ()
    ) -> None:
        """`pending` runs are under way, and leave less to learn near them."""
        self._history, self._prior = history, prior
        self._best, self._seconds = history.winner, history.best_seconds
        of_tile = self._best.family.features.of_tile
        self._tile_weights = {n: w for n, w in prior.kernel.weights.items() if n in of_tile}
        seen = [*self._whole_runs(), *self._partial_runs()]
        known = seen + [
            _Observation(candidate, depth, None if depth == "whole" else self._best, 0, 0)
            for candidate, depth in pending
        ]
        rivals = (each.rival for each in known if each.rival)
        self._points = list(dict.fromkeys([self._best, *(o.candidate for o in known), *rivals]))
        self._depths = np.array([DEPTHS.index(each.depth) for each in known])
        self._signs = self._signs_of(known)

        own = np.diag([self._noise(o.depth) + (_NOISE_BEHIND * o.behind) ** 2 for o in known])
        # The covariance of a constant, by which this machine is faster or slower than the prior's.
        own += np.outer(self._depths == 0, self._depths == 0)
        correlations = self._correlations(self._points)
        for correlation, loading in zip(correlations, self._loadings, strict=True):
            paired = self._signs @ correlation @ self._signs.T
            own += paired * loading[np.ix_(self._depths, self._depths)]
        self._of_best = [correlation[0] for correlation in correlations]
        errors = np.array([each.error for each in seen])
        errors -= (self._depths[: len(seen)] == 0) * np.median(
            [each.error for each in seen if each.depth == "whole"]
        )
        self._solved = np.linalg.solve(own[: len(seen), : len(seen)], errors)
        self._inverse = np.linalg.inv(own)
        self._scale = (_FAITH + errors @ self._solved) / (_FAITH + len(seen) - 1)
        if history.partial_runs:
            # Parts that scatter wildly must be put to the test, not make everything look doubtful.
            # Nor may many near copies that ran as expected make other kernels look certain.
            self._scale = max(1, min(self._scale, self._surprise))

    def predict(self, candidates: Sequence[Candidate], depths: Sequence[RunDepth] = ()) -> Forecast:
        correlations = self._correlations(candidates)
        # With each observation, and with itself, of a candidate's difference from the best.
        shared = [(c - b) @ self._signs.T for c, b in zip(correlations, self._of_best, strict=True)]
        apart = [2 - 2 * correlation[:, 0] for correlation in correlations]

        def cross(depth: int) -> Array:
            pairs = zip(shared, self._loadings, strict=True)
            return np.asarray(sum(s * loading[depth, self._depths] for s, loading in pairs))

        def before(a: int, b: int) -> Array:
            pairs = zip(apart, self._loadings, strict=True)
            return np.asarray(sum(v * loading[a, b] for v, loading in pairs))

        whole = cross(0)
        scores = self._prior.scores(candidates) - self._prior.scores([self._best])
        mean = scores + whole[:, : len(self._solved)] @ self._solved
        news = {}
        for depth in depths:
            number = DEPTHS.index(depth)
            own = cross(number)
            explained = own @ self._inverse
            covariance = before(0, number) - (explained * whole).sum(1)
            variance = (before(number, number) - (explained * own).sum(1)).clip(0)
            news[depth] = np.abs(covariance) * np.sqrt(
                self._scale / (variance + self._noise(depth))
            )
        variance = (before(0, 0) - (whole @ self._inverse * whole).sum(1)).clip(0)
        return Forecast(mean, np.sqrt(self._scale * (variance + self._noise("whole"))), news)

    def has_no_band(self, candidate: Candidate) -> bool:
        return self._history.is_new(candidate.band_code)

    def is_unseen_kernel(self, candidate: Candidate) -> bool:
        return candidate.band_code not in self._kernels

    @cached_property
    def _kernels(self) -> set[str]:
        ran = *self._history.measured, *(run.candidate for run in self._history.partial_runs)
        return {candidate.band_code for candidate in ran}

    @cached_property
    def distortions(self) -> dict[Depth, float]:
        """How far a run at each depth typically lies from the whole run of the same schedule.

        It is on the prior's scale: where whole runs scatter widely too, a part is not blamed.
        """
        measured = self._history.measured
        noise = self._noise("whole") + self._prior.kernel.noise**2
        found = {}
        for depth, believed in _DISTORTION.items():
            squares = [believed**2] * _FAITH_IN_DEPTH
            for run in self._history.partial_runs:
                if run.depth != depth or not np.isfinite(run.ratio):
                    continue
                twins = [run.candidate] * (run.candidate in measured)
                if depth == "tile":
                    twins = [c for c in measured if c.parts[: len(run.prefix)] == run.prefix]
                twin = min(twins, key=lambda c: measured[c].seconds, default=None)
                if twin is None or run.rival not in measured:
                    continue
                ratio = measured[twin].seconds / measured[run.rival].seconds
                if 0 < ratio < np.inf:
                    expected = np.diff(self._prior.scores([run.rival, twin]))[0]
                    gap = self._error_of(run) - (log(ratio) - expected)
                    own_noise = noise + (_NOISE_BEHIND * log(ratio)) ** 2
                    squares.append(gap**2 / self._surprise - own_noise)
            # The worst gap is forgiven: one disturbed timing must not end a depth's use for good.
            found[depth] = sqrt(max(fmean(sorted(squares)[:-1]), (believed / 2) ** 2))
        return found

    @cached_property
    def _surprise(self) -> float:
        """The variance of the whole runs' errors, against what the prior expects."""
        runs, kernel = self._whole_runs(), self._prior.kernel
        errors = np.array([run.error for run in runs])
        behind = _NOISE_BEHIND * np.array([run.behind for run in runs])
        squares = (errors - np.median(errors)) ** 2 / (
            kernel.spread**2 + kernel.noise**2 + behind**2
        )
        return max(1.0, float(_FAITH + squares.sum()) / (_FAITH + len(runs) - 1))

    @cached_property
    def _loadings(self) -> tuple[Array, Array]:
        """Between any two depths, the covariance that follows the schedule, and the tile."""
        spread = self._prior.kernel.spread**2
        of_rest, of_tile = np.zeros((3, 3)), np.full((3, 3), _OF_TILE * spread)
        of_rest[:2, :2] = (1 - _OF_TILE) * spread
        # Half of a distortion is shared by similar schedules. The other half counts as noise.
        of_rest[1, 1] += self.distortions["band"] ** 2 / 2
        of_tile[2, 2] += self.distortions["tile"] ** 2 / 2
        return of_rest, of_tile

    def _noise(self, depth: RunDepth) -> float:
        """The variance that one run adds by itself."""
        noise = self._prior.kernel.noise**2
        if depth == "whole":
            return noise * (_FEW_ROUNDS if self._seconds > _LONG_CALL else 1)
        return noise + self.distortions[depth] ** 2 / 2

    def _correlations(self, candidates: Sequence[Candidate]) -> tuple[Array, Array]:
        by_tile = np.exp(-weighted(candidates, self._points, self._tile_weights))
        return self._prior.correlation(candidates, self._points), by_tile

    def _signs_of(self, observations: Sequence[_Observation]) -> Array:
        places = {point: place for place, point in enumerate(self._points)}
        signs = np.zeros((len(observations), len(places)))
        for row, observation in zip(signs, observations, strict=True):
            row[places[observation.candidate]] += 1
            if observation.rival:
                row[places[observation.rival]] -= 1
        return signs

    def _whole_runs(self) -> list[_Observation]:
        measured = self._history.measured
        order = list(measured)
        kept = sorted(order[:-_LATEST], key=lambda c: measured[c].seconds)[:_FASTEST]
        kept += order[-_LATEST:]
        times = [log(measured[candidate].seconds / self._seconds) for candidate in kept]
        times = [time if np.isfinite(time) else _FAILURE for time in times]
        return [
            _Observation(candidate, "whole", None, time - score, max(0, time))
            for candidate, time, score in zip(kept, times, self._prior.scores(kept), strict=True)
        ]

    def _partial_runs(self) -> list[_Observation]:
        runs = self._history.partial_runs
        fastest = sorted(runs, key=lambda run: run.seconds)
        leaders = firsts(fastest, lambda run: run.candidate.band_code)[:_KERNELS]
        kept = {id(r): r for r in (*fastest[:_FASTEST_BANDS], *leaders, *runs[-_LATEST_BANDS:])}
        return [
            _Observation(r.candidate, r.depth, r.rival, self._error_of(r), max(0, _log_ratio(r)))
            for r in kept.values()
        ]

    def _error_of(self, run: PartialRun) -> float:
        """By how much more than the prior thinks the whole op would trail its rival."""
        own, rival = run.candidate, run.rival
        if run.depth == "band":
            return _log_ratio(run) - self._prior.score(own) + self._prior.score(rival)
        # A register tile answers only for the share of the time that the products take.
        surprise = _log_ratio(run) - log(own.cost.products / rival.cost.products)
        return surprise * min(1, own.cost.products / own.estimate)


def _log_ratio(run: PartialRun) -> float:
    return log(run.ratio) if np.isfinite(run.ratio) else _FAILURE
