"""Winograd's tiles, transformed in f32 and then multiplied in blocks of steps.

Each point of a tile has its own scales. As in f32, a very uneven tile is summed in the plain way.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from tilestep.passes.mlir.kernels.builder import loop
from tilestep.passes.mlir.kernels.guarded_tiles import Guarded, GuardedTiles
from tilestep.passes.mlir.kernels.loops import start_of, tiles_in
from tilestep.passes.mlir.kernels.register_tile import register_tile
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.staged import Buffers, Span, Stages, Turn
from tilestep.passes.mlir.kernels.stepped_blocks import Blocks, Panels
from tilestep.passes.mlir.kernels.stepped_image import round_pixels
from tilestep.passes.mlir.kernels.streams import Bounds, Stream, kept_inside, pace
from tilestep.passes.mlir.kernels.tile_shape import Epilogue, Operands, TapRun, TileShape
from tilestep.passes.mlir.kernels.transformed import (
    TransformedStages,
    Transforms,
    transform_streams,
)
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.winograd import BareWinogradEmitter
from tilestep.passes.mlir.kernels.winograd_tiles import weight_transforms
from tilestep.schedules.conv.problem import ceil_div, dense_strides, round_up
from tilestep.schedules.conv.stepped import SteppedWinogradNest
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import identity


@dataclass(frozen=True)
class _Stages(TransformedStages):
    panels: Panels

    @cached_property
    def inputs(self) -> tuple[dict[str, int], int]:
        """A row's words take the place of its floats."""
        return self._layout("c", self.panels.gains)

    @property
    def weights_a_turn(self) -> int:
        return self._strides["K"] * ceil_div(self.plan.covers["k"].size, self.plan.lanes)

    def prepare(self, units: Span, block: Span, buffers: Buffers, inputs: View) -> None:
        inputs = inputs.laid_out(self.inputs[0])
        extents = dict.fromkeys("ndhg", 1) | {"w": prod(self.nest.points), "c": self.nest.channels}
        for t in loop(*units):
            self.transforms(buffers).transform(t, tile := inputs.at(t=self.row_of(t, block)))
            rows = tile.laid_out({"w": tile.stride("j"), "c": 1})
            views = rows, buffers.weights.laid_out({}), rows
            in_parallel(1, round_pixels, 1, self.panels.words, extents, *views)

    def multiply(self, turn: Turn, buffers: Buffers, inputs: View, products: View) -> None:
        plan, strides, channels = self.plan, self._strides, self.nest.channels
        cover, passes, lanes = plan.covers["t"], plan.dials["passes"], plan.lanes
        streams = transform_streams(plan, self.transforms(buffers), buffers, turn)
        panels = buffers.weights + self.panels.gains
        bounds = Bounds(panels, self.panels.size - self.panels.gains)
        first, as_is = start_of(cover, turn.tiles[0]), Epilogue(identity("f32"), {})
        inputs = inputs.laid_out(self.inputs[0])
        for point in loop(0, prod(self.nest.points)):
            panel = panels.at(K=turn.k) + point * strides["s"]
            for index, size in tiles_in(plan, "t", *turn.tiles):
                step = (index - turn.tiles[0]) * channels
                ahead = [stream.at(c=point * (channels * passes) + step) for stream in streams]
                if is_on := plan.dials["fetches_weights"]:
                    part = pace(lanes // 2 * is_on, passes)
                    following = (panel + 2 * strides["s"]).laid_out({"c": part})
                    ahead.append(Stream(following, bounds).at(c=step))
                source, target = (
                    view.at(j=point, t=start_of(cover, index) - first).laid_out(
                        {"w": view.stride("t"), axis: 1}
                    )
                    for view, axis in ((inputs, "c"), (products, "k"))
                )
                weights = panel.laid_out(
                    {a: strides[a] for a in "bjl"} | {"k": strides["K"] // lanes}
                )
                fetched = map(self._by_words, kept_inside(ahead, {"c": 2 * self.panels.gains}))
                operands, shape = Operands(source, weights, (*fetched,)), self._shape(size, turn)
                register_tile(shape, operands, {}, target, as_is, 0, 1)

    @cached_property
    def _strides(self) -> dict[str, int]:
        return dense_strides(self.panels.extents, "".join(self.panels.extents))

    def _by_words(self, stream: View) -> View:
        step, words = stream.stride("c"), self.panels.words
        return stream.laid_out({"b": step * words.steps.block, "j": step * words.channels})

    def _shape(self, tiles: int, turn: Turn) -> TileShape:
        single, row = (TapRun(0, 1, tuple((i, i) for i in range(n))) for n in (1, tiles))
        plan, blocks = self.plan, Blocks(self.panels.words, self.panels.source.blocks)
        sizes = {"k": round_up(turn.filters, plan.lanes), "w": tiles}
        taps: dict[str, tuple[TapRun, ...]] = {"d": (single,), "h": (single,), "w": (row,)}
        return TileShape("f32", "k", plan.lanes, sizes, taps, plan.unroll, channel_sum=blocks)


class _Unguarded(BareWinogradEmitter):
    @cached_property
    def panels(self) -> Panels:
        nest = self.plan.nest
        assert isinstance(nest, SteppedWinogradNest)
        return Panels(nest.source, nest.words, self.plan.lanes, (1, *nest.points))

    @property
    def stages(self) -> Stages:
        return _Stages(self.plan, self.transforms, self.panels)

    def prepack(self, weights: Array) -> Array:
        matrix = np.vstack(list(weight_transforms(self.plan))).astype(np.float32)
        points = weights.reshape(-1, matrix.shape[1]) @ matrix.T
        return self.panels.pack(points.reshape(*weights.shape[:3], *self.panels.taps))

    def packed_weight_count(self) -> int:
        return self.panels.size


class SteppedWinogradEmitter(Guarded, _Unguarded):
    def transforms(self, buffers: Buffers) -> Transforms:
        return GuardedTiles(self.plan, buffers)
