"""Winograd's algorithm, a block of tiles at a time, so that what lies between stays in cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilestep.passes.mlir.kernels.builder import Ix, choose, is_less, least, loop, most
from tilestep.passes.mlir.kernels.loops import cache_tiles, shares_of
from tilestep.passes.mlir.kernels.packing import weight_blocks
from tilestep.passes.mlir.kernels.prefetch import along_rows
from tilestep.passes.mlir.kernels.register_tile import (
    CACHE_LINE,
    Epilogue,
    Operands,
    TapRun,
    TileShape,
    register_tile,
)
from tilestep.passes.mlir.kernels.transforms import (
    transform_filters,
    transform_input,
    transform_output,
)
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.cover import Cover
from tilestep.schedules.decisions import Tile
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import identity
from tilestep.schedules.plan import Plan
from tilestep.schedules.problem import ceil_div, round_up
from tilestep.schedules.winograd import Filtering, phases_at


@dataclass(frozen=True)
class Workspace:
    """Each worker's transformed inputs and products, for one block of tiles."""

    plan: Plan

    @cached_property
    def filterings(self) -> tuple[Filtering, Filtering]:
        rows, columns = self.plan.nest.filterings
        return Filtering(self.plan.windows[1], rows.outputs), Filtering(
            self.plan.windows[2], columns.outputs
        )

    def block(self, axis: str) -> Tile:
        tiles = (tile for tile in self.plan.tiles if tile.axis == axis)
        return next(tiles, Tile(axis, self.plan.covers[axis].size))

    @cached_property
    def filter_width(self) -> int:
        return weight_blocks(self.plan)[0]["k"]

    @cached_property
    def inputs(self) -> tuple[dict[str, int], int]:
        rows, columns = self.filterings
        return self._layout("c", rows.phases * columns.phases * self.plan.problem.channels)

    @cached_property
    def products(self) -> tuple[dict[str, int], int]:
        return self._layout("k", self.plan.tile_step(self.block("k")) * self.filter_width)

    @property
    def size(self) -> int:
        return self.inputs[1] + self.products[1]

    def _layout(self, axis: str, length: int) -> tuple[dict[str, int], int]:
        """Strides and size. An odd count of cache lines keeps rows out of each other's sets."""
        rows, columns = self.filterings
        line = CACHE_LINE // size_of(self.plan.problem.compute)
        tiles = self.plan.inner_trips("t") * self.plan.covers["t"].size
        row = length if length % (16 * line) else length + line
        point = (ceil_div(tiles * row, line) | 1) * line
        strides = {"i": columns.points * point, "j": point, "t": row, axis: 1}
        return strides, rows.points * columns.points * point


def winograd(
    worker: Ix,
    plan: Plan,
    image: View,
    weights: View,
    output: View,
    epilogue: Epilogue,
    scratch: View,
) -> None:
    space = Workspace(plan)
    scratch += worker * space.size
    inputs = scratch.laid_out(space.inputs[0])
    products = (scratch + space.inputs[1]).laid_out(space.products[0])
    filters = plan.covers["k"]
    for share in shares_of(worker, plan):
        for block in cache_tiles(plan, [space.block("t")], share):
            first, stop = (_start(plan.covers["t"], index) for index in block["t"])
            for t in loop(first, stop):
                _transform_tile(space, t, image, inputs.at(t=t - first))
            for ranges in cache_tiles(plan, [space.block("k")], block):
                k_first, k_stop = ranges["k"]
                for k, size in _tiles_in(filters, k_first, k_stop):
                    columns = products + (k - k_first) * space.filter_width
                    streams = _activations(space, image, output, epilogue, first, k - share["k"][0])
                    _multiply(space, block["t"], size, inputs, weights.at(K=k), columns, streams)
                k = k_first * filters.size
                count = least(k_stop * filters.size, plan.problem.filters) - k
                for t in loop(first, stop):
                    finish = epilogue.at({"k": k})
                    _finish_tile(space, t, count, products.at(t=t - first), output.at(k=k), finish)


def _start(cover: Cover, index: Ix) -> Ix:
    shortfall = most(0, index - cover.full) * (cover.size - cover.short_size) if cover.short else 0
    return index * cover.size - shortfall


def _tiles_in(cover: Cover, start: Ix, stop: Ix) -> Iterator[tuple[Ix, int]]:
    for index in loop(start, least(stop, cover.full)):
        yield index, cover.size
    if cover.short:
        for index in loop(most(start, cover.full), stop):
            yield index, cover.short_size


def _first_output(space: Workspace, t: Ix) -> dict[str, Ix]:
    rows, columns = space.filterings
    row = t // columns.tiles
    n = row // rows.tiles if space.plan.problem.batch > 1 else 0
    return {"n": n, "h": row % rows.tiles * rows.outputs, "w": t % columns.tiles * columns.outputs}


