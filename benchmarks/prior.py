"""Makes the shipped prior from generated layers, and judges it on networks that it never saw."""

import argparse
import lzma
import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random
from statistics import geometric_mean, median

import msgspec
from generated_layers import generated_task
from models import MODELS
from networks import with_random_weights

from search import HERE, descriptor, raced, task_of, trials_in, tune
from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.importers import read_input
from tilestep.plugin.importers.table import parse_table
from tilestep.plugin.options import Options
from tilestep.plugin.records import import_lines
from tilestep.plugin.tuning import network_of
from tilestep.schedules.cpu.target import INSTRUCTION_SETS
from tilestep.schedules.installed import all_families
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.budget import Budget, spend
from tilestep.search.prior import training
from tilestep.search.prior.guesses import ranked_pool, shortlist
from tilestep.search.prior.prior import shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies.survey import Survey
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

RACE_SECONDS = 1.3
RECORDS = Path(__file__).with_name("prior_records.jsonl.xz")
SHIPPED = Path(__file__).parents[1] / "search" / "prior" / "shipped.json"
TABLES = sorted((HERE / "tables").glob("*.csv"))
HELD_OUT = [layer for path in TABLES for layer in parse_table(path.read_text(), path.name)]


def kept_records(folder):
    with lzma.open(RECORDS) as file:
        import_lines(folder / "records.db", file, str(RECORDS))
    return closing(Store(folder / "records.db"))


def sizes_of(problem):
    channels = problem.groups * problem.channels, problem.groups * problem.filters
    return *channels, *astuple(problem.windows[2])


def benchmarked_sizes():
    """Of the layers of the tables, and of the convolutional networks."""
    sizes = {(x.in_channels, x.out_channels, *astuple(x.windows[0])) for x in HELD_OUT}
    models = [make() for make, _ in MODELS.values()] + [with_random_weights("convnext_atto")]
    for model in models:
        network = network_of(read_input(model, Options()), Options(), True)
        sizes |= {sizes_of(site.task.problem) for site in network.sites}
    return sizes


def collect_task(task, backend, store, prior):
    """A trial's time is good to a few percent, too coarse a label. So all are raced at the end."""
    history = recorded_history(task, all_families(), backend, store)
    tuner = Tuner(history, backend, store, Survey, 0, {}, prior)
    spend(Budget(seconds=7, trials=30), {tuner: 1}, [], backend, lambda *_: None)
    if history.needs_race:
        candidates = [candidate for candidate, _ in history.ranked()]
        times = backend.race([task], {task: [c.schedule for c in candidates]}, RACE_SECONDS)
        tuner.settle(candidates, times[task] if isinstance(times, dict) else times)


def collect(arguments, folder):
    """Adds this machine's measurements to the kept records."""
    held, backend = benchmarked_sizes(), LocalBackend(MLIR, arguments.threads)
    with kept_records(folder) as store, closing(backend):
        for seed in range(arguments.first, arguments.first + arguments.layers):
            random, target = Random(seed), host_target()
            if random.random() < 0.15 and target.isa.name == "avx512":
                target = replace(target, isa=INSTRUCTION_SETS["avx2"])
            task = generated_task(random, target, arguments.threads)
            if sizes_of(task.problem) not in held:
                collect_task(task, backend, store, shipped_prior())
                print(seed, task.problem, flush=True)
        RECORDS.write_bytes(lzma.compress(msgspec.json.Encoder().encode_lines(store.records())))


def astuple(window):
    return window.size, window.kernel, window.stride


def train(arguments, folder):
    with kept_records(folder) as store:
        groups = training.recorded_groups(store, LocalBackend(MLIR, 1))
    held = benchmarked_sizes()
    groups = [g for g in groups if sizes_of(g.candidates[0].plan.nest.task.problem) not in held]
    result = training.train(training.untrained(), groups)
    SHIPPED.write_bytes(msgspec.json.encode(result.prior.trained))
    print(f"{len(groups)} layers, {result.prior.trained.cpus}")
    print(f"first choice on layers held out: {result.after:.3f}, one-shot {result.before:.3f}")


def judge(arguments, folder):
    """Everything is raced against the leaders of a long search."""
    print("| layer | static | prior | top three | top five | trials to 95% | to 98% |")
    rows = []
    for number, layer in enumerate(HELD_OUT[:: arguments.every]):
        task, store = task_of(descriptor(layer)), folder / f"{number}.db"
        space, prior = Space(task), shipped_prior()
        guesses = [
            space.first_guess(),
            *islice(shortlist(ranked_pool(space, prior.scores), prior), 5),
        ]
        tune(store, descriptor(layer), "--trials", arguments.trials).communicate()
        trials = trials_in(store)
        leaders = {i: t.schedule for i, t in enumerate(trials, 1) if t.error is not None}
        fastest = sorted(trials, key=lambda trial: trial.seconds or 1e9)[:5]
        texts = list(
            {*(c.text for c in guesses), *leaders.values(), *(t.schedule for t in fastest)}
        )
        times = raced(task, list(map(Schedule.parse, texts)), 3)
        share = {text: min(times) / seconds for text, seconds in zip(texts, times, strict=True)}
        static, *top = (share[candidate.text] for candidate in guesses)
        seen = {i: share[t.schedule] for i, t in enumerate(trials, 1) if t.schedule in share}
        reached = [
            min((i for i in seen if seen[i] >= g), default=len(trials)) for g in (0.95, 0.98)
        ]
        rows.append([static, top[0], max(top[:3]), max(top), *reached])
        cells = [*(f"{value:.3f}" for value in rows[-1][:4]), *map(str, reached)]
        print(f"| {layer.name} | {' | '.join(cells)} |", flush=True)
    *shares, to_95, to_98 = zip(*rows, strict=True)
    for summary in (geometric_mean, min):
        print(f"| {summary.__name__} | {' | '.join(f'{summary(each):.3f}' for each in shares)} |")
    print(f"median trials to 95%: {median(to_95)}, to 98%: {median(to_98)}")


def main():
    parts = {part.__name__: part for part in (collect, train, judge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--first", type=int, default=10_000, help="collect: the first seed")
    parser.add_argument("--layers", type=int, default=100, help="collect: 5 s each")
    parser.add_argument("--threads", type=int, default=1, help="collect")
    parser.add_argument("--every", type=int, default=1, help="judge: take each N-th layer")
    parser.add_argument("--trials", type=int, default=300, help="judge: of the long search")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments, Path(folder))


if __name__ == "__main__":
    main()
