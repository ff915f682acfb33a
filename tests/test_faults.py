"""What a bad night does to a run. `kills.py` is the long form of the first test."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import kills
import pytest
from support import cli, command, dense_task
from test_cli import CONV, layers_of, trials_in

from tilestep.passes.measure import trials


def test_kill_9_at_random_moments(tmp_path):
    assert list(kills.faults(tmp_path, 2)) == []


def with_room(size):
    """Past this size a write fails, as it does on a full disk."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def test_a_full_disk_loses_neither_trials_nor_the_old_output(tmp_path, store):
    assert cli("tune", CONV, "--trials", 2).returncode == 0
    kept = trials_in(store)
    (tmp_path / "out.mlir").write_text("old")
    for arguments in (("tune", CONV, "--trials", 9), ("apply", CONV)):
        done = cli(*arguments, "-o", tmp_path / "out.mlir", **with_room(2000))
        complaints = [line for line in done.stderr.splitlines() if not line.startswith("[")]
        assert (done.returncode, len(complaints)) == (1, 1), done.stderr
        assert (tmp_path / "out.mlir").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.mlir", "records.db"]
    assert trials_in(store) == kept
    assert layers_of(cli("tune", CONV, "--trials", 3, "--json"))[0]["trials"] == 3


def test_a_cache_that_cannot_be_written_stops_tune_with_the_remedy_but_not_apply(
    tmp_path, monkeypatch
):
    (tmp_path / "file").touch()  # not even root can make a folder under it
    monkeypatch.delenv("TILESTEP_DB")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))
    done = cli("tune", CONV, "--trials", 1)
    assert (done.returncode, "--db" in done.stderr, len(done.stderr.splitlines())) == (1, True, 1)
    assert cli("apply", CONV, "-o", tmp_path / "out.mlir").returncode == 0


@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
def test_a_damaged_store_is_named_and_left_as_it_is(damage, store):
    assert cli("tune", CONV, "--trials", 2).returncode == 0
    whole = store.read_bytes()
    store.write_bytes(
        damaged := whole[:5000] + b"\xff" * (len(whole) - 5000) * (damage == "overwritten")
    )
    for arguments in (("tune", CONV, "--trials", 3), ("db", "list")):
        done = cli(*arguments)
        assert (done.returncode, "damaged" in done.stderr) == (2, True), done.stderr
    assert store.read_bytes() == damaged


def test_four_runs_on_one_store(store):
    words = [[command(), "tune", f"mb1ic8ih8oc{k}kh3", "--trials", "4"] for k in (8, 16, 24, 32)]
    assert [run.wait() for run in [subprocess.Popen(each) for each in words]] == [0] * 4
    assert [entry["trials"] for entry in json.loads(cli("db", "list", "--json").stdout)] == [4] * 4


def test_on_one_core_beside_a_busy_neighbour_it_warns_and_goes_on():
    core = min(os.sched_getaffinity(0))
    confined = {"preexec_fn": lambda: os.sched_setaffinity(0, [core])}
    assert "on 1 usable cores" in cli("tune", CONV, "--threads", 2, **confined).stderr
    # In a session of its own, as the worker is, so that the system shares the core between the two.
    spinning = [sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(spinning, start_new_session=True, **confined) as neighbour:
        try:
            done = cli("tune", CONV, "--trials", 8, "--threads", "all", "--json", **confined)
        finally:
            neighbour.kill()
    assert (layers_of(done)[0]["trials"], json.loads(done.stdout)["threads"]) == (8, 1)
    assert "the timings are noisy" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"batch":1', '"batch":0', "out of range"),
        ('"stride":1', '"stride":0', "out of range"),
        ('"type":"f32"', '"type":"f32>\\nfunc"', "unknown element type"),
        ('"schedule":"', '"schedule":"__import__(os) ', "no decision"),
        ('"detail":""', '"more":' + "[" * 50000, ":1: "),
    ],
    ids=["batch", "stride", "type", "schedule", "nesting"],
)
def test_an_export_is_checked_as_data(old, new, cause):
    line = (CONV.parents[1] / "stored" / "export_1.jsonl").read_text().splitlines()[0]
    assert old in line
    done = cli("db", "import", input=line.replace(old, new))
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_an_imported_schedule_that_is_illegal_is_never_built(tmp_path):
    assert cli("tune", CONV, "--trials", 1, "--db", tmp_path / "there.db").returncode == 0
    exported = cli("db", "export", "--db", tmp_path / "there.db").stdout
    assert (
        cli(
            "db", "import", input=exported.replace('"schedule":"', '"schedule":"tile(k,9999) ')
        ).returncode
        == 0
    )
    (layer,) = layers_of(cli("apply", CONV, "-o", tmp_path / "out.mlir", "--json"))
    assert (layer["origin"], "9999" in layer["schedule"]) == ("guessed", False)


def test_thousands_of_tiny_layers_do_not_use_up_the_memory_maps():
    """Past the system's limit on them, loading the next kernel aborted the worker."""
    before = Path("/proc/self/maps").read_text().count("\n")
    for size in range(1, 1500):
        trials._bench(dense_task(1, size, 1, 1))
    assert Path("/proc/self/maps").read_text().count("\n") - before < 2000
