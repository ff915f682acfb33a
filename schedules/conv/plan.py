"""A plan: a schedule of a nest's loops with nothing left open."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import ClassVar

from tilestep.schedules.conv.blocks import Block
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.problem import (
    SPATIAL_AXES,
    Operand,
    Problem,
    Window,
    ceil_div,
    round_up,
)
from tilestep.schedules.families import families
from tilestep.schedules.protocols import Family
from tilestep.schedules.sizes import is_open, typical

# Where a packed image or output keeps its axes, for each vector axis.
PACKED_ORDER = {"k": "ndhwg{}", "g": "ndhw{}g", "w": "ng{}dhw"}
# Up to this stride, a vector is cheaply picked out of contiguous loads.
MAX_SHUFFLED_STRIDE = 4
_MOST_BLOCKS = 2048


@dataclass(frozen=True)
class Plan:
    """All that a kernel generator needs to know."""

    nest: Nest
    vector: str
    lanes: int
    registers: dict[str, int]
    unroll: dict[str, int]
    shares: dict[str, int]
    tiles: tuple[Tile, ...]
    order: tuple[str, ...]
    packs: tuple[str, ...]  # those asked for; see the `packs_` properties for those made
    prefetches: tuple[str, ...]
    multiplies: ClassVar[bool] = True

    @property
    def problem(self) -> Problem:
        return self.nest.problem

    @property
    def family(self) -> Family:
        return families()[self.nest.algorithm.family]

    @cached_property
    def covers(self) -> dict[str, Cover]:
        """The register tiles along each axis."""
        covers = {}
        for axis, extent in self.nest.extents.items():
            is_spread = axis in SPATIAL_AXES and self.problem.window(axis).spread > 1
            in_blocks = axis in ("g", "k", self.vector) or is_spread or self.is_open(axis)
            cover = Cover.blocks if in_blocks else Cover.even
            covers[axis] = cover(extent, self.registers.get(axis, 1))
        return covers

    def is_open(self, axis: str) -> bool:
        """Whether its outputs, or the inputs under them, are counted only at run time."""
        is_slid = axis in SPATIAL_AXES and self.problem.window(axis).is_open
        return is_slid or is_open(self.nest.extents[axis])

    def tile_step(self, tile: Tile) -> int:
        """A cache tile's size in register tiles, or in channels for `c`."""
        if tile.axis == "c":
            return tile.size
        cover = self.covers[tile.axis]
        is_whole = tile.size >= self.nest.extents[tile.axis]
        return cover.count if is_whole else max(1, tile.size // cover.size)

    @cached_property
    def channel_block(self) -> int:
        sizes = (tile.size for tile in self.tiles if tile.axis == "c")
        channels = self.problem.channels
        block = min([channels, *sizes])
        # The blocks' sums are added one after another, so their count bounds the rounding.
        return block if is_open(channels) else block * ceil_div(channels, block * _MOST_BLOCKS)

    @property
    def channel_blocks(self) -> int:
        channels = self.problem.channels
        return 1 if is_open(channels) else ceil_div(channels, self.channel_block)

    @cached_property
    def filters_follow_channels(self) -> bool:
        """Whether a block of channels meets several of filters before the next one does."""
        loops = [tile.axis for tile in self.tiles] + list(self.order)
        inside = loops[loops.index("c") :] if "c" in loops else []
        return "k" in inside and self.inner_trips("k") > 1

    @cached_property
    def dials(self) -> dict[str, int]:
        """Constants here, and unknowns in a steered plan."""
        return self.nest.dials(self)

    @property
    def issued_flops(self) -> float:
        """Operations that the register tiles do, idle lanes included."""
        extent = self.nest.extents[self.vector]
        return self.nest.flops * round_up(extent, self.lanes) / extent

    @cached_property
    def workers(self) -> int:
        """The most threads that it may use."""
        threads = self.nest.task.threads
        is_ruled = is_open(threads, self.nest.flops)
        return threads if is_ruled else min(threads, prod(self.shares.values()))

    def inner_trips(self, axis: str) -> int:
        """Register tiles along `axis` in the innermost cache tile, at typical sizes."""
        share = ceil_div(typical(self.covers[axis].count), self.shares.get(axis, 1))
        return min([share, *(self.tile_step(tile) for tile in self.tiles if tile.axis == axis)])

    @cached_property
    def packs_image(self) -> bool:
        is_widened = len(self.problem.widen_image) > 1 and not self.nest.widens_in_place(self)
        if "image" in self.packs or is_widened or not self._follows(self.problem.image):
            return True
        return self.nest.needs_packed_image(self)

    @cached_property
    def packs_weights(self) -> bool:
        problem = self.problem
        if problem.weights is None:
            return False
        if problem.constant_weights or self.nest.needs_packed_weights() or "weights" in self.packs:
            return True
        return len(problem.widen_weights) > 1 or problem.weights.stride(self.vector) > 1

    @cached_property
    def packs_output(self) -> bool:
        problem = self.problem
        if "output" in self.packs or problem.output.stride(self.vector) > 1:
            return True
        if not all(map(self._follows, (problem.output, *problem.extras))):
            return True
        holds_partial_sums = problem.accumulate or self.channel_block < problem.channels
        return holds_partial_sums and problem.output.type != problem.compute

    @property
    def extensions(self) -> tuple[str, ...]:
        """Of the instruction set, that its kernel uses."""
        return self.nest.instruction.extensions if self.nest.instruction else ()

    def has_vectors_of(self, block: Block) -> bool:
        """Whether each vector of a register tile is one such block."""
        is_along = (self.vector, self.lanes) == (block.axis, block.size)
        return is_along and self.covers[block.axis].size % block.size == 0

    def _follows(self, operand: Operand) -> bool:
        return operand.block is None or self.nest.follows_blocks(self, operand.block)

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """The windows over the image that the kernel reads: a packed one holds its padding."""
        if not (self.packs_image and self.nest.packs_padding()):
            return self.problem.windows
        return tuple(
            w if w.spread > 1 else replace(w, size=w.reach, pad=0) for w in self.problem.windows
        )

    def packed_order(self, operand: str) -> str:
        return PACKED_ORDER[self.vector].format("c" if operand == "image" else "k")

    @property
    def packed_image_extents(self) -> dict[str, int]:
        sizes = {axis: w.size for axis, w in zip(SPATIAL_AXES, self.windows, strict=True)}
        return self.problem.image_extents | sizes

    @property
    def packed_image(self) -> Operand:
        order = self.packed_order("image")
        return Operand.dense(self.problem.compute, self.packed_image_extents, order)

    @property
    def packed_output(self) -> Operand:
        order = self.packed_order("output")
        return Operand.dense(self.problem.compute, self.problem.output_extents, order)


def vectors_in(sizes: dict[str, int], axes: str, vector: str, lanes: int) -> int:
    """Registers that hold a tile of these sizes, for an operand that varies along `axes`."""
    count = 1
    for axis, size in sizes.items():
        if axis in axes:
            count *= ceil_div(size, lanes) if axis == vector else size
    return count


def registers_needed(sizes: dict[str, int], vector: str, lanes: int) -> int:
    """The sums, the smaller operand of one step, and one register to stream the other through."""
    sums, pixels, weights = (vectors_in(sizes, a, vector, lanes) for a in ("ngkdhwt", "ndhwt", "k"))
    return sums + min(pixels, weights) + 1
