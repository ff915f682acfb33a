"""`tilestep compare`, with the real peers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tvm
from support import INPUTS, cli, dense_task

import tilestep
from tilestep import Schedule
from tilestep.passes.measure.contest import Entrant, Scheduled, contest
from tilestep.passes.measure.onnx_runtime import OnnxRuntime
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.tvm.compute import plain_function
from tilestep.passes.tvm.metaschedule import Tuned, with_filters_last
from tilestep.plugin.reports.bare import bare


def test_all_contestants_are_verified_and_timed():
    done = cli(
        "compare", "mb1ic16ih8oc16kh3ph1", "--trials", 1, "--metaschedule-trials", 4, "--json"
    )
    assert done.returncode == 0, done.stderr
    (layer,) = json.loads(done.stdout)["layers"]
    standings = {standing["contestant"]: standing for standing in layer["standings"]}
    assert [*standings] == [
        "tilestep",
        "tilestep, direct through MLIR",
        "tilestep through TVM",
        "tilestep through transform",
        "MetaSchedule",
        "ONNX Runtime",
        "untuned",
    ]
    assert all(s["seconds"] and s["error"] < 1e-4 for s in standings.values()), standings
    assert [bool(s["tuning_seconds"]) for s in standings.values()] == [True] * 5 + [False] * 2


@pytest.mark.parametrize("name", ["conv1d", "conv3d", "depthwise", "dilated", "grouped"])
def test_the_peers_are_given_the_same_convolution(name):
    task = tilestep.apply(INPUTS / f"torch_{name}.mlir").tasks[0]
    task = replace(task, problem=bare(task.problem))
    function = plain_function(with_filters_last(task.problem))
    untuned = Tuned(tvm.ir.save_json(tvm.IRModule({"main": function})), 0)
    outcomes = contest(
        task, {"TVM": untuned, "nhwc": OnnxRuntime(True), "nchw": OnnxRuntime(False)}, 0
    )
    assert all(outcome.verified for outcome in outcomes.values()), outcomes


def test_a_wrong_contestant_gets_no_time():
    def idle(task, image, weights):
        return Entrant(lambda: None, lambda: np.zeros(8 * 8 * 16, "f"), task.problem.output)

    contestants = {"idle": idle, "ours": Scheduled(build_kernel, Schedule())}
    outcomes = contest(dense_task(16, 16, 8, 3), contestants, 0.01)
    assert (outcomes["idle"].kind, outcomes["ours"].verified) == ("wrong", True)
