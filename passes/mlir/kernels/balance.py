"""Exact scalings that bring a matrix of weights to one size, before its parts are added up."""

from typing import NamedTuple

import numpy as np

from tilestep.schedules.elements import Array


class Balanced(NamedTuple):
    """`weights[k, c] * filter_scales[k] * channel_scales[c]` is the original weight.

    A scale is a power of two, or zero where all its weights are.
    """

    weights: Array
    channel_scales: Array
    filter_scales: Array


def balance(weights: Array) -> Balanced:
    """Each filter to a largest weight near 1, then each channel, then each filter by its RMS."""
    weights = weights.copy("K")
    peaks = _divide_out(weights, np.abs(weights).max(1, keepdims=True))
    channels = _divide_out(weights, np.abs(weights).max(0, keepdims=True))
    spreads = _divide_out(weights, np.sqrt(np.square(weights).mean(1, keepdims=True)))
    return Balanced(weights, channels.ravel(), (peaks * spreads).ravel())


def _divide_out(weights: Array, sizes: Array) -> Array:
    """In place, by the power of two at or below each size. Returns those."""
    powers = np.ldexp(np.ones_like(sizes), np.frexp(sizes)[1] - 1)
    weights /= powers
    return np.where(sizes > 0, powers, 0)
