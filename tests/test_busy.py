"""Every command that measures says when the machine is busy."""

import os
import subprocess
import sys
import time

import pytest
from support import cli

from tilestep.passes.measure import busy, contest


@pytest.mark.parametrize(
    "words",
    [
        ["scale", "mb1ic16ih8oc16kh1", "--vary", "batch=1,2,3"],
        ["profile", "mb8ic64ih56oc64kh1", "--time", "0.5s"],
    ],
    ids=lambda words: words[0],
)
def test_beside_a_busy_neighbour(words):
    core = min(os.sched_getaffinity(0))
    confined = {"preexec_fn": lambda: os.sched_setaffinity(0, [core])}
    # In a session of its own, so that the system shares the core between the two.
    spinning = [sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(spinning, start_new_session=True, **confined) as neighbour:
        try:
            done = cli(*words, **confined)
        finally:
            neighbour.kill()
    assert (done.returncode, "the timings are noisy" in done.stderr) == (0, True), done.stderr


def test_a_contest_counts_the_time_that_its_runners_are_kept_waiting(monkeypatch):
    monkeypatch.setattr(busy, "_clocks", {"wall": 0.0, "running": 0.0})
    contest.race({"kept waiting": lambda: time.sleep(0.06)}, 0)
    with pytest.warns(UserWarning, match="the timings are noisy"):
        busy.warn_if_busy(busy.waited_share())
