"""The command line, as a user runs it."""

import json
import os
import select
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support import INPUTS, assert_close, cli, command, parse, random_arguments, run_stock

import tilestep

CONV = INPUTS / "torch_conv2d_bias.mlir"


def layers_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["inputs"][0]["layers"]


def trials_in(store, kinds="'measure', 'probe'"):
    """Real times decide how many probes run, and only some of those count as trials."""
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(f"file:{store}?mode=ro", uri=True)) as database,
    ):
        query = f"SELECT id, schedule FROM trials WHERE kind IN ({kinds})"
        return database.execute(query).fetchall()
    return []


def whole_runs_in(store):
    return trials_in(store, "'measure'")


def assert_resumes(store, source):
    """The recorded trials stay, and count towards the next budget."""
    kept, whole = trials_in(store), len(whole_runs_in(store))
    count = tilestep.apply(source).layers[0].trials
    (layer,) = layers_of(cli("tune", source, "--trials", count + 2, "--json"))
    assert trials_in(store)[: len(kept)] == kept
    assert 0 < whole <= count == layer["trials"] - 2
    assert whole < len(whole_runs_in(store)) <= whole + 2


def start_tuning(store, *arguments):
    """A run that has finished three trials and would go on for long."""
    words = [command(), "tune", CONV, "--trials", "10000", *arguments]
    # A suite that was started in the background would pass on its deafness to Ctrl-C.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    while len(whole_runs_in(store)) < 3:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return process


def test_tune_writes_a_module_that_the_stock_pipeline_runs(tmp_path):
    done = cli("tune", CONV, "--trials", 4, "-o", tmp_path / "out.mlir")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("GFLOP/s", "of peak", "registers("))
    arguments = random_arguments(CONV.read_text())
    lowered = (tmp_path / "out.mlir").read_text()
    assert "vector.fma" in lowered
    assert_close(run_stock(lowered, *arguments), run_stock(CONV.read_text(), *arguments))


def test_apply_uses_the_records_or_else_a_first_guess(tmp_path, store):
    (guessed,) = layers_of(cli("apply", CONV, "-o", tmp_path / "a.mlir", "--json"))
    assert (guessed["origin"], guessed["seconds"], store.exists()) == ("guessed", None, False)
    (tuned,) = layers_of(cli("tune", CONV, "--trials", 5, "--json", "-o", tmp_path / "b.mlir"))
    kept = trials_in(store)
    (applied,) = layers_of(
        cli("apply", "-", "-o", tmp_path / "c.mlir", "--json", input=CONV.read_text())
    )
    assert (applied["schedule"], applied["trials"]) == (tuned["schedule"], 5)
    assert trials_in(store) == kept
    assert (tmp_path / "b.mlir").read_bytes() == (tmp_path / "c.mlir").read_bytes()


def test_algorithms_direct_turns_winograd_off():
    def algorithm(chosen):
        return tilestep.apply("mb1ic64ih28oc64kh3ph1", algorithms=chosen).layers[0].algorithm

    assert (algorithm(None), algorithm("direct")) == ("winograd", "direct")


def test_bytecode_and_text_with_a_bom_are_read(tmp_path):
    with (tmp_path / "a b ü.mlirbc").open("wb") as file:
        parse(CONV.read_text()).operation.write_bytecode(file)
    (tmp_path / "bom.MLIR").write_bytes(b"\xef\xbb\xbf" + CONV.read_bytes().replace(b"\n", b"\r\n"))
    assert (
        len(
            {
                tilestep.apply(path).ir
                for path in (CONV, tmp_path / "a b ü.mlirbc", tmp_path / "bom.MLIR")
            }
        )
        == 1
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune", "bad.mlir", "-o", "old.mlir"], "bad.mlir:2:3: custom op 'nonsense' is unknown"),
        (["tune", "absent.mlir"], "absent.mlir: no such file"),
        (["tune", CONV, "--frobnicate"], "--frobnicate"),
        (["tune", CONV, "--time", "soon"], "positive duration"),
        (["tune", CONV, "--trials", "0"], "trials must be"),
        (["tune", CONV, "--threads", "999"], "usable cores"),
        (["tune", CONV, "--algorithms", "fft"], "direct, winograd"),
        (["tune", CONV, "--strategy", "luck"], "no strategy 'luck'"),
        (["tune", CONV, "-o", "out.txt"], "must end in"),
        (["tune", CONV, "-o", "absent/out.so"], "does not exist"),
        (["tune", CONV, "--db", "bad.mlir"], "no record store"),
        (["tune", "mb1ic3oc8ih9"], "gives no kh"),
        (["apply", CONV], "--output"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(arguments, cause, tmp_path):
    (tmp_path / "bad.mlir").write_text("func.func @main() {\n  nonsense\n}\n" * 9)
    (tmp_path / "old.mlir").write_text("old")
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert cause in done.stderr
    assert (tmp_path / "old.mlir").read_text() == "old"


def test_a_module_without_convolutions_comes_out_as_it_went_in():
    text = 'module {\n  "other.op"() {kept} : () -> ()\n}\n'
    done = cli("tune", "-", "-o", "-", input=text)
    assert (done.returncode, done.stdout) == (0, text)


def test_help_imports_nothing_heavy():
    code = "import sys, tilestep.plugin.commands.cli; print(*{'numpy', 'mlir', 'sklearn', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == ""


def test_ctrl_c_gives_the_best_so_far(tmp_path, store):
    process = start_tuning(store, "-o", tmp_path / "out.mlir")
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    complaints = [line for line in errors.splitlines() if not line.startswith("[")]
    assert (process.returncode, complaints) == (130, [])
    assert "registers(" in output
    assert "vector.fma" in (tmp_path / "out.mlir").read_text()


def test_after_kill_9_the_worker_ends_and_the_command_resumes(store):
    process = start_tuning(store)
    workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    ends = [os.pidfd_open(int(worker)) for worker in workers]
    process.kill()
    process.communicate()
    assert ends
    assert all(select.select([end], [], [], 30)[0] for end in ends)
    assert_resumes(store, CONV)


def test_records_move_between_stores_whole(tmp_path):
    (tuned,) = tilestep.tune(CONV, trials=3).layers
    exported, other = cli("db", "export").stdout, ("--db", tmp_path / "other.db")
    refused = cli(
        "db", "import", *other, input=exported + exported.replace("vectorize", "vaporise")
    )
    assert (refused.returncode, cli("db", "export", *other).stdout) == (2, "")
    assert f":{len(exported.splitlines()) + 1}: " in refused.stderr
    for text in ("\ufeff" + exported.replace("\n", "\r\n\r\n"), exported):
        assert cli("db", "import", *other, input=text).returncode == 0
        assert cli("db", "export", *other).stdout == exported
    assert tilestep.apply(CONV, db=other[1]).layers[0].schedule == tuned.schedule


def test_a_store_from_a_newer_version_is_refused_with_the_remedy(store):
    cli("db", "import", input="")
    with closing(sqlite3.connect(store)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(tilestep.InputError, match="upgrade tilestep"):
        tilestep.apply(CONV)


def test_doctor():
    done = cli("doctor")
    assert done.returncode == 0, done.stderr
    assert all(words in done.stdout for words in ("GFLOP/s", "verified", "saved, loaded and right"))
