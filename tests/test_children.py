"""Every child process has a time limit, and dies with its parent."""

import os
import select
import signal
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from tilestep import TilestepError
from tilestep.passes.measure import worker as worker_module
from tilestep.passes.measure.children import Child, run_child
from tilestep.passes.measure.worker import Worker
from tilestep.plugin.pipelines.mlir_opt import child
from tilestep.schedules.measurement import Failed

# A tool whose own child hangs, as ld may under cc. That one says who it is.
HANGING = "#!/bin/sh\nsleep 600 &\necho $! > {fifo}\nwait\n"
# As sitecustomize, it hangs the Pythons that have the mark in their command, before their first line.
HANGING_START = """
import os, sys, time
if "-m" in sys.orig_argv and {mark!r} in sys.orig_argv[3]:
    with open({fifo!r}, "w") as fifo:
        print(os.getpid(), file=fifo)
    time.sleep(600)
"""


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


@pytest.fixture
def tool(tmp_path, fifo):
    (tmp_path / "tool").write_text(HANGING.format(fifo=fifo))
    (tmp_path / "tool").chmod(0o755)
    return str(tmp_path / "tool")


def has_ended(pid):
    with suppress(ProcessLookupError), os.fdopen(os.pidfd_open(pid)) as end:
        if not select.select([end], [], [], 20)[0]:
            os.kill(pid, signal.SIGKILL)
            return False
    return True


def dies_with_its_parent(code, fifo, **options):
    """Whether the process that names itself in the FIFO ends once the one running `code` is killed."""
    reading = os.open(fifo, os.O_RDWR)
    with subprocess.Popen([sys.executable, "-P", "-c", code], **options) as parent:
        try:
            assert select.select([reading], [], [], 120)[0]
            pid = int(os.read(reading, 100).split()[0])
        finally:
            parent.kill()
            os.close(reading)
    return has_ended(pid)


def test_a_tool_gives_its_status_and_both_streams(tmp_path):
    done = run_child(
        ["sh", "-c", r"cat; pwd; printf '\377' >&2; exit 3"], 60, text="é ", folder=tmp_path
    )
    assert (done.returncode, done.stdout, done.stderr) == (3, f"é {tmp_path}\n", "\ufffd")


def test_a_tool_that_cannot_start_is_named():
    with pytest.raises(TilestepError, match="absent cannot be run: No such file"):
        run_child(["/absent"], 60)


def test_past_its_limit_a_tool_is_stopped_with_its_children(tool, fifo, monkeypatch):
    pids = []

    def once_its_child_runs(process, *arguments):
        pids.append(int(fifo.read_text()))
        return subprocess.Popen.communicate(process, *arguments)

    monkeypatch.setattr(Child, "communicate", once_its_child_runs)
    with pytest.raises(TilestepError, match=r"tool did not finish in 0\.1 s"):
        run_child([tool], 0.1)
    assert has_ended(*pids)


@pytest.mark.parametrize(
    "code",
    [
        "from tilestep.passes.mlir.library.zig import Path, run_tool\n"
        "run_tool([{tool!r}], Path({tool!r}).parent)",
        # MetaSchedule starts its builders and its runner in this way, from a worker.
        "import subprocess\nfrom tilestep.passes.measure.worker import Worker\n"
        "Worker(0).call(600, subprocess.call, [{tool!r}])",
        "import os, subprocess\nfrom joblib import Parallel, delayed\n"
        "from tilestep.plugin.study import in_parallel\n"
        "job = delayed(os.execlp)('sh', 'sh', '-c', 'echo $$ > {fifo}; exec sleep 600')\n"
        "in_parallel(lambda: Parallel(2)([job]))",
        # The parent is held up just after the tool has started, as on a busy machine.
        "import subprocess, time\nfrom tilestep.passes.measure.children import run_child\n"
        "start = subprocess.Popen.__init__\n"
        "subprocess.Popen.__init__ = lambda *a, **k: start(*a, **k) or time.sleep(600)\n"
        "run_child([{tool!r}], 600)",
    ],
    ids=["linker", "child of a worker", "replay", "stalled parent"],
)
def test_a_hung_descendant_dies_with_tilestep(code, tool, fifo):
    assert dies_with_its_parent(code.format(tool=tool, fifo=fifo), fifo)


@pytest.mark.parametrize(
    ("mark", "code"),
    [
        (
            "measure.worker",
            "from tilestep.passes.measure.worker import Worker\nWorker(1).call(600, id, 0)",
        ),
        (
            "dask_worker",
            "import contextlib, time\nfrom tilestep.plugin.cluster.connection import connect\n"
            "connect('local', 1, opened := contextlib.ExitStack())\ntime.sleep(600)",
        ),
    ],
    ids=["worker", "local cluster"],
)
def test_a_worker_dies_with_tilestep_before_its_first_line(mark, code, tmp_path, fifo):
    if mark == "dask_worker":
        pytest.importorskip("distributed")
    hook = HANGING_START.format(mark=mark, fifo=str(fifo))
    (tmp_path / "sitecustomize.py").write_text(hook)
    path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    assert dies_with_its_parent(code, fifo, env=os.environ | {"PYTHONPATH": path})


def test_closing_a_worker_ends_its_children():
    with closing(Worker(0)) as worker:
        pid = worker.call(60, os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "600")
    assert has_ended(pid)


def test_a_worker_that_takes_no_call_is_a_hang_and_starts_again(monkeypatch):
    monkeypatch.setattr(worker_module, "_STALL_SECONDS", 1)
    with closing(Worker(0)) as worker:
        os.kill(worker.start().pid, signal.SIGSTOP)
        worker.send(len, bytes(1 << 24))
        assert worker.has_answered
        assert worker.receive(0) == Failed("hang", "it took no call in 1 s")
        monkeypatch.undo()  # a new one may take longer than that to start
        assert worker.call(60, len, bytes(1 << 24)) == 1 << 24


def test_the_plugins_python_dies_with_mlir_opt(tmp_path, fifo):
    """This parent stands in for mlir-opt. The remarks go to a FIFO, where the child then hangs."""
    os.mkfifo(tmp_path / "remarks")
    words = [
        sys.executable,
        "-P",
        "-m",
        child.__name__,
        "tilestep-apply",
        str(tmp_path / "remarks"),
    ]
    code = (
        "import os, subprocess\nos.environ['TILESTEP_PARENT'] = str(os.getpid())\n"
        f"python = subprocess.Popen({words}, stdin=os.open({str(tmp_path / 'remarks')!r}, os.O_RDWR))\n"
        f"print(python.pid, file=open({str(fifo)!r}, 'w'), flush=True)\npython.wait()"
    )
    assert dies_with_its_parent(code, fifo)


@pytest.mark.parametrize(
    ("given", "seconds"), [({}, 3720), ({"time": "8h"}, 32400), ({"trials": "100"}, 15600)]
)
def test_the_plugins_time_limit_leaves_room_for_the_search(given, seconds):
    assert child._time_limit(given, 2) == seconds


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="on one core it needs no child")
def test_a_replay_past_its_limit_is_an_error(monkeypatch):
    from tilestep.plugin.options import Options
    from tilestep.plugin.study import study
    from tilestep.search.study import strategies
    from tilestep.search.study.recording import shipped_recordings

    monkeypatch.setattr(strategies, "_PATIENCE", 0.01)
    monkeypatch.setattr(strategies, "_PATIENCE_A_TRIAL", 0)
    with pytest.raises(TilestepError, match=r"did not finish in 0\.01 s"):
        list(study(shipped_recordings()[:1], ["strategies"], ["random"], Options(), 30, 20))
