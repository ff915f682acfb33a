"""The direct kernel on blocks of steps."""

from collections.abc import Mapping
from functools import cached_property
from math import prod

from tilestep.passes.mlir.kernels.builder import (
    Ix,
)
from tilestep.passes.mlir.kernels.direct import DirectEmitter
from tilestep.passes.mlir.kernels.emitter import Emitter
from tilestep.passes.mlir.kernels.loops import copying
from tilestep.passes.mlir.kernels.stepped_blocks import Blocks, Panels
from tilestep.passes.mlir.kernels.stepped_image import round_image, staged_elements
from tilestep.passes.mlir.kernels.stepped_winograd import SteppedWinogradEmitter
from tilestep.passes.mlir.kernels.streams import Bounds, pace
from tilestep.passes.mlir.kernels.tile_shape import ChannelSum, Epilogue, Operands
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div, dense_strides
from tilestep.schedules.conv.stepped import SteppedNest, SteppedWinogradNest
from tilestep.schedules.elements import Array


class _SteppedEmitter(DirectEmitter):
    @cached_property
    def nest(self) -> SteppedNest:
        assert isinstance(self.plan.nest, SteppedNest)
        return self.plan.nest

    @property
    def channel_sum(self) -> ChannelSum:
        return Blocks(self.nest.words, self.nest.source.blocks)

    @cached_property
    def panels(self) -> Panels:
        taps = tuple(window.kernel for window in self.nest.source.windows)
        return Panels(self.nest.source, self.nest.words, self.plan.lanes, taps)

    def pack(self, weights: Array) -> Array:
        return self.panels.pack(weights)

    def packed_weight_count(self) -> int:
        return self.panels.size

    def scratch(self) -> dict[str, int]:
        words = prod(self.plan.problem.image_extents.values())
        return {"words": words, "staged": staged_elements(self.nest.source)}

    def image(self, source: View) -> View:
        return source.laid_out(self.nest.source.image.strides)

    def streams(
        self, whole: Operands, image: View, weights: View | None, turns: Mapping[str, Ix]
    ) -> tuple[View, ...]:
        """The next tile's panels in the order in which they lie, a part in each pass."""
        assert whole.weights and weights
        if self.nest.is_one_stream and self.nest.words.digits == 1:
            return ()  # it does little else than read them, which the hardware follows better
        lanes, bounds = self.plan.lanes, Bounds(whole.weights, prod(self.panels.extents.values()))
        vectors = ceil_div(self.plan.covers["k"].size, lanes)
        reach = vectors * lanes * weights.stride("k")
        dials, steps = self.plan.dials, reach // lanes
        part = pace(lanes, dials["passes"])
        turn: Ix = sum(turns[axis] * dials[f"pass_along_{axis}"] for axis in "ndhw")
        strides = {axis: weights.stride(axis) // lanes * vectors * part for axis in "qrsbj"}
        first = (weights + reach + turn * (steps * part)).laid_out(strides | {"vector": part})
        ahead = bounds.clamped(first, steps * part - 1)
        return (ahead,) if ahead else ()

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        assert weights is not None
        plan, words = self.plan, temporaries["words"].laid_out(self.plan.problem.image.strides)
        gains = weights.laid_out({}) if self.panels.gains else None
        for _ in copying(plan):
            views = image, temporaries["staged"], gains, words
            round_image(self.nest.source, self.nest.words, *views, plan.workers)
        strides = dense_strides(self.panels.extents, "".join(self.panels.extents))
        group, filters = strides.pop("G"), strides.pop("K") // plan.lanes
        strides |= {"g": group, "k": filters}
        strides |= {axis.upper(): strides[axis] * plan.covers[axis].size for axis in "gk"}
        panels = (weights + self.panels.gains).laid_out(strides)
        super().multiply(words, panels, sums, epilogue, temporaries)


def _emitter(plan: Plan) -> Emitter:
    is_tiled = isinstance(plan.nest, SteppedWinogradNest)
    return SteppedWinogradEmitter(plan) if is_tiled else _SteppedEmitter(plan)


EMITTER = _emitter
