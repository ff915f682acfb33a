"""When a tile is too uneven for Winograd, and must be summed in the plain way.

Every output of a tile rounds at the size of all the tile's inputs, and a NaN reaches them all. So
the tile's energy, its mean square, is compared with that of a few cores. A core is a patch of
inputs that several neighbouring windows all hold, and every window holds one.
"""

from itertools import pairwise, product

import numpy as np

from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.conv.winograd import Filtering
from tilestep.schedules.elements import Array

MOST_UNEVEN = 64  # the tile's energy over that of its quietest core
# Where an energy starts, and the least that a channel counts. Their product is not subnormal.
LEAST_ENERGY, _LEAST_SHARE = 2.0**-96, 2.0**-28


def places_read(filtering: Filtering) -> list[int]:
    """Along one axis, from the tile's first input, in steps of its gap."""
    starts = range(0, filtering.points * filtering.window.stride, filtering.window.stride)
    return [start + phase for start in starts for phase in range(filtering.phases)]


def core_patches(rows: Filtering, columns: Filtering) -> list[list[tuple[int, int]]]:
    """The pixels of each core, among `places_read`."""
    return [[*product(*pair)] for pair in product(_cores(rows), _cores(columns))]


def _cores(filtering: Filtering) -> list[range]:
    kernel, stride, outputs = filtering.window.kernel, filtering.window.stride, filtering.outputs
    # One pixel of few channels is often faint by chance, and a long filter leaves room for more.
    side = 1 if kernel <= 3 else 2
    count = ceil_div(outputs, (kernel - side) // stride + 1)
    groups = pairwise(i * outputs // count for i in range(count + 1))
    return [range((stop - 1) * stride, first * stride + kernel)[:2] for first, stop in groups]


def channel_weights(weights: Array) -> Array:
    """The factor by which each channel's inputs count, from how much the filters make of it.

    `weights` has the axes g, k, c, q, r, s. A faint filter has as much say as a loud one.
    """
    with np.errstate(all="ignore"):
        energies = np.einsum("kcqrs,kcqrs->kc", weights[0], weights[0])
        shares = np.nansum(energies / energies.sum(1, keepdims=True), 0)
        return np.asarray(np.sqrt(np.fmax(shares / shares.max(), _LEAST_SHARE)))
