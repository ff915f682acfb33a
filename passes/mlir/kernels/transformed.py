"""A loop nest for several algorithms: transform, multiply at each point, transform back.

It takes a block of tiles at a time, so that what lies between the three stays in cache.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from typing import Protocol

from tilestep.passes.mlir.kernels.builder import (
    Ix,
    both,
    choose,
    is_equal,
    is_less,
    least,
    loop,
    when,
)
from tilestep.passes.mlir.kernels.emitter import Emitter, emitter_of
from tilestep.passes.mlir.kernels.loops import cache_tiles, start_of, tiles_in
from tilestep.passes.mlir.kernels.packing import blocked_weight_count, in_blocks, weight_blocks
from tilestep.passes.mlir.kernels.register_tile import (
    Epilogue,
    Operands,
    TapRun,
    TileShape,
    register_tile,
    register_tile_in_parts,
)
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.team import Team, shares_of, team_of
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.conv.transformed import TransformedNest
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import Array, dtype_of, size_of
from tilestep.schedules.formula import identity
from tilestep.schedules.sizes import typical

_TILE_CAPACITY = 48


class Transforms(Protocol):
    """Transformed values have the axes `i` and `j` for the point, and `c` or `k`."""

    def transform(self, t: Ix, image: View, result: View) -> None:
        """The inputs of tile `t`."""

    def finish(
        self, t: Ix, k: Ix, count: Ix, products: View, output: View, epilogue: Epilogue
    ) -> None:
        """The outputs of tile `t`, from the products of `count` filters that start at `k`."""

    def footprint(self, view: View, is_input: bool) -> tuple[View, int]:
        """For prefetching: a place far enough ahead of tile 0, and the elements a tile."""


@dataclass(frozen=True)
class Workspace:
    """Each worker's transformed inputs and products, for one block of tiles."""

    plan: Plan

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

    @cached_property
    def filter_width(self) -> int:
        return weight_blocks(self.plan)[0]["k"]

    @cached_property
    def inputs(self) -> tuple[dict[str, int], int]:
        return self._layout("c", self.nest.phases(0, 0) * self.nest.channels)

    @cached_property
    def products(self) -> tuple[dict[str, int], int]:
        return self._layout("k", self.plan.tile_step(self.block("k")) * self.filter_width)

    @property
    def size(self) -> int:
        return self.inputs[1] + self.products[1]

    @property
    def overflows(self) -> bool:
        """Whether the transformed inputs leave L2 before the next filters need them again."""
        nest = self.plan.nest
        tiles = (
            min(self.tiles, typical(nest.extents["t"])) if self.plan.is_open("t") else self.tiles
        )
        return tiles * nest.depth * size_of(nest.problem.compute) > nest.task.target.l2 // 2

    def _layout(self, axis: str, length: int) -> tuple[dict[str, int], int]:
        """Strides and size. An odd count of cache lines keeps rows out of each other's sets."""
        rows, columns = self.plan.nest.points
        line = CACHE_LINE // size_of(self.plan.problem.compute)
        row = length if length % (16 * line) else length + line
        # Blocks of many sizes get the same strides, and so share their compiled transforms.
        capacity = min(self.plan.nest.extents["t"], round_up(self.tiles, _TILE_CAPACITY))
        point = (ceil_div(capacity * row, line) | 1) * line
        return {"i": columns * point, "j": point, "t": row, axis: 1}, rows * columns * point


class TransformedEmitter(Emitter):
    @abstractmethod
    def transforms(self, weights: View) -> Transforms: ...

    def packed_weight_count(self) -> int:
        return blocked_weight_count(self.plan)

    def scratch(self) -> dict[str, int]:
        return {"workspace": self.plan.workers * Workspace(self.plan).size}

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
        streamed = self._in_panels(weights)
        team = team_of(plan)
        # Threads that divide only the filters first transform all tiles together, if they fit.
        is_divided = both(is_less(1, team.workers), is_less(1, team.parts.get("k", 1)))
        fits = is_less(plan.nest.extents["t"], Workspace(plan).tiles + 1)
        is_shared = both(both(is_divided, is_equal(team.parts.get("t", 1), 1)), fits)
        for _ in when(is_shared):
            arguments = plan, team.workers, image, streamed, workspace
            in_parallel(team.workers, transform_together, *arguments)
        operands = image, streamed, sums, epilogue, workspace
        in_parallel(team.workers, transformed, plan, team, choose(is_shared, 0, 1), *operands)

    def _in_panels(self, weights: View) -> View:
        panel = blocked_weight_count(self.plan) // self.plan.covers["k"].count
        return weights.laid_out({"K": panel})

    def transformed_weights(self, weights: Array, matrix: Array) -> Array:
        """`matrix` has a row for each product of a tile, over all taps of the weights."""
        shape = self.plan.covers["k"].count, prod(weights.shape[3:]), -1
        taps = in_blocks(self.plan, weights).reshape(shape)
        packed: Array = matrix.astype(dtype_of(self.plan.problem.compute)) @ taps
        return packed.reshape(-1)


def _transforms(plan: Plan, weights: View) -> Transforms:
    emitter = emitter_of(plan)
    assert isinstance(emitter, TransformedEmitter)
    return emitter.transforms(weights)


