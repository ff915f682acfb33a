"""Trials a second on one and two Dask workers, and by replay how many one coordinator feeds."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import dask
from distributed import Client, LocalCluster

from search import HERE, trials_in, tune
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.cluster import stations
from tilestep.plugin.cluster.coordinator import Coordinator
from tilestep.plugin.cluster.crew import Crew
from tilestep.plugin.cluster.stations import Enrolment, StationTrials
from tilestep.plugin.options import Options
from tilestep.schedules.conv.resize import resized
from tilestep.schedules.measurement import Timed
from tilestep.schedules.schedule import Schedule
from tilestep.search.budget import Budget, Purse
from tilestep.search.prior.prior import shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies.random import PureRandom
from tilestep.search.study.recording import read_recording, shipped_recordings
from tilestep.search.trial import Trial
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

_SERVE = "import cluster, sys; cluster.serve(int(sys.argv[1]), sys.argv[2] == 'True')"


def serve(workers, are_processes):
    # Dozens of workers in one process would do little but watch themselves.
    quiet = {"worker.profile.enabled": False, "admin.tick.interval": "2s"}
    quiet |= {"admin.system-monitor.interval": "1h", "worker.memory.monitor-interval": "1h"}
    dask.config.set({f"distributed.{name}": value for name, value in quiet.items()})
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=are_processes,
        silence_logs=50,
        **loopback,
    ) as cluster:
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()


@contextmanager
def dask_cluster(workers, are_processes):
    words = [sys.executable, "-c", _SERVE, str(workers), str(are_processes)]
    with subprocess.Popen(words, cwd=HERE, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        yield host.stdout.readline().decode().strip()


def workers(folder, seconds):
    for name, source in (
        ("ResNet-18's layers", HERE / "tables" / "resnet18.csv"),
        ("one layer", "mb1ic128ih28oc128kh3ph1"),
    ):
        rates = []
        for count in (1, 2):
            store = folder / f"{len(name)}_{count}.db"
            with dask_cluster(count, True) as address:
                tune(store, source, "--cluster", address, "--time", seconds).communicate()
            moments = sorted(trial.at for trial in trials_in(store))
            rates.append((len(moments) - 1) / (moments[-1] - moments[0]))
        print(
            f"{name}: {rates[0]:.1f} and {rates[1]:.1f} trials a second, "
            f"{rates[1] / rates[0]:.2f} times"
        )


class Replayed:
    """In place of a worker's stations: a trial is a recorded one, and takes as long as it did."""

    shifts, entries = [], {}

    @staticmethod
    @cache
    def recordings():
        return list(map(read_recording, shipped_recordings()))

    @staticmethod
    def enrol(backend, threads, most):
        return Enrolment(host_target().key, MLIR.version, 1, threads)

    @classmethod
    def work(cls, key, shift):
        from distributed import get_worker

        station, started, trials = get_worker().address, time.time(), []
        if shift.briefing:
            own = shift.briefing.task.problem
            same = (
                r
                for r in cls.recordings()
                if replace(r.workload, batch=own.batch).sizes_key == own.sizes_key
            )
            cls.entries[station] = next(same).entries
        for entry in Random().sample(cls.entries[station], shift.trials):
            trials.append(
                Trial(
                    "measure",
                    Schedule.parse(entry.schedule),
                    Timed(entry.seconds, 0, entry.misses),
                    entry.cost,
                )
            )
            if sum(trial.cost for trial in trials) > shift.seconds:
                break
        time.sleep(max(0, started + sum(trial.cost for trial in trials) - time.time()))
        cls.shifts.append((started, time.time(), len(trials)))
        return StationTrials(trials)

    @classmethod
    def call(cls, key, method, *arguments):
        return cls.recordings()[0].peak if method == "peak" else cls.shifts

    @staticmethod
    def release(key):
        pass


def coordinator(folder, seconds, count=64):
    from cluster import Replayed  # under the name that the workers import

    with dask_cluster(count, False) as address, closing(Store(folder / "replay.db")) as store:
        with Client(address) as client:
            client.wait_for_workers(count)
        options = Options(cluster=address)
        for name in ("enrol", "work", "call", "release"):
            setattr(stations, name, getattr(Replayed, name))
        with closing(Coordinator(Crew(options, MLIR), options, shipped_prior(), store)) as backend:
            tasks = [
                replace(
                    r.task, problem=resized(r.problem, batch, 1, 1, False), target=backend.target
                )
                for r in Replayed.recordings()
                for batch in range(1, 16)
            ]
            histories = (
                recorded_history(task, options.algorithms, backend, store) for task in tasks
            )
            tuners = {Tuner(history, backend, store, PureRandom, 0, {}): 1 for history in histories}
            started, used = time.time(), time.process_time()
            backend.run_trials(Purse(Budget(2 * seconds), tuners), lambda *_: None)
            used = (time.process_time() - used) / (time.time() - started)
            shifts = backend.verify(None, None)  # which a replayed station answers with its log
    # The steady state: after every task has its first kernel, and before the budget ends.
    first, last = started + 0.6 * seconds, max(start for start, _, _ in shifts) - 3
    busy = sum(max(0, min(end, last) - max(start, first)) for start, end, _ in shifts)
    rate = sum(trials for _, end, trials in shifts if first < end <= last) / (last - first)
    print(
        f"{count} workers on {len(tasks)} layers: busy {busy / count / (last - first):.0%} of the "
        f"time, {rate:.0f} trials a second, the coordinator at {used:.0%} of a core"
    )


def main():
    parts = {part.__name__: part for part in (workers, coordinator)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--time", type=float, default=20, help="seconds of each run")
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.time)


if __name__ == "__main__":
    main()
