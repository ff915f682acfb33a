"""`tilestep compare`: each convolution through our backends, in our peers' code, and untuned."""

import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from tilestep.passes.measure import busy
from tilestep.passes.measure.contest import Contestant, Entrant, Scheduled, contest
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.measure.onnx_runtime import OnnxRuntime, OnnxRuntimeOfBytes
from tilestep.passes.measure.worker import Worker
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.network import stock_program
from tilestep.plugin.devices import compiler_named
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
from tilestep.plugin.reports.compare_gpu import gpu_standings
from tilestep.plugin.reports.standing import OURS, Standing
from tilestep.plugin.tuning import network_of, tuned_choices
from tilestep.schedules.conv.problem import Operand, Problem, Task, Window
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.measurement import Failed

# These three search the direct algorithm alone, so they differ only in their backend.
DIRECT, THROUGH_TVM = "tilestep, direct through MLIR", "tilestep through TVM"
THROUGH_TRANSFORM = "tilestep through transform"
METASCHEDULE = "MetaSchedule"
_ONE_THREAD = "the transform backend has one thread"
ONNX_RUNTIME, UNTUNED = "ONNX Runtime", "untuned"
_RACE_SECONDS = 1.5
_PATIENCE = 600.0
_PATIENCE_A_TRIAL = 30.0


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
        planes = [
            a.reshape(s)
            for a, s in zip((image, weights), self.layer.shapes("nchw")[:2], strict=True)
        ]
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
    return [
        LayerStandings(str(task.problem), count, _standings(task, options, metaschedule_trials))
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


def tune_metaschedule(task: Task, trials: int, seed: int) -> Any:
    """A contestant with its `seconds` of tuning, or Failed."""
    from tilestep.passes.tvm import metaschedule

    with closing(Worker(usable_count())) as worker:
        limit = _PATIENCE + _PATIENCE_A_TRIAL * trials
        return worker.call(limit, metaschedule.tune, task, trials, seed)


def _standings(task: Task, options: Options, metaschedule_trials: int) -> list[Standing]:
    if options.api:
        return gpu_standings(task, options)
    entrants = list(_entrants(task, options, metaschedule_trials))
    contestants = {str(i): c for i, (_, c) in enumerate(entrants) if not isinstance(c, Failed)}
    with closing(Worker(task.threads)) as worker:
        raced = worker.call(_PATIENCE, contest, task, contestants, _RACE_SECONDS)
        if not isinstance(waited := worker.call(_PATIENCE, busy.waited_share), Failed):
            busy.warn_if_busy(waited)
    if isinstance(raced, Failed):
        raise TilestepError(f"{task.problem}: the race failed ({raced.kind}: {raced.detail})")
    best: dict[str, Standing] = {}
    for number, (entered, contestant) in enumerate(entrants):
        outcome = contestant if isinstance(contestant, Failed) else raced[str(number)]
        if isinstance(outcome, Failed):
            best.setdefault(
                entered.contestant, replace(entered, note=f"{outcome.kind}: {outcome.detail}")
            )
        elif outcome.seconds < (best.get(entered.contestant, entered).seconds or inf):
            best[entered.contestant] = replace(
                entered, seconds=outcome.seconds, error=outcome.error
            )
    return list(best.values())


def _entrants(
    task: Task, options: Options, metaschedule_trials: int
) -> Iterator[tuple[Standing, Contestant | Failed]]:
    """A contestant that is entered twice keeps its better time."""
    layout = "nhwc" if is_channels_last(task.problem) else "nchw"
    is_f32 = task.problem.image.type == "f32"
    yield _searched(OURS, task, replace(options, backend="mlir"))
    if not is_f32:
        yield Standing(ONNX_RUNTIME, None, None, None, "nhwc"), _narrow_peer(task.problem)
        return
    direct = replace(options, algorithms=("direct",))
    yield _searched(DIRECT, task, replace(direct, backend="mlir"))
    yield _searched(THROUGH_TVM, task, replace(direct, backend="tvm"))
    if task.threads > 1:
        yield Standing(THROUGH_TRANSFORM, None, None, None, ""), Failed("compile", _ONE_THREAD)
    else:
        yield _searched(THROUGH_TRANSFORM, _unpacked(task), replace(direct, backend="transform"))
    if metaschedule_trials:
        tuned = tune_metaschedule(task, metaschedule_trials, options.seed)
        tuning = None if isinstance(tuned, Failed) else tuned.seconds
        yield Standing(METASCHEDULE, None, tuning, None, f"{metaschedule_trials} trials"), tuned
    for own_layout in dict.fromkeys([layout, "nchw"]):
        standing = Standing(ONNX_RUNTIME, None, None, None, own_layout)
        yield standing, OnnxRuntime(own_layout == "nhwc")
    layer = _as_layer(task.problem)
    source = layers_as_source([layer], "layer", Options(layout=layout, weights="argument"))
    stock = _Stock(stock_program(source, task.target, "default<O3>"), layer, layout)
    yield Standing(UNTUNED, None, None, None, "upstream's loops at -O3"), stock


def _searched(name: str, task: Task, options: Options) -> tuple[Standing, Contestant]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        choices = tuned_choices([[(task, 1)]], replace(options, db=Path(folder, "db")))
        seconds, schedule = time.perf_counter() - started, choices[task].schedule
    contestant = _OnItsOwnTask(Scheduled(compiler_named(options.backend).build, schedule), task)
    return Standing(name, None, seconds, None, str(schedule)), contestant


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
        standings.append(Standing(name, seconds, tuning, None, ""))
    return LayerStandings("all of these layers", 1, standings)


def _as_layer(problem: Problem) -> StatedLayer:
    channels = problem.groups * problem.channels, problem.groups * problem.filters
    windows = problem.windows[problem.windows[0] == Window() :]
    return StatedLayer("main", problem.batch, problem.groups, *channels, windows)
