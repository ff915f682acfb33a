"""The products of Winograd's tiles, where those of the last row and column lack some points.

A block's tiles lie sorted by their shapes, so that those which have a point are one run of rows:

    last column | whole | last row | corner
"""

from collections.abc import Iterator
from itertools import pairwise

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    both,
    choose,
    is_less,
    least,
    loop,
    most,
    run_time,
    when,
)
from tilestep.passes.mlir.kernels.staged import Span
from tilestep.passes.mlir.kernels.transformed import TransformedStages
from tilestep.schedules.conv.winograd import TrimmedNest


class TrimmedStages(TransformedStages):
    @property
    def nest(self) -> TrimmedNest:
        assert isinstance(self.plan.nest, TrimmedNest)
        return self.plan.nest

    def row_of(self, t: Ix, block: Span) -> Ix:
        row: Ix = 0
        start: Ix = 0
        for first, before, after, stop in zip(
            *map(self._shapes_before, (block[0], t, t + 1, block[1])), strict=True
        ):
            row += (after - before) * (start + before - first)  # only its own shape adds any
            start += stop - first
        return row

    def passes(self, tiles: Span, i: Ix, j: Ix) -> Iterator[tuple[Ix, Ix, int]]:
        """Each point takes all passes, since they share the prefetches between them."""
        first, stop = self.along_t(tiles)
        right, whole, below, corner = (
            b - a for a, b in zip(*map(self._shapes_before, (first, stop)), strict=True)
        )
        lacks_row, lacks_column = self._is_left_out(0, i), self._is_left_out(1, j)
        start, count = choose(lacks_column, right, 0), tiles[1] - tiles[0]
        end = right + whole + choose(lacks_row, 0, below + choose(lacks_column, 0, corner))
        for number in loop(0, count):
            low, high = (start + run_time((end - start) * n) // count for n in (number, number + 1))
            for shorter, height in pairwise([0, *self.nest.heights(self.plan)]):
                for _ in when(both(is_less(shorter, high - low), is_less(high - low, height + 1))):
                    # Spare rows repeat their neighbours' products, or give some that nobody reads.
                    yield number, most(0, least(low, stop - first - height)), height

    def _is_left_out(self, axis: int, point: Ix) -> Condition:
        whole, last = self.nest.filterings[axis], self.nest.last_filterings[axis]
        is_late = last != whole and is_less(last.points - 2, point)
        return both(is_late, is_less(point, whole.points - 1))

    def _shapes_before(self, t: Ix) -> tuple[Ix, Ix, Ix, Ix]:
        """How many of the first `t` tiles have each shape."""
        (rows, columns), lasts, t = self.nest.filterings, self.nest.last_filterings, run_time(t)
        has_row, has_column = lasts[0] != rows, lasts[1] != columns
        each = rows.tiles * columns.tiles
        images = t // each
        below = images * columns.tiles + most(0, t % each - (each - columns.tiles))
        corner = images * int(has_row and has_column)
        right = t // columns.tiles * int(has_column) - corner
        below = below * int(has_row) - corner
        return right, t - right - below - corner, below, corner
