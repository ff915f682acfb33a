"""The `study` commands."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
from joblib import parallel_config

from tilestep.passes.measure import busy
from tilestep.passes.measure.children import die_with
from tilestep.passes.mlir.cachegrind import simulated_misses
from tilestep.plugin import files
from tilestep.plugin.devices import backend_for
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.progress import cell_text, counting, print_table
from tilestep.plugin.tuning import network_of, prior_for
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.cost import predicted_misses
from tilestep.schedules.cpu.target import INSTRUCTION_SETS
from tilestep.schedules.errors import InputError
from tilestep.schedules.space import Space
from tilestep.search.strategies import all_strategies, strategy_named
from tilestep.search.study import metrics, models
from tilestep.search.study.cost_models import judge_cost_models
from tilestep.search.study.findings import Chart, Finding, Findings, FindingsTable, Series
from tilestep.search.study.recorder import record
from tilestep.search.study.recording import SUFFIX, read_recording, shipped_recordings
from tilestep.search.study.replay import RecordedSpace
from tilestep.search.study.serving import judge_serving
from tilestep.search.study.strategies import ABLATIONS, judge_strategies, with_prior

_REPLAYS = "strategies", "serving", "ablations"
PARTS = "spaces", *_REPLAYS, "models", "distances", "classical", "costs"
_NOT_JUDGED = "survey", "stepwise-whole", "stepwise-sure"  # it gathers data, or is an ablation
PARTS_USING = {
    "strategies": ("strategies", "serving"),
    "trials": _REPLAYS,
    "seeds": (*_REPLAYS, "models"),
    "prior": (*_REPLAYS, "models", "distances"),
}


def record_spaces(given: str, options: Options, samples: int, folder: Path) -> Iterator[Path]:
    """One file for each distinct convolution of the input."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, and the output must be a folder")
    tasks = _tasks_of(given, options)
    folder.mkdir(parents=True, exist_ok=True)
    used: set[str] = set()
    with closing(backend_for(options)) as backend, TemporaryDirectory() as cache:
        backend.worker.environment["XDG_CACHE_HOME"] = cache  # so that compiling costs what it does
        for task in tasks:
            short = re.sub(r"at (\d+)x\1\b", r"at\1", str(task.problem)).replace("->", "to")
            name = re.sub(r"\W+", "_", short)
            name += f"_{len(used)}" * (name in used)
            used.add(name)
            files.check_output(path := folder / f"{name}{SUFFIX}", suffixes=(), inputs=[given])
            with counting(str(task.problem), samples) as advance:
                recording = record(
                    name, task, options.algorithms, backend, samples, options.seed, advance
                )
            files.write_atomically(path, recording.encode())
            yield path
        busy.warn_if_busy(backend.waited_share())


def study(
    paths: Sequence[Path],
    parts: Sequence[str],
    names: Sequence[str],
    options: Options,
    trials: int,
    seeds: int,
) -> Iterator[Findings]:
    """With no paths, on the spaces that ship with tilestep."""
    if unknown := [part for part in parts if part not in PARTS]:
        raise InputError(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    names = names or [name for name in all_strategies() if name not in _NOT_JUDGED]
    strategies = {name: with_prior(strategy_named(name)) for name in names}
    found = space_files(paths)
    if paths and not found:
        raise InputError(f"{paths[0]}: it holds no {SUFFIX} file; make some with `study record`")
    recordings, prior = list(map(read_recording, found or shipped_recordings())), prior_for(options)
    spaces, conditions = list(map(RecordedSpace, recordings)), (prior, trials, seeds)
    judges: dict[str, Callable[[], Findings]] = {
        "spaces": lambda: models.describe_spaces(spaces),
        "strategies": lambda: judge_strategies("Strategies", recordings, strategies, *conditions),
        "serving": lambda: judge_serving(recordings, strategies, *conditions),
        "ablations": lambda: judge_strategies("Ablations", recordings, ABLATIONS, *conditions),
        "models": lambda: models.judge_models(spaces, prior, min(seeds, 10)),
        "distances": lambda: models.judge_distances(spaces, prior),
        "classical": lambda: models.judge_classical(spaces),
        "costs": lambda: judge_cost_models(spaces),
    }
    return (in_parallel(judges[part]) for part in parts or PARTS)


def space_files(paths: Sequence[Path]) -> list[Path]:
    return [
        f for path in paths for f in (sorted(path.glob(f"*{SUFFIX}")) if path.is_dir() else [path])
    ]


def in_parallel(judge: Callable[[], Findings]) -> Findings:
    """Its jobs run on every core, in processes that die with this one."""
    with parallel_config("loky", n_jobs=-1, initializer=die_with, initargs=(os.getpid(),)):
        return judge()


def check_misses(given: str, options: Options, samples: int) -> Findings:
    """The predicted misses of random schedules beside cachegrind's, which cannot run AVX-512."""
    rows: list[list[Finding]] = []
    series: list[list[Series]] = [[], []]
    for task in _tasks_of(given, options):
        isa = INSTRUCTION_SETS["avx2"] if task.target.isa.name == "avx512" else task.target.isa
        task = replace(task, target=replace(task.target, isa=isa), cold=False)
        space, random = Space(task, options.algorithms), Random(options.seed)
        drawn = [space.draw(random) for _ in range(samples)]
        pairs = [(predicted_misses(c.plan), simulated_misses(task, c.schedule)) for c in drawn]
        rows.append([str(task.problem)])
        for level, each in zip(("l1", "l2"), series, strict=True):
            counts = np.array([[getattr(misses, level) for misses in pair] for pair in pairs])
            predicted, simulated = 1 + counts.T
            each.append(Series(str(task.problem), simulated.tolist(), predicted.tolist()))
            rows[-1] += metrics.agreement(predicted, simulated)
    headings = ["layer", "L1: predicted ÷ simulated", "rank correlation"]
    headings += ["L2: predicted ÷ simulated", "rank correlation"]
    charts = [
        Chart(f"L{i} misses", "cachegrind", "predicted", each, "agreement")
        for i, each in enumerate(series, 1)
    ]
    method = f"Medians over {samples} random schedules a layer, in {isa.name} code."
    return Findings("Cache misses", method, [FindingsTable("Cache misses", headings, rows)], charts)


def show(
    findings: Iterator[Findings], page: Path | None, as_json: bool, inputs: Sequence[str | Path]
) -> None:
    if page:
        files.check_output(page, suffixes=(".html", ".htm"), inputs=inputs)
    parts = []
    for part in findings:
        parts.append(part)
        tables = part.tables or [FindingsTable(f"{part.title}: {part.method}", [], [])]
        for table in () if as_json else tables:
            print(f"{table.title}:")
            rows = [list(map(cell_text, row)) for row in table.rows]
            print_table(table.headings, rows, left=tuple(table.headings[:1]))
            print(flush=True)
    if as_json:
        json.dump({"format": 1, "parts": list(map(asdict, parts))}, sys.stdout, indent=1)
    if page:
        from tilestep.plugin.reports.pages import plots, write_page

        write_page(page, "study.html", parts=[(p, list(map(plots.chart, p.charts))) for p in parts])


def _tasks_of(given: str, options: Options) -> list[Task]:
    sites = network_of(read_input(given, options), options, None).sites
    if not sites:
        raise InputError(f"{given}: it has no convolution")
    return list(dict.fromkeys(site.task for site in sites))
