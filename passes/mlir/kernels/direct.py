"""The plain sum of products: cache tile loops, register tile loops, and the tile itself."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from tilestep.passes.mlir.kernels.builder import Ix, choose, is_less, least, loop, most
from tilestep.passes.mlir.kernels.emitter import Emitter
from tilestep.passes.mlir.kernels.loops import Ranges, cache_tiles, shares_of
from tilestep.passes.mlir.kernels.packing import blocked_weight_count, in_blocks
from tilestep.passes.mlir.kernels.prefetch import direct_streams, next_rows
from tilestep.passes.mlir.kernels.register_tile import (
    Epilogue,
    Operands,
    TapRun,
    TileShape,
    register_tile,
)
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF, Window, ceil_div
from tilestep.schedules.elements import Array


class DirectEmitter(Emitter):
    def prepack(self, weights: Array) -> Array:
        return in_blocks(self.plan, weights)

    def packed_weight_count(self) -> int:
        return blocked_weight_count(self.plan)

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        in_parallel(self.plan.workers, direct, self.plan, image, weights, sums, epilogue)


EMITTER = DirectEmitter


@dataclass(frozen=True)
class _Stretch:
    """Consecutive register tiles along one axis that run the same code."""

    first: int
    stop: int
    size: int
    taps: tuple[TapRun, ...] = ()


def direct(
    worker: Ix, plan: Plan, image: View, weights: View | None, output: View, epilogue: Epilogue
) -> None:
    stretches = {axis: _stretches(plan, axis) for axis in plan.order}

    def walk(axes: tuple[str, ...], ranges: Ranges, chosen: dict[str, tuple[Ix, _Stretch]]) -> None:
        if not axes:
            _run_tile(plan, ranges, chosen, Operands(image, weights), output, epilogue)
            return
        for placed in _register_tiles(stretches[axes[0]], *ranges[axes[0]]):
            walk(axes[1:], ranges, chosen | {axes[0]: placed})

    for share in shares_of(worker, plan):
        for ranges in cache_tiles(plan, plan.tiles, share):
            walk(plan.order, ranges, {})


def _register_tiles(
    stretches: list[_Stretch], start: Ix, stop: Ix
) -> Iterator[tuple[Ix, _Stretch]]:
    for stretch in stretches:
        is_whole = len(stretches) == 1
        bounds = (
            (start, stop) if is_whole else (most(start, stretch.first), least(stop, stretch.stop))
        )
        for index in loop(*bounds):
            yield index, stretch


def _stretches(plan: Plan, axis: str) -> list[_Stretch]:
    cover = plan.covers[axis]
    window = plan.windows[SPATIAL_AXES.index(axis)] if axis in SPATIAL_AXES else None
    if window and _is_cut_at_run_time(plan, axis, window):
        run = TapRun(0, 0, ((0, 0),), window.spread, window.dilation)
        return [_Stretch(0, cover.count, 1, (run,))]
    is_regular = window is None or not (window.is_padded or window.spread > 1)
    candidates = sorted({0, cover.full}) if is_regular else range(cover.count)
    starts = [
        (i, cover.size_at(i), _tap_runs(window, cover.start(i), cover.size_at(i)) if window else ())
        for i in candidates
        if i < cover.count
    ]
    heads = [next(group) for _, group in groupby(starts, key=lambda start: start[1:])]
    stops = [*(first for first, _, _ in heads[1:]), cover.count]
    return [
        _Stretch(first, stop, size, taps)
        for (first, size, taps), stop in zip(heads, stops, strict=True)
    ]


def _is_cut_at_run_time(plan: Plan, axis: str, window: Window) -> bool:
    """Along an axis with one pixel a tile, skipping the padding is only a shorter loop."""
    is_loop = plan.covers[axis].size == 1 and plan.unroll.get(TAP_OF[axis], 1) == 1
    has_gaps = window.is_padded or window.spread > 1
    return is_loop and has_gaps and 1 in (window.spread, window.dilation)


def _origin(window: Window, position: Ix) -> Ix:
    """The input at or before the first tap of an output. It may lie in the padding."""
    lift = ceil_div(window.pad, window.spread)
    return (position * window.stride + (lift * window.spread - window.pad)) // window.spread - lift


def _tap_runs(window: Window, start: int, size: int) -> tuple[TapRun, ...]:
    origin = _origin(window, start)
    assert isinstance(origin, int)
    by_pixels: dict[tuple[int, ...], list[tuple[int, tuple[tuple[int, int], ...]]]] = {}
    for tap in range(window.kernel):
        sources = ((pixel, window.source(start + pixel, tap)) for pixel in range(size))
        if live := tuple((pixel, at - origin) for pixel, at in sources if at is not None):
            by_pixels.setdefault(tuple(pixel for pixel, _ in live), []).append((tap, live))
    runs = []
    for (first, pixels), *others in by_pixels.values():
        tap_step = others[0][0] - first if others else 1
        input_step = tap_step * window.dilation // window.spread
        runs.append(TapRun(first, 1 + len(others), pixels, tap_step, input_step))
    return tuple(runs)


def _live_taps(window: Window, position: Ix) -> tuple[Ix, Ix, Ix]:
    """For one output: the first tap that meets an input, that input, and how many taps do."""
    start = position * window.stride - window.pad
    end = most(0, (window.size - 1) * window.spread + 1 - start)
    stop = least(window.kernel, (end + (window.dilation - 1)) // window.dilation)
    if window.spread == 1:
        first = (most(0, 0 - start) + (window.dilation - 1)) // window.dilation
        return first, start + first * window.dilation, stop - first
    source = (most(0, start) + (window.spread - 1)) // window.spread
    first = source * window.spread - start
    return first, source, (most(0, stop - first) + (window.spread - 1)) // window.spread


def _run_tile(
    plan: Plan,
    ranges: Ranges,
    chosen: dict[str, tuple[Ix, _Stretch]],
    operands: Operands,
    output: View,
    epilogue: Epilogue,
) -> None:
    problem, block = plan.problem, plan.channel_block
    position = {
        axis: (index - stretch.first) * stretch.size + plan.covers[axis].start(stretch.first)
        for axis, (index, stretch) in chosen.items()
    }
    chunk, chunks = ranges["c"][0], ceil_div(problem.channels, block)
    is_ragged = problem.channels % block
    counts = {"c": least(block, problem.channels - chunk * block) if is_ragged else block}

    image = operands.image.at(n=position["n"], g=position["g"], c=chunk * block)
    weights = operands.weights and operands.weights.at(G=chosen["g"][0], K=chosen["k"][0], C=chunk)
    origins = {a: _origin(w, position[a]) for a, w in zip(SPATIAL_AXES, plan.windows, strict=True)}
    ahead: list[View] = []
    if plan.prefetches:
        turns = {axis: index - ranges[axis][0] for axis, (index, _) in chosen.items()}
        ahead = direct_streams(plan, image.at(origins), weights, turns)
    operands = Operands(image, weights and _within_block(weights), tuple(ahead))
    for axis, window in zip(SPATIAL_AXES, plan.windows, strict=True):
        if _is_cut_at_run_time(plan, axis, window):
            first, source, counts[axis] = _live_taps(window, position[axis])
            operands = operands.at(axis, source, first)
        else:
            operands = operands.at(axis, origins[axis], 0)

    sizes = {axis: chosen[axis][1].size for axis in sorted(chosen)}
    shape = TileShape(
        problem.compute,
        plan.vector,
        plan.lanes,
        sizes,
        {axis: chosen[axis][1].taps for axis in SPATIAL_AXES},
        plan.unroll,
        problem.combine,
        problem.constant_weights,
        "output" in plan.prefetches,
        plan.windows[2].stride if plan.vector == "w" else 1,
        next_rows(plan, image, sizes),
    )
    finishes = choose(is_less(chunk, chunks - 1), 0, 1) if len(epilogue.formula) > 1 else 1
    resumes = 1 if problem.accumulate else chunk
    register_tile(
        shape, operands, counts, output.at(position), epilogue.at(position), resumes, finishes
    )


def _within_block(weights: View) -> View:
    """Without the strides between blocks, which would tell equal tiles apart."""
    return replace(weights, strides={a: s for a, s in weights.strides.items() if a.islower()})
