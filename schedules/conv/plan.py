"""A schedule with nothing left open: all that a kernel generator needs to know."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tilestep.schedules.conv import strassen
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.decisions import Algorithm, Matmul, Strassen, Tile, Winograd
from tilestep.schedules.conv.problem import (
    OUTPUT_AXES,
    SPATIAL_AXES,
    Operand,
    Problem,
    Task,
    Window,
    ceil_div,
    round_up,
)
from tilestep.schedules.conv.winograd import Filtering, phases_at
from tilestep.schedules.elements import size_of

# Where a packed image or output keeps its axes, for each vector axis.
_PACKED_ORDER = {"k": "ndhwg{}", "g": "ndhw{}g", "w": "ng{}dhw"}
# Up to this stride, a vector is cheaply picked out of contiguous loads.
MAX_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
class Nest:
    """The loops of a task under one algorithm."""

    task: Task
    algorithm: Algorithm

    @cached_property
    def problem(self) -> Problem:
        flat = (
            self.task.problem.as_matmul if isinstance(self.algorithm, Matmul | Strassen) else None
        )
        return flat or self.task.problem

    @property
    def is_transformed(self) -> bool:
        """Whether the products are of transformed tiles, numbered along `t`."""
        return isinstance(self.algorithm, Winograd | Strassen)

    @property
    def is_strassen(self) -> bool:
        return isinstance(self.algorithm, Strassen)

    @cached_property
    def filterings(self) -> tuple[Filtering, Filtering]:
        assert isinstance(self.algorithm, Winograd)
        _, rows, columns = self.problem.windows
        return Filtering(rows, self.algorithm.height), Filtering(columns, self.algorithm.width)

    @cached_property
    def points(self) -> tuple[int, int]:
        """The rows and columns of a transformed tile. Each point is a matrix product of its own."""
        if isinstance(self.algorithm, Winograd):
            return self.filterings[0].points, self.filterings[1].points
        return 1, len(strassen.INPUT_MATRIX) if self.is_strassen else 1

    def phases(self, i: int, j: int) -> int:
        """How many sets of `channels` are summed at a point."""
        return 1 if self.is_strassen else len(phases_at(*self.filterings, i, j))

    @property
    def channels(self) -> int:
        return self.problem.channels // (2 if self.is_strassen else 1)

    @cached_property
    def products(self) -> int:
        """Multiplications for each of `channels`, for one element of `extents`."""
        if not self.is_transformed:
            return self.problem.taps
        rows, columns = self.points
        return sum(self.phases(i, j) for i in range(rows) for j in range(columns))

    @property
    def depth(self) -> int:
        return self.products * self.channels

    @property
    def weight_bytes(self) -> int:
        """After their transform."""
        count = self.depth * self.extents["k"] * self.problem.groups
        return count * size_of(self.problem.compute) if self.problem.weights else 0

    @cached_property
    def extents(self) -> dict[str, int]:
        """The axes along which outputs are independent."""
        if self.is_strassen:
            pairs = ceil_div(self.problem.extents["w"], 2)
            return {"t": pairs, "k": strassen.first_half(self.problem.filters)}
        if self.is_transformed:
            tiles = self.problem.batch * prod(f.tiles for f in self.filterings)
            return {"t": tiles, "k": self.problem.filters}
        return {axis: self.problem.extents[axis] for axis in OUTPUT_AXES}

    @cached_property
    def flops(self) -> int:
        """Operations that the register tiles do under this algorithm, idle lanes aside."""
        if not self.is_transformed:
            return self.problem.flops
        return 2 * prod(self.extents.values()) * self.depth

    @property
    def row_axis(self) -> str:
        """The innermost axis of pixels."""
        return "t" if self.is_transformed else "w"


@dataclass(frozen=True)
class Plan:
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

    @property
    def problem(self) -> Problem:
        return self.nest.problem

    @cached_property
    def covers(self) -> dict[str, Cover]:
        """The register tiles along each axis."""
        covers = {}
        for axis, extent in self.nest.extents.items():
            is_spread = axis in SPATIAL_AXES and self.problem.window(axis).spread > 1
            in_blocks = axis in ("g", "k", self.vector) or is_spread
            cover = Cover.blocks if in_blocks else Cover.even
            covers[axis] = cover(extent, self.registers.get(axis, 1))
        return covers

    def tile_step(self, tile: Tile) -> int:
        """A cache tile's size in register tiles, or in channels for `c`."""
        if tile.axis == "c":
            return tile.size
        cover = self.covers[tile.axis]
        is_whole = tile.size >= self.nest.extents[tile.axis]
        return cover.count if is_whole else max(1, tile.size // cover.size)

    @property
    def channel_block(self) -> int:
        sizes = (tile.size for tile in self.tiles if tile.axis == "c")
        return min([self.problem.channels, *sizes])

    @property
    def issued_flops(self) -> float:
        """Operations that the register tiles do, idle lanes included."""
        extent = self.nest.extents[self.vector]
        return self.nest.flops * round_up(extent, self.lanes) / extent

    @property
    def workers(self) -> int:
        return min(self.nest.task.threads, prod(self.shares.values()))

    @property
    def shares_inputs(self) -> bool:
        """Whether threads that divide the filters first transform all tiles together."""
        is_divided = self.nest.is_transformed and self.workers > 1 and self.shares.get("k", 1) > 1
        return is_divided and self.inner_trips("t") == self.covers["t"].count

    def inner_trips(self, axis: str) -> int:
        """Register tiles along `axis` in the innermost cache tile."""
        share = ceil_div(self.covers[axis].count, self.shares.get(axis, 1))
        return min([share, *(self.tile_step(tile) for tile in self.tiles if tile.axis == axis)])

    @cached_property
    def packs_image(self) -> bool:
        problem = self.problem
        if "image" in self.packs or len(problem.widen_image) > 1:
            return True
        is_padded = any(window.is_padded and window.spread == 1 for window in problem.windows)
        if self.nest.is_transformed:
            has_fill = is_padded and float(problem.pad_value) != 0
            return has_fill or problem.image.stride("c") > 1
        if is_padded and not problem.may_skip_padding:
            return True
        if self.vector == "w":
            return problem.window("w").is_padded or problem.image.stride("w") > 1
        return self.vector == "g" and problem.image.stride("g") > 1

    @cached_property
    def packs_weights(self) -> bool:
        problem = self.problem
        if problem.weights is None:
            return False
        if problem.constant_weights or self.nest.is_transformed or "weights" in self.packs:
            return True
        return len(problem.widen_weights) > 1 or problem.weights.stride(self.vector) > 1

    @cached_property
    def packs_output(self) -> bool:
        problem = self.problem
        if "output" in self.packs or problem.output.stride(self.vector) > 1:
            return True
        holds_partial_sums = problem.accumulate or self.channel_block < problem.channels
        return holds_partial_sums and problem.output.type != problem.compute

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """The windows over the image that the kernel reads: a packed one holds its padding."""
        if not self.packs_image or (
            self.nest.is_transformed and float(self.problem.pad_value) == 0
        ):
            return self.problem.windows
        return tuple(
            w if w.spread > 1 else replace(w, size=w.reach, pad=0) for w in self.problem.windows
        )

    def packed_order(self, operand: str) -> str:
        return _PACKED_ORDER[self.vector].format("c" if operand == "image" else "k")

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
    return prod(ceil_div(sizes.get(a, 1), lanes if a == vector else 1) for a in axes)


def registers_needed(sizes: dict[str, int], vector: str, lanes: int) -> int:
    """The sums, the smaller operand of one step, and one register to stream the other through."""
    sums, pixels, weights = (vectors_in(sizes, a, vector, lanes) for a in ("ngkdhwt", "ndhwt", "k"))
    return sums + min(pixels, weights) + 1
