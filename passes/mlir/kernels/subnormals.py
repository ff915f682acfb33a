"""Training can leave subnormal weights, and Intel cores multiply those very slowly."""

import numpy as np

from tilestep.schedules.elements import Array

# A dropped weight is at least this much smaller than the largest of its filter.
_NEGLIGIBLE = 2.0**-64
_PIECE = 1 << 15  # elements, whose temporaries stay in the cache


def without_subnormals(weights: Array) -> Array:
    """Of weights with the axes g, k, c, q, r, s. A filter that is faint throughout keeps them."""
    if weights.dtype not in (np.float32, np.float64):
        return weights
    pieces = np.nditer(weights, ["external_loop", "buffered", "zerosize_ok"], buffersize=_PIECE)
    if not any(_is_subnormal(np.abs(piece)).any() for piece in pieces):
        return weights
    sizes = np.abs(weights)
    largest = sizes.max((2, 3, 4, 5), keepdims=True)
    return np.where(_is_subnormal(sizes) & (sizes <= _NEGLIGIBLE * largest), 0, weights)


def _is_subnormal(sizes: Array) -> Array:
    return np.asarray((sizes < np.finfo(sizes.dtype).smallest_normal) & (sizes > 0))
