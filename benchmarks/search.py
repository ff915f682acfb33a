"""The cost of searching: a trial's time, the first kernel, five seeds' winners, and memory."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.host import host_target
from tilestep.passes.runtime.backend import LocalBackend
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of
from tilestep.schedules.schedule import Schedule
from tilestep.search.store import Store

HERE = Path(__file__).parent
COMMAND = str(Path(sys.executable).with_name("tilestep"))
SEEDED = ("mb1ic128ih28oc128kh3ph1", "mb1ic64ih56oc128kh3sh2ph1", "mb1ic256ih14oc512kh1sh2")


def tune(store, *arguments):
    words = [COMMAND, "tune", *map(str, arguments), "--db", store, "--json"]
    return subprocess.Popen(words, stdout=subprocess.PIPE)


def trials_in(store):
    with closing(Store(store)) as opened:
        return [record for record in opened.records() if record.kind != "race"]


def cost(folder):
    for algorithms in ("direct", "all"):
        store = folder / f"cost_{algorithms}.db"
        tune(
            store, HERE / "tables" / "resnet18.csv", "--trials", 16, "--algorithms", algorithms
        ).communicate()
        trials = trials_in(store)
        whole = statistics.median(t.cost for t in trials if t.kind == "measure")
        print(
            f"median trial on ResNet-18's layers, {algorithms}: "
            f"{statistics.median(t.cost for t in trials):.3f} s ({whole:.3f} s without probes)"
        )


def start(folder):
    for number, source in enumerate(
        (HERE.parent / "examples" / "conv.mlir", "mb1ic64ih56oc64kh3ph1")
    ):
        store, started = folder / f"start_{number}.db", time.time()
        tune(store, source, "--trials", 1).communicate()
        seconds = trials_in(store)[0].at - started
        print(f"from command to first kernel, {Path(source).name}: {seconds:.2f} s")


def seeds(folder):
    for layer in SEEDED:
        winners = []
        for seed in range(5):
            options = "--time", 5, "--algorithms", "direct", "--seed", seed
            output, _ = tune(folder / f"seed_{seed}.db", layer, *options).communicate()
            winners.append(Schedule.parse(json.loads(output)["inputs"][0]["layers"][0]["schedule"]))
        (site,) = network_of(read_input(layer, Options()), Options(), True).sites
        with closing(LocalBackend(MLIR, 1)) as backend:
            times = backend.race([site.task], {site.task: winners}, 2)[site.task]
        print(f"winners of five seeds, {layer}: within {max(times) / min(times) - 1:.1%}")


def memory(folder):
    def megabytes(pid):
        status = dict(
            line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(status["VmRSS"].split()[0]) / 1024 + sum(map(megabytes, children))

    store = folder / "memory.db"
    process = tune(store, "mb1ic32ih14oc64kh3ph1", "--trials", 2100)
    for mark in (250, 500, 1000, 1500, 2000):
        while process.poll() is None and len(trials_in(store)) < mark:
            time.sleep(1)
        print(f"tuner and worker after {mark} trials: {megabytes(process.pid):.0f} MB", flush=True)
    process.terminate()


def main():
    parts = {part.__name__: part for part in (cost, start, seeds, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    print(host_target().key)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
