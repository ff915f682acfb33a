"""Where the inputs of a plain convolution's pixel lie, when all pixels are numbered along `t`."""

from math import prod
from typing import NamedTuple

from tilestep.passes.mlir.kernels.builder import Condition, Ix, both, is_less, least, most
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.problem import SPATIAL_AXES, Window

Extents = dict[str, int]  # of the output, along n, d, h and w


def place_of(extents: Extents, t: Ix) -> dict[str, Ix]:
    outermost, *inner = [axis for axis, extent in extents.items() if extent != 1] or ["w"]
    place: dict[str, Ix] = dict.fromkeys(extents, 0)
    for axis in reversed(inner):
        place[axis], t = t % extents[axis], t // extents[axis]
    return place | {outermost: t}


class Patch(NamedTuple):
    extents: Extents
    windows: tuple[Window, ...]
    channels: int

    @property
    def taps(self) -> int:
        return prod(window.kernel for window in self.windows)

    @property
    def depth(self) -> int:
        return self.taps * self.channels

    def under_tap(self, image: View, place: dict[str, Ix], tap: Ix) -> tuple[View, Condition]:
        """The nearest input pixel, and whether it is the one under the tap."""
        source = image.at(n=place["n"])
        is_inside: Condition = True
        for axis, window in zip(SPATIAL_AXES[::-1], self.windows[::-1], strict=True):
            shift, tap = tap % window.kernel * window.dilation - window.pad, tap // window.kernel
            at = place[axis] * window.stride + shift
            if window.is_padded:
                exists = both(is_less(-1, at), is_less(at, window.size))
                at, is_inside = most(0, least(at, window.size - 1)), both(is_inside, exists)
            source = source.at({axis: at})
        return source, is_inside
