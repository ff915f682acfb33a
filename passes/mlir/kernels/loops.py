"""The outer loops that all algorithms share. Ranges count register tiles, or blocks of `c`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    both,
    is_less,
    least,
    loop,
    most,
    opaque,
    run_time,
    when,
)
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.sizes import typical

Ranges = dict[str, tuple[Ix, Ix]]
# The last tile of an open axis is rounded up to one of a few sizes, as each must be compiled.
_MOST_LAST_SIZES = 4
_ROUNDED_SHARE = 16  # one part in so many of a typical axis may be lost to that


def copying(plan: Plan) -> Iterator[None]:
    """For work on a whole operand, which a steered kernel leaves out of a band."""
    return when(is_less(0, plan.dials["copies"]))


def cache_tiles(plan: Plan, tiles: Sequence[Tile], ranges: Ranges) -> Iterator[Ranges]:
    if not tiles:
        yield ranges
        return
    tile, *inner = tiles
    start, stop = ranges[tile.axis]
    step: Ix = 1 if tile.axis == "c" else plan.tile_step(tile)
    if step != 1 and plan.is_open(tile.axis):
        # Even ones, so that no pass over the other operand serves only a few tiles.
        count = most(1, stop - start)
        trips = (count + step - 1) // step
        step = (count + trips - 1) // trips
    for first in loop(start, stop, step):
        yield from cache_tiles(
            plan, inner, ranges | {tile.axis: (first, least(first + step, stop))}
        )


def last_tiles(plan: Plan, axis: str) -> Iterator[tuple[int, Condition]]:
    """The sizes of tile that may follow the whole ones of an open axis, and whether each does."""
    size, extent = plan.covers[axis].size, plan.nest.extents[axis]
    unit = plan.lanes if axis == plan.vector else 1
    step = max(typical(extent) // _ROUNDED_SHARE, ceil_div(size, _MOST_LAST_SIZES))
    sizes = {0, size}
    if step < size and axis in (plan.vector, plan.nest.row_axis):
        usual = (*range(step, size, step), typical(extent) % size)
        sizes |= {min(size, round_up(n, unit)) for n in usual}
    rest = extent % size
    for shorter, own in pairwise(sorted(sizes)):
        is_last = both(is_less(shorter, rest), own == size or is_less(rest, own + 1))
        if is_last is not False:
            yield own, is_last


def start_of(cover: Cover, index: Ix) -> Ix:
    shortfall = most(0, index - cover.full) * (cover.size - cover.short_size) if cover.short else 0
    return index * cover.size - shortfall


def tiles_in(plan: Plan, axis: str, start: Ix, stop: Ix) -> Iterator[tuple[Ix, int]]:
    """A loop over the tiles of each size. Gives the index and the size."""
    cover = plan.covers[axis]
    whole = plan.nest.extents[axis] // cover.size if plan.is_open(axis) else cover.full
    for index in loop(start, least(stop, whole)):
        yield opaque(index), cover.size
    if plan.is_open(axis):
        for size, is_last in last_tiles(plan, axis):
            for _ in when(both(is_last, is_less(most(start, whole), stop))):
                yield run_time(whole), size  # a size could not be divided by another
    elif cover.short:
        for index in loop(most(start, cover.full), stop):
            yield opaque(index), cover.short_size
