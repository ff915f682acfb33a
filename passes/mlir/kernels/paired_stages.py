"""The stages that all algorithms with paired products share: panels by panels, at each point."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tilestep.passes.mlir.kernels.builder import Condition, Ix, least, loop, when
from tilestep.passes.mlir.kernels.loops import start_of, tiles_in
from tilestep.passes.mlir.kernels.paired_tile import PairedShape, register_tile_paired
from tilestep.passes.mlir.kernels.panels import as_panel, pack_filters, panel_size
from tilestep.passes.mlir.kernels.staged import Buffers, Span, StagedEmitter, Stages, Turn
from tilestep.passes.mlir.kernels.streams import Stream, kept_inside, pace
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.elements import Array


class Point(NamedTuple):
    i: Ix
    j: Ix
    depth: int
    before: Ix  # the points that come earlier
    done: Ix  # and the sum of their depths


class TileRange(NamedTuple):
    """The tiles along `t` of one register tile."""

    first: Ix
    size: int
    last: Ix | None  # that exists, if the register tile may reach past it

    def at(self, row: Ix) -> Ix:
        return self.first + row if self.last is None else least(self.first + row, self.last)


@dataclass(frozen=True)
class PairedStages(Stages):
    """The weights are a panel for each vector of filters and point, then the inputs' factors."""

    @abstractmethod
    def pack(self, rows: TileRange, buffers: Buffers, factors: View, panels: View) -> None:
        """Fill the panel of each point. `panels` has the axes `i` and `j`."""

    @abstractmethod
    def streams(self, turn: Turn, buffers: Buffers) -> list[Stream]:
        """What the products prefetch for the other stages."""

    def fetched_rows(self, t: Ix, k: Ix, buffers: Buffers) -> list[Stream]:
        return []

    def has_pairs(self, panel: View, rows: int) -> Condition:
        return True

    @property
    def spare_room(self) -> int:
        """After the panels of each register tile."""
        return 0

    def depth_at(self, i: int, j: int) -> int:
        return self.nest.phases(i, j) * self.nest.channels

    def points(self) -> Iterator[Point]:
        """Loops over them, row by row. Only the last row and column can differ in depth."""
        rows, columns = self.nest.points
        is_even = self.depth_at(0, 0) * rows * columns == self.nest.depth
        down, across = (
            [range(n)] if is_even or n == 1 else [range(n - 1), range(n - 1, n)]
            for n in (rows, columns)
        )
        usual_row = sum(self.depth_at(0, j) for j in range(columns))
        for some_rows in down:
            for i in loop(some_rows.start, some_rows.stop):
                for some_columns in across:
                    usual, depth = (self.depth_at(some_rows[0], j) for j in (0, some_columns[0]))
                    for j in loop(some_columns.start, some_columns.stop):
                        yield Point(i, j, depth, i * columns + j, i * usual_row + j * usual)

    @cached_property
    def _panel_strides(self) -> dict[str, int]:
        rows, columns = self.nest.points
        panel = panel_size(self.depth_at(0, 0), self.plan.lanes)
        return {"T": rows * columns * panel + self.spare_room, "i": columns * panel, "j": panel}

    @property
    def input_size(self) -> int:
        return self.tiles // self.plan.covers["t"].size * self._panel_strides["T"]

    @property
    def weights_a_turn(self) -> int:
        rows, columns = self.nest.points
        return self._weight_offset(rows * columns, self.nest.depth)  # type: ignore[return-value]

    def _weight_offset(self, points: Ix, channels: Ix) -> Ix:
        return points * panel_size(0, self.plan.lanes) + channels * self.plan.lanes

    def units(self, tiles: Span) -> Span:
        return tiles

    def prepare(self, units: Span, block: Span, buffers: Buffers, inputs: View) -> None:
        plan, panels = self.plan, inputs.laid_out(self._panel_strides)
        factors = buffers.weights.at(K=plan.covers["k"].count).laid_out({"c": 1})
        last = plan.nest.extents["t"] - 1 if plan.is_open("t") else None
        for index, size in tiles_in(plan, "t", *units):
            rows = TileRange(start_of(plan.covers["t"], index), size, last)
            self.pack(rows, buffers, factors, panels.at(T=index - block[0]))

    def multiply(self, turn: Turn, buffers: Buffers, inputs: View, products: View) -> None:
        plan, lanes, cover = self.plan, self.plan.lanes, self.plan.covers["t"]
        passes, origin, unroll = plan.dials["passes"], turn.tiles[0], plan.unroll.get("c", 1)
        streams, panels = self.streams(turn, buffers), inputs.laid_out(self._panel_strides)
        bounds, longest = self.weight_bounds(buffers.weights), self.nest.longest_sum
        for i, j, depth, before, done in self.points():
            filters = buffers.weights.at(K=turn.k) + self._weight_offset(before, done)
            following = filters + panel_size(depth, lanes)
            for index, size in tiles_in(plan, "t", *turn.tiles):
                step, t = (index - origin) * depth, start_of(cover, index)
                ahead = [stream.at(c=done * passes + step) for stream in streams]
                if is_on := plan.dials["fetches_weights"]:
                    paced = following.laid_out({"c": pace(lanes * is_on, passes)})
                    ahead.append(Stream(paced, bounds).at(c=step))
                result = products.at(i=i, j=j, t=t - start_of(cover, origin))
                pixels = as_panel(panels.at(T=index - origin, i=i, j=j), lanes)
                for _ in when(self.has_pairs(pixels, size)):
                    register_tile_paired(
                        PairedShape(size, depth, longest, unroll, plan.dials["fetches_output"]),
                        pixels,
                        as_panel(filters, lanes),
                        kept_inside(ahead, {"c": depth}),
                        kept_inside(self.fetched_rows(t, turn.k * lanes, buffers), {"t": size}),
                        result.laid_out({"t": products.stride("t"), "k": 1}),
                    )


class PairedEmitter(StagedEmitter):
    @abstractmethod
    def matrices(self, weights: Array) -> Iterable[Array]:
        """Channels by filters for each point, row by row."""

    def prepack(self, weights: Array) -> Array:
        lanes, blocks = self.plan.lanes, self.plan.covers["k"].count
        packed = np.zeros(PairedEmitter.packed_weight_count(self), np.float32)
        panels, factors = np.split(packed, [blocks * self.stages.weights_a_turn])
        panels = panels.reshape(blocks, -1, lanes)
        for matrix in self.matrices(weights.astype(np.float32, copy=False)):
            own, panels = np.split(panels, [panel_size(len(matrix), 1)], 1)
            factors[: len(matrix)] = pack_filters(matrix, own)
            factors = factors[len(matrix) :]
        return packed

    def packed_weight_count(self) -> int:
        return self.plan.covers["k"].count * self.stages.weights_a_turn + self.plan.nest.depth
