"""Times the bands of several schedules in turn. Only those that may still win get more rounds.

A core's clock can swing by a tenth within ten milliseconds, so the first schedule runs again after
every few others, and each is compared with those two runs of it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil, inf
from statistics import median, median_low
from time import perf_counter
from typing import NamedTuple

from tilestep.passes.measure import busy

# Runs one band, or a longer one if it is told to. Returns the whole op's seconds that follow.
BandTimer = Callable[[bool], float]


class _Round(NamedTuple):
    is_long: bool
    kept: float  # the share of the field that goes on
    reach: float  # and the most that those may take against the leader


# A lead over the first may be luck, and costs a whole run if it is believed. So it gets more.
_LEAD, _LEAST_FIELD = 0.985, 3
_USUAL = (
    *(_Round(False, 1, inf), _Round(False, 0.6, 1.3)),
    *(_Round(True, 1, inf), _Round(True, 0.5, 1.06), _Round(True, 0.5, 1.03)),
)
# The long band of a brief op is all of it. A short one would save little, and show cold caches.
_BRIEF = _Round(True, 1, 1.6), _Round(True, 0.5, 1.1), _Round(True, 1, 1.06), _USUAL[-1]
# A slow band is long enough as it is, and outlasts a spike.
_SLOW = _Round(False, 0.6, 1.3), _Round(False, 0.5, 1.1), _Round(False, 0.5, 1.04)
_BRIEF_OP, _SLOW_BAND, _ROUNDS_FOR_A_LEAD = 2e-3, 3e-3, {_BRIEF: 6, _USUAL: 6, _SLOW: 2}
_UNWARMED = 5e-4  # seconds, under which a band first runs once to bring back what others evicted
_GROUP_SECONDS, _LEAST_GROUP = 2.5e-3, 3
_SPIKE = 1.08  # between two runs of the first


@busy.watched()
def race(timers: Sequence[BandTimer]) -> list[float]:
    """Each one's seconds. The first is the measure of the others, and so is never dropped."""
    timers[0](False)
    started = perf_counter()
    firsts = {False: [seconds := timers[0](False)], True: list[float]()}
    is_slow = perf_counter() - started > _SLOW_BAND
    rounds = _BRIEF if seconds < _BRIEF_OP else _SLOW if is_slow else _USUAL
    timers = [partial(_warmed, timer) for timer in timers] if seconds < _UNWARMED else timers
    running, dropped = list(range(1, len(timers))), list[list[int]]()
    seen: dict[tuple[int, bool], list[float]] = {}
    ratios = dict.fromkeys(range(len(timers)), 1.0)
    extra = [_Round(rounds[-1].is_long, 1, inf)] * _ROUNDS_FOR_A_LEAD[rounds]
    for done, (is_long, kept, reach) in enumerate([*rounds, *extra], 1):
        for number, ratio in _one_round(timers, running, is_long, firsts[is_long]):
            seen.setdefault((number, is_long), []).append(ratio)
            ratios[number] = median_low(seen[number, is_long])
        limit = reach * min(ratios[number] for number in (0, *running))
        limit = min(limit, _LEAD) if done >= len(rounds) else limit
        ahead = sorted((n for n in running if ratios[n] < limit), key=ratios.__getitem__)
        ahead = ahead[: max(_LEAST_FIELD, ceil(kept * len(running)))]
        dropped.append([number for number in running if number not in ahead])
        if not (running := sorted(ahead, reverse=done % 2 == 1)) and len(timers) > 1:
            break
    # One that was dropped early is unsure, and must not seem to beat those that lasted.
    floor = 0.0
    for numbers in filter(None, [running, *reversed(dropped)]):
        ratios |= {number: max(floor, ratios[number]) for number in numbers}
        floor = min(1.0, *(ratios[number] for number in numbers))
    return [ratio * median(firsts[True] or firsts[False]) for ratio in ratios.values()]


def _warmed(timer: BandTimer, is_long: bool) -> float:
    return min(timer(is_long), timer(is_long))


def _one_round(
    timers: Sequence[BandTimer], numbers: Sequence[int], is_long: bool, firsts: list[float]
) -> Iterator[tuple[int, float]]:
    """Each one's time against the first's around it. Those are added to `firsts`."""
    firsts.append(timers[0](is_long))
    group, started = dict[int, float](), perf_counter()
    for number in numbers:
        group[number] = timers[number](is_long)
        is_full = len(group) >= _LEAST_GROUP and perf_counter() - started > _GROUP_SECONDS
        if is_full or number == numbers[-1]:
            firsts.append(timers[0](is_long))
            low, high = sorted(firsts[-2:])
            around = low if high > _SPIKE * low else (low + high) / 2
            yield from ((each, seconds / around) for each, seconds in group.items())
            group, started = {}, perf_counter()
