"""Paired products of a plain convolution: each pixel's channels are all that its filter covers."""

from collections.abc import Iterable
from math import prod

from tilestep.passes.mlir.kernels.arithmetic import add
from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Values,
    both,
    fold,
    is_less,
    least,
    loop,
    most,
)
from tilestep.passes.mlir.kernels.loops import start_of
from tilestep.passes.mlir.kernels.paired_stages import PairedEmitter, PairedStages, TileRange
from tilestep.passes.mlir.kernels.panels import HEADER, as_panel
from tilestep.passes.mlir.kernels.pixel_panels import finish_pixels, gather_pixels, start_pixels
from tilestep.passes.mlir.kernels.register_tile import Epilogue
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.staged import Buffers, Span, Stages, Turn
from tilestep.passes.mlir.kernels.streams import Stream, image_bounds, output_bounds, pace
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.problem import SPATIAL_AXES, Window
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import typical

Extents = dict[str, int]  # of the output, along n, d, h and w


class Patches(PairedStages):
    @property
    def _extents(self) -> Extents:
        return {axis: self.plan.problem.extents[axis] for axis in "n" + SPATIAL_AXES}

    def pack(self, rows: TileRange, buffers: Buffers, factors: View, panels: View) -> None:
        plan, image, panel = self.plan, buffers.image, as_panel(panels, self.plan.lanes)
        _pack_patches(self._extents, plan.windows, plan.nest.channels, rows, image, factors, panel)

    def streams(self, turn: Turn, buffers: Buffers) -> list[Stream]:
        """The next block's pixels."""
        plan, cover, image = self.plan, self.plan.covers["t"], buffers.image
        if not (is_on := plan.dials["fetches_image"]):
            return []
        place = _place(self._extents, start_of(cover, turn.tiles[1]))
        place |= {a: place[a] * w.stride for a, w in zip(SPATIAL_AXES, plan.windows, strict=True)}
        pixel = typical(image.stride("w")) * prod(window.stride for window in plan.windows)
        stride = pace(cover.size * pixel * is_on, plan.nest.depth * plan.dials["turns"])
        stream = image.at(place).laid_out({"c": stride})
        done = turn.number * (plan.nest.depth * plan.dials["passes"])
        return [Stream(stream.at(c=done), image_bounds(plan, image))]

    def fetched_rows(self, t: Ix, k: Ix, buffers: Buffers) -> list[Stream]:
        return [
            Stream(
                view.at(_place(self._extents, t), k=k).laid_out({"t": view.stride("w")}),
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


def _place(extents: Extents, t: Ix) -> dict[str, Ix]:
    outermost, *inner = [axis for axis, extent in extents.items() if extent != 1] or ["w"]
    place: dict[str, Ix] = dict.fromkeys(extents, 0)
    for axis in reversed(inner):
        place[axis], t = t % extents[axis], t // extents[axis]
    return place | {outermost: t}


@routine
def _pack_patches(
    extents: Extents,
    windows: tuple[Window, ...],
    channels: int,
    rows: TileRange,
    image: View,
    factors: View,
    panel: View,
) -> None:
    places = [_place(extents, rows.at(row)) for row in range(rows.size)]

    def one_tap(tap: Ix, carried: Values) -> Values:
        first = tap * channels
        sources = [image.at(n=place["n"]) for place in places]
        inside: list[Condition] = [True] * rows.size
        for axis, window in zip(SPATIAL_AXES[::-1], windows[::-1], strict=True):
            shift, tap = tap % window.kernel * window.dilation - window.pad, tap // window.kernel
            for row, place in enumerate(places):
                at = place[axis] * window.stride + shift
                if window.is_padded:
                    exists = both(is_less(-1, at), is_less(at, window.size))
                    at, inside[row] = most(0, least(at, window.size - 1)), both(inside[row], exists)
                sources[row] = sources[row].at({axis: at})
        vectors = panel.at(c=HEADER + first)
        return gather_pixels(sources, channels, factors.at(c=first), vectors, carried, inside)

    taps = prod(window.kernel for window in windows)
    carried = fold(0, taps, 1, start_pixels(panel.stride("c")), one_tap)
    finish_pixels(taps * channels, panel, carried)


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
        place = _place(extents, t)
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
        return Patches(self.plan)

    def matrices(self, weights: Array) -> Iterable[Array]:
        return [weights[0].transpose(2, 3, 4, 1, 0).reshape(-1, weights.shape[1])]


EMITTER = PatchEmitter
