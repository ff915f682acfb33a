"""Keeps prefetches inside their buffers.

One that meets a page which is unreadable, or was never touched, walks the page tables every time.
That can make a kernel several times slower, and a user's buffer may end at such a page.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple
from zlib import crc32

from tilestep.passes.mlir.kernels.builder import Ix, as_size, least, most, once_a_call, run_time
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.blocks import offset_of
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.sizes import is_open, typical


class Bounds(NamedTuple):
    start: View
    size: int  # in elements

    def clamped(self, view: View, reach: int) -> View | None:
        """The nearest view that is still inside so many elements on, if the buffer has one."""
        if typical(reach) >= typical(self.size):
            return None
        first = self.start.offset
        return replace(view, offset=most(first, least(view.offset, first + self.size - 1 - reach)))


class Stream(NamedTuple):
    view: View
    bounds: Bounds

    def at(self, **position: Ix) -> "Stream":
        return Stream(self.view.at(position), self.bounds)


def kept_inside(streams: Iterable[Stream], steps: Mapping[str, int]) -> tuple[View, ...]:
    """For a register tile that takes so many steps along each axis."""
    last = {axis: count - 1 for axis, count in steps.items()}
    views = (
        bounds.clamped(view, offset_of(view.strides, last) + view.stride("c"))
        for view, bounds in streams
    )
    return tuple(filter(None, views))


def pace(elements: int, steps: int) -> int:
    """The stride of a stream that covers so many elements in so many steps."""
    if not is_open(elements, steps):
        return ceil_div(elements, steps)
    with once_a_call():
        stride = (run_time(elements) + (steps - 1)) // run_time(steps)
        name = f"pace{crc32(repr((elements, steps)).encode())}"
        return as_size(stride, name, ceil_div(typical(elements), typical(steps)))


def image_bounds(plan: Plan, image: View) -> Bounds:
    extents = plan.packed_image_extents if plan.packs_image else plan.problem.image_extents
    return _bounds(image, extents)


def output_bounds(plan: Plan, output: View) -> Bounds:
    return _bounds(output, plan.problem.output_extents)


def _bounds(view: View, extents: Mapping[str, int]) -> Bounds:
    return Bounds(view, 1 + offset_of(view.strides, {a: n - 1 for a, n in extents.items()}))
