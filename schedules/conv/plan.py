"""A task's loops under one algorithm, and the plan: a schedule of them with nothing left open."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import ClassVar

from tilestep.schedules.conv.blocks import Block
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.decisions import Algorithm, Tile
from tilestep.schedules.conv.multiply import FMA, Multiply
from tilestep.schedules.conv.problem import (
    SPATIAL_AXES,
    Operand,
    Problem,
    Task,
    Window,
    ceil_div,
    round_up,
)
from tilestep.schedules.cpu.dots import Instruction
from tilestep.schedules.elements import size_of
from tilestep.schedules.families import families
from tilestep.schedules.protocols import Family, Option
from tilestep.schedules.sizes import is_open, typical

# Where a packed image or output keeps its axes, for each vector axis.
PACKED_ORDER = {"k": "ndhwg{}", "g": "ndhw{}g", "w": "ng{}dhw"}
# Up to this stride, a vector is cheaply picked out of contiguous loads.
MAX_SHUFFLED_STRIDE = 4
_MOST_BLOCKS = 2048
_FETCHED = ("weights", "image", "output")


@dataclass(frozen=True)
class Work:
    """What an algorithm adds to its register tiles, or saves of them."""

    products: float  # a factor on their time
    transform_slots: float  # issue slots of all threads
    near: float  # bytes that one thread reads from L2
    far: float  # bytes of activations from further away
    weights: float  # and of weights


@dataclass(frozen=True)
class Nest(ABC):
    """All that the shared rules ask of a family."""

    task: Task
    algorithm: Algorithm

    # Whether it multiplies other values than the source's, and so is more than its loops reordered.
    is_transformed: ClassVar[bool]
    row_axis: ClassVar[str]  # the innermost axis of pixels
    vector_axes: ClassVar[str]
    reduction_axes: ClassVar[str]
    store_slots: ClassVar[int]  # what it costs to store a vector of sums
    multiply: ClassVar[Multiply] = FMA

    def __repr__(self) -> str:
        """Routines are named by a hash of this, which a subclass's name must not change."""
        return f"Nest(task={self.task!r}, algorithm={self.algorithm!r})"

    # Its shape.

    @cached_property
    def problem(self) -> Problem:
        """As the loops see it."""
        return self.task.problem

    @cached_property
    @abstractmethod
    def extents(self) -> dict[str, int]:
        """The axes along which outputs are independent."""

    @cached_property
    def points(self) -> tuple[int, int]:
        """The rows and columns of a transformed tile. Each point is a matrix product of its own."""
        return 1, 1

    @cached_property
    def instruction(self) -> Instruction | None:
        """That multiplies, if not the plain one of the compute type."""
        return None

    @property
    def tile_algorithm(self) -> Algorithm | None:
        """The simplest that has the same register tile, if the plain sum of products has not."""
        return None

    @property
    def transforms(self) -> tuple[Algorithm, Window, Window] | None:
        """The simplest algorithm with the same transforms, and a tile's rows and columns."""
        return None

    @property
    def weight_type(self) -> str:
        """Of packed weights."""
        return self.problem.compute

    @property
    def channels(self) -> int:
        return self.problem.channels

    @cached_property
    def products(self) -> int:
        """Multiplications for each of `channels`, for one element of `extents`."""
        return self.problem.taps

    @property
    def packed_products(self) -> int:
        """Those that its weights were packed for, which may be a larger tile's."""
        return self.products

    @property
    def unread(self) -> tuple[int, int, int] | None:
        """Of such a packing: the points that end a row, their channels, and those of whole rows."""
        return None

    @property
    def depth(self) -> int:
        return self.products * self.channels

    @property
    def weight_bytes(self) -> int:
        """After their transform."""
        count = self.depth * self.extents["k"] * self.problem.groups
        return count * size_of(self.weight_type) if self.problem.weights else 0

    @cached_property
    def flops(self) -> int:
        """Operations that the register tiles do under this algorithm, idle lanes aside."""
        fmas = ceil_div(self.depth * self.multiply.fmas, self.multiply.channels)
        return 2 * prod(self.extents.values()) * fmas

    @abstractmethod
    def reduction(self, plan: Plan) -> dict[str, int]:
        """The trips along `q`, `r`, `s` and `c` in one call of a register tile."""

    # What it allows.

    @abstractmethod
    def objection(self) -> str | None:
        """Why the algorithm does not apply to the task. Nothing else is asked until it does."""

    @property
    def tileable(self) -> dict[str, int]:
        """The axes that take cache tiles, with their extents."""
        return self.extents

    def may_nest(self, outer: Tile, inner: Tile) -> bool:
        """Of two cache tiles along one axis."""
        return inner.size <= outer.size

    def order_objection(self, axes: tuple[str, ...]) -> str | None:
        return None

    def plan_objection(self, plan: Plan) -> str | None:
        """Why its kernel cannot follow decisions that are each legal alone."""
        return None

    @abstractmethod
    def needs_packed_image(self, plan: Plan) -> bool: ...

    def widens_in_place(self, plan: Plan) -> bool:
        """Whether its kernel can widen the image as it loads it."""
        return False

    def follows_blocks(self, plan: Plan, block: Block) -> bool:
        """Whether its kernel takes an operand with such blocks in place. If not, it gets a copy."""
        return False

    def needs_packed_weights(self) -> bool:
        return False

    def packs_padding(self) -> bool:
        """Whether a packed image holds its padding."""
        return True

    # What it does unless told otherwise, and how that is written.

    @abstractmethod
    def default_order(self, vector: str) -> tuple[str, ...]: ...

    def with_default_tiles(
        self, tiles: tuple[Tile, ...], sizes: dict[str, int]
    ) -> tuple[Tile, ...]:
        """`sizes` are the register tile's."""
        return tiles

    def free_axes(self, plan: Plan) -> list[str]:
        """The loops whose order is a decision, outermost first."""
        return [axis for axis in plan.order if plan.covers[axis].count > 1]

    def whole_tile(self, axis: str) -> Tile | None:
        """How to write a cache tile whose loop runs once."""
        return None

    @abstractmethod
    def open_tiles(self, plan: Plan, tuned: Plan) -> tuple[Tile, ...]:
        """The cache tiles of `plan`, which runs at other sizes and threads than `tuned` did."""

    def dials(self, plan: Plan) -> dict[str, int]:
        """All that its kernel takes from the plan's loops and prefetches, but for the loops."""
        fetches = {f"fetches_{name}": int(name in plan.prefetches) for name in _FETCHED}
        return fetches | {"copies": 1}

    def roomy_tiles(self, plan: Plan) -> tuple[Tile, ...]:
        """Cache tiles whose workspace would hold those of the plan, and any that are offered."""
        return ()

    # What is worth trying.

    @property
    def most_rows(self) -> int:
        """Of a register tile, across its vectors."""
        return 16

    @abstractmethod
    def tile_options(self, plan: Plan) -> Iterable[Option]: ...

    def finer_tiles(self, plan: Plan) -> Iterable[Option]:
        """Further cache tiles, which the kernel of the plan's bands can follow."""
        return ()

    def may_read_padding_in_place(self) -> bool:
        """Whether a padded copy of the image is a choice."""
        return False

    def may_deal_small_shares(self) -> bool:
        """Whether a thread may gain by taking several shares in turn."""
        return False

    # What it costs.

    @abstractmethod
    def work(self, plan: Plan) -> Work: ...

    @abstractmethod
    def bytes_into_caches(self, plan: Plan) -> list[float]:
        """What one thread brings into L1, L2 and L3, copies aside."""

    @abstractmethod
    def weight_passes(self, plan: Plan, filters_are_inside: bool) -> float:
        """How often the weights are read."""

    # How it is cut, and shown.

    @abstractmethod
    def loops(self, plan: Plan, finish: str) -> str:
        """In pseudo-code."""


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
