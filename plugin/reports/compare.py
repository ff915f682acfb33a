"""`tilestep compare`: each convolution through our backends, in our peers' code, and untuned."""

import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tilestep.passes.measure import busy
from tilestep.passes.measure.contest import Contestant, Entrant, Scheduled, contest
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.measure.onnx_runtime import OnnxRuntime, OnnxRuntimeOfBytes
from tilestep.passes.measure.worker import Worker
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.network import stock_program
from tilestep.plugin.devices import backend_for, compiler_named
from tilestep.plugin.importers import SourceLike, read_input
from tilestep.plugin.importers.layers import StatedLayer, layers_as_source
from tilestep.plugin.options import Options
from tilestep.plugin.progress import duration, print_table
from tilestep.plugin.reports.bare import (
    MIDDLE_STEP,
    at_its_precision,
    is_channels_last,
    scale_of_sums,
)
from tilestep.plugin.tuning import network_of, recorded_choices, tuned_choices
from tilestep.schedules.conv.problem import Operand, Problem, Task, Window
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.gpu.baseline import one_thread_an_output
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.schedule import Schedule

if TYPE_CHECKING:
    from tilestep.passes.tvm.metaschedule import Tuned

OURS = "tilestep"
# These three search the direct algorithm alone, so they differ only in their backend.
DIRECT, THROUGH_TVM = "tilestep, direct through MLIR", "tilestep through TVM"
THROUGH_TRANSFORM = "tilestep through transform"
METASCHEDULE = "MetaSchedule"
_ONE_THREAD = "the transform backend has one thread"
ONNX_RUNTIME, UNTUNED = "ONNX Runtime", "untuned"
GUESSED, PLAIN = "tilestep, not tuned", "one thread for each output"
_RACE_SECONDS = 1.5
_PATIENCE = 600.0
_PATIENCE_A_TRIAL = 30.0


@dataclass(frozen=True)
class Standing:
    """How one contestant did on one layer."""

    contestant: str
    seconds: float | None = None
    tuning_seconds: float | None = None
    error: float | None = None
    note: str = ""  # a schedule, a budget, or why it has no time


@dataclass(frozen=True)
class LayerStandings:
    layer: str
    count: int
    standings: list[Standing]


@dataclass(frozen=True)
class _OnItsOwnTask:
    """Which may lay the same weights out otherwise than the contest's does."""

    contestant: Contestant
    task: Task

    def __call__(self, task: Task, image: Array, weights: Array) -> Entrant:
        return self.contestant(self.task, image, weights)


@dataclass(frozen=True)
class _Stock:
    """What upstream's passes and LLVM's optimiser make of the convolution."""

    program: Program
    layer: StatedLayer
    layout: str

    def __call__(self, task: Task, image: Array, weights: Array) -> Entrant:
        model = self.program.load()
        results: list[Array] = []
        image_shape, weights_shape, _ = self.layer.shapes("nchw")
        planes = image.reshape(image_shape), weights.reshape(weights_shape)
        inputs = [np.moveaxis(a, 1, -1).copy() if self.layout == "nhwc" else a for a in planes]

        def run() -> None:
            results[:] = [model(*inputs)]

        return Entrant(run, lambda: results[0], task.problem.output)


def compare(given: SourceLike, options: Options, metaschedule_trials: int) -> list[LayerStandings]:
    """Each distinct convolution without its epilogue, tuned from an empty store."""
    counts: Counter[Task] = Counter()
    for site in network_of(read_input(given, options), options, None).sites:
        problem = site.task.problem
        if problem.weights is None:
            continue
        plain = at_its_precision(problem)
        if plain is None or any(window.spread > 1 for window in problem.windows):
            message = f"{problem}: left out, as only plain f32, int8 and bf16 are compared"
            warnings.warn(message, stacklevel=1)
        else:
            counts[replace(site.task, problem=plain, cold=False)] += site.count
    if not counts:
        raise InputError(f"{given}: it has no convolution to compare")
    if options.time:
        options = replace(options, time=options.time / len(counts))
    race = _race_on_a_gpu if options.api else partial(_race, trials=metaschedule_trials)
    return [
        LayerStandings(str(task.problem), count, _best_of_each(race(task, options)))
        for task, count in counts.items()
    ]


