"""Our direct search through TVM beside MLIR, and how soon it matches MetaSchedule's best."""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from search import COMMAND, HERE, task_of, trials_in, tune
from tilestep.passes.measure.contest import Scheduled, contest
from tilestep.passes.measure.worker import Worker
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.tvm.metaschedule import Tuned
from tilestep.plugin.reports.compare import OURS, THROUGH_TVM, tune_metaschedule
from tilestep.schedules.schedule import Schedule

MATCHED = ("mb1ic128ih28oc128kh3ph1", "mb1ic64ih56oc128kh3sh2ph1", "mb1ic256ih14oc256kh3ph1")


def layers(arguments):
    words = [COMMAND, "compare", HERE / "tables" / "resnet18.csv", "--algorithms", "direct"]
    words += ["--trials", str(arguments.trials), "--metaschedule-trials", "0", "--json"]
    ratios = []
    for layer in json.loads(subprocess.check_output(words))["layers"]:
        times = {each["contestant"]: each["seconds"] for each in layer["standings"]}
        ratios.append(times[OURS] / times[THROUGH_TVM])
        print(f"{layer['layer']}: {ratios[-1]:.2f}")
    print(f"through TVM ÷ MLIR: geomean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def metaschedule(arguments):
    print(
        "| layer | MetaSchedule | its speed | we match it after | share of its time | our speed |"
    )
    for layer in MATCHED:
        task, kept = task_of(layer), arguments.keep / f"{layer}.json"
        if not kept.exists():
            kept.write_text(json.dumps(asdict(tune_metaschedule(task, 256, 0))))
        theirs = Tuned(**json.loads(kept.read_text()))
        with tempfile.TemporaryDirectory() as folder:
            started, store = time.time(), Path(folder, "records.db")
            tune(store, layer, "--algorithms", "direct", "--trials", 60).communicate()
            # Only a trial that took the lead is verified.
            leaders = {t.at - started: t.schedule for t in trials_in(store) if t.error is not None}
        contestants = {at: Scheduled(build_kernel, Schedule.parse(s)) for at, s in leaders.items()}
        with closing(Worker(1)) as worker:
            times = worker.call(300, contest, task, contestants | {"theirs": theirs}, 3)
        goal, best = times["theirs"].seconds, min(times[at].seconds for at in leaders)
        matched = min((at for at in leaders if times[at].seconds <= goal), default=float("inf"))
        speeds = [f"{task.problem.flops / seconds / 1e9:.0f} GFLOP/s" for seconds in (goal, best)]
        print(
            f"| {task.problem} | {theirs.seconds:.0f} s | {speeds[0]} | {matched:.1f} s "
            f"| 1/{theirs.seconds / matched:.0f} | {speeds[1]} |",
            flush=True,
        )


def main():
    parts = {part.__name__: part for part in (layers, metaschedule)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--trials", type=int, default=30, help="a layer, on each backend")
    parser.add_argument("--keep", type=Path, help="a folder that keeps MetaSchedule's results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.keep = arguments.keep or Path(folder)
        for name in arguments.parts:
            parts[name](arguments)


if __name__ == "__main__":
    main()
