"""Cuts an axis of a direct kernel into stretches of register tiles that run the same code."""

from dataclasses import dataclass, replace
from itertools import groupby

from tilestep.passes.mlir.kernels.builder import Ix, choose, is_less, least, most
from tilestep.passes.mlir.kernels.loops import last_tiles
from tilestep.passes.mlir.kernels.tile_shape import TapRun
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF, Window, ceil_div
from tilestep.schedules.sizes import is_open

_ENDLESS = 1 << 60
_MOST_LEADING_TILES = 2  # that get code of their own for the padding before an open axis


@dataclass(frozen=True)
class Stretch:
    first: Ix
    stop: Ix
    size: int
    taps: tuple[TapRun, ...] = ()
    is_guarded: bool = False  # it may reach past an end, as `edges.py` explains


def stretches_of(plan: Plan, axis: str) -> list[Stretch]:
    window = plan.windows[SPATIAL_AXES.index(axis)] if axis in SPATIAL_AXES else None
    if window and is_cut_at_run_time(plan, axis, window):
        run = TapRun(0, 0, ((0, 0),), window.spread, window.dilation)
        return [Stretch(0, plan.covers[axis].count, 1, (run,))]
    return (_open_stretches if plan.is_open(axis) else _static_stretches)(plan, axis, window)


def is_cut_at_run_time(plan: Plan, axis: str, window: Window) -> bool:
    """Along an axis with one pixel a tile, skipping the padding is only a shorter loop."""
    is_loop = plan.covers[axis].size == 1 and plan.unroll.get(TAP_OF[axis], 1) == 1
    has_gaps = window.is_padded or window.spread > 1
    return is_loop and has_gaps and 1 in (window.spread, window.dilation)


def origin_of(window: Window, position: Ix) -> Ix:
    """The input at or before the first tap of an output. It may lie in the padding."""
    lift = ceil_div(window.pad, window.spread)
    return (position * window.stride + (lift * window.spread - window.pad)) // window.spread - lift


def live_taps(window: Window, position: Ix) -> tuple[Ix, Ix, Ix]:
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


def _static_stretches(plan: Plan, axis: str, window: Window | None) -> list[Stretch]:
    cover = plan.covers[axis]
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
        Stretch(first, stop, size, taps)
        for (first, size, taps), stop in zip(heads, stops, strict=True)
    ]


def _open_stretches(plan: Plan, axis: str, window: Window | None) -> list[Stretch]:
    """Tiles that are clear of the end run as on an axis that has none. The others are guarded."""
    size, extent = plan.covers[axis].size, plan.nest.extents[axis]
    own = window or Window(extent, extent)
    step, whole = size * own.stride, extent // size
    lead = ceil_div(own.pad, step)
    endless = replace(own, size=_ENDLESS, pad=0 if is_open(own.pad) else own.pad)

    def usual(first: Ix, stop: Ix, size: int, is_guarded: bool) -> Stretch:
        inside = ceil_div(endless.pad, step) * plan.covers[axis].size
        taps = _tap_runs(endless, inside, size) if window else ()
        return Stretch(first, stop, size, taps, is_guarded)

    clear: Ix = whole
    if not own.ends_inside:
        room = own.size * own.spread + own.pad - replace(own, out=size).reach
        clear = least(whole, most(0, room + step) // step)
    if is_open(lead, own.kernel) or lead > _MOST_LEADING_TILES:
        stretches = [usual(0, least(lead, clear), size, True)] * (lead != 0)
    else:
        stretches = [
            Stretch(i, least(i + 1, clear), size, _tap_runs(endless, i * size, size))
            for i in range(lead)
        ]
    stretches.append(usual(lead, clear, size, False))
    if not own.ends_inside:
        stretches.append(usual(clear, whole, size, True))
    for last_size, is_last in last_tiles(plan, axis):
        stretches.append(usual(whole, choose(is_last, whole + 1, whole), last_size, True))
    return [each for each in stretches if is_less(each.first, each.stop) is not False]


def _tap_runs(window: Window, start: int, size: int) -> tuple[TapRun, ...]:
    if is_open(window.kernel):
        pixels = tuple((pixel, pixel * window.stride) for pixel in range(size))
        return (TapRun(0, 0, pixels, 1, window.dilation),)
    origin = origin_of(window, start)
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
