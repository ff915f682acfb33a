"""The direct kernel's cache tiles and loop order, as boxes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from tilestep.passes.mlir.kernels.boxes import Box, Phase, Side
from tilestep.passes.mlir.kernels.routes import Route, trips
from tilestep.schedules.conv.problem import SPATIAL_AXES, Window

# A leg may be this many times as long as was asked, before the next loop cuts it.
_SLACK = 8
_SHORT_AXIS = 64  # along a longer one, the border does not matter


class DirectRoute(Route):
    """A side's origin is the start of the innermost cache tile."""

    @property
    def axes(self) -> str:
        plan = self.plan
        live = [axis for axis, cover in plan.covers.items() if cover.count > 1]
        return "".join(live) + "c" * (plan.channel_blocks > 1) or "k"

    def legs(self, shares: list[Box], least: int) -> list[Box]:
        legs = [share | {"level": Side(0, 0)} for share in shares]
        for _ in self._loops:
            if 0 < len(legs) < max(2, least / _SLACK):
                legs = [inner for leg in legs for inner in self._trips(leg)]
        return legs

    def phases(self, legs: Sequence[Sequence[Box]], *, resumes: bool) -> list[Phase]:
        return [[[box for leg in own for box in self._boxes(leg)] for own in legs]]

    def work(self, leg: Box) -> float:
        block, channels = self.plan.channel_block, self.plan.problem.channels
        return super().work(leg) * (min(channels, leg["c"].stop * block) - leg["c"].start * block)

    @cached_property
    def _loops(self) -> list[tuple[str, int, bool]]:
        """Each with its step, and whether it is a cache tile's."""
        plan = self.plan
        tiles = [(t.axis, 1 if t.axis == "c" else plan.tile_step(t), True) for t in plan.tiles]
        return tiles + [(axis, 1, False) for axis in plan.order if plan.covers[axis].count > 1]

    def _trips(self, box: Box) -> Iterator[Box]:
        axis, step, is_tile = self._loops[level := box["level"].start]
        return trips(box | {"level": Side(level + 1, 0)}, axis, step, moves_origin=is_tile)

    def _boxes(self, box: Box) -> Iterator[Box]:
        """Cut until the loops that are left lie in the kernel's own order."""
        loops, own = self._loops[box["level"].start :], self.plan.nest.default_order("g")
        live = [axis for axis, _, _ in loops if box[axis].stop - box[axis].start > 1]
        if not any(is_tile for _, _, is_tile in loops) and live == sorted(live, key=own.index):
            yield box
        else:
            for inner in self._trips(box):
                yield from self._boxes(inner)

    def _length(self, axis: str, side: Side) -> float:
        if axis not in self._taps_before:
            return super()._length(axis, side)
        cover, taps = self.plan.covers[axis], self._taps_before[axis]
        return taps[cover.start(side.stop)] - taps[cover.start(side.start)]

    @cached_property
    def _taps_before(self) -> dict[str, list[float]]:
        """Rows at the border skip the padding. Each costs something, even with no tap left."""
        return {
            axis: [0, *accumulate(max(0.5, _live_taps(w, at)) for at in range(w.out))]
            for axis, w in zip(SPATIAL_AXES, self.plan.windows, strict=True)
            if w.is_padded and w.out <= _SHORT_AXIS
        }


def _live_taps(window: Window, output: int) -> int:
    return sum(window.source(output, tap) is not None for tap in range(window.kernel))
