"""What the worker does with a candidate. Its state is the caches of this module."""

import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from importlib.metadata import entry_points
from math import inf
from pkgutil import resolve_name

import numpy as np

from tilestep.passes.measure import bands, busy
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.measure.counters import count_misses
from tilestep.passes.measure.kernel import Bench, Builder, Kernel, Loader, Steerer
from tilestep.passes.measure.timing import Timer, alternate, calls_a_round, one_round
from tilestep.schedules.backend import Rival
from tilestep.schedules.conv.problem import AnyTask, Task
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.protocols import Part, Piece
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.workload import Workload

ENTRY_POINTS = "tilestep.benches"
_OWN_BENCHES = {
    "convolution": "measure.bench:ConvBench",
    "stepped convolution": "measure.stepped_bench:SteppedBench",
    "attention": "measure.attention_bench:AttentionBench",
    "script": "transform.whole:ModuleBench",
}
_TRIAL_SECONDS = 0.03
_LEAST_ROUNDS = 3
# After so many rounds, a candidate this much slower than its rival is cut short.
_CUTOFFS = {1: 3.0, 2: 1.5, 3: 1.25, 5: 1.1}
# A part is short, so it gets its rounds however slow the machine is.
_PART_ROUNDS, _PART_CUTOFFS = 5, {2: 1.6, 3: 1.25}
_PIECE_SECONDS, _PIECE_ROUNDS = 2e-4, 16
_KEPT_ELEMENTS = 12 << 20
_KEPT_BENCHES = 64  # however small: their fences are memory maps, of which a process has few

_benches: OrderedDict[AnyTask, Bench] = OrderedDict()
_adopted: dict[tuple[AnyTask, Schedule], Kernel] = {}


def new_bench(task: AnyTask) -> Bench:
    """A package that brings a workload names its bench in an entry point."""
    kind = task.problem.kind
    if kind in _OWN_BENCHES:
        bench: Bench = resolve_name(f"tilestep.passes.{_OWN_BENCHES[kind]}")(task)
    else:
        bench = entry_points(group=ENTRY_POINTS)[kind].load()(task)
    return bench


def _bench(task: AnyTask) -> Bench:
    def elements(task: Task[Workload]) -> int:
        return task.problem.bench_elements

    bench = _benches.pop(task, None)
    while len(_benches) >= _KEPT_BENCHES or (
        _benches and elements(task) + sum(map(elements, _benches)) > _KEPT_ELEMENTS
    ):
        _benches.popitem(last=False)
    _benches[task] = bench or new_bench(task)
    return _benches[task]


@lru_cache(maxsize=64)
def _kernel(builder: Builder, task: AnyTask, schedule: Schedule) -> Kernel:
    return _adopted.pop((task, schedule), None) or builder(task, schedule)


def adopt(load: Loader, task: AnyTask, schedule: Schedule, code: object) -> None:
    """Take what a builder has compiled, for the measurement that follows."""
    _adopted.clear()
    _adopted[task, schedule] = load(task, schedule, code)


@lru_cache(maxsize=256)
def _checked(builder: Builder, task: AnyTask, schedule: Schedule) -> float | Failed:
    return _bench(task).check(_kernel(builder, task, schedule))


@lru_cache(maxsize=8)
def _resident_bench(task: AnyTask) -> Bench:
    """Kept apart, so that a register tile never costs a large op its buffers and references."""
    return new_bench(task)


def _part_timer(builder: Builder, task: AnyTask, part: Part) -> tuple[Timer, float]:
    """A timer whose every call lasts long enough to be timed, and the seconds of one run."""
    kernel = _kernel(builder, part.task, part.schedule)
    if kernel.device_timer:
        timer = kernel.device_timer(1 / part.scale)
    else:
        timer = (_bench if part.task == task else _resident_bench)(part.task).timer(kernel)
    expected = timer(1)
    if expected < 1e-3:
        expected = timer(20)  # a single call is mostly Python's overhead
    return timer, expected


def probe(builder: Builder, task: AnyTask, part: Part) -> Timed:
    """The best of a few rounds: this stands for what the code can do."""
    timer, expected = _part_timer(builder, task, part)
    return Timed(part.scale * min(one_round(timer, expected) for _ in range(3)))


