"""The processes that compile ahead: their queues, and what becomes of a job that fails."""

import os
import time
from contextlib import closing
from pathlib import Path

import pytest

from tilestep.passes.measure import builders as module


@pytest.fixture
def builders(monkeypatch):
    monkeypatch.setattr(module, "idle_cores", lambda: [0])
    monkeypatch.setattr(module, "usable_count", lambda: 2)
    with closing(module.Builders(1, 1, "os")) as started:
        wait_until_idle(started)
        yield started


def wait_until_idle(builders):
    while builders.room() < 2:
        time.sleep(0.01)


def test_a_builder_holds_a_second_job_and_drops_a_third(builders, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    held, second, third = (Path.read_text, gate), (pow, 2, 3), (pow, 2, 4)
    for job in (held, held, second, third):
        builders.submit(job)
    assert list(map(builders.is_pending, (held, second, third))) == [True, True, False]
    assert builders.take(60, second) is None  # it was not begun, so nobody waits for it
    gate.write_text("open")
    assert [builders.take(60, job) for job in (held, second, third)] == ["open", 8, None]
    assert builders.room() == 2


@pytest.mark.parametrize("job", [(divmod, 1, 0), (os._exit, 1)], ids=["raises", "crashes"])
def test_a_builder_goes_on_after_a_job_that_fails(builders, job):
    builders.submit(job)
    builders.submit((pow, 3, 2))
    wait_until_idle(builders)
    assert builders.take(60, job) is None
    builders.submit(later := (pow, 5, 2))
    assert builders.take(60, later) == 25
