"""The independent reference: the plain sum of products in NumPy, in f64 or exact integers."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from tilestep.schedules.elements import Array, dtype_of, error_bound, is_float
from tilestep.schedules.evaluate import evaluate
from tilestep.schedules.problem import NEUTRAL, Problem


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
            sums = _reduce(problem, image, weights, extras)
            if init is not None:
                sums = _COMBINE[problem.combine](sums, init.astype(sums.dtype))
        self._sums = sums if is_float(problem.compute) else sums.astype(dtype_of(problem.compute))
        self.expected = self._finish(self._sums)

    def error_of(self, actual: Array) -> float:
        """The largest error, as a share of the largest output."""
        error = relative_error(actual, self.expected)
        has_epilogue = len(self._problem.epilogue) > 1 and is_float(self._problem.compute)
        if error <= self.bound or not has_epilogue:
            return error
        # An epilogue may shrink the outputs, jump, or have a pole: blame only the sums' error.
        values, largest = actual.astype(np.float64), _largest(self._sums)
        for slack in (self.bound / 10, self.bound):
            shifts = (share * slack * largest for share in (-1, -0.1, 0, 0.1, 1))
            near = np.array([self._finish(self._sums + shift) for shift in shifts], np.float64)
            is_finite = np.isfinite(near)
            within = np.clip(np.nan_to_num(values), near.min(0), near.max(0))
            within = np.where(is_finite.any(0) != is_finite.all(0), values, within)
            if relative_error(values, within) <= self.bound / 10:
                return slack
        return error

    @property
    def bound(self) -> float:
        types = {step.type for step in self._problem.epilogue} | {self._problem.compute}
        return max(map(error_bound, types))

    def _finish(self, sums: Array) -> Array:
        result = evaluate(self._problem.epilogue, [sums, *self._extras], exact=True)
        return np.broadcast_to(result, sums.shape)


def relative_error(actual: Array, expected: Array) -> float:
    """Infinite where the two disagree on a NaN or an infinity, or on any integer."""
    if actual.dtype.kind in "iub" and expected.dtype.kind in "iub":
        return 0.0 if np.array_equal(actual, expected) else float("inf")
    with np.errstate(all="ignore"):
        expected = expected.astype(np.float64, copy=False)
        difference = np.abs(actual.astype(np.float64) - expected)
        worst = float(difference.max(initial=0))
        if not np.isfinite(worst):
            odd = ~np.isfinite(difference)
            rounded = expected[odd].astype(actual.dtype).astype(np.float64)
            if not np.array_equal(actual[odd].astype(np.float64), rounded, equal_nan=True):
                return float("inf")
            worst = float(difference[~odd].max(initial=0))
    return worst / max(_largest(expected), 1e-300)


def _largest(values: Array) -> float:
    largest = float(max(values.max(initial=0), -values.min(initial=0)))
    return largest if np.isfinite(largest) else _largest(values[np.isfinite(values)])


_FILTERS_AT_A_TIME = 2048  # bounds the memory of their copy in f64
_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _reduce(
    problem: Problem, image: Array, weights: Array | None, extras: Sequence[Array]
) -> Array:
    wide = np.float64 if is_float(problem.compute) else np.int64
    padded = evaluate(problem.widen_image, [_pad(problem, image), *extras], exact=True)
    padded = np.ascontiguousarray(padded.transpose(1, 0, 3, 4, 5, 2), wide)  # g n d h w c
    scalars = [extra[0, 0, 0, :1, :1, :1] for extra in extras]  # widening reads only zero points
    shape = [problem.extents[axis] for axis in "gndhwk"]
    sums: Array = np.full(shape, float(NEUTRAL[problem.combine]), wide)
    for taps in product(*(range(window.kernel) for window in problem.windows)):
        under = [
            slice(tap * w.dilation, tap * w.dilation + (w.out - 1) * w.stride + 1, w.stride)
            for tap, w in zip(taps, problem.windows, strict=True)
        ]
        term = padded[:, :, *under]
        if weights is None:
            _COMBINE[problem.combine](sums, term, out=sums)
            continue
        rows = term.reshape(problem.groups, -1, problem.channels)
        for k in range(0, problem.filters, _FILTERS_AT_A_TIME):
            some = weights[:, k : k + _FILTERS_AT_A_TIME, :, taps[0], taps[1], taps[2]]
            widened = evaluate(problem.widen_weights, [some, *scalars], exact=True)
            matrix = widened.astype(wide, copy=False).transpose(0, 2, 1)  # g c k
            products = rows * matrix if problem.channels == 1 else rows @ matrix
            sums[..., k : k + _FILTERS_AT_A_TIME] += products.reshape(*shape[:-1], -1)
    return sums.transpose(1, 0, 5, 2, 3, 4)


def _pad(problem: Problem, image: Array) -> Array:
    sizes = [max(w.reach, w.pad + (w.size - 1) * w.spread + 1) for w in problem.windows]
    number = float(problem.pad_value) if is_float(problem.image.type) else int(problem.pad_value)
    padded = np.full([*image.shape[:3], *sizes], number, image.dtype)
    places = [slice(w.pad, w.pad + (w.size - 1) * w.spread + 1, w.spread) for w in problem.windows]
    padded[:, :, :, places[0], places[1], places[2]] = image
    return padded
