"""What partial runs buy: the default search against the same search with whole runs only.

The best known is the fastest of all schedules that any search held as its best, raced side by side.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from math import inf
from pathlib import Path

from checkouts import ROOT, run_from

from search import raced, task_of
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.schedule import Schedule
from tilestep.search.store import Store

LARGE = {
    "3x3 64 at 600x600": "mb1ic64ih600oc64kh3ph1",
    "3x3 128 at 56x56, batch 32": "mb32ic128ih56oc128kh3ph1",
    "3x3x3 32 at 32x56x56": "mb1ic32id32ih56iw56oc32kd3kh3kw3pd1ph1pw1",
}
GOAL, WINDOW = 0.97, 10.0


@dataclass
class Search:
    records: list
    started: float  # when the command did

    @property
    def leaders(self):
        """Each verified best so far, and when it took over, from the start of the first trial."""
        start = self.records[0].at - self.records[0].cost
        verified = (r for r in self.records if r.kind == "measure" and r.error is not None)
        return [(record.at - start, record.schedule) for record in verified]

    @property
    def winner(self):
        verified = [record for record in self.records if record.error is not None]
        return next((r for r in verified if r.kind == "race"), verified[-1]).schedule

    def early_parts(self):
        return sum(r.kind == "probe" and r.at - self.started <= WINDOW for r in self.records)

    def seconds_to(self, shares):
        return next((at for at, schedule in self.leaders if shares[schedule] >= GOAL), inf)


def search(layer, *options):
    with tempfile.TemporaryDirectory() as folder:
        store, started = Path(folder, "records.db"), time.time()
        run_from(ROOT, ["tune", layer, "--db", store, *options], subprocess.DEVNULL)
        with closing(Store(store)) as opened:
            return Search(list(opened.records()), started)


def shares_of_best(layer, schedules, seconds):
    texts = list(dict.fromkeys(schedules))
    times = raced(task_of(layer), list(map(Schedule.parse, texts)), seconds)
    return {text: min(times) / own for text, own in zip(texts, times, strict=True)}


def compare(arguments):
    print(
        f"| layer | prior | strategy | partial runs in {WINDOW:.0f} s | whole, band, tile runs "
        f"| seconds to {GOAL:.0%} | winner's share of the best |\n|---|---|---|--:|--:|--:|--:|"
    )
    for name, layer in LARGE.items():
        found = {}
        for prior, strategy in product(("shipped", "none"), ("stepwise", "stepwise-whole")):
            options = ["--time", arguments.seconds, "--strategy", strategy]
            options += ["--prior", "none"] * (prior == "none")
            found[prior, strategy] = [search(layer, *options) for _ in range(arguments.repeats)]
        held = (s for each in found.values() for run in each for _, s in run.leaders)
        winners = (run.winner for each in found.values() for run in each)
        shares = shares_of_best(layer, [*held, *winners], arguments.seconds)
        for (prior, strategy), runs in found.items():
            counts = Counter(r.depth or r.kind for run in runs for r in run.records)
            by_depth = ", ".join(
                f"{counts[d] / len(runs):.0f}" for d in ("measure", "band", "tile")
            )
            seconds = statistics.median(run.seconds_to(shares) for run in runs)
            print(
                f"| {name} | {prior} | {strategy} "
                f"| {statistics.median(run.early_parts() for run in runs):.0f} | {by_depth} "
                f"| {f'{seconds:.1f}' if seconds < inf else 'not reached'} "
                f"| {statistics.median(shares[run.winner] for run in runs):.3f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="of each search")
    parser.add_argument("--repeats", type=int, default=1, help="medians are taken over these")
    print(host_target().key)
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
