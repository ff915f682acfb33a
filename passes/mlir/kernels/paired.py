"""Paired products: pack a block of pixels, multiply it by each block of filters, and finish."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from math import ceil, prod

import numpy as np

from tilestep.passes.mlir.kernels import panels
from tilestep.passes.mlir.kernels.arithmetic import add, like
from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Value,
    Values,
    both,
    constant,
    fold,
    is_less,
    least,
    loop,
    most,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.emitter import Emitter
from tilestep.passes.mlir.kernels.loops import cache_tiles, start_of, tiles_in
from tilestep.passes.mlir.kernels.paired_tile import register_tile_paired
from tilestep.passes.mlir.kernels.register_tile import Epilogue
from tilestep.passes.mlir.kernels.routine import in_parallel, routine
from tilestep.passes.mlir.kernels.team import Team, shares_of, team_of
from tilestep.passes.mlir.kernels.transformed import Workspace
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, Window, ceil_div, round_up
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import typical

Windows = tuple[Window, ...]


@dataclass(frozen=True)
class Space:
    plan: Plan

    @property
    def panel(self) -> int:
        return panels.panel_size(self.plan.nest.depth, self.plan.lanes)

    @property
    def panels(self) -> int:
        return Workspace(self.plan).tiles // self.plan.covers["t"].size

    @property
    def vectors(self) -> int:
        return self.plan.tile_step(Workspace(self.plan).block("k"))

    @property
    def row(self) -> int:
        return (self.vectors | 1) * self.plan.lanes

    @property
    def size(self) -> int:
        return self.panels * self.panel + self.plan.lanes * self.row


class PairedEmitter(Emitter):
    def prepack(self, weights: Array) -> Array:
        matrix = np.moveaxis(weights[0], 1, -1).reshape(weights.shape[1], -1)
        blocks, factors = panels.filter_panels(matrix.astype(np.float32), self.plan.lanes)
        return np.concatenate([blocks.ravel(), factors])

    def packed_weight_count(self) -> int:
        return self.plan.covers["k"].count * Space(self.plan).panel + self.plan.nest.depth

    def scratch(self) -> dict[str, int]:
        return {"workspace": self.plan.workers * Space(self.plan).size}

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        assert weights is not None
        team = team_of(self.plan)
        operands = image, weights.laid_out({}), sums, epilogue, temporaries["workspace"]
        in_parallel(team.workers, paired, self.plan, team, *operands)


EMITTER = PairedEmitter


def paired(
    worker: Ix,
    plan: Plan,
    team: Team,
    image: View,
    weights: View,
    output: View,
    epilogue: Epilogue,
    scratch: View,
) -> None:
    space, blocks, lanes = Space(plan), Workspace(plan), plan.lanes
    cover, nest, problem = plan.covers["t"], plan.nest, plan.problem
    packed = panels.as_panel(scratch + worker * space.size, lanes)
    products = (packed + space.panels * space.panel).laid_out({"t": space.row, "k": 1})
    factors = (weights + plan.covers["k"].count * space.panel).laid_out({"c": 1})
    pixels = nest.extents["t"]
    passes, steps = plan.inner_trips("t"), nest.depth // 3
    for share in shares_of(worker, plan, team):
        for block in cache_tiles(plan, [blocks.block("t")], share):
            start = block["t"][0]
            for index, rows in tiles_in(plan, "t", *block["t"]):
                panel = packed + (index - start) * space.panel
                last = pixels - 1 if plan.is_open("t") else None
                _pack_patches(
                    plan.windows, problem.batch, problem.channels, rows, start_of(cover, index), last, image, factors, panel
                )
            for ranges in cache_tiles(plan, [blocks.block("k")], block):
                k_first, k_stop = ranges["k"]
                for index, rows in tiles_in(plan, "t", *block["t"]):
                    first = start_of(cover, index)
                    panel = packed + (index - start) * space.panel
                    place = _place(plan.windows, problem.batch, first)
                    for k in loop(k_first, k_stop):
                        filters = panels.as_panel(weights + k * space.panel, lanes)
                        ahead = []
                        turn = (index - start) * space.vectors + k - k_first
                        if "weights" in plan.prefetches:
                            pace = ceil_div(space.panel, passes * steps)
                            ahead.append((weights + k_stop * space.panel).laid_out({"c": pace}).at(c=turn * steps))
                        if "image" in plan.prefetches:
                            turns = ceil_div(plan.covers["k"].count, plan.shares.get("k", 1))
                            each = prod(problem.image_extents.values()) / pixels
                            pace = ceil(cover.size * each / steps / turns)
                            nxt = _place(plan.windows, problem.batch, start_of(cover, block["t"][1]))
                            at = {a: nxt[a] * w.stride for a, w in zip("dhw", plan.windows)}
                            ahead.append(image.at(at, n=nxt["n"]).laid_out({"c": pace}).at(c=((k_first - share["k"][0]) * passes + turn) * steps))
                        fetched = [
                            v.at(place, k=k * lanes).laid_out({"t": v.stride("w")})
                            for v in (output, *epilogue.extras.values())
                            if "output" in plan.prefetches and v.stride("w") > 1
                        ]
                        register_tile_paired(
                            rows, nest.depth, plan.unroll.get("c", 1), panel, filters, tuple(ahead), tuple(fetched),
                            products.at(k=(k - k_first) * lanes),
                        )
                    stop = least(first + rows, pixels)
                    k = k_first * lanes
                    count = least(k_stop * lanes, problem.filters) - k
                    _finish(plan.windows, problem.batch, lanes, problem.filters % lanes, first, stop, count, products, output.at(k=k), epilogue.at({"k": k}), problem.accumulate)


def _place(windows: Windows, batch: int, t: Ix) -> dict[str, Ix]:
    extents = {"n": batch} | {a: w.out for a, w in zip(SPATIAL_AXES, windows, strict=True)}
    outermost, *inner = [axis for axis, extent in extents.items() if extent != 1] or ["w"]
    place: dict[str, Ix] = dict.fromkeys(extents, 0)
    for axis in reversed(inner):
        place[axis], t = t % extents[axis], t // extents[axis]
    return place | {outermost: t}


@routine
def _pack_patches(
    windows: Windows,
    batch: int,
    channels: int,
    rows: int,
    first: Ix,
    last: Ix | None,
    image: View,
    factors: View,
    panel: View,
) -> None:
    lanes = panel.stride("c")
    pixels = [first + row if last is None else least(first + row, last) for row in range(rows)]
    places = [_place(windows, batch, t) for t in pixels]

    def one_tap(tap: Ix, carried: Values) -> Values:
        sources = [image.at(n=place["n"]) for place in places]
        inside: list[Condition] = [True] * rows
        rest = tap
        for axis, window in reversed(list(zip(SPATIAL_AXES, windows, strict=True))):
            shift = rest % window.kernel * window.dilation - window.pad
            rest = rest // window.kernel
            for row, place in enumerate(places):
                at = place[axis] * window.stride + shift
                if window.is_padded:
                    exists = both(is_less(-1, at), is_less(at, window.size))
                    at, inside[row] = most(0, least(at, window.size - 1)), both(inside[row], exists)
                sources[row] = sources[row].at({axis: at})
        vectors = panel.at(c=panels.HEADER + tap * channels)
        keep = _keeper([*inside, *inside[-1:] * (lanes - rows)])
        return panels.gather_pixels(sources, channels, factors.at(c=tap * channels), keep, vectors, carried)

    taps = prod(window.kernel for window in windows)
    panels.finish_pixels(taps * channels, panel, fold(0, taps, 1, panels.start_pixels(lanes), one_tap))


def _keeper(inside):
    if all(flag is True for flag in inside):
        return lambda x: x
    flags = [constant(flag, "i1") if isinstance(flag, bool) else flag for flag in inside]
    mask = op("vector.from_elements", type_of("i1", len(flags)), *flags)
    return lambda x: op("arith.select", x.type, mask, x, like(x, 0))


@routine
def _finish(
    windows: Windows,
    batch: int,
    lanes: int,
    tail: int,
    first: Ix,
    stop: Ix,
    count: Ix,
    products: View,
    output: View,
    epilogue: Epilogue,
    accumulates: bool,
) -> None:
    whole = count // lanes * lanes
    parts: list[tuple[Ix, Ix, int]] = [(0, whole, lanes)]
    parts += [(whole, count, tail)] if tail else []
    for t in loop(first, stop):
        place = _place(windows, batch, t)
        sums, pixel, finish = products.at(t=t - first), output.at(place), epilogue.at(place)
        for start, end, valid in parts:
            for k in loop(start, end, lanes):
                total = sums.at(k=k).load("k", lanes, lanes)
                if accumulates:
                    total = add(total, pixel.at(k=k).load("k", lanes, valid))
                pixel.at(k=k).store(finish.at({"k": k}).apply(total, "k", valid), "k", valid)
