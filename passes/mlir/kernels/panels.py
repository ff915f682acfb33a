"""The operands of paired products: a vector of pixels or of filters, balanced and packed.

A pair adds an input to a weight, so both must be of one size, and it rounds at the size of the
whole pixel and the whole filter. That is harmless while some of the pixel's strong inputs meet
weights that are not faint. A pixel with too few strong inputs to be sure of that is left to FMAs.
"""

import numpy as np

from tilestep.passes.mlir.kernels.balance import balance
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.multiply import PAIR_AND_FMA
from tilestep.schedules.elements import Array

# A panel has a vector for each channel, after these three.
# CORRECTION: minus the sum of the products within its pairs. SCALE: what balancing divided by.
# STRONG: how many strong inputs each pixel has, or how many the filters need.
CORRECTION, SCALE, STRONG, HEADER = range(4)
STEP = PAIR_AND_FMA.channels

# As shares of the root mean square of a pixel, and of a filter.
STRONG_INPUT, _FAINT_WEIGHT = 1 / 4, 1 / 24
_SPARE_INPUTS = 2  # that a pixel needs beyond a filter's faint weights


def panel_size(depth: int, lanes: int) -> int:
    return (HEADER + depth) * lanes


def as_panel(view: View, lanes: int) -> View:
    return view.laid_out({"c": lanes, "lane": 1})


def pack_filters(weights: Array, panels: Array) -> Array:
    """From channels by filters into zeroed panels. Returns the factors for the inputs."""
    (depth, filters), (count, _, lanes) = weights.shape, panels.shape
    transposed, channel_scales, filter_scales = balance(weights.T)
    # With mixed signs the corrections stay small, even where all inputs are positive.
    mixed = np.arange(depth, dtype=np.uint64) ** 2 * 2654435769 >> 31 & 1
    signs = np.where(mixed, np.float32(-1), np.float32(1))
    table = np.zeros((HEADER + depth, count * lanes), np.float32)
    header, balanced = table[:HEADER, :filters], table[HEADER:, :filters]
    np.multiply(transposed.T, signs[:, None], out=balanced)
    first, second = (balanced[i : depth // STEP * STEP : STEP] for i in (0, 1))
    sizes = np.sqrt(np.einsum("ck,ck->k", balanced, balanced) / np.float32(depth))
    faint = (np.abs(balanced) < _FAINT_WEIGHT * sizes).sum(0, np.int32)
    header[CORRECTION] = -np.einsum("ck,ck->k", first, second, dtype=np.float64)
    header[SCALE] = filter_scales
    # A channel without weights takes a factor of zero, so it is never strong.
    unused = np.count_nonzero(channel_scales == 0)
    header[STRONG] = np.maximum(faint - unused, 0) + _SPARE_INPUTS
    panels[...] = table.reshape(-1, count, lanes).swapaxes(0, 1)
    panels[:, STRONG] = panels[:, STRONG].max(1, keepdims=True)
    return np.asarray(channel_scales * signs)
