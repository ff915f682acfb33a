"""A loop nest for several algorithms: prepare the inputs, multiply at each point, and finish.

It takes a block of tiles at a time, so that what lies between the three stages stays in cache.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilestep.passes.mlir.kernels.boxes import boxes_in, in_phases
from tilestep.passes.mlir.kernels.builder import Ix, both, choose, is_equal, is_less, least, when
from tilestep.passes.mlir.kernels.emitter import Emitter, emitter_of
from tilestep.passes.mlir.kernels.loops import Ranges, cache_tiles, start_of, tiles_in
from tilestep.passes.mlir.kernels.packing import weight_blocks
from tilestep.passes.mlir.kernels.routes import Route
from tilestep.passes.mlir.kernels.routine import in_parallel, in_pieces
from tilestep.passes.mlir.kernels.staged_route import StagedRoute
from tilestep.passes.mlir.kernels.streams import Bounds
from tilestep.passes.mlir.kernels.team import (
    Cut,
    Team,
    cut_along,
    piece_of,
    pieces_a_worker,
    team_of,
)
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.conv.transformed import TransformedNest
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import size_of

_TILE_CAPACITY = 48

Span = tuple[Ix, Ix]


class Buffers(NamedTuple):
    image: View
    weights: View  # whose axis `K` counts register tiles of filters
    output: View
    epilogue: Epilogue
    notes: View | None = None  # one for each tile, from the first stage to the last


class Turn(NamedTuple):
    """One register tile of filters against one block of tiles."""

    tiles: Span  # in register tiles
    k: Ix
    filters: int
    number: Ix  # of the turns that this worker has taken on the block


@dataclass(frozen=True)
class Stages(ABC):
    """The three stages, and each worker's inputs and products for one block of tiles."""

    plan: Plan

    @property
    @abstractmethod
    def input_size(self) -> int: ...

    @property
    @abstractmethod
    def weights_a_turn(self) -> int: ...

    @abstractmethod
    def units(self, tiles: Span) -> Span:
        """Register tiles, in the units that `prepare` takes."""

    @abstractmethod
    def prepare(self, units: Span, block: Span, buffers: Buffers, inputs: View) -> None:
        """Some of the units of `block`, which lies at the start of `inputs`."""

    @abstractmethod
    def multiply(self, turn: Turn, buffers: Buffers, inputs: View, products: View) -> None: ...

    @abstractmethod
    def finish(self, tiles: Span, k: Ix, count: Ix, products: View, buffers: Buffers) -> None:
        """The outputs of these tiles along `t`, for `count` filters that start at `k`."""

    def complete(
        self, ranges: Ranges, first_turn: Ix, buffers: Buffers, inputs: View, products: View
    ) -> None:
        """The last two stages, for one block of tiles and one of filters."""
        plan, (first, stop) = self.plan, ranges["k"]
        if plan.multiplies:
            self.take_turns(ranges, first_turn, buffers, inputs, products)
        width = plan.covers["k"].size
        count = least(stop * width, plan.nest.extents["k"]) - first * width
        self.finish(self.along_t(ranges["t"]), first * width, count, products, buffers)

    def take_turns(
        self, ranges: Ranges, first_turn: Ix, buffers: Buffers, inputs: View, products: View
    ) -> None:
        first, stop = ranges["k"]
        for k, size in tiles_in(self.plan, "k", first, stop):
            turn = Turn(ranges["t"], k, size, k - first_turn)
            self.multiply(turn, buffers, inputs, products + (k - first) * self.filter_width)

    def workspace(self, scratch: View, worker: Ix, has_own_inputs: Ix) -> tuple[View, View]:
        """A worker's inputs and products. Shared inputs are those of the first."""
        products = scratch + worker * self.size + self.input_size
        return scratch + worker * has_own_inputs * self.size, products.laid_out(self.products[0])

    @property
    def nest(self) -> TransformedNest:
        assert isinstance(self.plan.nest, TransformedNest)
        return self.plan.nest

    def block(self, axis: str) -> Tile:
        tiles = (tile for tile in self.plan.tiles if tile.axis == axis)
        return next(tiles, Tile(axis, self.plan.covers[axis].size))

    @property
    def tiles(self) -> int:
        plan = self.plan
        trips = plan.tile_step(self.block("t")) if plan.is_open("t") else plan.inner_trips("t")
        return trips * plan.covers["t"].size

    def weight_bounds(self, weights: View) -> Bounds:
        return Bounds(weights, self.plan.covers["k"].count * self.weights_a_turn)

    def along_t(self, tiles: Span) -> Span:
        first, stop = (start_of(self.plan.covers["t"], index) for index in tiles)
        return first, least(stop, self.nest.extents["t"]) if self.plan.is_open("t") else stop

    @cached_property
    def filter_width(self) -> int:
        return weight_blocks(self.plan)[0]["k"]

    @cached_property
    def products(self) -> tuple[dict[str, int], int]:
        return self._layout("k", self.plan.tile_step(self.block("k")) * self.filter_width)

    @property
    def size(self) -> int:
        return self.input_size + self.products[1]

    def _layout(self, axis: str, length: int) -> tuple[dict[str, int], int]:
        """Strides and size. An odd count of cache lines keeps rows out of each other's sets."""
        rows, columns = self.plan.nest.points
        line = CACHE_LINE // size_of(self.plan.problem.compute)
        row = length if length % (16 * line) else length + line
        # Blocks of many sizes get the same strides, and so share their compiled transforms.
        capacity = min(self.plan.nest.extents["t"], round_up(self.tiles, _TILE_CAPACITY))
        point = (ceil_div(capacity * row, line) | 1) * line
        return {"i": columns * point, "j": point, "t": row, axis: 1}, rows * columns * point


