"""Winograd's tiles with paired products at each point."""

from collections.abc import Iterable

import numpy as np

from tilestep.passes.mlir.kernels.builder import Ix, least, loop
from tilestep.passes.mlir.kernels.guarded_tiles import Guarded, GuardedTiles
from tilestep.passes.mlir.kernels.paired_stages import PairedEmitter, PairedStages, TileRange
from tilestep.passes.mlir.kernels.panels import HEADER, as_panel, panel_size
from tilestep.passes.mlir.kernels.pixel_panels import finish_pixels, gather_pixels, start_pixels
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.staged import Buffers, Span, Turn
from tilestep.passes.mlir.kernels.streams import Stream
from tilestep.passes.mlir.kernels.transformed import transform_streams
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.winograd_tiles import weight_transforms
from tilestep.schedules.elements import Array


class PairedTiles(PairedStages):
    @property
    def spare_room(self) -> int:
        """A point is transformed into the place of the next, and packed from there into its own."""
        return panel_size(self.depth_at(0, 0), self.plan.lanes)

    def pack(self, rows: TileRange, buffers: Buffers, factors: View, panels: View) -> None:
        strides = {"t": self.depth_at(0, 0), "c": 1}
        transformed = panels.at(j=1).laid_out({a: panels.stride(a) for a in "ij"} | strides)
        stop = rows.first + rows.size
        for t in loop(rows.first, stop if rows.last is None else least(stop, rows.last + 1)):
            GuardedTiles(self.plan, buffers).transform(t, transformed.at(t=t - rows.first))
        own = TileRange(0, rows.size, None if rows.last is None else rows.last - rows.first)
        for i, j, depth, _, done in self.points():
            source = transformed.at(i=i, j=j).laid_out(strides)
            panel = as_panel(panels.at(i=i, j=j), self.plan.lanes)
            _pack_point(depth, own, source, factors.at(c=done), panel)

    def streams(self, turn: Turn, buffers: Buffers) -> list[Stream]:
        return transform_streams(self.plan, GuardedTiles(self.plan, buffers), buffers, turn)

    def finish(self, tiles: Span, k: Ix, count: Ix, products: View, buffers: Buffers) -> None:
        for t in loop(*tiles):
            GuardedTiles(self.plan, buffers).finish(t, k, count, products.at(t=t - tiles[0]))


@routine
def _pack_point(depth: int, rows: TileRange, source: View, factors: View, panel: View) -> None:
    sources = [source.at(t=rows.at(row)) for row in range(rows.size)]
    carried = start_pixels(panel.stride("c"))
    finish_pixels(depth, panel, gather_pixels(sources, depth, factors, panel.at(c=HEADER), carried))


class PairedWinogradEmitter(Guarded, PairedEmitter):
    @property
    def stages(self) -> PairedStages:
        return PairedTiles(self.plan)

    def matrices(self, weights: Array) -> Iterable[Array]:
        filters = weights.shape[1]
        taps = np.ascontiguousarray(weights[0].transpose(2, 3, 4, 1, 0))
        taps = taps.reshape(self.plan.problem.taps, -1)
        for matrix in weight_transforms(self.plan):
            yield (matrix.astype(np.float32) @ taps).reshape(-1, filters)


EMITTER = PairedWinogradEmitter
