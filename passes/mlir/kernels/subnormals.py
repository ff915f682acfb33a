"""Training can leave subnormal weights, and Intel cores multiply those very slowly."""

import numpy as np

from tilestep.schedules.elements import Array

# A dropped weight is at least this much smaller than the largest of its filter.
_NEGLIGIBLE = 2.0**-64


def without_subnormals(weights: Array) -> Array:
    """Of weights with the axes g, k, c, q, r, s. A filter that is faint throughout keeps them."""
    if weights.dtype not in (np.float32, np.float64):
        return weights
    sizes = np.abs(weights)
    is_subnormal = (sizes < np.finfo(weights.dtype).smallest_normal) & (sizes > 0)
    if not is_subnormal.any():
        return weights
    largest = sizes.max((2, 3, 4, 5), keepdims=True)
    return np.where(is_subnormal & (sizes <= _NEGLIGIBLE * largest), 0, weights)
