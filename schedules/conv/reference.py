"""The independent reference: the plain sum of products in NumPy, in f64 or exact integers."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from tilestep.schedules.conv.problem import NEUTRAL, Problem
from tilestep.schedules.elements import Array, dtype_of, error_bound, is_float
from tilestep.schedules.evaluate import evaluate

_PIXEL_AXES = 0, 3, 4, 5  # of the output; the other two name a channel
_USUAL_PEAK = 2  # the largest of some twenty sums, in standard deviations
_TINY = 1e-300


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
        else:
            errors = _differences(actual, self.expected).max(_PIXEL_AXES, keepdims=True)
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

    def _finish(self, sums: Array) -> Array:
        result = evaluate(self._problem.epilogue, [sums, *self._extras], exact=True)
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
    magnitudes = np.abs(values, dtype=np.float64)
    largest: Array = magnitudes.max(_PIXEL_AXES, keepdims=True)
    if np.isfinite(largest).all():
        return largest
    return _largest_by_channel(np.where(np.isfinite(magnitudes), magnitudes, 0))


_FILTERS_AT_A_TIME = 2048  # bounds the memory of their copy in f64
_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _reduce(
    problem: Problem, image: Array, weights: Array | None, extras: Sequence[Array]
) -> tuple[Array, Array]:
    """The sums; and each channel's standard deviation, were the signs of its terms random."""
    wide = np.float64 if is_float(problem.compute) else np.int64
    padded = evaluate(problem.widen_image, [_pad(problem, image), *extras], exact=True)
    padded = np.ascontiguousarray(padded.transpose(1, 0, 3, 4, 5, 2), wide)  # g n d h w c
    scalars = [extra[0, 0, 0, :1, :1, :1] for extra in extras]  # widening reads only zero points
    shape = [problem.extents[axis] for axis in "gndhwk"]
    sums: Array = np.full(shape, float(NEUTRAL[problem.combine]), wide)
    variances = np.zeros((problem.groups, 1, problem.filters))
    is_rounded = is_float(problem.compute) and problem.combine == "sum"
    pixels = padded.reshape(problem.groups, -1, problem.channels)
    powers = np.einsum("gpc,gpc->gc", pixels, pixels)[:, None] / pixels.shape[1]
    for taps in product(*(range(window.kernel) for window in problem.windows)):
        under = [
            slice(tap * w.dilation, tap * w.dilation + (w.out - 1) * w.stride + 1, w.stride)
            for tap, w in zip(taps, problem.windows, strict=True)
        ]
        term = padded[:, :, *under]
        if weights is None:
            _COMBINE[problem.combine](sums, term, out=sums)
            variances += powers
            continue
        rows = term.reshape(problem.groups, -1, problem.channels)
        for k in range(0, problem.filters, _FILTERS_AT_A_TIME):
            some = weights[:, k : k + _FILTERS_AT_A_TIME, :, taps[0], taps[1], taps[2]]
            widened = evaluate(problem.widen_weights, [some, *scalars], exact=True)
            matrix = widened.astype(wide, copy=False).transpose(0, 2, 1)  # g c k
            products = rows * matrix if problem.channels == 1 else rows @ matrix
            sums[..., k : k + _FILTERS_AT_A_TIME] += products.reshape(*shape[:-1], -1)
            variances[..., k : k + _FILTERS_AT_A_TIME] += powers @ np.square(matrix)
    deviations = np.where(is_rounded & np.isfinite(variances), np.sqrt(variances), 0)
    return sums.transpose(1, 0, 5, 2, 3, 4), deviations.reshape(1, problem.groups, -1, 1, 1, 1)


def _pad(problem: Problem, image: Array) -> Array:
    sizes = [max(w.reach, w.pad + (w.size - 1) * w.spread + 1) for w in problem.windows]
    number = float(problem.pad_value) if is_float(problem.image.type) else int(problem.pad_value)
    padded = np.full([*image.shape[:3], *sizes], number, image.dtype)
    places = [slice(w.pad, w.pad + (w.size - 1) * w.spread + 1, w.spread) for w in problem.windows]
    padded[:, :, :, places[0], places[1], places[2]] = image
    return padded
