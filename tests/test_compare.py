"""`tilestep compare`, with the real peers."""

import json

import numpy as np
from support import INPUTS, cli, dense_task

from tilestep import Schedule
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.runtime.contest import Entry, Scheduled, contest


def test_all_five_contestants_are_verified_and_timed():
    done = cli(
        "compare", "mb1ic16ih8oc16kh3ph1", "--trials", 2, "--metaschedule-trials", 4, "--json"
    )
    assert done.returncode == 0, done.stderr
    (layer,) = json.loads(done.stdout)["layers"]
    standings = {standing["contestant"]: standing for standing in layer["standings"]}
    assert [*standings] == [
        "tilestep",
        "tilestep through TVM",
        "MetaSchedule",
        "ONNX Runtime",
        "untuned",
    ]
    assert all(s["seconds"] and s["error"] < 1e-4 for s in standings.values()), standings
    assert [bool(s["tuning_seconds"]) for s in standings.values()] == [True] * 3 + [False] * 2


def test_a_grouped_module_in_planes():
    done = cli("compare", INPUTS / "torch_grouped.mlir", "--trials", 1, "--metaschedule-trials", 0)
    assert done.returncode == 0, done.stderr
    rows = done.stdout.splitlines()[1:]
    assert len(rows) == 4
    assert all("e-0" in row for row in rows), done.stdout


def test_a_wrong_contestant_gets_no_time():
    def idle(task, image, weights):
        return Entry(lambda: None, lambda: np.zeros(8 * 8 * 16, "f"), task.problem.output)

    contestants = {"idle": idle, "ours": Scheduled(build_kernel, Schedule())}
    outcomes = contest(dense_task(16, 16, 8, 3), contestants, 0.01)
    assert (outcomes["idle"].kind, outcomes["ours"].verified) == ("wrong", True)
