"""Timing in short alternating rounds. Noise comes in phases of seconds, so only ratios hold."""

import time
from collections.abc import Callable, Sequence
from statistics import median

# Makes that many calls, and returns the seconds of one.
Timer = Callable[[int], float]

_ROUND = 0.001
_LONG_CALL = 0.01


def timer_of(function: Callable[[], object]) -> Timer:
    def seconds_a_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    return seconds_a_call


def one_round(timer: Timer, expected: float) -> float:
    """A short call is first made once untimed, to bring back what its rivals evicted."""
    if expected < _LONG_CALL:
        timer(1)
    return timer(calls_a_round(expected))


def calls_a_round(expected: float) -> int:
    return max(1, int(_ROUND / expected))


def alternate(timers: Sequence[Timer], seconds: float, least_rounds: int = 3) -> list[float]:
    """Each one's time: its median ratio to the round's middle, at the median pace of all rounds."""
    firsts = [(timer, timer(1)) for timer in timers]
    expected = [first if first > _LONG_CALL else min(first, timer(1)) for timer, first in firsts]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < least_rounds or time.perf_counter() < deadline:
        times = [0.0] * len(timers)
        for turn in range(len(timers)):
            i = (turn + len(rounds)) % len(timers)
            times[i] = one_round(timers[i], expected[i])
        rounds.append(times)
    paces = [median(t / e for t, e in zip(times, expected, strict=True)) for times in rounds]
    return [
        median(paces) * median(times[i] / pace for times, pace in zip(rounds, paces, strict=True))
        for i in range(len(timers))
    ]