def transform_together(
    worker: Ix, plan: Plan, workers: Ix, image: View, weights: View, scratch: View
) -> None:
    inputs, tiles = scratch.laid_out(Workspace(plan).inputs[0]), plan.nest.extents["t"]
    for t in loop(worker * tiles // workers, (worker + 1) * tiles // workers):
        _transforms(plan, weights).transform(t, image, inputs.at(t=t))


def transformed(
    worker: Ix,
    plan: Plan,
    team: Team,
    has_own_inputs: Ix,
    image: View,
    weights: View,
    output: View,
    epilogue: Epilogue,
    scratch: View,
) -> None:
    space, filters = Workspace(plan), plan.covers["k"]
    transforms, own = _transforms(plan, weights), scratch + worker * space.size
    inputs = (scratch + worker * has_own_inputs * space.size).laid_out(space.inputs[0])
    products = (own + space.inputs[1]).laid_out(space.products[0])
    for share in shares_of(worker, plan, team):
        for block in cache_tiles(plan, [space.block("t")], share):
            first, stop = (start_of(plan.covers["t"], index) for index in block["t"])
            stop = least(stop, plan.nest.extents["t"]) if plan.is_open("t") else stop
            for _ in when(is_less(0, has_own_inputs)):
                for t in loop(first, stop):
                    transforms.transform(t, image, inputs.at(t=t - first))
            for ranges in cache_tiles(plan, [space.block("k")], block):
                k_first, k_stop = ranges["k"]
                for k, size in tiles_in(plan, "k", k_first, k_stop):
                    columns = products + (k - k_first) * space.filter_width
                    streams = _streams(
                        space, transforms, image, output, epilogue, first, k - share["k"][0]
                    )
                    _multiply(space, block["t"], size, inputs, weights.at(K=k), columns, streams)
                k = k_first * filters.size
                count = least(k_stop * filters.size, plan.nest.extents["k"]) - k
                for t in loop(first, stop):
                    transforms.finish(t, k, count, products.at(t=t - first), output, epilogue)


def _streams(
    space: Workspace,
    transforms: Transforms,
    image: View,
    output: View,
    epilogue: Epilogue,
    first: Ix,
    turn: Ix,
) -> list[View]:
    """The transforms wait for memory and the products do not, so the products fetch for them."""
    plan = space.plan
    steps = plan.nest.depth * plan.inner_trips("t")
    tiles = plan.inner_trips("t") * plan.covers["t"].size
    turns = ceil_div(plan.covers["k"].count, plan.shares.get("k", 1))
    written = (view for view in (output, *epilogue.extras.values()) if view.stride("w") > 1)
    wanted = [(image, True)] * ("image" in plan.prefetches)
    wanted += [(view, False) for view in written if "output" in plan.prefetches]
    streams = []
    for view, is_input in wanted:
        start, tile = transforms.footprint(view, is_input)
        pace = ceil(tiles * typical(tile) / steps / turns)
        stream = (start + (first + tiles * is_input) * tile).laid_out({"c": pace})
        streams.append(stream.at(c=turn * steps))
    return streams


def _multiply(
    space: Workspace,
    tiles: tuple[Ix, Ix],
    filters: int,
    inputs: View,
    weights: View,
    result: View,
    streams: list[View],
) -> None:
    """For each point, tiles × channels by channels × filters. The weights stream by in order."""
    plan, width, nest = space.plan, space.filter_width, space.nest
    cover, passes = plan.covers["t"], plan.inner_trips("t")
    last_i, last_j = (count - 1 for count in nest.points)
    # The channels at the first and last point of the first and last row.
    (usual, at_end), (below, corner) = (
        [nest.phases(i, j) * nest.channels for j in (0, last_j)] for i in (0, last_i)
    )
    first, as_is = start_of(cover, tiles[0]), Epilogue(identity(plan.problem.compute), {})
    for i in loop(0, last_i + 1):
        is_upper = is_less(i, last_i)
        inner, end = choose(is_upper, usual, below), choose(is_upper, at_end, corner)
        for j in loop(0, last_j + 1):
            depth = choose(is_less(j, last_j), inner, end)
            done = i * (last_j * usual + at_end) + j * inner
            panel = (weights + done * width).laid_out({"c": width, "k": 1})
            for index, size in tiles_in(plan, "t", *tiles):
                turn = (index - tiles[0]) * depth
                ahead = [stream.at(c=done * passes + turn) for stream in streams]
                if "image" in plan.prefetches and space.overflows:
                    following = inputs.at(i=i, j=j + 1, t=(index - tiles[0]) * cover.size)
                    ahead.append(following.laid_out({"c": cover.size}))
                if "weights" in plan.prefetches:
                    ahead.append(
                        panel.at(c=usual).laid_out({"c": ceil_div(width, passes)}).at(c=turn)
                    )
                source, target = (
                    view.at(i=i, j=j, t=start_of(cover, index) - first).laid_out(
                        {"w": view.stride("t"), axis: 1}
                    )
                    for view, axis in ((inputs, "c"), (result, "k"))
                )
                operands = Operands(source, panel, tuple(ahead))
                shape = _shape(plan, size, filters)
                if usual > nest.longest_sum:
                    register_tile_in_parts(shape, operands, depth, nest.longest_sum, target)
                else:
                    register_tile(shape, operands, {"c": depth}, target, as_is, 0, 1)


def _shape(plan: Plan, tiles: int, filters: int) -> TileShape:
    single, row = (TapRun(0, 1, tuple((i, i) for i in range(n))) for n in (1, tiles))
    sizes = {"k": round_up(filters, plan.lanes), "w": tiles}
    taps: dict[str, tuple[TapRun, ...]] = {"d": (single,), "h": (single,), "w": (row,)}
    return TileShape(plan.problem.compute, "k", plan.lanes, sizes, taps, plan.unroll)
