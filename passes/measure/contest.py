"""Verifies rival implementations of one bare convolution, and races them. It runs in a worker."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import sqrt
from statistics import median

import numpy as np

from tilestep.passes.measure import busy
from tilestep.passes.measure.buffers import Fenced, logical_view, random_values
from tilestep.passes.measure.cores import pinned_cores
from tilestep.passes.measure.kernel import Builder
from tilestep.passes.measure.timing import Timer, alternate, timer_of
from tilestep.schedules.conv.problem import SMALL_WEIGHT, Extents, Operand, Task
from tilestep.schedules.conv.reference import Reference
from tilestep.schedules.elements import Array, is_float
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.schedule import Schedule


@dataclass(frozen=True)
class Entrant:
    run: Callable[[], object]
    result: Callable[[], Array]  # of the last run
    layout: Operand  # of that result


# Takes the image on the axes `ngcdhw`, and the weights on `gkcqrs`.
Contestant = Callable[[Task, Array, Array], Entrant]


@dataclass(frozen=True)
class Scheduled:
    builder: Builder
    schedule: Schedule

    def __call__(self, task: Task, image: Array, weights: Array) -> Entrant:
        problem, kernel = task.problem, self.builder(task, self.schedule)
        assert problem.weights is not None
        if kernel.packed_size:
            packed = Fenced(kernel.packed_size, problem.compute)
            packed.array[:] = kernel.prepack(weights)
        else:
            packed = _holding(weights, problem.weights, problem.weight_extents)
        output = Fenced(problem.output.span(problem.output_extents), problem.output.type)
        source = _holding(image, problem.image, problem.image_extents)
        buffers = source, packed, output, Fenced(kernel.scratch, problem.compute)
        addresses = [buffer.address for buffer in buffers]
        return Entrant(lambda: kernel.run(1, addresses), lambda: buffers[2].array, problem.output)


def contest(
    task: Task, contestants: Mapping[str, Contestant], seconds: float
) -> dict[str, Measurement]:
    """One that fails or is wrong is left out of the race."""
    problem, rng = task.problem, np.random.default_rng(0)
    image, weights = (
        random_values(rng, tuple(extents.values()), operand.type)
        for operand, extents in problem.operands[:2]
    )
    if is_float(problem.compute):
        weights *= weights.dtype.type(3 / sqrt(problem.taps * problem.channels))
    if problem.has_small_weights:
        weights = weights.clip(-SMALL_WEIGHT, SMALL_WEIGHT)
    reference = Reference(problem, image, weights, [])
    outcomes: dict[str, Measurement] = {}
    entries, errors = {}, {}  # an entry holds its buffers
    for name, contestant in contestants.items():
        try:
            entry = contestant(task, image, weights)
            entry.run()
        except Exception as error:
            outcomes[name] = Failed("compile", " ".join(str(error).split())[:200])
            continue
        flat = np.ascontiguousarray(entry.result()).reshape(-1)
        errors[name] = reference.error_of(logical_view(flat, entry.layout, problem.output_extents))
        if errors[name] <= reference.bound:
            entries[name] = entry
        else:
            outcomes[name] = Failed(
                "wrong", f"error {errors[name]:.2g} of an output channel's size"
            )
    times = race({name: entry.run for name, entry in entries.items()}, seconds) if entries else {}
    return outcomes | {name: Timed(times[name], errors[name]) for name in times}


def race(runners: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The seconds of one call of each. A turn is some warm-up calls, then timed ones."""
    has_threads = len(pinned_cores() or os.sched_getaffinity(0)) > 1

    def turn(timer: Timer) -> Timer:
        def timed(_: int) -> float:
            if has_threads:
                _wait_for_idle_threads()
            if (once := timer(1)) > 0.05:
                return once
            once = min(once, timer(1))
            return median(timer(max(1, int(0.001 / once))) for _ in range(3))

        return timed

    timers = [turn(busy.watched()(timer_of(run))) for run in runners.values()]
    times = alternate(timers, seconds, least_rounds=5)
    return dict(zip(runners, times, strict=True))


def in_memory_order(logical: Array, operand: Operand, axes: str) -> Array:
    """A gapless copy with the operand's axes, those of length 1 left out."""
    order = sorted(range(len(axes)), key=lambda i: -operand.stride(axes[i]))
    return np.ascontiguousarray(logical.transpose(order).squeeze())


def _holding(logical: Array, operand: Operand, extents: Extents) -> Fenced:
    buffer = Fenced(operand.span(extents), operand.type)
    logical_view(buffer.array, operand, extents)[...] = logical
    return buffer


def _wait_for_idle_threads() -> None:
    """A runtime's threads spin for a while after a call, and would slow the next runtime."""
    for _ in range(500):
        used = time.process_time()
        time.sleep(0.004)
        if time.process_time() - used < 0.001:
            return
