"""Paired products of a plain convolution: each pixel's channels are all that its filter covers."""

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod

from tilestep.passes.mlir.kernels.arithmetic import add
from tilestep.passes.mlir.kernels.builder import Condition, Ix, Values, fold, is_less, loop, when
from tilestep.passes.mlir.kernels.loops import Ranges, start_of
from tilestep.passes.mlir.kernels.paired_stages import PairedEmitter, PairedStages, TileRange
from tilestep.passes.mlir.kernels.panels import HEADER, as_panel, panel_size
from tilestep.passes.mlir.kernels.patches import Extents, Patch, place_of
from tilestep.passes.mlir.kernels.pixel_panels import finish_pixels, gather_pixels, start_pixels
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.sparse_pixels import (
    CHUNK,
    LEAST_DEPTH,
    LINE,
    Fetch,
    SparseRows,
    sift,
    sum_live_inputs,
)
from tilestep.passes.mlir.kernels.staged import Buffers, Span, Stages, Turn
from tilestep.passes.mlir.kernels.streams import Stream, image_bounds, output_bounds, pace
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.problem import SPATIAL_AXES, ceil_div, round_up
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import typical

_MOST_VECTORS = 8


class Patches(PairedStages):
    @property
    def _extents(self) -> Extents:
        return {axis: self.plan.problem.extents[axis] for axis in "n" + SPATIAL_AXES}

    @property
    def _patch(self) -> Patch:
        return Patch(self._extents, self.plan.windows, self.nest.channels)

    def pack(self, rows: TileRange, buffers: Buffers, factors: View, panels: View) -> None:
        _pack_patches(self._patch, rows, buffers.image, factors, as_panel(panels, self.plan.lanes))

    def streams(self, turn: Turn, buffers: Buffers) -> list[Stream]:
        """The next block's pixels."""
        plan, cover, image = self.plan, self.plan.covers["t"], buffers.image
        if not (is_on := plan.dials["fetches_image"]):
            return []
        place = place_of(self._extents, start_of(cover, turn.tiles[1]))
        place |= {a: place[a] * w.stride for a, w in zip(SPATIAL_AXES, plan.windows, strict=True)}
        stride = pace(
            cover.size * self._pitch(image) * is_on, plan.nest.depth * plan.dials["turns"]
        )
        stream = image.at(place).laid_out({"c": stride})
        done = turn.number * (plan.nest.depth * plan.dials["passes"])
        return [Stream(stream.at(c=done), image_bounds(plan, image))]

    def _pitch(self, image: View) -> int:
        """The elements of the image for each pixel of the output."""
        return typical(image.stride("w")) * prod(window.stride for window in self.plan.windows)

    def fetched_rows(self, t: Ix, k: Ix, buffers: Buffers) -> list[Stream]:
        return [
            Stream(
                view.at(place_of(self._extents, t), k=k).laid_out({"t": view.stride("w")}),
                output_bounds(self.plan, view),
            )
            for view in (buffers.output, *buffers.epilogue.extras.values())
            if view.stride("w") > 1 and self.plan.dials["fetches_output"]
        ]

    def finish(self, tiles: Span, k: Ix, count: Ix, products: View, buffers: Buffers) -> None:
        problem, lanes = self.plan.problem, self.plan.lanes
        whole = count // lanes * lanes
        parts: list[tuple[Span, int]] = [((0, whole), lanes)]
        if tail := problem.filters % lanes:
            parts.append(((whole, count), tail))
        written = buffers.output.at(k=k), buffers.epilogue.at({"k": k}), problem.accumulate
        sums = products.laid_out({"t": products.stride("t"), "k": 1})
        _store_pixels(self._extents, tiles, lanes, parts, sums, *written)


