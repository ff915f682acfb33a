"""Strassen's sums of a pair of pixels, before and after the seven products.

The weights were balanced when they were packed. The inputs and the sums take the scales here.
"""

from dataclasses import dataclass

import numpy as np

from tilestep.passes.mlir.kernels.arithmetic import multiply
from tilestep.passes.mlir.kernels.balance import balance
from tilestep.passes.mlir.kernels.builder import Ix, is_less, least, loop, most, when
from tilestep.passes.mlir.kernels.packing import blocked_weight_count
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.staged import Buffers
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.transformed import TransformedEmitter, Transforms
from tilestep.passes.mlir.kernels.transforms import apply
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.strassen import FILTER_MATRIX, INPUT_MATRIX, OUTPUT_MATRIX, first_half
from tilestep.schedules.elements import Array, dtype_of


@dataclass(frozen=True)
class StrassenPairs:
    plan: Plan
    buffers: Buffers

    @property
    def _channel_scales(self) -> View:
        return (self.buffers.weights + blocked_weight_count(self.plan)).laid_out({"c": 1})

    @property
    def _filter_scales(self) -> View:
        return (self._channel_scales + self.plan.problem.channels).laid_out({"k": 1})

    def transform(self, t: Ix, result: View) -> None:
        plan, image = self.plan, self.buffers.image
        # An odd last pixel is its own partner.
        first, second = (
            image.at(w=least(2 * t + i, plan.problem.extents["w"] - 1)) for i in (0, 1)
        )
        lanes = plan.nest.task.target.lanes(plan.problem.compute)
        _sum_inputs(first, second, self._channel_scales, plan.nest.channels, lanes, result)

    def finish(self, t: Ix, k: Ix, count: Ix, products: View) -> None:
        output, epilogue = self.buffers.output, self.buffers.epilogue
        problem, lanes = self.plan.problem, self.plan.lanes
        pixels = least(2, problem.extents["w"] - 2 * t) if problem.extents["w"] % 2 else 2
        for half in (0, 1):
            start = k + half * self.plan.nest.extents["k"]
            filters = most(0, least(count, problem.filters - start))
            whole = filters // lanes
            parts: list[tuple[Ix, int, Ix]] = [(0, lanes, whole)]
            if half and (tail := problem.filters % lanes):
                parts.append((whole * lanes, tail, least(1, filters % lanes)))
            for offset, valid, vectors in parts:
                place = {"w": 2 * t, "k": start + offset}
                scales = self._filter_scales.at(place)
                arguments = products.at(k=offset), scales, output.at(place), epilogue.at(place)
                _sum_outputs(half, pixels, lanes, valid, vectors, *arguments)

    def footprint(self, view: View, is_input: bool, t: Ix) -> tuple[View, int]:
        return view.at(w=2 * t), 2 * view.stride("w")


@routine
def _sum_inputs(
    first: View, second: View, scales: View, half: int, lanes: int, result: View
) -> None:
    for c in loop(0, half, lanes):
        quarters = [
            multiply(*(view.at(c=c + at).load("c", lanes, lanes) for view in (pixel, scales)))
            for pixel in (first, second)
            for at in (0, half)
        ]
        for j, value in enumerate(apply(INPUT_MATRIX, quarters)):
            result.at(j=j, c=c).store(value, "c", lanes)


@routine
def _sum_outputs(
    half: int,
    pixels: Ix,
    lanes: int,
    valid: int,
    vectors: Ix,
    products: View,
    scales: View,
    output: View,
    epilogue: Epilogue,
) -> None:
    for k in loop(0, vectors * lanes, lanes):
        loaded = [products.at(j=j, k=k).load("k", lanes, lanes) for j in range(len(INPUT_MATRIX))]
        scale = scales.at(k=k).load("k", lanes, valid)
        for w in (0, 1):
            for _ in when(w == 0 or is_less(w, pixels)):
                (total,) = apply((OUTPUT_MATRIX[2 * w + half],), loaded)
                total, place = multiply(total, scale), {"w": w, "k": k}
                output.at(place).store(epilogue.at(place).apply(total, "k", valid), "k", valid)


def _quarters(weights: Array) -> Array:
    """The channel half and the filter half become the two taps `r` and `s`."""
    filters, channels = weights.shape
    half = first_half(filters)
    padded = np.pad(weights, [(0, 2 * half - filters), (0, 0)])
    return padded.reshape(2, half, 2, channels // 2).transpose(1, 3, 2, 0)[None, :, :, None]


class StrassenEmitter(TransformedEmitter):
    def transforms(self, buffers: Buffers) -> Transforms:
        return StrassenPairs(self.plan, buffers)

    def prepack(self, weights: Array) -> Array:
        element = dtype_of(self.plan.problem.compute)
        matrix = weights.reshape(weights.shape[1:3]).astype(element, copy=False)
        balanced, channel_scales, filter_scales = balance(matrix)
        blocks = self.transformed_weights(_quarters(balanced), np.array(FILTER_MATRIX, float))
        return np.concatenate([blocks, channel_scales, filter_scales])

    def packed_weight_count(self) -> int:
        """The blocks are followed by a scale for each channel, and one for each filter."""
        problem = self.plan.problem
        return super().packed_weight_count() + problem.channels + problem.filters


EMITTER = StrassenEmitter
