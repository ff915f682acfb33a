"""The cost of searching: a trial's time, the first kernel, winners, overhead and memory."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.pipelines.mlir_opt.build import bundled_tool, plugin_path
from tilestep.plugin.tuning import network_of
from tilestep.schedules.installed import all_families
from tilestep.schedules.schedule import Schedule
from tilestep.search.budget import Budget, spend
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

HERE = Path(__file__).parent
COMMAND = str(Path(sys.executable).with_name("tilestep"))
SEEDED = ("mb1ic128ih28oc128kh3ph1", "mb1ic64ih56oc128kh3sh2ph1", "mb1ic256ih14oc512kh1sh2")
LIVE = ("mb1ic128ih28oc128kh3ph1", "mb1ic256ih68oc128kh1", "g128mb1ic128ih56oc128kh3ph1")
LONG = "mb1ic32ih14oc64kh3ph1"


def tune(store, *arguments):
    words = [COMMAND, "tune", *map(str, arguments), "--db", store, "--json"]
    return subprocess.Popen(words, stdout=subprocess.PIPE)


def descriptor(layer):
    rows, columns = layer.windows
    text = f"g{layer.groups}mb{layer.batch}ic{layer.in_channels}oc{layer.out_channels}"
    for axis, window in (("h", rows), ("w", columns)):
        text += (
            f"i{axis}{window.size}k{axis}{window.kernel}s{axis}{window.stride}p{axis}{window.pad}"
        )
    return text


def task_of(layer):
    (site,) = network_of(read_input(layer, Options()), Options(), True).sites
    return site.task


def raced(task, schedules, seconds):
    with closing(LocalBackend(MLIR, 1)) as backend:
        return backend.race([task], {task: schedules}, seconds)[task]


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


def plugin(folder):
    source, store = HERE.parent / "examples" / "conv.mlir", folder / "plugin.db"
    tune(store, source, "--trials", 30, "-o", folder / "out.mlir").communicate()
    words = [bundled_tool(), source, f"--load-pass-plugin={plugin_path(None)}"]
    words.append(f"--pass-pipeline=builtin.module(tilestep-apply{{db={store}}})")
    run = partial(subprocess.run, words, stdout=subprocess.DEVNULL, check=True)
    seconds = statistics.median(timeit.repeat(run, number=1, repeat=5))
    print(f"tilestep-apply in mlir-opt, records present: {seconds:.2f} s")


def seeds(folder):
    for layer in SEEDED:
        winners = []
        for seed in range(5):
            options = "--time", 5, "--algorithms", "direct", "--seed", seed
            output, _ = tune(folder / f"seed_{seed}.db", layer, *options).communicate()
            winners.append(Schedule.parse(json.loads(output)["inputs"][0]["layers"][0]["schedule"]))
        times = raced(task_of(layer), winners, 2)
        print(f"winners of five seeds, {layer}: within {max(times) / min(times) - 1:.1%}")


def memory(folder):
    def megabytes(pid):
        status = dict(
            line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(status["VmRSS"].split()[0]) / 1024 + sum(map(megabytes, children))

    store = folder / "memory.db"
    process = tune(store, LONG, "--trials", 2100)
    for mark in (250, 500, 1000, 1500, 2000):
        while process.poll() is None and len(trials_in(store)) < mark:
            time.sleep(1)
        print(f"tuner and worker after {mark} trials: {megabytes(process.pid):.0f} MB", flush=True)
    process.terminate()
    process.wait()
    print(f"the optimiser's share of the time at 2,000 records: {own_share(store, LONG, 60):.0%}")


def share(folder):
    shares = [own_share(folder / "share.db", layer, 40) for layer in LIVE]
    print("the optimiser's share of the first 40 trials:", *(f"{each:.0%}" for each in shares))


def own_share(path, layer, trials):
    """The tuner's own processor time, with no builder beside it to hide it."""
    with closing(Store(path)) as store, closing(LocalBackend(MLIR, 1)) as backend:
        history = recorded_history(task_of(layer), all_families(), backend, store)
        backend.peak(history.space.task)
        wall, own = time.perf_counter(), time.process_time()
        tuner = Tuner(history, backend, store, strategy_named(Options.strategy), 0, {})
        spend(Budget(trials=history.count + trials), {tuner: 1}, [], backend, lambda *_: None)
        return (time.process_time() - own) / (time.perf_counter() - wall)


def ahead(folder):
    task = task_of(LIVE[0])
    for builders in (0, 1, 0, 1):
        with closing(LocalBackend(MLIR, 1, builders=builders)) as backend:
            history = recorded_history(task, all_families(), backend, store := Store(None))
            tuner = Tuner(history, backend, store, strategy_named(Options.strategy), 0, {})
            spend(Budget(6), {tuner: 1}, [], backend, lambda *_: None)
        print(f"trials in 6 s with {builders} builder: {history.count}")


def live(folder):
    """What the replays conclude, on the real machine: the winners of 15 trials, raced."""
    names = Options.strategy, "sequential", "genetic", "random"
    for layer in LIVE:
        winners = []
        for name, seed in product(names, range(3)):
            options = "--trials", 15, "--strategy", name, "--seed", seed
            output, _ = tune(folder / f"{layer}{name}{seed}.db", layer, *options).communicate()
            winners.append(Schedule.parse(json.loads(output)["inputs"][0]["layers"][0]["schedule"]))
        times = raced(task_of(layer), winners, 3)
        shares = (
            min(times) / statistics.median(times[3 * i : 3 * i + 3]) for i in range(len(names))
        )
        print(layer, *(f"{name} {each:.3f}" for name, each in zip(names, shares, strict=True)))


def main():
    parts = {
        part.__name__: part for part in (cost, start, plugin, seeds, live, share, ahead, memory)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    print(host_target().key)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