def _transform_tile(space: Workspace, t: Ix, image: View, result: View) -> None:
    rows, columns = space.filterings
    problem, at = space.plan.problem, _first_output(space, t)
    channels = problem.channels
    lanes = min(
        space.plan.nest.task.target.lanes(problem.compute), 1 << (channels - 1).bit_length()
    )
    whole = channels // lanes * lanes
    for a in loop(0, rows.phases):
        for b in loop(0, columns.phases):
            corner = (
                at["h"] * rows.window.stride + a - rows.window.pad,
                at["w"] * columns.window.stride + b - columns.window.pad,
            )
            # In the last column the phases are stored in the other order: the live ones first.
            slots = (a * columns.phases + b, b * rows.phases + a)
            for c, valid, vectors in ((0, lanes, whole // lanes), (whole, channels - whole, 1)):
                if valid and vectors:
                    usual, last = (result.at(c=slot * channels + c) for slot in slots)
                    source = image.at(n=at["n"], c=c)
                    transform_input(
                        space.filterings, source, corner, lanes, valid, vectors, usual, last
                    )


def _activations(
    space: Workspace, image: View, output: View, epilogue: Epilogue, first: Ix, turn: Ix
) -> list[View]:
    """The transforms wait for memory and the products do not, so the products fetch for them."""
    plan, (rows, columns) = space.plan, space.filterings
    block = plan.inner_trips("t") * plan.covers["t"].size
    steps = plan.nest.products * plan.problem.channels * plan.inner_trips("t")
    share = block / steps / ceil_div(plan.covers["k"].count, plan.shares.get("k", 1))
    streams = []
    if "image" in plan.prefetches:
        window = rows.window
        lowest = image.at(h=window.kernel - window.stride - window.pad)
        start = first + block + columns.tiles
        streams.append(
            along_rows(lowest, rows.outputs * window.stride, columns.tiles, start, share)
        )
    for view in (output, *epilogue.extras.values()) if "output" in plan.prefetches else ():
        if view.stride("h") > view.stride("k") > 0:
            streams.append(
                along_rows(view, rows.outputs, columns.tiles, first + columns.tiles, share)
            )
    return [stream.at(c=turn * steps) for stream in streams]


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
    plan, width = space.plan, space.filter_width
    rows, columns = space.filterings
    cover, channels = plan.covers["t"], plan.problem.channels
    last_i, last_j = rows.points - 1, columns.points - 1
    # The phases at the first and last point of the first and last row.
    (usual, at_end), (below, corner) = (
        [len(phases_at(rows, columns, i, j)) for j in (0, last_j)] for i in (0, last_i)
    )
    first = _start(cover, tiles[0])
    part = ceil_div(width, plan.inner_trips("t"))
    for i in loop(0, rows.points):
        is_upper = is_less(i, last_i)
        inner, end = choose(is_upper, usual, below), choose(is_upper, at_end, corner)
        for j in loop(0, columns.points):
            depth = choose(is_less(j, last_j), inner, end) * channels
            done = (i * (last_j * usual + at_end) + j * inner) * channels
            panel = weights + done * width
            for index, size in _tiles_in(cover, *tiles):
                t = _start(cover, index) - first
                turn = (index - tiles[0]) * depth
                ahead = [s.at(c=done * plan.inner_trips("t") + turn) for s in streams]
                if "weights" in plan.prefetches:
                    following = panel + usual * channels * width
                    ahead.append(following.laid_out({"c": part}).at(c=turn))
                source, target = (view.at(i=i, j=j, t=t) for view in (inputs, result))
                operands = Operands(
                    source.laid_out({"w": inputs.stride("t"), "c": 1}),
                    panel.laid_out({"c": width, "k": 1}),
                    tuple(ahead),
                )
                target = target.laid_out({"w": result.stride("t"), "k": 1})
                as_is = Epilogue(identity(plan.problem.compute), {})
                register_tile(
                    _shape(plan, size, filters), operands, {"c": depth}, target, as_is, 0, 1
                )


def _shape(plan: Plan, tiles: int, filters: int) -> TileShape:
    single, row = (TapRun(0, 1, tuple((i, i) for i in range(n))) for n in (1, tiles))
    sizes = {"k": round_up(filters, plan.lanes), "w": tiles}
    taps = {"d": (single,), "h": (single,), "w": (row,)}
    return TileShape(plan.problem.compute, "k", plan.lanes, sizes, taps, plan.unroll)


def _finish_tile(
    space: Workspace, t: Ix, filters: Ix, products: View, output: View, epilogue: Epilogue
) -> None:
    problem, lanes, at = space.plan.problem, space.plan.lanes, _first_output(space, t)
    remaining = problem.extents["h"] - at["h"], problem.extents["w"] - at["w"]
    whole = filters // lanes
    parts = [(0, lanes, whole)] if problem.filters >= lanes else []
    if tail := problem.filters % lanes:
        parts.append((whole * lanes, tail, least(1, filters % lanes)))
    for k, valid, vectors in parts:
        place = at | {"k": k}
        transform_output(
            space.filterings,
            products.at(k=k),
            remaining,
            lanes,
            valid,
            vectors,
            output.at(place),
            epilogue.at(place),
            problem.accumulate,
        )


def transform_weights(worker: Ix, plan: Plan, packed: View, result: View) -> None:
    """In the call, for weights that are arguments."""
    space, cover, channels = Workspace(plan), plan.covers["k"], plan.problem.channels
    width = space.filter_width
    block = result.laid_out({"p": channels * width, "c": width, "k": 1})
    start, stop = (part * cover.count // plan.workers for part in (worker, worker + 1))
    for k, size in _tiles_in(cover, start, stop):
        target = block + k * result.stride("K")
        transform_filters(space.filterings, packed.at(K=k), channels, plan.lanes, size, target)
