"""From the terms of ops to their times: factors that are learned on a real machine.

Each factor belongs to one term, so what it has learned follows that term to another machine.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from scipy.optimize import least_squares

from tilestep.passes.simulated.terms import Terms
from tilestep.schedules.elements import Array

# Before measuring, the mean and deviation of each factor's logarithm. The last two are powers.
_BELIEFS = {
    "core": (0.0, 0.2),  # for all that follows the clock
    "products": (0.05, 0.1),
    "sliding products": (0.1, 0.3),
    "transforms": (0.1, 0.3),
    "near": (0.0, 0.3),
    "far": (0.0, 0.4),
    "weights": (0.0, 0.4),
    "elementwise": (0.1, 0.3),
    "opinion": (0.4, 0.2),
    # Cores wait for the slowest, and for each other's data. One core's calibration cannot see it.
    "doublings": (0.12, 0.06),
}
_MEANS, _DEVIATIONS = np.array([*_BELIEFS.values()]).T
_SCATTER = 0.15  # of one op about its prediction, until that is learned
# What no calibration on one machine can see of another, for a whole model.
_TRANSFER = 0.08
_STEP = 1e-4


@dataclass(frozen=True)
class Estimate:
    seconds: float
    deviation: float  # of its logarithm


class Correction(msgspec.Struct, frozen=True):
    factors: list[float]
    covariance: list[list[float]]
    scatter: float

    @staticmethod
    def learned(terms: Sequence[Terms], seconds: Sequence[float]) -> "Correction":
        """The likeliest factors. An op counts by the root of its time, as a total is the aim."""
        weights = np.sqrt(np.array(seconds) / np.mean(seconds)) ** 0.5

        def errors(factors: Array) -> Array:
            return np.asarray(weights * np.log(_seconds(terms, factors) / seconds))

        def surprises(factors: Array) -> Array:
            return np.concatenate([errors(factors) / _SCATTER, (factors - _MEANS) / _DEVIATIONS])

        fit = least_squares(surprises, _MEANS, loss="soft_l1", f_scale=2)
        scatter = float(np.sqrt(np.mean(errors(fit.x) ** 2)))
        return Correction(fit.x.tolist(), np.linalg.inv(fit.jac.T @ fit.jac).tolist(), scatter)

    def seconds(self, terms: Sequence[Terms]) -> Array:
        return _seconds(terms, np.array(self.factors))

    def total(self, terms: Sequence[Terms], counts: Sequence[int]) -> Estimate:
        """The factors' errors are common to all ops. The scatter is each op's own."""
        each = self.seconds(terms) * counts
        nudged = (_seconds(terms, x) @ counts for x in self.factors + _STEP * np.eye(len(_MEANS)))
        slopes = np.log(np.array([*nudged]) / each.sum()) / _STEP
        own = self.scatter**2 * (each**2).sum() / each.sum() ** 2
        variance = slopes @ self.covariance @ slopes + own + _TRANSFER**2
        return Estimate(float(each.sum()), float(np.sqrt(variance)))

    def bound(self, terms: Terms) -> str:
        """What it spends the most on."""
        parts = _parts([terms], np.array(self.factors))
        return max(parts, key=lambda name: parts[name][0])


def _parts(terms: Sequence[Terms], factors: Array) -> dict[str, Array]:
    own = Terms(*np.array(terms, float).T)
    core, products, sliding, transforms, near, far, weights, elementwise = np.exp(factors[:-2])
    return {
        "arithmetic": own.products * core * products * sliding**own.slides,
        "transforms": own.transforms * core * transforms,
        "elementwise work": own.elementwise * core * elementwise,
        "L2": own.near * core * near,
        "activations beyond L2": own.far * far,
        "weights beyond L2": own.weights * weights,
        "calls and scalar loops": own.fixed * np.ones(len(terms)),
        "subnormal numbers": own.stalls,
    }


def _seconds(terms: Sequence[Terms], factors: Array) -> Array:
    """They overlap as in the one-shot model."""
    own = Terms(*np.array(terms, float).T)
    products, transforms, elementwise, near, far, weights, *rest = _parts(terms, factors).values()
    scale = (0.05 * near + far + weights) / (0.05 * own.near + own.far + own.weights + 1e-15)
    busy = products + elementwise + own.exposed * scale
    slowest = np.maximum.reduce([busy, near, 1.1 * (far + weights)])
    powers = factors[-2] * own.opinion + factors[-1] * own.doublings
    return np.asarray((slowest + transforms) * np.exp(powers) + sum(rest))
