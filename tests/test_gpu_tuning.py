"""A GPU behind the tuner, the store, the transactions and the reports."""

import json
from contextlib import closing
from dataclasses import replace

import gpu_saboteurs
import pytest
from gpu_support import only
from support import INPUTS, assert_close, cli, dense_task, random_arguments, run_stock

import tilestep
from tilestep import Schedule
from tilestep.passes.gpu.backend import GPU, GpuBackend
from tilestep.plugin.gpus import gpu_to_measure
from tilestep.plugin.options import Options
from tilestep.schedules.rules import resolve

CONV = INPUTS / "torch_conv2d_bias.mlir"


def task_on(api, *sizes):
    return dense_task(*sizes, target=gpu_to_measure(Options.of(device=api)))


def test_tune_records_a_verified_winner_that_apply_uses(api, tmp_path):
    tuned = tilestep.tune(CONV, device=api, trials=3)
    (layer,) = tuned.layers
    assert (layer.trials, layer.error < 1e-5, layer.seconds > 0) == (3, True, True)
    applied = tilestep.apply(CONV, device=api)
    assert (applied.layers[0].schedule, applied.layers[0].origin) == (layer.schedule, "measured")
    assert tilestep.apply(CONV).layers[0].origin == "guessed"
    arguments = random_arguments(CONV.read_text())
    assert_close(applied.compile()(*arguments), run_stock(CONV.read_text(), *arguments))


@only("vulkan")
def test_records_are_exported_imported_and_reported(api, tmp_path):
    assert cli("tune", CONV, "--device", api, "--trials", 3).returncode == 0
    (tmp_path / "trials.jsonl").write_text(exported := cli("db", "export").stdout)
    other = "--db", tmp_path / "other.db"
    assert cli("db", "import", tmp_path / "trials.jsonl", *other).returncode == 0
    assert cli("db", "export", *other).stdout == exported
    for inputs in ([], [CONV, "--device", api]):
        done = cli("report", *inputs, "-o", tmp_path / "report.html", *other)
        assert done.returncode == 0, done.stderr
        assert "workgroups of" in (tmp_path / "report.html").read_text()


@only("vulkan")
def test_compare_races_a_plain_kernel(api):
    done = cli("compare", "mb1ic8ih8oc8kh3", "--device", api, "--trials", 2, "--json")
    (layer,) = json.loads(done.stdout)["layers"]
    assert [each["seconds"] > 0 and each["error"] < 1e-5 for each in layer["standings"]] == [
        True
    ] * 3


@only("vulkan")
def test_a_lowering_by_hand(api):
    with tilestep.Lowering(CONV, device=api) as lowering:
        with lowering.transaction() as step:
            step.apply(*Schedule.parse("implicit_gemm vector(2) registers(p=2,k=4)"))
            assert {option.stage for option in step.next_decisions()} == {"workgroup"}
            assert step.measure().verified
            step.commit()
        arguments = random_arguments(CONV.read_text())
        assert_close(lowering.compile()(*arguments), run_stock(CONV.read_text(), *arguments))


@only("vulkan")
def test_a_partial_run_is_the_first_workgroups(api):
    task = task_on(api, 32, 32, 224, 3)
    plan = resolve(task, schedule := Schedule.parse("implicit_gemm registers(p=2,k=4)"))
    part = plan.family.part(plan, "band")
    assert (part.task, part.scale > 4) == (task, True)
    with closing(GpuBackend()) as backend:
        assert backend.run_parts(task, [schedule], "band")[0].seconds > 0


@only("vulkan")
@pytest.mark.parametrize(
    ("fault", "kind"), [("lost", "crash"), ("hanging", "hang"), ("wrong", "wrong")]
)
def test_a_faulty_device_costs_one_trial(api, fault, kind, monkeypatch):
    task = task_on(api, 8, 8, 24, 3)
    good, bad = (Schedule.parse(f"staging(both) buffers({count})") for count in (1, 2))
    compiler = replace(GPU, build=getattr(gpu_saboteurs, fault), halves=None)
    monkeypatch.setattr("tilestep.passes.gpu.backend.GPU", compiler)
    patience = "tilestep.passes.measure.backend._PATIENCE"
    with closing(GpuBackend()) as backend:
        assert backend.measure(task, good).verified
        monkeypatch.setattr(patience, 4 if fault == "hanging" else 60)
        assert backend.measure(task, bad).kind == kind
        monkeypatch.setattr(patience, 60)
        assert backend.measure(task, good).verified
