"""Times the bands of several schedules in turn. Only those that may still win get more rounds."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from statistics import median
from time import perf_counter

from tilestep.passes.measure import busy

# Runs one band, or a longer one if it is told to. Returns the whole op's seconds that follow.
BandTimer = Callable[[bool], float]

# For short bands and then long ones: after so many rounds, one that takes this many times as long
# as the leader is dropped.
_CUTOFFS = {False: {2: 1.3, 3: 1.18}, True: {2: 1.1, 3: 1.05, 4: 1.03, 5: inf}}
# A lead over the first may be luck, and costs a whole run if it is believed. So it gets more.
_LEAD, _ROUNDS_FOR_A_LEAD = 0.985, 11
_LEAST_FIELD = 3  # down to so many, only the faster half goes on after each of those rounds
_LEAST_TURN = 2e-4  # seconds, for which short bands are repeated


@busy.watched()
def race(timers: Sequence[BandTimer]) -> list[float]:
    """Each one's seconds. The first is the measure of the others, and so is never dropped."""
    ratios = dict.fromkeys(range(len(timers)), 1.0)
    running = list(ratios)
    dropped: list[list[int]] = []  # after each round
    for is_long, cutoffs in _CUTOFFS.items():
        times: list[list[float]] = [[] for _ in timers]
        for done in range(1, (_ROUNDS_FOR_A_LEAD if is_long else max(cutoffs)) + 1):
            for number in running:
                times[number].append(_one_turn(partial(timers[number], is_long)))
            ratios |= {number: _ratio(times[number], times[0]) for number in running}
            limit = cutoffs.get(done, inf) * min(ratios[number] for number in running)
            limit = _LEAD if is_long and done >= max(cutoffs) else limit
            ahead = sorted((n for n in running[1:] if ratios[n] < limit), key=ratios.__getitem__)
            ahead = ahead[: max(_LEAST_FIELD, len(running) // 2)] if done in cutoffs else ahead
            dropped.append([number for number in running[1:] if number not in ahead])
            running = [0, *sorted(ahead)]
            if len(running) == 1 and done >= (1 if len(timers) > 1 else max(cutoffs)):
                break
    # An early ratio is as unsure as the first's few times, and must not beat those that lasted.
    floor = 0.0
    for numbers in filter(None, [running[1:], *reversed(dropped)]):
        ratios |= {number: max(floor, ratios[number]) for number in numbers}
        floor = min(1.0, max(ratios[number] for number in numbers))
    return [ratio * _low(times[0]) for ratio in ratios.values()]


def _one_turn(timer: Callable[[], float]) -> float:
    end, seconds = perf_counter() + _LEAST_TURN, timer()
    while perf_counter() < end:
        seconds = min(seconds, timer())
    return seconds


def _ratio(own: list[float], first: list[float]) -> float:
    """The smaller difference of two: short times resist spikes, and pairs resist slow phases."""
    paired = median(mine / theirs for mine, theirs in zip(own, first, strict=True))
    return median([1, paired, _low(own) / _low(first)])


def _low(times: list[float]) -> float:
    return sorted(times)[len(times) // 6]
