"""The stages of algorithms that transform each tile, multiply by FMAs, and transform back."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Protocol

import numpy as np

from tilestep.passes.mlir.kernels.builder import Ix, choose, is_less, loop
from tilestep.passes.mlir.kernels.loops import start_of, tiles_in
from tilestep.passes.mlir.kernels.packing import blocked_weight_count, in_blocks, unread_channels
from tilestep.passes.mlir.kernels.register_tile import register_tile, register_tile_in_parts
from tilestep.passes.mlir.kernels.staged import Buffers, Span, StagedEmitter, Stages, Turn
from tilestep.passes.mlir.kernels.streams import (
    Bounds,
    Stream,
    image_bounds,
    kept_inside,
    output_bounds,
    pace,
)
from tilestep.passes.mlir.kernels.tile_shape import Epilogue, Operands, TapRun, TileShape
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array, dtype_of
from tilestep.schedules.formula import identity
from tilestep.schedules.sizes import typical


class Transforms(Protocol):
    """Transformed values have the axes `i` and `j` for the point, and `c` or `k`."""

    def transform(self, t: Ix, result: View) -> None:
        """The inputs of tile `t`."""

    def finish(self, t: Ix, k: Ix, count: Ix, products: View) -> None:
        """The outputs of tile `t`, from the products of `count` filters that start at `k`."""

    def footprint(self, view: View, is_input: bool, t: Ix) -> tuple[View, int]:
        """For prefetching: a place far enough ahead of tile `t`, and the elements a tile."""


@dataclass(frozen=True)
class TransformedStages(Stages):
    transforms: Callable[[Buffers], Transforms]

    @cached_property
    def inputs(self) -> tuple[dict[str, int], int]:
        return self._layout("c", self.nest.phases(0, 0) * self.nest.channels)

    @property
    def input_size(self) -> int:
        return self.inputs[1]

    @property
    def weights_a_turn(self) -> int:
        return blocked_weight_count(self.plan) // self.plan.covers["k"].count

    def units(self, tiles: Span) -> Span:
        return self.along_t(tiles)

    def row_of(self, t: Ix, block: Span) -> Ix:
        """Where a tile lies among the inputs and the products of its block."""
        return t - block[0]

    def passes(self, tiles: Span, i: Ix, j: Ix) -> Iterator[tuple[Ix, Ix, int]]:
        """Loops over the register tiles at a point. Gives each one's number, first row and rows."""
        cover = self.plan.covers["t"]
        for index, size in tiles_in(self.plan, "t", *tiles):
            yield index - tiles[0], start_of(cover, index) - start_of(cover, tiles[0]), size

    def prepare(self, units: Span, block: Span, buffers: Buffers, inputs: View) -> None:
        inputs = inputs.laid_out(self.inputs[0])
        for t in loop(*units):
            self.transforms(buffers).transform(t, inputs.at(t=self.row_of(t, block)))

    def multiply(self, turn: Turn, buffers: Buffers, inputs: View, products: View) -> None:
        streams = transform_streams(self.plan, self.transforms(buffers), buffers, turn)
        _multiply(self, turn, inputs.laid_out(self.inputs[0]), buffers.weights, products, streams)

    def finish(self, tiles: Span, k: Ix, count: Ix, products: View, buffers: Buffers) -> None:
        for t in loop(*tiles):
            self.transforms(buffers).finish(t, k, count, products.at(t=self.row_of(t, tiles)))