def print_comparisons(comparisons: list[LayerStandings]) -> None:
    total = [_total(comparisons)] if sum(each.count for each in comparisons) > 1 else []
    rows = []
    for comparison in (*comparisons, *total):
        ours = comparison.standings[0].seconds
        for position, standing in enumerate(comparison.standings):
            times = f" ×{comparison.count}" * (comparison.count > 1)
            rows.append(
                [
                    "" if position else comparison.layer + times,
                    standing.contestant,
                    duration(standing.seconds),
                    f"{standing.seconds / ours:.2f}" if ours and standing.seconds else "-",
                    f"{standing.tuning_seconds:.1f} s" if standing.tuning_seconds else "-",
                    "-" if standing.error is None else f"{standing.error:.0e}",
                    standing.note,
                ]
            )
    headings = ["layer", "contestant", "time", "÷ ours", "tuning", "error", "note"]
    print_table(headings, rows, left=("layer", "contestant", "note"))


def tune_metaschedule(task: Task, trials: int, seed: int) -> "Tuned | Failed":
    from tilestep.passes.tvm import metaschedule

    with closing(Worker(usable_count())) as worker:
        limit = _PATIENCE + _PATIENCE_A_TRIAL * trials
        return worker.call(limit, metaschedule.tune, task, trials, seed)


def _best_of_each(raced: Iterable[tuple[Standing, Measurement]]) -> list[Standing]:
    """A contestant may be entered several times."""
    best: dict[str, Standing] = {}
    for entered, outcome in raced:
        name = entered.contestant
        if isinstance(outcome, Failed):
            best.setdefault(name, replace(entered, note=str(outcome)))
        elif outcome.seconds < (best.get(name, entered).seconds or inf):
            best[name] = replace(entered, seconds=outcome.seconds, error=outcome.error)
    return list(best.values())


def _race(task: Task, options: Options, trials: int) -> Iterator[tuple[Standing, Measurement]]:
    entrants = list(_entrants(task, options, trials))
    contestants = {str(i): c for i, (_, c) in enumerate(entrants) if not isinstance(c, Failed)}
    with closing(Worker(task.threads)) as worker:
        raced = worker.call(_PATIENCE, contest, task, contestants, _RACE_SECONDS)
        if not isinstance(waited := worker.call(_PATIENCE, busy.waited_share), Failed):
            busy.warn_if_busy(waited)
    if isinstance(raced, Failed):
        raise TilestepError(f"{task.problem}: the race failed ({raced})")
    for number, (entered, contestant) in enumerate(entrants):
        yield entered, contestant if isinstance(contestant, Failed) else raced[str(number)]


def _race_on_a_gpu(task: Task, options: Options) -> Iterator[tuple[Standing, Measurement]]:
    """The tuned kernel, `apply`'s guess and plain ones."""
    guess = recorded_choices([task], replace(options, db=Path(os.devnull, "none")))[task].schedule
    entrants = [_tuned(OURS, task, options), (Standing(GUESSED, note=str(guess)), guess)]
    entrants += [(Standing(PLAIN, note=str(each)), each) for each in one_thread_an_output(task)]
    with closing(backend_for(options)) as backend:
        times = backend.time_beside([(task, schedule) for _, schedule in entrants], _RACE_SECONDS)
        if isinstance(times, Failed):
            raise TilestepError(f"{task.problem}: the race failed ({times})")
        for (entered, schedule), seconds in zip(entrants, times, strict=True):
            error = backend.verify(task, schedule)
            yield entered, error if isinstance(error, Failed) else Timed(seconds, error)


