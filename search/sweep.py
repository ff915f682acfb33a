"""Which machines of a sweep to simulate, and which of those are on the Pareto front.

A machine is a row of amounts, one for each resource, of which less is cheaper.
"""

import warnings
from collections.abc import Mapping

import numpy as np
from scipy.stats import norm

from tilestep.schedules.elements import Array

_TIE = 0.01  # a gain of less than this does not justify more of a resource


def pareto_front(amounts: Array, seconds: Array) -> Array:
    """Whether each is faster than every machine that has less of something and more of nothing."""
    others = _fastest_within(amounts, amounts, np.log(seconds))
    return np.asarray(np.log(seconds) < others - _TIE)


def next_machines(amounts: Array, known: Mapping[int, float], count: int) -> list[int]:
    """First the two corners. Then where a Gaussian process is least sure, and the front may lie.

    `known` has the seconds of those that were simulated.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    logs = np.log(amounts)
    points = (logs - logs.min(0)) / np.maximum(np.ptp(logs, axis=0), 1e-9)
    if not known:
        corners = int(points.sum(1).argmin()), int(points.sum(1).argmax())
        return list(dict.fromkeys(corners))[:count]
    seen, times = list(known), np.log([*known.values()])
    rivals, centre = _fastest_within(amounts, amounts[seen], times), times.mean()
    kernel = kernels.ConstantKernel() * kernels.Matern([1.0] * points.shape[1], (0.3, 10), nu=2.5)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = GaussianProcessRegressor(kernel, alpha=1e-4).fit(points[seen], times - centre)
    model = GaussianProcessRegressor(model.kernel_, alpha=1e-4, optimizer=None)
    for _ in range(min(count, len(points) - len(seen))):
        mean, deviation = model.fit(points[seen], times - centre).predict(points, return_std=True)
        worth = deviation * (0.1 + norm.cdf(rivals - _TIE, mean + centre, deviation + 1e-9))
        worth[seen] = -1
        seen.append(chosen := int(worth.argmax()))
        times = np.append(times, mean[chosen] + centre)  # believed, until the batch is simulated
    return seen[len(known) :]


def _fastest_within(amounts: Array, others: Array, times: Array) -> Array:
    """For each row, the least time among the others that are cheaper."""
    best = np.full(len(amounts), np.inf)
    for other, time in zip(others, times, strict=True):
        is_cheaper = (other <= amounts).all(1) & (other < amounts).any(1)
        best[is_cheaper] = np.minimum(best[is_cheaper], time)
    return best
