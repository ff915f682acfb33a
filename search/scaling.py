"""Fits a time in the performance-model normal form: sums of products of powers and logarithms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import inf, log2, prod

import numpy as np
from scipy.optimize import nnls

from tilestep.schedules.elements import Array

SizePoint = tuple[int, ...]
# A parameter's exponent, and that of its logarithm.
Factor = tuple[float, int]
Term = tuple[Factor, ...]

_POWERS: list[Factor] = [(power, 0) for power in (0, 1, 2, 3, 0.5, 1.5)]
_GROWING = [*_POWERS, (0, 1), (1, 1), (2, 1)]
_SHRINKING: list[Factor] = [(0, 0), (-1, 0), (-0.5, 0), (-1, 1), (0, 1)]
_MOST_TERMS, _SCREENED = 3, 24
# Noise can always be fitted by something odd, which then extrapolates badly. So each further
# term or half power must lower the error by this factor, and a logarithm by its square: the step
# from one cache level to the next looks like one, but ends.
_PARSIMONY = 1.3
_NOISE = 0.03


@dataclass(frozen=True)
class ScalingLaw:
    names: tuple[str, ...]
    terms: tuple[Term, ...]
    coefficients: tuple[float, ...]  # seconds
    error: float  # mean relative error on points left out of the fit

    def __call__(self, point: SizePoint) -> float:
        return float(_columns(self.terms, np.array([point], float))[0] @ self.coefficients)

    def __str__(self) -> str:
        def spelt(term: Term, seconds: float) -> str:
            factors = [f"{seconds * 1e6:.3g} us"]
            for name, (power, logs) in zip(self.names, term, strict=True):
                if power:
                    factors.append(name if power == 1 else f"{name}^{power:g}")
                factors += [f"log2(2 {name})"] * logs
            return " × ".join(factors)

        pairs = zip(self.terms, self.coefficients, strict=True)
        return " + ".join(spelt(term, seconds) for term, seconds in pairs if seconds)


def fit(degrees: Mapping[str, int], samples: Mapping[SizePoint, float]) -> ScalingLaw:
    """Terms are added one at a time, by cross-validation. No coefficient is negative.

    `degrees` are the parameters' powers in the amount of work. In the end the time can grow no
    slower than that, and only by a logarithm faster, which a few small samples would not show.
    """
    points, times = np.array(list(samples), float), np.array(list(samples.values()))
    choices = (
        _SHRINKING if n < 0 else [f for f in _GROWING if f[0] <= n] for n in degrees.values()
    )
    pool = list(product(*choices))
    leading = [i for i, term in enumerate(pool) if [p for p, _ in term] == [*degrees.values()]]
    # Divided by the times, so that least squares weighs relative errors.
    columns = _columns(pool, points) / times[:, None]
    columns /= (lengths := np.linalg.norm(columns, axis=0))
    oddity = np.array([sum(2 * logs + (power % 1 > 0) for power, logs in term) for term in pool])

    def badness(chosen: list[int]) -> float:
        complexity = len(chosen) - 0.7 * (0 in chosen) + oddity[chosen].sum()
        return float((_left_out_error(columns[:, chosen]) + _NOISE) * _PARSIMONY**complexity)

    def extensions(chosen: list[int]) -> list[list[int]]:
        """By the terms that best explain what is left, and by the plainest of the good ones."""
        basis, _ = np.linalg.qr(columns[:, chosen])
        rest, left = (x - basis @ (basis.T @ x) for x in (columns, np.ones(len(times))))
        gain = left @ rest / (np.linalg.norm(rest, axis=0) + 1e-9)
        unexplained = np.sqrt((left @ left - gain.clip(0) ** 2).clip(0) / len(times))
        order = ((unexplained + _NOISE) * _PARSIMONY**oddity).argsort()[:_SCREENED]
        return [[*chosen, int(i)] for i in order if i not in chosen]

    beam = [[i] for i in leading]
    tried = list(beam)
    for _ in range(min(_MOST_TERMS, len(times) // 2) - 1):
        beam = sorted((longer for chosen in beam for longer in extensions(chosen)), key=badness)[:8]
        tried += beam
    best = sorted(min(tried, key=badness))
    coefficients = (nnls(columns[:, best], np.ones(len(times)))[0] / lengths[best]).tolist()
    terms, error = tuple(pool[i] for i in best), _left_out_error(columns[:, best])
    return ScalingLaw(tuple(degrees), terms, tuple(coefficients), error)


def sample_until_satisfied(
    grid: Mapping[str, Sequence[int]],
    cost: Callable[[SizePoint], float],
    measure: Callable[[SizePoint], float],
    tolerance: float,
) -> tuple[ScalingLaw, dict[SizePoint, float]]:
    """The cheapest points first, until the formula foretells each next one and cross-validates.

    `cost` is a point's work. It starts with a line along each parameter, from the cheap corner.
    """
    points = sorted(product(*grid.values()), key=cost)
    degrees = {name: _degree(cost, grid, name) for name in grid}
    lines = [p for p in points if sum(a != b for a, b in zip(p, points[0], strict=True)) <= 1]
    # The far corner shows how the parameters combine, which no line from the near one does.
    diagonal = zip(
        *(sorted(values, reverse=name == "threads") for name, values in grid.items()), strict=False
    )
    samples = {point: measure(point) for point in dict.fromkeys([*lines, *list(diagonal)[:-1]])}
    formula, foretold = fit(degrees, samples), 0
    for point in (point for point in points if point not in samples):
        if foretold >= 2 and formula.error <= tolerance:
            break
        samples[point] = measure(point)
        foretold = foretold + 1 if abs(formula(point) / samples[point] - 1) <= 2 * tolerance else 0
        formula = fit(degrees, samples)
    return formula, samples


def _degree(
    cost: Callable[[SizePoint], float], grid: Mapping[str, Sequence[int]], name: str
) -> int:
    near, far = (
        tuple(max(v) * (n if own == name else 1) for own, v in grid.items()) for n in (64, 128)
    )
    return round(log2(cost(far) / cost(near)))


def _columns(terms: Sequence[Term], points: Array) -> Array:
    """The logarithm is of twice the value, so that a term does not vanish at 1."""
    return np.array(
        [
            prod(x**p * np.log2(2 * x) ** logs for x, (p, logs) in zip(points.T, term, strict=True))
            for term in terms
        ]
    ).T


def _left_out_error(columns: Array) -> float:
    """Leave-one-out, in closed form."""
    inverse = np.linalg.pinv(columns)
    coefficients, leverage = inverse.sum(1), (columns * inverse.T).sum(1)
    if coefficients.min() <= 0 or leverage.max() > 0.999:
        return inf
    return float(np.abs((1 - columns @ coefficients) / (1 - leverage)).mean())