def _entrants(
    task: Task, options: Options, metaschedule_trials: int
) -> Iterator[tuple[Standing, Contestant | Failed]]:
    layout = "nhwc" if is_channels_last(task.problem) else "nchw"
    yield _searched(OURS, task, replace(options, backend="mlir"))
    if task.problem.image.type != "f32":
        yield Standing(ONNX_RUNTIME, note="nhwc"), _narrow_peer(task.problem)
        return
    direct = replace(options, algorithms=("direct",))
    yield _searched(DIRECT, task, replace(direct, backend="mlir"))
    yield _searched(THROUGH_TVM, task, replace(direct, backend="tvm"))
    if task.threads > 1:
        yield Standing(THROUGH_TRANSFORM), Failed("compile", _ONE_THREAD)
    else:
        yield _searched(THROUGH_TRANSFORM, _unpacked(task), replace(direct, backend="transform"))
    if metaschedule_trials:
        tuned = tune_metaschedule(task, metaschedule_trials, options.seed)
        tuning = None if isinstance(tuned, Failed) else tuned.seconds
        yield Standing(METASCHEDULE, None, tuning, note=f"{metaschedule_trials} trials"), tuned
    for own_layout in dict.fromkeys([layout, "nchw"]):
        yield Standing(ONNX_RUNTIME, note=own_layout), OnnxRuntime(own_layout == "nhwc")
    layer = _as_layer(task.problem)
    source = layers_as_source([layer], "layer", Options(layout=layout, weights="argument"))
    stock = _Stock(stock_program(source, task.target, "default<O3>"), layer, layout)
    yield Standing(UNTUNED, note="upstream's loops at -O3"), stock


def _tuned(name: str, task: Task, options: Options) -> tuple[Standing, Schedule]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        choices = tuned_choices([[(task, 1)]], replace(options, db=Path(folder, "db")))
        seconds, schedule = time.perf_counter() - started, choices[task].schedule
    return Standing(name, tuning_seconds=seconds, note=str(schedule)), schedule


def _searched(name: str, task: Task, options: Options) -> tuple[Standing, Contestant]:
    standing, schedule = _tuned(name, task, options)
    return standing, _OnItsOwnTask(Scheduled(compiler_named(options.backend).build, schedule), task)


def _unpacked(task: Task) -> Task:
    """A script cannot pack constants ahead of time, so they are stored with their filters last."""
    problem = task.problem
    if not problem.constant_weights:
        return task
    order = "kcqrsg" if problem.filters == 1 else "gqrsck"
    weights = Operand.dense("f32", problem.weight_extents, order)
    return replace(task, problem=replace(problem, weights=weights, constant_weights=False))


def _narrow_peer(problem: Problem) -> Contestant | Failed:
    if problem.is_of_bf16:
        return Failed("compile", "it has no convolution in bf16")
    return OnnxRuntimeOfBytes(scale_of_sums(problem), MIDDLE_STEP)


def _total(comparisons: list[LayerStandings]) -> LayerStandings:
    standings = []
    by_name = [{s.contestant: s for s in each.standings} for each in comparisons]
    for name in (name for name in by_name[0] if all(name in each for each in by_name)):
        same = [each[name] for each in by_name]
        times = [s.seconds and s.seconds * c.count for s, c in zip(same, comparisons, strict=True)]
        seconds = sum(filter(None, times)) if all(times) else None
        tuning = sum(standing.tuning_seconds or 0 for standing in same)
        standings.append(Standing(name, seconds, tuning))
    return LayerStandings("all of these layers", 1, standings)


def _as_layer(problem: Problem) -> StatedLayer:
    channels = problem.groups * problem.channels, problem.groups * problem.filters
    windows = problem.windows[problem.windows[0] == Window() :]
    return StatedLayer("main", problem.batch, problem.groups, *channels, windows)
