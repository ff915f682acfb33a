"""What partial runs buy. Every search starts with no records and no compiled code.

`tables` first tunes a network with no budget. It then searches each layer of the tables, counts
the runs, and races the winner against what `apply` guesses with and without the network's records.
`ablation` times the search against the same with whole runs only, the same without uncertainty,
and the ranking without feedback. Its best known is the fastest of all schedules that any search
held as its best, raced side by side.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from math import inf
from pathlib import Path

from against_release import model_file
from checkouts import ROOT, run_from
from prior import HELD_OUT

from search import descriptor, raced, task_of
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import recorded_choices
from tilestep.schedules.schedule import Schedule
from tilestep.search.store import Store

LAYERS = [
    "mb1ic64ih600oc64kh3ph1",
    "mb32ic128ih56oc128kh3ph1",
    "mb1ic64ih56oc64kh3ph1",
    "mb1ic64ih56oc256kh1",
    "g96mb1ic96ih112oc96kh3ph1",
]
STRATEGIES = "stepwise", "stepwise-whole", "stepwise-sure", "prior"
GOAL, SHORTEST = 0.97, 1e-4


@dataclass
class Search:
    records: list

    @property
    def runs(self):
        return [record for record in self.records if record.kind != "race"]

    @property
    def first(self):
        return next(record for record in self.records if record.kind == "measure")

    @property
    def leaders(self):
        """Each verified best so far, and when it took over, from the start of the first trial."""
        start = self.first.at - self.first.cost
        verified = (r for r in self.records if r.kind == "measure" and r.error is not None)
        return [(record.at - start, record.schedule) for record in verified]

    @property
    def winner(self):
        verified = [record for record in self.records if record.error is not None]
        return next((r for r in verified if r.kind == "race"), verified[-1]).schedule

    @property
    def counts(self):
        """The first schedule's seconds, the runs, their partial share, and the runs a second."""
        runs, first = self.runs, self.first
        rate = (len(runs) - 1) / (max(run.at for run in runs) - first.at or inf)
        return first.seconds, len(runs), sum(run.kind == "probe" for run in runs) / len(runs), rate

    def seconds_to(self, shares):
        return next((at for at, schedule in self.leaders if shares[schedule] >= GOAL), inf)


def search(layer, *options):
    with tempfile.TemporaryDirectory() as folder:
        store, os.environ["XDG_CACHE_HOME"] = Path(folder, "records.db"), folder
        run_from(ROOT, ["tune", layer, "--db", store, *options], subprocess.DEVNULL)
        with closing(Store(store)) as opened:
            return Search(list(opened.records()))


def shares_of_best(layer, schedules, seconds):
    texts = list(dict.fromkeys(schedules))
    times = raced(task_of(layer), list(map(Schedule.parse, texts)), seconds)
    return {text: min(times) / own for text, own in zip(texts, times, strict=True)}


def tuned_network(arguments, folder):
    path, store = model_file(arguments.network, arguments.keep or folder), folder / "network.db"
    started, os.environ["XDG_CACHE_HOME"] = time.perf_counter(), str(folder)
    run_from(ROOT, ["tune", path, "--db", store], subprocess.DEVNULL)
    seconds, size = time.perf_counter() - started, store.stat().st_size
    print(f"A plain tune of {path.stem}: {seconds:.0f} s, and a store of {size / 1e6:.1f} MB\n")
    return store


def tables(arguments):
    headings = "µs | runs | partial | runs a second | apply, no records | apply, after the network"
    with tempfile.TemporaryDirectory() as folder:
        stores, rows = [Path(folder, "none.db"), tuned_network(arguments, Path(folder))], []
        print(f"| layer | {headings} |\n|---|{'--:|' * 6}")
        for layer in HELD_OUT[:: arguments.every]:
            task, options = task_of(text := descriptor(layer)), ["--time", arguments.seconds]
            found = [search(text, *options, "--seed", seed) for seed in range(arguments.seeds)]
            guesses = [str(recorded_choices([task], Options(db=x))[task].schedule) for x in stores]
            shares = shares_of_best(text, [*(each.winner for each in found), *guesses], 0.6)
            counts = zip(*(each.counts for each in found), strict=True)
            seconds, runs, partial, rate = map(statistics.median, counts)
            rows.append((seconds, partial, rate, *map(shares.get, guesses)))
            cells = f"{1e6 * seconds:.0f} | {runs:.0f} | {partial:.0%} | {rate:.0f}"
            print(f"| {layer.name} | {cells} | {rows[-1][3]:.2f} | {rows[-1][4]:.2f} |", flush=True)
    counted = [row[1:3] for row in rows if row[0] >= SHORTEST]
    for summary in (statistics.median, min):
        partial, rate = map(summary, zip(*counted, strict=True))
        before, after = map(summary, zip(*(row[3:] for row in rows), strict=True))
        print(
            f"| {summary.__name__} | | | {partial:.0%} | {rate:.0f} | {before:.3f} | {after:.3f} |"
        )
    means = (statistics.geometric_mean(row[column] for row in rows) for column in (3, 4))
    print(f"| geomean | | | | | {' | '.join(f'{mean:.3f}' for mean in means)} |")


def ablation(arguments):
    print(f"Seconds to {GOAL:.0%} of the best known, and the winner's share of it\n")
    print(f"| layer | {' | '.join(STRATEGIES)} |\n|---|{'--:|' * len(STRATEGIES)}")
    for layer in arguments.layers:
        options = ["--time", arguments.seconds, *["--prior", "none"] * (not arguments.with_prior)]
        found = {strategy: [] for strategy in STRATEGIES}
        for seed, strategy in product(range(arguments.seeds), STRATEGIES):
            found[strategy].append(search(layer, *options, "--strategy", strategy, "--seed", seed))
        held = (s for each in found.values() for run in each for _, s in run.leaders)
        winners = (run.winner for each in found.values() for run in each)
        shares, cells = shares_of_best(layer, [*held, *winners], arguments.seconds), []
        for runs in found.values():
            seconds = statistics.median(run.seconds_to(shares) for run in runs)
            share = statistics.median(shares[run.winner] for run in runs)
            cells.append(f"{f'{seconds:.1f}' if seconds < inf else 'not reached'}, {share:.2f}")
        print(f"| {layer} | {' | '.join(cells)} |", flush=True)


def main():
    parts = {part.__name__: part for part in (tables, ablation)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=parts)
    add("--seconds", type=float, default=8, help="of each search")
    add("--every", type=int, default=1, help="tables: take each N-th layer")
    add("--network", default="resnet50", help="tables: a name of `models`, or an ONNX file")
    add("--keep", type=Path, metavar="FOLDER", help="keeps the exported model for the next run")
    add("--layers", nargs="+", default=LAYERS, help="ablation: descriptors")
    add("--seeds", type=int, default=3, help="medians are taken over these")
    add("--with-prior", action="store_true", help="ablation: by default it has `--prior none`")
    arguments = parser.parse_args()
    print(host_target().key)
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