class StagedEmitter(Emitter):
    @property
    @abstractmethod
    def stages(self) -> Stages: ...

    def scratch(self) -> dict[str, int]:
        return {"workspace": self.plan.workers * self.stages.size}

    def route(self) -> Route:
        return StagedRoute(self.plan, self.stages.units)

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        assert weights is not None
        plan, workspace = self.plan, temporaries["workspace"]
        buffers = Buffers(image, self._in_panels(weights), sums, epilogue, temporaries.get("notes"))
        if table := temporaries.get("boxes"):
            in_phases(plan.workers, table, staged_boxes, plan, buffers, workspace)
            return
        team = team_of(plan)
        # Threads that divide only the filters first prepare all tiles together, if they fit.
        is_divided = both(is_less(1, team.workers), is_less(1, team.parts.get("k", 1)))
        fits = is_less(plan.nest.extents["t"], self.stages.tiles + 1)
        is_shared = both(both(is_divided, is_equal(team.parts.get("t", 1), 1)), fits)
        for _ in when(is_shared):
            in_parallel(team.workers, prepare_together, plan, team.workers, buffers, workspace)
        cut = cut_along(plan, team, ((a, plan.tile_step(self.stages.block(a))) for a in "tk"))
        if cut.axis == "k":  # or else each piece would prepare the inputs again
            cut = cut._replace(pieces=choose(is_shared, cut.pieces, 1))
        others = choose(is_shared, 0, 1), buffers, workspace
        in_pieces(team.workers, pieces_a_worker(team, cut), staged, plan, team, cut, *others)

    def _in_panels(self, weights: View) -> View:
        return weights.laid_out({"K": self.stages.weights_a_turn})


def stages_of(plan: Plan) -> Stages:
    emitter = emitter_of(plan)
    assert isinstance(emitter, StagedEmitter)
    return emitter.stages


def prepare_together(worker: Ix, plan: Plan, workers: Ix, buffers: Buffers, scratch: View) -> None:
    stages = stages_of(plan)
    _, count = stages.units((0, plan.covers["t"].count))
    own = worker * count // workers, (worker + 1) * count // workers
    stages.prepare(own, (0, count), buffers, scratch)


def staged(
    worker: Ix,
    piece: Ix,
    plan: Plan,
    team: Team,
    cut: Cut,
    has_own_inputs: Ix,
    buffers: Buffers,
    scratch: View,
) -> None:
    stages = stages_of(plan)
    inputs, products = stages.workspace(scratch, worker, has_own_inputs)
    for share, own in piece_of(piece, plan, team, cut):
        for block in cache_tiles(plan, [stages.block("t")], own):
            units = stages.units(block["t"])
            for _ in when(is_less(0, has_own_inputs)):
                stages.prepare(units, units, buffers, inputs)
            for ranges in cache_tiles(plan, [stages.block("k")], block):
                stages.complete(ranges, share["k"][0], buffers, inputs, products)


def staged_boxes(
    worker: Ix, first_list: Ix, table: View, plan: Plan, buffers: Buffers, scratch: View
) -> None:
    stages = stages_of(plan)
    _, count = stages.units((0, plan.covers["t"].count))
    for box in boxes_in(table, first_list + worker, StagedRoute.axes):
        inputs, products = stages.workspace(scratch, worker, box["t"][2])
        stop = choose(is_less(0, box["t"][2]), box["u"][1], count)
        stages.prepare(box["u"][:2], (box["u"][2], stop), buffers, inputs)
        for _ in when(is_less(*box["k"][:2])):
            ranges = {axis: box[axis][:2] for axis in "tk"}
            stages.complete(ranges, box["k"][2], buffers, inputs, products)
