"""The buffers of one convolution, on which kernels are timed and checked."""

import time
from collections.abc import Callable
from functools import cached_property
from math import sqrt

import numpy as np

from tilestep.passes.measure.buffers import Fenced, in_blocks, logical_view, random_values
from tilestep.passes.measure.kernel import Kernel, SteeredKernel
from tilestep.passes.measure.repeats import Repeats
from tilestep.passes.measure.timing import timer_of
from tilestep.passes.measure.uneven_scales import channel_scales, filter_scales, step_scale
from tilestep.schedules.conv.problem import SMALL_WEIGHT, Extents, Operand, Task, round_up
from tilestep.schedules.conv.reference import Expectation, Reference
from tilestep.schedules.elements import Array, is_float, size_of
from tilestep.schedules.measurement import Failed


class _WeightPool:
    """Stand-ins for packed weights. Time does not depend on their values, so none is packed.

    A cold call takes the next stretch of a pool that is larger than the caches.
    """

    def __init__(self) -> None:
        self._memory = Fenced(0, "f32")
        self._cursor = 0
        self._is_blank: bool | None = None

    @property
    def address(self) -> int:
        return self._memory.address

    def reserve(self, size: int, *, blank: bool = False) -> None:
        """Layers that feed each other need it `blank`.

        Under random weights their values would grow or fade until they met slow paths.
        """
        if self._memory.array.nbytes < size:
            self._memory = Fenced(0, "f32")  # frees the old pool first
            self._memory, self._is_blank = Fenced(round_up(size, 8 << 20) // 4, "f32"), None
        if self._is_blank != blank:
            pattern = random_values(np.random.default_rng(0), (4096,), "f32") / 32
            pattern += np.copysign(1 / 32, pattern)  # alike, as some stand for channels' scales
            # Both halves of each are normal as 16-bit floats too, as subnormal ones would be slow.
            pattern.view("u2")[::2] = pattern.view("u2")[1::2]
            self._memory.array.reshape(-1, pattern.size)[:] = 0 if blank else pattern
            self._is_blank = blank

    def take(self, size: int, cold: bool) -> int:
        size = round_up(size, 4096)
        start = self._cursor if cold and self._cursor + size <= self._memory.array.nbytes else 0
        self._cursor = start + size
        return self._memory.address + start


weight_pool = _WeightPool()
_MOST_COLD_BYTES = 256 << 20
_KEPT_SCRATCHES = 4
_THINNED = 19  # a nearly empty pixel keeps one in so many of its channels


class ConvBench:
    rounding_bound = 0.0  # of a problem that asks for its operands to be rounded

    def __init__(self, task: Task) -> None:
        self.task = task
        problem = task.problem
        self._rng = np.random.default_rng(0)
        self._repeats = Repeats.of(problem)
        self._image = self._activations(problem.image, problem.image_extents, is_image=True)
        self._extras = [self._activations(x, problem.output_extents) for x in problem.extras]
        self._output = self._activations(problem.output, problem.output_extents)
        self._scratch = Fenced(0, problem.compute)
        self._swept = 0.0  # how far through the buffers the bands have come
        # For each steered code: a scratch, and the seconds of its copies and of an empty call.
        self._steered: dict[str, tuple[Fenced, float, float]] = {}
        self._last_code = ""
        self._references: dict[bool, Expectation] = {}
        self._channel_scales = channel_scales(problem, self._rng)
        self._filter_scales = filter_scales(problem, self._rng)
        for number, (extra, operand) in enumerate(zip(self._extras, problem.extras, strict=True)):
            if extra.array.dtype.kind != "i":
                # Away from zero, in case the epilogue divides.
                extra.array += np.copysign(0.5, extra.array).astype(extra.array.dtype)
                extra.array *= extra.array.dtype.type(step_scale(problem, number))
            _scale(logical_view(extra.array, operand, problem.output_extents), self._filter_scales)

    def timer(self, kernel: Kernel) -> Callable[[int], float]:
        """A function that makes so many calls and returns the seconds of one."""
        if kernel.device_timer:
            return kernel.device_timer(1)
        weights = self._stand_ins(kernel, 3)
        if self._scratch.array.size < kernel.scratch:
            self._scratch = Fenced(kernel.scratch, self.task.problem.compute)

        def seconds_a_call(calls: int) -> float:
            count = calls if self.task.cold and kernel.packed_size else 1
            runs = [self._addresses(weights(), self._scratch) for _ in range(count)]
            start = time.perf_counter()
            for addresses in runs:
                kernel.run(calls // count, addresses)
            return (time.perf_counter() - start) / calls

        return seconds_a_call

    def band_timer(self, steered: SteeredKernel) -> Callable[[bool], float]:
        """Each band goes on where the last ended, and so finds its data where the op would."""
        weights = self._stand_ins(steered.whole, 6)  # it may read only a part of them
        if steered.code not in self._steered:
            # Its own, since bands rely on what the copies have left there.
            scratch = Fenced(steered.whole.scratch, self.task.problem.compute)
            copying, calling = (
                min(timer_of(call(self._addresses(weights(), scratch)))(1) for _ in range(4))
                for call in (steered.copies, steered.nothing)
            )
            self._steered[steered.code] = scratch, copying, calling
        scratch, copying, calling = self._steered[steered.code] = self._steered.pop(steered.code)
        for code in list(self._steered)[:-_KEPT_SCRATCHES]:
            del self._steered[code]

        def seconds(is_long: bool) -> float:
            band = steered.band_from(self._swept, is_long)
            addresses = self._addresses(weights(), scratch)
            first, second = (timer_of(half(addresses))(1) for half in (band.first, band.second))
            last, self._last_code, self._swept = self._last_code, steered.code, band.end
            if last != steered.code:
                return seconds(is_long)
            return copying + first - calling + band.repeats * max(0, second - calling)

        return seconds

    def _stand_ins(self, kernel: Kernel, caches: int) -> Callable[[], int | None]:
        """For its packed weights. A cold task gets others each time, out of so many L3s."""
        size = kernel.packed_size * size_of(self.task.problem.compute)
        is_cold = self.task.cold and size > 0
        weight_pool.reserve(
            max(size, min(caches * self.task.target.l3, _MOST_COLD_BYTES) * is_cold)
        )
        return lambda: weight_pool.take(size, is_cold) if size else None

    def check(self, kernel: Kernel) -> float | Failed:
        """The error on random data of uneven scales: signed, and non-negative as after a ReLU."""
        problem = self.task.problem
        packed = None
        if kernel.packed_size:
            packed = Fenced(kernel.packed_size, problem.compute)
            packed.array[:] = kernel.prepack(self._logical_weights())
        scratch = Fenced(kernel.scratch, problem.compute)
        # Only here: with stand-in weights, a timed kernel would take such an image for outliers.
        even, image = self._image.array.copy(), self._image.array
        _scale(logical_view(image, problem.image, problem.image_extents), 1 / self._channel_scales)
        try:
            errors = [0.0]
            for non_negative in (False, True)[: 1 + is_float(problem.image.type)]:
                if non_negative:
                    np.abs(image, out=image)
                    self._blank_a_corner()
                outcome = self._check_once(kernel, packed, scratch, non_negative)
                if isinstance(outcome, Failed):
                    return outcome
                errors.append(outcome)
            return max(errors)
        finally:
            image[:] = even

    def _blank_a_corner(self) -> None:
        """So that the check also takes the paths which kernels keep for uneven or sparse images."""
        problem = self.task.problem
        image = logical_view(self._image.array, problem.image, problem.image_extents)
        sides = zip(image.shape[3:], problem.windows, strict=True)
        corner = image[:1, :, :, *(slice(max(1, min(w.kernel, n // 2))) for n, w in sides)]
        if corner.size < image.size:
            corner[...] = 0
            beside = image[:1, :, :, :1, :1, corner.shape[-1] :][..., :1]
            beside[:, :, np.arange(image.shape[2]) % _THINNED != 0] = 0
        if self._repeats:
            self._repeats.repeat(image, is_image=True)

    def _check_once(
        self, kernel: Kernel, packed: Fenced | None, scratch: Fenced, non_negative: bool
    ) -> float | Failed:
        problem, extents = self.task.problem, self.task.problem.output_extents
        self._output.poison()
        output = logical_view(self._output.array, problem.output, extents)
        if problem.accumulate:
            output[...] = random_values(np.random.default_rng(1), output.shape, problem.output.type)
            _scale(output, self._filter_scales)
            if self._repeats:
                self._repeats.repeat(output)
        if non_negative not in self._references:
            compute = self._repeats.reference if self._repeats else Reference
            self._references[non_negative] = compute(
                problem,
                logical_view(self._image.array, problem.image, problem.image_extents),
                self._logical_weights() if problem.weights else None,
                [
                    logical_view(buffer.array, operand, extents)
                    for buffer, operand in zip(self._extras, problem.extras, strict=True)
                ],
                output if problem.accumulate else None,
            )
        reference = self._references[non_negative]
        written = zip((self._output, *self._extras), (problem.output, *problem.extras), strict=True)
        operands = [(buffer.array, operand, extents) for buffer, operand in written]
        with in_blocks([(self._image.array, problem.image, problem.image_extents), *operands]):
            kernel.run(1, self._addresses(packed.address if packed else None, scratch))
        error = reference.error_of(output)
        if not (self._output.is_untouched_outside(output) and scratch.is_untouched_outside()):
            return Failed("wrong", "it wrote outside its buffers")
        if error > (bound := reference.bound + self.rounding_bound):
            return Failed("wrong", f"error {error:.2g} of an output channel's size, over {bound:g}")
        return error

    @cached_property
    def _weights(self) -> Fenced:
        problem = self.task.problem
        if problem.weights is None:
            return self._image
        weights = self._random(problem.weights, problem.weight_extents)
        if is_float(problem.weights.type):
            weights.array *= weights.array.dtype.type(3 / sqrt(problem.taps * problem.channels))
        if problem.has_small_weights:
            weights.array.clip(-SMALL_WEIGHT, SMALL_WEIGHT, weights.array)
        view = logical_view(weights.array, problem.weights, problem.weight_extents)
        _scale(view[None], self._filter_scales)
        _scale(view.swapaxes(1, 2)[None], self._channel_scales)
        return weights

    def _logical_weights(self) -> Array:
        problem = self.task.problem
        assert problem.weights is not None
        view = logical_view(self._weights.array, problem.weights, problem.weight_extents)
        return np.broadcast_to(view, tuple(problem.weight_extents.values()))

    def _addresses(self, packed: int | None, scratch: Fenced) -> list[int]:
        others = (buffer.address for buffer in (self._output, *self._extras, scratch))
        return [self._image.address, packed or self._weights.address, *others]

    def _activations(self, operand: Operand, extents: Extents, *, is_image: bool = False) -> Fenced:
        if self._repeats is None:
            return self._random(operand, extents)
        buffer = Fenced(operand.span(extents), operand.type)
        view = logical_view(buffer.array, operand, extents)
        first = self._repeats.first_period(view, is_image=is_image)
        first[...] = random_values(self._rng, first.shape, operand.type)
        self._repeats.repeat(view, is_image=is_image)
        return buffer

    def _random(self, operand: Operand, extents: Extents) -> Fenced:
        buffer = Fenced(operand.span(extents), operand.type)
        buffer.array[:] = random_values(self._rng, buffer.array.shape, operand.type)
        return buffer


def _scale(values: Array, scales: Array) -> None:
    """In place, along the second and third axes: the groups, and their channels or filters."""
    if scales.size > 1:
        values *= scales.astype(values.dtype).reshape(*scales.shape, *[1] * (values.ndim - 3))
