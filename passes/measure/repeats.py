"""Test data that repeats along one axis, so that a large op needs only a short reference.

Every output is still compared. The period is a prime that does not divide the extent, so that a
kernel that takes the wrong tile, share or sample is unlikely to land on equal data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tilestep.schedules.conv.problem import (
    OUTPUT_AXES,
    SPATIAL_AXES,
    Problem,
    Window,
    ceil_div,
)
from tilestep.schedules.conv.reference import Expectation, Reference
from tilestep.schedules.elements import Array

# Under both of these, the whole reference takes a few tenths of a second at most.
_DEAR_FLOPS, _DEAR_OUTPUTS = 4e9, 4 << 20
_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 101, 1009, 10007, 100003)
_MOST_PERIODS = 64


@dataclass(frozen=True)
class Repeats:
    axis: str
    window: Window  # along it. A batch has one of a single tap
    period: int  # in outputs

    @staticmethod
    def of(problem: Problem) -> "Repeats | None":
        """The way to repeat that leaves the least to compute, if the op is large enough for one."""
        if problem.flops < _DEAR_FLOPS and prod(problem.output_extents.values()) < _DEAR_OUTPUTS:
            return None
        windows = {"n": Window(problem.batch, problem.batch)}
        windows |= {axis: problem.window(axis) for axis in SPATIAL_AXES}
        ways = (
            Repeats(axis, window, prime)
            for axis, window in windows.items()
            for prime in _PRIMES
            if window.spread == 1 and window.out % prime and window.out < _MOST_PERIODS * prime
        )
        # Short repeats along the innermost axis would be slow to copy and to compare.
        useful = [way for way in ways if way.spared > 0 and (way.axis != "w" or way.period > 100)]
        return max(useful, key=lambda way: way.spared / way.window.out, default=None)

    @property
    def head(self) -> int:
        """The outputs that read the padding before the image."""
        return ceil_div(self.window.pad, self.window.stride)

    @property
    def spared(self) -> int:
        """The outputs that equal those one period earlier, in whole periods."""
        w = self.window
        inside = min(w.out, (w.size + w.pad - (w.kernel - 1) * w.dilation - 1) // w.stride + 1)
        return ((inside - self.head) // self.period - 1) * self.period

    def first_period(self, values: Array, *, is_image: bool = False) -> Array:
        return self._cut(values, 0, self._length(is_image))

    def repeat(self, values: Array, *, is_image: bool = False) -> None:
        """Fill six logical axes from their first period."""
        length = self._length(is_image)
        for start in range(length, values.shape[OUTPUT_AXES.index(self.axis)], length):
            later = self._cut(values, start, start + length)
            later[...] = self._cut(values, 0, later.shape[OUTPUT_AXES.index(self.axis)])

    def reference(
        self,
        problem: Problem,
        image: Array,
        weights: Array | None,
        extras: Sequence[Array],
        init: Array | None,
    ) -> Expectation:
        """As `Problem.reference`, for operands that repeat."""
        w, outputs = self.window, self.window.out - self.spared
        window = replace(w, size=w.size - self.spared * w.stride, out=outputs)
        depth, rows, columns = (window if a == self.axis else problem.window(a) for a in "dhw")
        batch = outputs if self.axis == "n" else problem.batch
        short = Reference(
            replace(problem, batch=batch, windows=(depth, rows, columns)),
            self._cut(image, 0, window.size),
            weights,
            [self._cut(extra, 0, outputs) for extra in extras],
            None if init is None else self._cut(init, 0, outputs),
        )
        return _Repeated(self, short)

    def shortened(self, output: Array) -> Iterator[Array]:
        """For each period: the head, that period and the tail, as the short op should give them."""
        head = self._cut(output, 0, self.head)
        tail = self._cut(output, self.head + self.spared + self.period, self.window.out)
        for start in range(self.head, self.head + self.spared + 1, self.period):
            middle = self._cut(output, start, start + self.period)
            yield np.concatenate([head, middle, tail], OUTPUT_AXES.index(self.axis))

    def _length(self, is_image: bool) -> int:
        return self.period * (self.window.stride if is_image else 1)

    def _cut(self, values: Array, start: int, stop: int) -> Array:
        return values[*[slice(None)] * OUTPUT_AXES.index(self.axis), start:stop]


@dataclass(frozen=True)
class _Repeated:
    repeats: Repeats
    short: Expectation

    @property
    def bound(self) -> float:
        return self.short.bound

    def error_of(self, actual: Array) -> float:
        return max(map(self.short.error_of, self.repeats.shortened(actual)))
