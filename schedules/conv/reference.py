"""The independent reference: the plain sum of products in NumPy, in f64 or exact integers."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.elements import Array, dtype_of, error_bound, is_float
from tilestep.schedules.evaluate import evaluate
from tilestep.schedules.formula import ROUNDINGS

_PIXEL_AXES = 0, 3, 4, 5  # of the output; the other two name a channel
_USUAL_PEAK = 2  # the largest of some twenty sums, in standard deviations
_TINY = 1e-300
_TIE = 2e-3  # of a step


class Expectation(Protocol):
    """The right result for some operands."""

    @property
    def bound(self) -> float: ...

    def error_of(self, actual: Array) -> float: ...


class Reference:
    """Operands have the problem's six logical axes; extras broadcast along the output's."""

    def __init__(
        self,
        problem: Problem,
        image: Array,
        weights: Array | None,
        extras: Sequence[Array],
        init: Array | None = None,
    ) -> None:
        self._problem, self._extras = problem, extras
        with np.errstate(all="ignore"):
            sums, deviations = _reduce(problem, image, weights, extras)
            if init is not None:
                sums = _COMBINE[problem.combine](sums, init.astype(sums.dtype))
        self._sums = sums if is_float(problem.compute) else sums.astype(dtype_of(problem.compute))
        self.expected = self._finish(self._sums)
        # A channel of few outputs may be small by chance, but its rounding follows its terms.
        peaks = _largest_by_channel(self._sums)
        self._sum_sizes: Array = np.maximum(peaks, _USUAL_PEAK * deviations)
        self._sizes = np.maximum(self._output_sizes(), _TINY)

    def error_of(self, actual: Array) -> float:
        """The largest error, as a share of the size of its output channel."""
        if actual.dtype.kind in "iub":
            error = relative_error(actual, self.expected)
            error = 0 if error and self._differs_only_at_ties(actual) else error
        else:
            errors = _largest_errors(actual, self.expected)
            with np.errstate(over="ignore"):
                error = float((errors / self._sizes).max())
        has_epilogue = len(self._problem.epilogue) > 1 and is_float(self._problem.compute)
        if error <= self.bound or not has_epilogue:
            return error
        # An epilogue may shrink the outputs, jump, or have a pole: blame only the sums' error.
        values = actual.astype(np.float64)
        is_right = _differences(actual, self.expected) <= self.bound * self._sizes
        is_right &= actual.dtype.kind not in "iub"
        for slack in (self.bound / 10, self.bound):
            shifts = (share * slack * self._sum_sizes for share in (-1, -0.1, 0, 0.1, 1))
            near = np.array([self._finish(self._sums + shift) for shift in shifts], np.float64)
            is_finite = np.isfinite(near)
            within = np.clip(np.nan_to_num(values), near.min(0), near.max(0))
            within = np.where(is_finite.any(0) != is_finite.all(0), values, within)
            if (is_right | (_differences(values, within) <= self.bound / 10 * self._sizes)).all():
                return slack
        return error

    @property
    def bound(self) -> float:
        types = {step.type for step in self._problem.epilogue} | {self._problem.compute}
        return max(map(error_bound, types))

    def _differs_only_at_ties(self, actual: Array) -> bool:
        """In f32, a value that lies about halfway between two steps may round to either."""
        if all(step.op not in ROUNDINGS for step in self._problem.epilogue):
            return False
        below, above = (self._finish(self._sums, nudge) for nudge in (-_TIE, _TIE))
        return bool(((actual == self.expected) | (below != above)).all())

    def _finish(self, sums: Array, nudge: float = 0) -> Array:
        result = evaluate(self._problem.epilogue, [sums, *self._extras], exact=True, nudge=nudge)
        return np.broadcast_to(result, sums.shape)

    def _output_sizes(self) -> Array:
        """A ReLU or a bias may leave little of a channel, so what went into it counts too."""
        if len(self._problem.epilogue) == 1:
            return self._sum_sizes
        own = _largest_by_channel(self.expected)
        before = reduce(np.maximum, map(_largest_by_channel, self._extras), self._sum_sizes)
        sizes: Array = np.maximum(own, np.minimum(before, own.max()))
        return sizes


def relative_error(actual: Array, expected: Array) -> float:
    """Infinite where the two disagree on a NaN or an infinity, or on any integer."""
    if actual.dtype.kind in "iub" and expected.dtype.kind in "iub":
        return 0.0 if np.array_equal(actual, expected) else float("inf")
    worst = float(_differences(actual, expected).max(initial=0))
    return worst / max(_largest(expected.astype(np.float64, copy=False)), _TINY)


def _differences(actual: Array, expected: Array) -> Array:
    """Zero where the two agree on a NaN or an infinity, and infinite where they do not."""
    with np.errstate(all="ignore"):
        expected = expected.astype(np.float64, copy=False)
        differences = np.asarray(np.abs(actual.astype(np.float64) - expected))
        if not np.isfinite(differences.max(initial=0)):
            odd = ~np.isfinite(differences)
            found = actual[odd].astype(np.float64)
            rounded = expected[odd].astype(actual.dtype).astype(np.float64)
            agrees = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
            differences[odd] = np.where(agrees, 0, np.inf)
    return differences


def _largest(values: Array) -> float:
    largest = float(max(values.max(initial=0), -values.min(initial=0)))
    return largest if np.isfinite(largest) else _largest(values[np.isfinite(values)])


def _largest_by_channel(values: Array) -> Array:
    """The largest finite magnitudes, on the output's axes."""
    ends = values.max(_PIXEL_AXES, keepdims=True), values.min(_PIXEL_AXES, keepdims=True)
    largest: Array = np.abs(ends, dtype=np.float64).max(0)
    if np.isfinite(largest).all():
        return largest
    return _largest_by_channel(np.where(np.isfinite(values), values, 0))


