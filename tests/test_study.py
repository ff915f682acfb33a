"""Recording a space, replaying it, and the figures that come of it."""

import gzip
import json
import mmap
import shutil
from dataclasses import replace
from random import Random
from typing import get_args

import numpy as np
import pytest
from support import cli, dense_task

from tilestep import InputError, Schedule
from tilestep.passes.measure import counters
from tilestep.passes.mlir.cachegrind import simulated_misses
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.cpu.cost import predicted_misses
from tilestep.schedules.cpu.target import INSTRUCTION_SETS
from tilestep.schedules.rules import resolve
from tilestep.search.prior.prior import shipped_prior
from tilestep.search.strategies import all_strategies, strategy_named
from tilestep.search.study import metrics
from tilestep.search.study.recording import Provenance, read_recording, shipped_recordings
from tilestep.search.study.replay import RecordedSpace, replay
from tilestep.search.study.surrogates.instructions import Evidence, InstructionCounts


@pytest.fixture(scope="module")
def space():
    return RecordedSpace(
        read_recording(next(p for p in shipped_recordings() if "depthwise" in p.name))
    )


def test_a_space_is_recorded_and_then_studied(tmp_path):
    layer = "mb1ic8ih40oc128kh3ph1"  # its first guesses have more loops to vary than are sampled
    done = cli("study", "record", layer, "--samples", 20, "-o", tmp_path / "s")
    assert done.returncode == 0, done.stderr
    recording = read_recording(next((tmp_path / "s").iterdir()))
    assert {entry.origin for entry in recording.entries} == set(get_args(Provenance))
    assert recording.probes
    assert len(recording.pieces) > 2
    assert all(len(e.bands) == 2 for e in recording.entries if e.origin != "unconstrained")
    assert max(len(entry.timings) for entry in recording.entries) == 3
    arguments = "--seeds", 2, "--trials", 7, "--json", "-o", tmp_path / "study.html"
    done = cli("study", tmp_path / "s", *arguments)
    assert done.returncode == 0, done.stderr
    parts = {part["title"]: part for part in json.loads(done.stdout)["parts"]}
    assert {row[0] for row in parts["Strategies"]["tables"][0]["rows"]} == set(all_strategies()) - {
        "survey",
        "stepwise-whole",
        "stepwise-sure",
    }
    assert (
        (tmp_path / "study.html").read_text().count("<svg")
        == sum(len(p["charts"]) for p in parts.values())
        > 8
    )


def test_a_replay_repeats_and_the_default_beats_pure_random(space):
    def shares(name):
        return [
            replay(space, strategy_named(name), shipped_prior(), 12, seed).shares
            for seed in range(7)
        ]

    assert shares("sequential-gp") == shares("sequential-gp")
    assert np.mean(shares("sequential-gp")) > np.mean(shares("random"))


def test_pure_random_replays_the_uniform_sample_first(space):
    space.start_drawing(random := Random(0))
    uniform = {c for c, entry in space.entries.items() if entry.origin == "uniform"}
    assert {space.draw(random) for _ in uniform} == uniform


def test_the_metrics_on_a_case_worked_by_hand():
    measured, predicted = np.log([1, 1.04, 1.5, 2]), np.log([1, 2.08, 1.02, 2])
    assert metrics.precision_and_recall(predicted, measured)[
        :, metrics.TARGETS.index(0.95)
    ].tolist() == [0.5, 0.5]
    assert metrics.pairwise_ordering(predicted, measured) == pytest.approx(4 / 6)
    assert metrics.percentage_error(predicted, measured) == pytest.approx((100 + 32) / 4)


@pytest.mark.parametrize("kind", ["counts", "LSTM", "graph"])
def test_a_cost_model_learns_what_a_miss_costs(space, kind, monkeypatch):
    def evidence(candidate):
        entry = space.entries[candidate]
        misses = replace(entry.misses, l1=len(candidate.text) % 5 * 1e5, l2=0)
        return Evidence(space.recording.loops[entry.loop], misses, space.recording.peak)

    def error(sees_misses):
        if kind == "counts":
            model = InstructionCounts(evidence, sees_misses=sees_misses)
        else:
            neural = pytest.importorskip(
                "tilestep.search.study.surrogates.neural", exc_type=ImportError
            )
            monkeypatch.setattr(neural, "_STEPS", 60)
            model = neural.NeuralModel(evidence, sees_misses=sees_misses, as_graph=kind == "graph")
        seconds = np.array([1e-4 + 1e-9 * evidence(c).misses.l1 for c in space.members])
        for candidate, time in zip(space.members[::2], seconds[::2], strict=True):
            model.learn(candidate, time)
        return metrics.percentage_error(
            model.predict(space.members[1::2])[0], np.log(seconds[1::2])
        )

    assert error(sees_misses=True) < 0.7 * error(sees_misses=False)


def test_each_trial_has_its_misses_and_their_source():
    assert cli("tune", "mb1ic32ih28oc32kh3", "--trials", 2, "--strategy", "prior").returncode == 0
    records = map(json.loads, cli("db", "export").stdout.splitlines())
    misses = [record["misses"] for record in records if record["kind"] == "measure"]
    assert len(misses) == 2
    assert all(each["l1"] > 0 and each["source"] in ("counters", "model") for each in misses)


def test_a_counter_counts():
    """Page faults are a software event, which machines without hardware counters have too."""
    if (page_faults := counters.open_counter(1, 2)) is None:
        pytest.skip("this system allows no perf events")
    fresh = mmap.mmap(-1, 1 << 26)
    idle, busy = (
        counters.count([page_faults], lambda n=n: fresh.write(bytes(n)))[0] for n in (1, 1 << 25)
    )
    assert idle < 10 < busy


@pytest.mark.skipif(
    not shutil.which("valgrind") or "avx2" not in host_target().isa.features,
    reason="needs valgrind and AVX2",
)
def test_predicted_misses_follow_cachegrind():
    target = replace(host_target(), isa=INSTRUCTION_SETS["avx2"], l1=32 << 10, l2=256 << 10)
    task = dense_task(256, 256, 20, 1, target=target)
    for order in ("reorder(k,w)", "reorder(w,k) tile(k,64)"):
        schedule = Schedule.parse(f"matmul registers(k=16,w=5) {order}")
        predicted, simulated = (
            predicted_misses(resolve(task, schedule)),
            simulated_misses(task, schedule),
        )
        assert simulated.source == "simulation"
        assert 0.5 < predicted.l1 / simulated.l1 < 2
        assert 0.5 < predicted.l2 / simulated.l2 < 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"text", "no recorded space"), (gzip.compress(b'{"format": 3}'), "newer tilestep")],
    ids=["text", "newer"],
)
def test_a_bad_recording_is_named(data, cause, tmp_path):
    (tmp_path / "a.space.gz").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_recording(tmp_path / "a.space.gz")
