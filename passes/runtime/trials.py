"""What the worker does with a candidate. Its state is the caches of this module."""

import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from statistics import median

from tilestep.passes.runtime.bench import Bench
from tilestep.passes.runtime.kernel import Builder, Kernel
from tilestep.passes.runtime.timing import alternate, one_round
from tilestep.schedules.backend import Rival
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.problem import Task
from tilestep.schedules.schedule import Schedule

_TRIAL_SECONDS = 0.025
_MOST_ROUNDS = 15
# After so many rounds, a candidate this much slower than its rival is cut short.
_CUTOFFS = {1: 1.5, 2: 1.15, 4: 1.04, 7: 0.0}
_KEPT_ELEMENTS = 12 << 20

_benches: OrderedDict[Task, Bench] = OrderedDict()


def _bench(task: Task) -> Bench:
    def elements(task: Task) -> int:
        problem = task.problem
        return problem.weight_bytes // 12 + prod(problem.output_extents.values())

    bench = _benches.pop(task, None)
    while _benches and elements(task) + sum(map(elements, _benches)) > _KEPT_ELEMENTS:
        _benches.popitem(last=False)
    _benches[task] = bench or Bench(task)
    return _benches[task]


@lru_cache(maxsize=64)
def _kernel(builder: Builder, task: Task, schedule: Schedule) -> Kernel:
    return builder(task, schedule)


@lru_cache(maxsize=256)
def _checked(builder: Builder, task: Task, schedule: Schedule) -> float | Failed:
    return _bench(task).check(_kernel(builder, task, schedule))


def probe(builder: Builder, task: Task, schedule: Schedule) -> Timed:
    """The best of a few rounds: this stands for what the code can do."""
    timer = Bench(task).timer(builder(task, schedule))
    expected = min(timer(1), timer(1))
    if expected < 1e-4:
        expected = timer(50)  # a single call is mostly Python's overhead
    return Timed(min(one_round(timer, expected) for _ in range(3)))


def measure(builder: Builder, task: Task, schedule: Schedule, rival: Rival | None) -> Measurement:
    """With a rival, the time is on the rival's scale: its seconds times the measured ratio."""
    bench = _bench(task)
    timer = bench.timer(_kernel(builder, task, schedule))
    if rival is None:
        (seconds,) = alternate([timer], _TRIAL_SECONDS, least_rounds=1)
    else:
        rival_timer = bench.timer(_kernel(builder, task, rival.schedule))
        expected = min(timer(1), 4 * rival.seconds)
        ratios: list[float] = []
        started = time.perf_counter()
        while len(ratios) < _MOST_ROUNDS:
            ratios.append(one_round(timer, expected) / one_round(rival_timer, rival.seconds))
            elapsed = time.perf_counter() - started
            # One that is ahead must stay ahead for longer: a lucky lead would skew all later times.
            if median(ratios) < 1:
                if elapsed > 3 * _TRIAL_SECONDS and len(ratios) >= 3:
                    break
            elif elapsed > _TRIAL_SECONDS or min(ratios) > _CUTOFFS.get(len(ratios), float("inf")):
                break
        seconds = median(ratios) * rival.seconds
        if seconds >= rival.seconds:
            return Timed(seconds)
    error = _checked(builder, task, schedule)
    return error if isinstance(error, Failed) else Timed(seconds, error)


def verify(builder: Builder, task: Task, schedule: Schedule) -> float | Failed:
    return _checked(builder, task, schedule)


def race(
    builder: Builder,
    network: Sequence[Task],
    finalists: Mapping[Task, Sequence[Schedule]],
    seconds: float,
) -> dict[Task, list[float]]:
    (task,) = network
    timers = [_bench(task).timer(_kernel(builder, task, s)) for s in finalists[task]]
    return {task: alternate(timers, seconds)}