_WEIGHTS_AT_A_TIME = 1 << 22  # bounds the memory of their copy in f64
_BLOCK = 1 << 16  # elements
_LEAST_PIXELS = 256  # for which the weights are read once
_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _reduce(
    problem: Problem, image: Array, weights: Array | None, extras: Sequence[Array]
) -> tuple[Array, Array]:
    """The sums; and each channel's standard deviation, were the signs of its terms random."""
    padded = _pad(problem, image)
    if len(problem.widen_image) > 1:
        padded = evaluate(problem.widen_image, [padded, *extras])
    wide = np.float64 if is_float(problem.compute) or _is_small(problem, padded) else np.int64
    padded = padded.transpose(1, 0, 3, 4, 5, 2)  # g n d h w c
    groups, depth = problem.groups, problem.taps * problem.channels
    sums: Array = np.empty([problem.extents[axis] for axis in "gndhwk"], wide)
    powers = _mean_squares(padded, wide)
    under = _under_the_filter(problem, padded)
    blocks = list(_blocks(sums.shape[1:5], max(_LEAST_PIXELS, _BLOCK // (groups * depth))))
    if weights is None:
        for block in blocks:
            terms = under[:, *block].astype(wide)
            sums[:, *block] = _COMBINE[problem.combine].reduce(terms, (5, 6, 7))
        variances = np.broadcast_to(powers * problem.taps, (groups, 1, problem.filters))
    else:
        scalars = [x[0, 0, 0, :1, :1, :1] for x in extras]  # widening reads only zero points
        variances = np.zeros((groups, 1, problem.filters))
        step = max(1, _WEIGHTS_AT_A_TIME // (groups * depth))
        for some in (slice(k, k + step) for k in range(0, problem.filters, step)):
            widened = evaluate(problem.widen_weights, [weights[:, some], *scalars], exact=True)
            matrix = np.ascontiguousarray(widened.transpose(0, 3, 4, 5, 2, 1), wide)
            matrix = matrix.reshape(groups, depth, -1)
            for block in blocks:
                terms = np.ascontiguousarray(under[:, *block], wide)
                products = terms.reshape(groups, -1, depth) @ matrix
                sums[:, *block, some] = products.reshape(*terms.shape[:5], -1)
            variances[..., some] = np.tile(powers, problem.taps) @ np.square(matrix)
    is_rounded = is_float(problem.compute) and problem.combine == "sum"
    deviations = np.where(is_rounded & np.isfinite(variances), np.sqrt(variances), 0)
    sums = sums if is_float(problem.compute) else sums.astype(np.int64, copy=False)
    return sums.transpose(1, 0, 5, 2, 3, 4), deviations.reshape(1, groups, -1, 1, 1, 1)


def _is_small(problem: Problem, image: Array) -> bool:
    """Whether its integer sums are exact in f64, which NumPy multiplies far faster."""
    if not (problem.constant_weights and problem.weights and problem.weights.type in ("i8", "i16")):
        return False
    largest = max(int(image.max()), -int(image.min()))
    return largest * problem.taps * problem.channels < 1 << 38


def _under_the_filter(problem: Problem, padded: Array) -> Array:
    """A view of each output's inputs, on the axes g, n, d, h, w, q, r, s, c."""
    spans = [(w.kernel - 1) * w.dilation + 1 for w in problem.windows]
    view = sliding_window_view(padded, spans, (2, 3, 4))
    outputs = [slice(0, (w.out - 1) * w.stride + 1, w.stride) for w in problem.windows]
    taps = [slice(None, None, w.dilation) for w in problem.windows]
    return np.moveaxis(view[:, :, *outputs, :, *taps], 5, -1)


def _mean_squares(padded: Array, wide: type) -> Array:
    """Of each channel, on the axes g, 1, c."""
    groups, *pixels, channels = padded.shape
    total: Array = np.zeros((groups, channels))
    for block in _blocks(pixels, _BLOCK // (groups * channels)):
        values: Array = padded[:, *block].astype(wide)
        total += np.einsum("gndhwc,gndhwc->gc", values, values)
    return total[:, None] / prod(pixels)


def _blocks(pixels: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of about so many pixels. On large images, work that stays in cache is far faster."""
    cuts = []
    for extent in reversed(pixels):
        step = max(1, min(extent, most))
        cuts.append([slice(start, start + step) for start in range(0, extent, step)])
        most //= extent
    return product(*reversed(cuts))


def _largest_errors(actual: Array, expected: Array) -> Array:
    """Of each channel, on the output's axes."""
    batch, groups, filters, *sides = actual.shape
    boxes = (
        (n, slice(None), slice(None), *box)
        for n, *box in _blocks([batch, *sides], _BLOCK // (groups * filters))
    )
    errors = (_differences(actual[b], expected[b]).max(_PIXEL_AXES, keepdims=True) for b in boxes)
    return np.asarray(reduce(np.maximum, errors))


def _pad(problem: Problem, image: Array) -> Array:
    sizes = [max(w.reach, w.pad + (w.size - 1) * w.spread + 1) for w in problem.windows]
    has_gaps = any(w.is_padded or w.spread > 1 for w in problem.windows)
    value = problem.pad_value if has_gaps else "0"
    number = float(value) if is_float(problem.image.type) else int(value)
    batch, groups, channels = image.shape[:3]
    in_memory = np.full([groups, batch, *sizes, channels], number, image.dtype)
    padded = in_memory.transpose(1, 0, 5, 2, 3, 4)
    places = [slice(w.pad, w.pad + (w.size - 1) * w.spread + 1, w.spread) for w in problem.windows]
    padded[:, :, :, places[0], places[1], places[2]] = image
    return padded
