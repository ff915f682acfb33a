"""Notices when other work shares the core that measures. Each process keeps its own account."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_WATCHED = 0.1  # seconds
_NOISY_SHARE = 0.2
_clocks = {"wall": 0.0, "running": 0.0}


@contextmanager
def watched() -> Iterator[None]:
    """For timed work, in which this thread has no reason of its own to wait."""
    wall, running = time.perf_counter(), time.thread_time()
    yield
    _clocks["running"] += time.thread_time() - running
    _clocks["wall"] += time.perf_counter() - wall


def waited_share() -> float:
    """Of the time that was watched, how much the thread was kept from its core."""
    return 1 - _clocks["running"] / _clocks["wall"] if _clocks["wall"] > _LEAST_WATCHED else 0.0


def warn_if_busy(waited: float) -> None:
    if waited > _NOISY_SHARE:
        warnings.warn(
            f"the timings are noisy: other work had the measuring core for {waited:.0%} of "
            "the time; measure on an idle machine",
            stacklevel=1,
        )
