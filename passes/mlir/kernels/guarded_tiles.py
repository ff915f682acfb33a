"""Winograd's tiles in floats, of which the uneven ones are summed in the plain way.

The packed weights are the plain ones, then a factor for each channel, then the transformed ones.
On ordinary data the plain ones are never read.
"""

import numpy as np

from tilestep.passes.mlir.kernels.builder import Ix, least, loop, negated, when
from tilestep.passes.mlir.kernels.outliers import (
    NARROW_PIXEL,
    is_even,
    judge_tile,
    store_sums,
    sum_plainly,
)
from tilestep.passes.mlir.kernels.packing import blocked_strides, blocked_weight_span, in_blocks
from tilestep.passes.mlir.kernels.staged import StagedEmitter
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.winograd_tiles import WinogradTiles, filterings_of
from tilestep.schedules.conv.outliers import channel_weights, places_read
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array


class GuardedTiles(WinogradTiles):
    def transform(self, t: Ix, result: View) -> None:
        super().transform(t, result)
        problem, at = self.plan.problem, self.first_output(t)
        factors = (self._plain_weights + blocked_weight_span(self.plan)).laid_out({"c": 1})
        judge_tile(
            self.filterings,
            self.buffers.image.at(n=at["n"]),
            self.corner(at),
            problem.channels,
            factors if problem.constant_weights else None,
            self._verdict(t),
        )

    def finish(self, t: Ix, k: Ix, count: Ix, products: View) -> None:
        for _ in when(verdict := is_even(self._verdict(t))):
            super().finish(t, k, count, products)
        for _ in when(negated(verdict)):
            self._finish_plainly(t, k, count, products)

    def _finish_plainly(self, t: Ix, k: Ix, count: Ix, products: View) -> None:
        plan, at, (rows, columns) = self.plan, self.first_output(t), self.filterings
        lanes, width, (down, across) = plan.lanes, plan.covers["k"].size, self.remaining(at)
        inputs = self.buffers.image.at(n=at["n"]), self.corner(at), plan.problem.channels
        counts = (
            least(rows.outputs, (down + rows.gap - 1) // rows.gap),
            least(columns.outputs, (across + columns.gap - 1) // columns.gap),
        )
        for start, valid, vectors in self.runs_of_filters(count):
            for offset in loop(start, start + vectors * lanes, lanes):
                first, sums = k + offset, products.at(k=offset)
                weights = self._plain_weights.at(K=first // width, k=first % width)
                sum_plainly(self.filterings, *inputs, weights, lanes, valid, sums)
                place = at | {"k": first}
                store_sums(
                    (rows.gap, columns.gap),
                    counts,
                    sums,
                    lanes,
                    valid,
                    self.buffers.output.at(place),
                    self.buffers.epilogue.at(place),
                    plan.problem.accumulate,
                )

    @property
    def _plain_weights(self) -> View:
        return (self.buffers.weights + -_preamble(self.plan)).laid_out(blocked_strides(self.plan))

    def _verdict(self, t: Ix) -> View:
        assert self.buffers.notes is not None
        return self.buffers.notes + t


class Guarded(StagedEmitter):
    """To be mixed into an emitter whose stages use `GuardedTiles`."""

    def prepack(self, weights: Array) -> Array:
        parts = (
            in_blocks(self.plan, weights),
            np.resize(channel_weights(weights), _factor_count(self.plan)),
        )
        filler = np.zeros(_preamble(self.plan) - sum(part.size for part in parts))
        transformed = super().prepack(weights)  # type: ignore[safe-super]
        return np.concatenate([*parts, filler, transformed], dtype=transformed.dtype)

    def packed_weight_count(self) -> int:
        return _preamble(self.plan) + super().packed_weight_count()  # type: ignore[safe-super]

    def scratch(self) -> dict[str, int]:
        return super().scratch() | {"notes": self.plan.nest.extents["t"]}

    def _in_panels(self, weights: View) -> View:
        return super()._in_panels(weights + _preamble(self.plan))


def _preamble(plan: Plan) -> int:
    """The elements before the transformed weights, in whole cache lines."""
    return round_up(blocked_weight_span(plan) + _factor_count(plan), 16)


def _factor_count(plan: Plan) -> int:
    channels, pixels = plan.problem.channels, len(places_read(filterings_of(plan)[1]))
    return channels * pixels if channels <= NARROW_PIXEL else channels
