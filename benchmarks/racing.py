"""Races callables against each other in one process, on as many cores as they have threads."""

import os

from tilestep.passes.measure import contest
from tilestep.passes.measure.cores import usable_cores


def race(runners, threads, seconds):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, usable_cores()[:threads])
    try:
        return contest.race(runners, seconds)
    finally:
        os.sched_setaffinity(0, before)
