"""Tuning on Dask, with real schedulers and workers on loopback."""

import json
import os
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest
from kills import survivors
from support import cli, command
from test_cli import assert_resumes, layers_of, trials_in, whole_runs_in

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore")

LOOPBACK = "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"
LAYER = "mb1ic16ih12oc32kh3ph1"
TABLE = "in_channels,out_channels,height,kernel\n8,16,10,3\n16,16,8,1\n8,32,6,3\n"


class Cluster:
    def __init__(self, stack, folder):
        self._stack, self._folder, self.environment = stack, folder, dict(os.environ)

    def start(self, *words):
        process = subprocess.Popen(
            [command("dask"), *map(str, words)], stderr=subprocess.DEVNULL, env=self.environment
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def scheduler(self, *words):
        file = self._folder / "scheduler.json"
        process = self.start("scheduler", *LOOPBACK, "--port=0", f"--scheduler-file={file}", *words)
        while not (file.exists() and file.read_text().endswith("}")):
            assert process.poll() is None
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]
        return process

    def worker(self, preload=""):
        words = "--nthreads=1", "--no-nanny", *LOOPBACK
        return self.start("worker", self.address, *words, f"--preload=import os\n{preload}")

    def tune(self, *arguments):
        words = [command(), "tune", *map(str, arguments), "--cluster", self.address, "--json"]
        process = subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=self.environment
        )
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path)


def finished(process):
    output, errors = process.communicate(timeout=200)
    return subprocess.CompletedProcess((), process.returncode, output, errors)


def wait_for_trials(store, count, process):
    while len(trials_in(store)) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def test_a_local_cluster_tunes_whole_layers_and_leaves_no_process(tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    done = cli(
        "tune",
        tmp_path / "t.csv",
        "--cluster",
        "local",
        "--trials",
        4,
        "--json",
        env=os.environ | {"KILLS_MARK": str(tmp_path)},
    )
    assert [(layer["origin"], layer["trials"]) for layer in layers_of(done)] == [
        ("measured", 4)
    ] * 3
    assert survivors(str(tmp_path)) == []


def test_a_killed_workers_work_is_redone_and_none_is_done_twice(cluster, store):
    cluster.scheduler()
    workers = [cluster.worker() for _ in range(2)]
    process = cluster.tune(LAYER, "--trials", 60)
    wait_for_trials(store, 2, process)
    busy = next(w for w in workers if psutil.Process(w.pid).children())
    busy.kill()
    cluster.worker()
    done = finished(process)
    assert (layers_of(done)[0]["trials"], "is lost; its work is redone" in done.stderr) == (
        60,
        True,
    )
    schedules = [schedule for _, schedule in whole_runs_in(store)]
    assert len(set(schedules)) == len(schedules)


def test_a_lost_scheduler_leaves_a_store_that_resumes(cluster, store):
    scheduler, _ = cluster.scheduler(), cluster.worker()
    process = cluster.tune(LAYER, "--trials", 5000)
    wait_for_trials(store, 2, process)
    scheduler.kill()
    done = finished(process)
    assert (done.returncode, "the same command resumes" in done.stderr) == (1, True), done.stderr
    assert "Traceback" not in done.stderr
    assert_resumes(store, LAYER)


def test_a_worker_with_another_code_generator_is_refused(cluster, store):
    cluster.scheduler()
    cluster.worker(
        "from tilestep.passes.mlir.build import MLIR\nobject.__setattr__(MLIR, 'version', 99)"
    )
    done = finished(cluster.tune(LAYER, "--trials", 2))
    assert (done.returncode, "has code generator 99" in done.stderr, trials_in(store)) == (
        1,
        True,
        [],
    )


def test_times_of_another_cpu_are_kept_under_its_name_over_tls(cluster, tmp_path):
    security = distributed.Security.temporary()
    for name, text in (("cert", security.tls_ca_file), ("key", security.tls_client_key)):
        (tmp_path / name).write_text(text)
    prefix = "DASK_DISTRIBUTED__COMM__TLS__"
    cluster.environment[f"{prefix}CA_FILE"] = str(tmp_path / "cert")
    for role in ("CLIENT", "WORKER", "SCHEDULER"):
        cluster.environment |= {
            f"{prefix}{role}__{name.upper()}": str(tmp_path / name) for name in ("cert", "key")
        }
    cluster.scheduler("--protocol=tls")
    assert cluster.address.startswith("tls://")
    cluster.worker(
        "from tilestep.passes.mlir import host\nhost._model_name = lambda: 'Other Model'"
    )
    done = finished(cluster.tune(LAYER, "--trials", 2))
    assert (layers_of(done)[0]["trials"], json.loads(done.stdout)["cpu"][:11]) == (2, "Other Model")
    assert [entry["cpu"][:11] for entry in json.loads(cli("db", "list", "--json").stdout)] == [
        "Other Model"
    ]
    done = finished(cluster.tune(LAYER, "--trials", 2, "--target", "native"))
    assert (done.returncode, "has the CPU Other Model" in done.stderr) == (1, True)


def test_an_address_that_is_none():
    done = cli("tune", LAYER, "--cluster", "nonsense://")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