def compare_parts(builder: Builder, task: AnyTask, part: Part, rival: Part) -> float:
    """The ratio of the whole times that the two parts stand for, by their lower quartiles."""
    sides = [(own.scale, *_part_timer(builder, task, own)) for own in (part, rival)]
    rounds: list[list[float]] = []
    while True:
        rounds.append([scale * timer(calls_a_round(once)) for scale, timer, once in sides])
        own, other = np.quantile(rounds, 0.25, axis=0).tolist()
        if len(rounds) == _PART_ROUNDS or own / other > _PART_CUTOFFS.get(len(rounds), inf):
            return float(own / other)


@busy.watched()
def time_pieces(build: Callable[[Piece], Kernel], pieces: Sequence[Piece]) -> list[float]:
    """The best of some short rounds: this stands for what the code can do."""
    timers = [new_bench(piece.task).timer(build(piece)) for piece in pieces]
    counts = [max(1, round(_PIECE_SECONDS / min(timer(20), timer(20)))) for timer in timers]
    rounds = [
        [timer(n) for timer, n in zip(timers, counts, strict=True)] for _ in range(_PIECE_ROUNDS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]


def race_bands(
    steer: Steerer, task: AnyTask, schedules: Sequence[Schedule], codes: Sequence[object]
) -> list[float] | None:
    """Each one's whole seconds. None if one cannot be steered. `codes` are what builders made."""
    kernels = [steer(task, *pair) for pair in zip(schedules, codes, strict=True)]
    if None in kernels or not isinstance(bench := _bench(task), ConvBench):
        return None
    return bands.race([bench.band_timer(kernel) for kernel in kernels if kernel])


def measure(
    builder: Builder, task: AnyTask, schedule: Schedule, rival: Rival | None
) -> Measurement:
    """With a rival, the time is on the rival's scale: its seconds times the measured ratio."""
    bench = _bench(task)
    timer = bench.timer(kernel := _kernel(builder, task, schedule))
    misses = (lambda: None) if kernel.device_timer else partial(count_misses, timer)
    if rival is None:
        (seconds,) = alternate([timer], _TRIAL_SECONDS, least_rounds=1)
    else:
        rival_timer = bench.timer(_kernel(builder, task, rival.schedule))
        expected = min(timer(1), 4 * rival.seconds)
        sides = partial(one_round, timer, expected), partial(one_round, rival_timer, rival.seconds)
        ratio = _ratio(sides, _TRIAL_SECONDS, _CUTOFFS)
        if ratio < 1:
            # A lead may be luck, which would skew all later times. Fresh rounds know nothing of it.
            ratio = _ratio(sides, 2 * _TRIAL_SECONDS, {})
        seconds = ratio * rival.seconds
        if seconds >= rival.seconds:
            return Timed(seconds, None, misses())
    error = _checked(builder, task, schedule)
    return error if isinstance(error, Failed) else Timed(seconds, error, misses())


@busy.watched()
def _ratio(
    sides: tuple[Callable[[], float], Callable[[], float]],
    seconds: float,
    cutoffs: dict[int, float],
) -> float:
    """Of their lower quartiles over alternating rounds: disturbances only ever add time."""
    rounds: list[list[float]] = []
    started = time.perf_counter()
    while True:
        rounds.append([side() for side in sides])
        own, other = np.quantile(rounds, 0.25, axis=0).tolist()
        elapsed = time.perf_counter() - started
        is_enough = elapsed > seconds and (len(rounds) >= _LEAST_ROUNDS or elapsed > 3 * seconds)
        if is_enough or own / other > cutoffs.get(len(rounds), float("inf")):
            return float(own / other)


def verify(builder: Builder, task: AnyTask, schedule: Schedule) -> float | Failed:
    return _checked(builder, task, schedule)


def race(
    builder: Builder,
    network: Sequence[AnyTask],
    finalists: Mapping[AnyTask, Sequence[Schedule]],
    seconds: float,
) -> dict[AnyTask, list[float]]:
    (task,) = network
    return {task: time_beside(builder, [(task, s) for s in finalists[task]], seconds)}


def time_beside(
    builder: Builder, pairs: Sequence[tuple[AnyTask, Schedule]], seconds: float
) -> list[float]:
    """Kernels of different tasks, in alternating rounds."""
    timers = [_bench(task).timer(_kernel(builder, task, s)) for task, s in pairs]
    with busy.watched():
        return alternate(timers, seconds)