class TransformedEmitter(StagedEmitter):
    @abstractmethod
    def transforms(self, buffers: Buffers) -> Transforms: ...

    @property
    def stages(self) -> Stages:
        return TransformedStages(self.plan, self.transforms)

    def packed_weight_count(self) -> int:
        return blocked_weight_count(self.plan)

    def transformed_weights(self, weights: Array, matrix: Array) -> Array:
        """`matrix` has a row for each product of a tile, over all taps of the weights."""
        shape = self.plan.covers["k"].count, prod(weights.shape[3:]), -1
        taps = in_blocks(self.plan, weights).reshape(shape)
        matrix = matrix.astype(dtype_of(self.plan.problem.compute))
        packed = np.empty((len(taps), len(matrix), taps.shape[2]), np.result_type(matrix, taps))
        # BLAS gives a larger product to threads, which spin while the compilers need the cores.
        step = max(16, (1 << 18) // matrix.size // 16 * 16)
        for part in (np.s_[..., start : start + step] for start in range(0, taps.shape[2], step)):
            np.matmul(matrix, taps[part], out=packed[part])
        return packed.reshape(-1)


def transform_streams(
    plan: Plan, transforms: Transforms, buffers: Buffers, turn: Turn
) -> list[Stream]:
    """The transforms wait for memory and the products do not, so the products fetch for them."""
    first = start_of(plan.covers["t"], turn.tiles[0])
    dials, depth, size = plan.dials, plan.nest.depth, plan.covers["t"].size
    written = (v for v in (buffers.output, *buffers.epilogue.extras.values()) if v.stride("w") > 1)
    wanted = [(image_bounds(plan, buffers.image), True, dials["fetches_image"])]
    wanted += [(output_bounds(plan, view), False, dials["fetches_output"]) for view in written]
    streams = []
    for bounds, is_input, is_on in (each for each in wanted if each[2]):
        ahead = first + dials["passes"] * size * is_input
        start, tile = transforms.footprint(bounds.start, is_input, ahead)
        stride = pace(size * typical(tile) * is_on, depth * dials["turns"])
        stream = Stream(start.laid_out({"c": stride}), bounds)
        streams.append(stream.at(c=turn.number * (depth * dials["passes"])))
    return streams


def _multiply(
    space: TransformedStages,
    turn: Turn,
    inputs: View,
    weights: View,
    result: View,
    streams: list[Stream],
) -> None:
    """For each point, tiles × channels by channels × filters. The weights stream by in order."""
    plan, width, nest = space.plan, space.filter_width, space.nest
    tiles, cover, passes = turn.tiles, plan.covers["t"], plan.dials["passes"]
    last_i, last_j = (count - 1 for count in nest.points)
    # The channels at the first and last point of the first and last row.
    (usual, at_end), (below, corner) = (
        [nest.phases(i, j) * nest.channels for j in (0, last_j)] for i in (0, last_i)
    )
    as_is = Epilogue(identity(plan.problem.compute), {})
    for i in loop(0, last_i + 1):
        is_upper = is_less(i, last_i)
        inner, end = choose(is_upper, usual, below), choose(is_upper, at_end, corner)
        for j in loop(0, last_j + 1):
            depth = choose(is_less(j, last_j), inner, end)
            done = i * (last_j * usual + at_end) + j * inner
            before, after = unread_channels(plan, i, j, inner)
            panel = (weights.at(K=turn.k) + (done + before) * width).laid_out({"c": width, "k": 1})
            for number, row, size in space.passes(tiles, i, j):
                step = number * depth
                ahead = [stream.at(c=done * passes + step) for stream in streams]
                if is_on := plan.dials["fetches_inputs"]:
                    following = inputs.at(i=i, j=j + 1, t=number * cover.size)
                    bounds = Bounds(inputs, space.input_size)
                    ahead.append(Stream(following.laid_out({"c": cover.size * is_on}), bounds))
                if is_on := plan.dials["fetches_weights"]:
                    following = panel.at(c=after + usual)
                    following = following.laid_out({"c": pace(width * is_on, passes)})
                    ahead.append(Stream(following, space.weight_bounds(weights)).at(c=step))
                source, target = (
                    view.at(i=i, j=j, t=row).laid_out({"w": view.stride("t"), axis: 1})
                    for view, axis in ((inputs, "c"), (result, "k"))
                )
                operands = Operands(source, panel, kept_inside(ahead, {"c": usual}))
                shape = _shape(plan, size, turn.filters)
                if usual > nest.longest_sum:
                    register_tile_in_parts(shape, operands, depth, nest.longest_sum, target)
                else:
                    register_tile(shape, operands, {"c": depth}, target, as_is, 0, 1)


def _shape(plan: Plan, tiles: int, filters: int) -> TileShape:
    single, row = (TapRun(0, 1, tuple((i, i) for i in range(n))) for n in (1, tiles))
    sizes = {"k": round_up(filters, plan.lanes), "w": tiles}
    taps: dict[str, tuple[TapRun, ...]] = {"d": (single,), "h": (single,), "w": (row,)}
    return TileShape(
        plan.problem.compute,
        "k",
        plan.lanes,
        sizes,
        taps,
        plan.unroll,
        instruction=plan.nest.instruction,
    )