class SiftedPatches(Patches):
    """Sparse pixels are summed apart. A register tile is paired too if it has any other."""

    @property
    def spare_room(self) -> int:
        return SparseRows.size(self.nest.depth, self.plan.lanes)

    @property
    def _groups(self) -> list[int]:
        """Vectors of filters that are summed together. The smaller ones take what is left."""
        most = min(_MOST_VECTORS, 1 << (self.plan.covers["k"].count.bit_length() - 1))
        return [most, *(vectors for vectors in (2, 1) if vectors < most)]

    def block(self, axis: str) -> Tile:
        """Sparse pixels need whole groups of filters."""
        tile = super().block(axis)
        return (
            Tile("k", round_up(tile.size, self._groups[0] * self.plan.lanes))
            if axis == "k"
            else tile
        )

    def pack(self, rows: TileRange, buffers: Buffers, factors: View, panels: View) -> None:
        extents, sparse = self.nest.task.problem.extents, self._sparse_rows(panels)
        # The rows of a matrix may be samples, and so must not be judged together.
        together = prod(extents[axis] for axis in SPATIAL_AXES) if extents["h"] != 1 else 0
        sift(self._patch, self.plan.lanes, together, rows, buffers.image, factors, sparse)
        for _ in when(self.has_pairs(panels, rows.size)):
            super().pack(rows, buffers, factors, panels)

    def has_pairs(self, panel: View, rows: int) -> Condition:
        return is_less(self._sparse_rows(panel).bits(), (1 << rows) - 1)

    def take_turns(
        self, ranges: Ranges, first_turn: Ix, buffers: Buffers, inputs: View, products: View
    ) -> None:
        super().take_turns(ranges, first_turn, buffers, inputs, products)
        (first, stop), lanes = ranges["k"], self.plan.lanes
        start, panels = first, inputs.laid_out(self._panel_strides)
        for vectors in self._groups:
            end = stop - (stop - start) % vectors
            for k in loop(start, end, vectors):
                turn = Turn(ranges["t"], k, vectors * lanes, k - first_turn)
                self._sum_sparse(turn, buffers, panels, products + (k - first) * lanes)
            start = end

    def _sum_sparse(self, turn: Turn, buffers: Buffers, panels: View, products: View) -> None:
        lanes, cover, origin = self.plan.lanes, self.plan.covers["t"], turn.tiles[0]
        strides = {"K": self.weights_a_turn, "c": lanes, "lane": 1}
        filters, vectors = buffers.weights.at(K=turn.k).laid_out(strides), turn.filters // lanes
        for chunk in loop(0, ceil_div(self.nest.depth, CHUNK)):
            for index in loop(*turn.tiles):
                rows = self._sparse_rows(panels.at(T=index - origin))
                for _ in when(is_less(0, rows.bits())):
                    result = products.at(t=start_of(cover, index) - start_of(cover, origin))
                    result = result.laid_out({"t": products.stride("t"), "k": 1})
                    fetches = tuple(self._fetches(turn, chunk, index, buffers))
                    sum_live_inputs(rows, filters, vectors, chunk, fetches, result)

    def _fetches(self, turn: Turn, chunk: Ix, index: Ix, buffers: Buffers) -> Iterator[Fetch]:
        """What the paired tiles would fetch, spread over the sparse rows."""
        plan, lanes, depth = self.plan, self.plan.lanes, self.nest.depth
        cover, passes, vectors = plan.covers["t"], plan.dials["passes"], turn.filters // lanes
        chunks, row = ceil_div(depth, CHUNK), (index - turn.tiles[0]) * cover.size
        wanted = []  # each stream, with the elements that a row fetches of it
        if is_on := plan.dials["fetches_weights"]:
            step, following = pace(CHUNK * lanes * is_on, passes * cover.size), chunk + 1
            view = buffers.weights.at(K=turn.k + following // chunks * vectors)
            view += (following % chunks * CHUNK + HEADER) * lanes + row * step
            view = view.laid_out({"t": step, "K": self.weights_a_turn})
            wanted.append((Stream(view, self.weight_bounds(buffers.weights)), step))
        for view, bounds in self.streams(turn, buffers):
            pitch = self._pitch(buffers.image) * plan.dials["fetches_image"]
            step = pace(pitch * vectors, chunks * plan.dials["turns"])
            view += (chunk * passes * cover.size + row) * step
            wanted.append((Stream(view.laid_out({"t": step}), bounds), step))
        k = (turn.k + chunk * vectors // chunks) * lanes
        written = self.fetched_rows(start_of(cover, index), k, buffers)
        wanted += [(stream, ceil_div(vectors, chunks) * lanes) for stream in written]
        for (view, bounds), step in wanted:
            panels = range(vectors if view.stride("K") else 1)
            lines = product(panels, range(0, max(1, typical(step)), LINE))
            offsets = tuple(panel * view.stride("K") + line for panel, line in lines)
            if start := bounds.clamped(view, (cover.size - 1) * view.stride("t") + offsets[-1]):
                yield Fetch(start, offsets)

    def _sparse_rows(self, panel: View) -> SparseRows:
        depth, lanes = self.nest.depth, self.plan.lanes
        return SparseRows.at(panel + panel_size(depth, lanes), depth, lanes)


@routine
def _pack_patches(patch: Patch, rows: TileRange, image: View, factors: View, panel: View) -> None:
    places = [place_of(patch.extents, rows.at(row)) for row in range(rows.size)]

    def one_tap(tap: Ix, carried: Values) -> Values:
        first = tap * patch.channels
        sources, inside = zip(*(patch.under_tap(image, at, tap) for at in places), strict=True)
        vectors = panel.at(c=HEADER + first)
        return gather_pixels(sources, patch.channels, factors.at(c=first), vectors, carried, inside)

    carried = fold(0, patch.taps, 1, start_pixels(panel.stride("c")), one_tap)
    finish_pixels(patch.depth, panel, carried)


@routine
def _store_pixels(
    extents: Extents,
    pixels: Span,
    lanes: int,
    parts: list[tuple[Span, int]],
    sums: View,
    output: View,
    epilogue: Epilogue,
    accumulates: bool,
) -> None:
    """`parts` are runs of filters, each with the valid lanes of its vectors."""
    for t in loop(*pixels):
        place = place_of(extents, t)
        own, pixel, finish = sums.at(t=t - pixels[0]), output.at(place), epilogue.at(place)
        for filters, valid in parts:
            for k in loop(*filters, lanes):
                total = own.at(k=k).load("k", lanes, lanes)
                if accumulates:
                    total = add(total, pixel.at(k=k).load("k", lanes, valid))
                pixel.at(k=k).store(finish.at({"k": k}).apply(total, "k", valid), "k", valid)


class PatchEmitter(PairedEmitter):
    @property
    def stages(self) -> Stages:
        nest = self.plan.nest
        is_deep = nest.depth >= LEAST_DEPTH and nest.channels >= self.plan.lanes
        return (SiftedPatches if is_deep else Patches)(self.plan)

    def matrices(self, weights: Array) -> Iterable[Array]:
        return [weights[0].transpose(2, 3, 4, 1, 0).reshape(-1, weights.shape[1])]


EMITTER = PatchEmitter
