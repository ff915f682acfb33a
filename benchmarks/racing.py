"""Races callables against each other in one process, in alternating rounds."""

import os
import statistics
import time
from contextlib import contextmanager

from tilestep.passes.runtime.cores import usable_cores
from tilestep.passes.runtime.timing import alternate, timer_of


@contextmanager
def pinned(threads):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, usable_cores()[:threads])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def wait_for_idle_threads():
    """A runtime's threads spin for a while after a call, and would slow the next runtime."""
    for _ in range(500):
        used = time.process_time()
        time.sleep(0.004)
        if time.process_time() - used < 0.001:
            return


def race(runners, threads, seconds):
    """The seconds of one call of each, by name. A turn is some warm-up calls, then timed ones."""

    def turn(runner):
        timer = timer_of(runner)

        def timed(calls):
            if threads > 1:
                wait_for_idle_threads()
            once = min(timer(1), timer(1))
            return statistics.median(timer(max(1, int(0.001 / once))) for _ in range(3))

        return timed

    with pinned(threads):
        times = alternate([turn(runner) for runner in runners.values()], seconds, least_rounds=5)
    return dict(zip(runners, times, strict=True))
