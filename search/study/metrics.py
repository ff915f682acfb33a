"""How well predicted times agree with measured ones. Both are logarithms."""

import numpy as np
from scipy.stats import spearmanr

from tilestep.schedules.elements import Array

TARGETS = (0.7, 0.8, 0.85, 0.9, 0.95, 0.98)


def percentage_error(predicted: Array, measured: Array) -> float:
    return float(100 * np.abs(np.expm1(predicted - measured)).mean())


def rank_correlation(predicted: Array, measured: Array) -> float:
    is_flat = np.ptp(predicted) == 0 or np.ptp(measured) == 0
    return 0.0 if is_flat else float(spearmanr(predicted, measured).statistic)


def agreement(predicted: Array, measured: Array) -> tuple[float, float]:
    """Of plain values, and no logarithms: their median ratio, and their rank correlation."""
    return float(np.median(predicted / measured)), rank_correlation(predicted, measured)


def pairwise_ordering(predicted: Array, measured: Array) -> float:
    """The share of pairs that are put in the right order. A tie is half right."""
    truth, guess = (np.sign(x[:, None] - x) for x in (measured, predicted))
    return float(((1 + truth * guess) / 2)[truth != 0].mean())


def precision_and_recall(predicted: Array, measured: Array) -> Array:
    """For each of TARGETS: of those predicted within that share of the best, how many are, and of
    those that are, how many were predicted."""
    margins = -np.log(TARGETS)[:, None]
    chosen, good = (x - x.min() <= margins for x in (predicted, measured))
    hits = (chosen & good).sum(1)
    return np.array([hits / chosen.sum(1), hits / good.sum(1)])
