"""The outer loops that all algorithms share. Ranges count register tiles, or blocks of `c`."""

from collections.abc import Iterator, Sequence
from math import prod

from tilestep.passes.mlir.kernels.builder import Ix, least, loop, most
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div

Ranges = dict[str, tuple[Ix, Ix]]


def shares_of(worker: Ix, plan: Plan) -> Iterator[Ranges]:
    """The shares are dealt to the workers in turn."""
    ranges: Ranges = {axis: (0, cover.count) for axis, cover in plan.covers.items()}
    ranges["c"] = (0, ceil_div(plan.problem.channels, plan.channel_block))
    for number in loop(worker, prod(plan.shares.values()), plan.workers):
        for axis, parts in plan.shares.items():
            if parts > 1:
                part, count = number % parts, plan.covers[axis].count
                ranges[axis] = (part * count // parts, (part + 1) * count // parts)
                number //= parts
        yield ranges


def cache_tiles(plan: Plan, tiles: Sequence[Tile], ranges: Ranges) -> Iterator[Ranges]:
    if not tiles:
        yield ranges
        return
    tile, *inner = tiles
    start, stop = ranges[tile.axis]
    step = 1 if tile.axis == "c" else plan.tile_step(tile)
    for first in loop(start, stop, step):
        yield from cache_tiles(
            plan, inner, ranges | {tile.axis: (first, least(first + step, stop))}
        )


def start_of(cover: Cover, index: Ix) -> Ix:
    shortfall = most(0, index - cover.full) * (cover.size - cover.short_size) if cover.short else 0
    return index * cover.size - shortfall


def tiles_in(cover: Cover, start: Ix, stop: Ix) -> Iterator[tuple[Ix, int]]:
    """A loop over the tiles of each size. Gives the index and the size."""
    for index in loop(start, least(stop, cover.full)):
        yield index, cover.size
    if cover.short:
        for index in loop(most(start, cover.full), stop):
            yield index, cover.short_size
