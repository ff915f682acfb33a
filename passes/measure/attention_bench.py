"""The buffers on which an attention is timed, and its check against NumPy in f64."""

import time
from itertools import cycle, islice
from math import prod

import numpy as np

from tilestep.passes.measure.buffers import Fenced, random_values
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.measure.timing import Timer
from tilestep.schedules.attention.problem import (
    DEPTH,
    FEATURE,
    GROUP,
    KEY,
    QUERY,
    AttentionProblem,
)
from tilestep.schedules.conv.problem import Task, ceil_div
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed

_HEAD = "head"
_PLAIN = (
    ("f32", (_HEAD, GROUP, QUERY, FEATURE)),
    ("f32", (_HEAD, GROUP, QUERY, DEPTH)),
    ("f32", (_HEAD, KEY, DEPTH)),
    ("f32", (_HEAD, KEY, FEATURE)),
)
# For each kind of mask, the type and the axes of the result, the queries, the keys, the values and
# the mask. A causal one is the number of each key, and how many keys each query sees.
OPERANDS = {
    "none": _PLAIN,
    "keys": (*_PLAIN, ("f32", (KEY,))),
    "pairs": (*_PLAIN, ("f32", (QUERY, KEY))),
    "causal": (*_PLAIN, ("i32", (KEY,)), ("i32", (QUERY,))),
}
_BOUND = 1e-5  # of the error, where no value is above 1
_MOST_COPIES, _MOST_CYCLED_BYTES = 256, 256 << 20
_CHECKED_SCORES = 1 << 20  # at a time


def extents_of(problem: AttentionProblem) -> dict[str, int]:
    return dict(zip((_HEAD, GROUP, QUERY, KEY, DEPTH, FEATURE), problem.sizes, strict=True))


def scale_of(problem: AttentionProblem) -> float:
    """Large enough for a softmax of random numbers to have favourites."""
    return float(np.float32(8 / np.sqrt(problem.depth)))


class AttentionBench:
    def __init__(self, task: Task[AttentionProblem]) -> None:
        problem, rng, extents = task.problem, np.random.default_rng(0), extents_of(task.problem)
        self._problem, self._buffers, self._arrays = problem, [], []
        for element, axes in OPERANDS[problem.mask]:
            shape = tuple(extents[axis] for axis in axes)
            self._buffers.append(buffer := Fenced(prod(shape), element))
            self._arrays.append(buffer.array.reshape(shape))
            self._arrays[-1][...] = random_values(rng, shape, element)
        if problem.mask == "causal":
            self._arrays[4][:] = np.arange(problem.keys)
            self._arrays[5][:] = np.maximum(1, np.arange(1 - problem.queries, 1) + problem.keys)
        # Past keys come from memory if the network is large, so calls take turns at copies of them.
        size = self._arrays[2].nbytes + self._arrays[3].nbytes
        is_cold = task.cold and problem.keys > 2 * problem.queries
        count = min(_MOST_COPIES, ceil_div(min(2 * task.target.l3, _MOST_CYCLED_BYTES), size))
        self._copies = [np.tile(b.array, (count if is_cold else 0, 1)) for b in self._buffers[2:4]]
        pairs = [[x.ctypes.data for x in pair] for pair in zip(*self._copies, strict=True)]
        self._caches = cycle(pairs) if is_cold else None
        self._expected: Array | None = None

    def timer(self, kernel: Kernel) -> Timer:
        scratch = Fenced(kernel.scratch, "f32")
        scratch.array[:] = 0

        def seconds_a_call(calls: int) -> float:
            places = [buffer.address for buffer in (*self._buffers, scratch)]
            started = time.perf_counter()
            if self._caches is None:
                kernel.run(calls, places)
            for places[2:4] in islice(self._caches or (), calls):
                kernel.run(1, places)
            return (time.perf_counter() - started) / calls

        return seconds_a_call

    def check(self, kernel: Kernel) -> float | Failed:
        buffers = [*self._buffers, Fenced(kernel.scratch, "f32")]
        buffers[0].poison()
        kernel.run(1, [buffer.address for buffer in buffers])
        if not all(buffer.is_untouched_outside() for buffer in buffers):
            return Failed("wrong", "it writes outside its buffers")
        if self._expected is None:
            self._expected = self._reference()
        error = float(np.abs(self._arrays[0] - self._expected).max())
        return error if error < _BOUND else Failed("wrong", f"error {error:.2g}")

    def _reference(self) -> Array:
        (result, queries, keys, values, *masks), problem = self._arrays, self._problem
        expected, step = np.empty_like(result), ceil_div(_CHECKED_SCORES, problem.keys)
        for head, member, part in np.ndindex(*result.shape[:2], ceil_div(problem.queries, step)):
            rows = slice(part * step, (part + 1) * step)
            scores = queries[head, member, rows].astype("d") @ keys[head].T * scale_of(problem)
            if problem.mask == "causal":
                scores[masks[0] >= masks[1][rows, None]] = -np.inf
            elif masks:
                scores += masks[0][rows] if problem.mask == "pairs" else masks[0]
            weights = np.exp(scores - scores.max(1, keepdims=True))
            expected[head, member, rows] = weights @ values[head] / weights.sum(1, keepdims=True)
        return expected
