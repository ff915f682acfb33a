"""The choice of cores, on made-up machines."""

import fcntl
import os
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

import tilestep
from tilestep.passes.measure import cores, quota
from tilestep.passes.measure.builders import Builders
from tilestep.passes.measure.worker import Worker
from tilestep.plugin.options import Options

HYBRID = {"siblings": ["0-1", "0-1", "2-3", "2-3", "4", "5"], "atoms": "4-5"}
HYPERTHREADED = {"siblings": ["0,2", "1,3", "0,2", "1,3"]}
BIG_LITTLE = {"siblings": ["0", "1", "2", "3"], "capacities": [1024, 980, 400, 400]}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_DEVICES", tmp_path)
    monkeypatch.setattr(cores, "_held_alone", [])
    monkeypatch.setattr(cores, "_ALLOWED_AT_FIRST", set())
    monkeypatch.setattr(quota, "_PROCESS", tmp_path / "self")

    def make(siblings, atoms=None, capacities=(), allowed=None, busy=()):
        for cpu, text in enumerate(siblings):
            write(tmp_path / f"system/cpu/cpu{cpu}/topology/thread_siblings_list", text)
        for cpu, capacity in enumerate(capacities):
            write(tmp_path / f"system/cpu/cpu{cpu}/cpu_capacity", capacity)
        if atoms:
            write(tmp_path / "cpu_atom/cpus", atoms)
        for cpu in busy:
            held.callback(os.close, lock := os.open(tmp_path / f"system/cpu/cpu{cpu}", os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(len(siblings))))

    with ExitStack() as held:
        yield make


@pytest.mark.parametrize(
    ("kind", "threads", "chosen", "held_alone"),
    [
        (HYBRID, 1, [2], 1),
        (HYBRID, 3, [2, 0, 5], 3),
        (HYBRID, 6, [2, 0, 5, 4, 3, 1], 4),
        (HYBRID | {"allowed": [4, 5]}, 1, [5], 1),
        (HYBRID | {"allowed": [1, 5]}, 1, [1], 1),
        (HYBRID | {"busy": [0, 2]}, 1, [5], 0),
        (BIG_LITTLE, 2, [1, 0], 2),
        (HYPERTHREADED, 2, [1, 0], 2),
        (HYPERTHREADED | {"allowed": [2, 3]}, 2, [3, 2], 2),
        (HYPERTHREADED | {"allowed": [0, 2, 3]}, 2, [3, 0], 2),
        (HYPERTHREADED | {"busy": [0, 1]}, 1, [3], 0),
    ],
)
def test_fast_whole_cores_come_first(kind, threads, chosen, held_alone, machine):
    machine(**kind)
    assert (cores.claim_cores(threads), cores.claimed_count()) == (chosen, held_alone)


def test_threads_of_one_core_count_as_one_whole_core(machine):
    machine(**HYPERTHREADED)
    assert (cores.usable_count(), cores.whole_count()) == (4, 2)


def test_a_core_is_busy_if_a_sibling_outside_the_cpuset_measures(machine):
    machine(**HYPERTHREADED, allowed=[2, 3], busy=[1])
    assert cores.idle_cores() == [2]


def confine(folder, groups, kind, root, files):
    write(folder / "self/cgroup", groups)
    mount = str(folder / "c group").replace(" ", r"\040")
    write(
        folder / "self/mountinfo",
        f"1 0 8:1 / / rw - ext4 /dev/a rw\n9 1 0:9 {root} {mount} rw shared:4 - {kind} cgroup rw",
    )
    for name, text in files.items():
        write(folder / "c group" / name, text)


def version_1(group, microseconds):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "kind", "root", "files", "count"),
    [
        ("0::/", "cgroup2", "/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", "cgroup2", "/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", "cgroup2", "/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", "cgroup2", "/", {"cpu.max": "900000 100000"}, 6),
        ("0::/", "cgroup2", "/", {"cpu.max": "max 100000"}, 6),
        ("0::/a/b", "cgroup2", "/", {"a/cpu.max": "3000 1000", "a/b/cpu.max": "max 1000"}, 3),
        ("0::/a", "cgroup2", "/", {"other/cpu.max": "1000 1000"}, 6),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a\n0::/", "cgroup", "/", version_1("a", 400000), 4),
        ("2:cpu:/docker/1f", "cgroup", "/docker/1f", version_1(".", 300000), 3),
        ("2:cpu:/a", "cgroup", "/", version_1("a", -1), 6),
    ],
)
def test_all_threads_keep_within_the_quota(groups, kind, root, files, count, machine, tmp_path):
    machine(**HYBRID)
    confine(tmp_path, groups, kind, root, files)
    assert Options.of(threads="all").threads == count


def test_a_quota_bounds_the_measuring_threads_and_the_builders(machine, tmp_path):
    machine(**HYBRID)
    confine(tmp_path, "0::/", "cgroup2", "/", {"cpu.max": "200000 100000"})
    with pytest.raises(tilestep.InputError, match=r"on 2 usable cores \(a CPU quota"):
        tilestep.tune("mb1ic8ih8oc8kh1", threads=3)
    with closing(Builders(3, 2, "os")) as builders:
        assert builders.room() == 0


def test_the_worker_takes_no_openmp_settings(monkeypatch):
    names = "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "OMP_PLACES", "OMP_PROC_BIND", "GOMP_SPINCOUNT"
    for name in (*names, "UNRELATED"):
        monkeypatch.setenv(name, "1")
    with closing(Worker(1)) as worker:
        assert [worker.call(60, os.getenv, name) for name in names] == [None] * len(names)
        assert worker.call(60, os.getenv, "UNRELATED") == "1"


def test_a_tuner_that_openmp_has_pinned_still_gives_its_worker_every_core():
    code = """if True:
        import os
        from tilestep.passes.measure import cores
        from tilestep.passes.measure import worker
        import sklearn.ensemble
        print(len(worker.Worker(cores.usable_count()).call(60, os.sched_getaffinity, 0)))"""
    environment = os.environ | {"OMP_PROC_BIND": "true"}
    output = subprocess.check_output([sys.executable, "-P", "-c", code], env=environment)
    assert int(output) == cores.usable_count()
