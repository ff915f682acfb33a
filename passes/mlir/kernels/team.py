"""Divides a kernel among threads whose count, like its sizes, may be known only at run time."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import takewhile
from math import prod
from typing import NamedTuple

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    both,
    choose,
    is_equal,
    is_less,
    least,
    most,
    run_time,
    when,
)
from tilestep.passes.mlir.kernels.loops import Ranges
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import is_open, typical

_PARALLEL_FLOPS = 1 << 18  # below this, waking a thread costs more than it saves
_ALIKE = 3  # work within this factor of the tuned work is divided as it was tuned
_WHOLE = 1024  # stands for 1 in a cost
_REREADING = 100  # the cost of a division after which each thread reads all of the larger operand
# A piece that another core takes over finds its caches cold, so it must not be too small.
_PIECE_FLOPS, _MOST_PIECES = 1 << 20, 16


class Team(NamedTuple):
    workers: Ix
    parts: dict[str, Ix]  # how many shares each axis is cut into


class Cut(NamedTuple):
    """Each share is done in pieces, so that a fast core can help a slow one."""

    axis: str = ""
    step: int = 1  # register tiles that stay together
    pieces: Ix = 1


def team_of(plan: Plan) -> Team:
    """As tuned where the threads and the work are as tuned, and otherwise by a rule."""
    threads, flops = plan.nest.task.threads, plan.nest.flops
    tuned = Team(min(typical(threads), prod(plan.shares.values())), dict(plan.shares))
    if threads == 1 or not is_open(threads, flops):
        return tuned
    is_alike = both(
        is_less(flops, typical(flops) * _ALIKE), is_less(typical(flops), flops * _ALIKE)
    )
    is_tuned = both(is_equal(threads, typical(threads)), is_alike)
    ruled = _by_rule(plan, choose(is_less(flops, _PARALLEL_FLOPS), 1, threads))
    parts = {
        axis: choose(is_tuned, tuned.parts.get(axis, 1), ruled.parts.get(axis, 1))
        for axis in tuned.parts | ruled.parts
    }
    return Team(choose(is_tuned, tuned.workers, ruled.workers), parts)


def cut_along(plan: Plan, team: Team, loops: Iterable[tuple[str, int]]) -> Cut:
    """Along the outermost of these loops that repeats, so that the order of the work is kept.

    Each loop has an axis and a step in register tiles.
    """
    most_pieces = min(_MOST_PIECES, typical(plan.nest.flops) // _PIECE_FLOPS // _shares(plan))
    for axis, step in takewhile(lambda each: each[0] != "c", loops):
        trips = ceil_div(ceil_div(typical(plan.covers[axis].count), plan.shares.get(axis, 1)), step)
        if min(trips, most_pieces) > 1:
            return Cut(axis, step, choose(is_less(1, team.workers), min(trips, most_pieces), 1))
    return Cut()


def pieces_a_worker(team: Team, cut: Cut) -> Ix:
    return _rounds(team) * cut.pieces


def piece_of(piece: Ix, plan: Plan, team: Team, cut: Cut) -> Iterator[tuple[Ranges, Ranges]]:
    """Its share and itself, if it exists. The shares are dealt to the workers in turn."""
    share: Ranges = {axis: (0, cover.count) for axis, cover in plan.covers.items()}
    share["c"] = (0, plan.channel_blocks)
    rounds, (dealt, place) = _rounds(team), (piece // cut.pieces, piece % cut.pieces)
    number = dealt % rounds * team.workers + dealt // rounds
    for _ in when(rounds == 1 or is_less(number, prod(team.parts.values()))):
        for axis, parts in team.parts.items():
            if parts != 1:
                part, count = number % parts, plan.covers[axis].count
                share[axis] = (part * count // parts, (part + 1) * count // parts)
                number //= parts
        yield share, share if cut.pieces == 1 else _cut_out(share, cut, place)


def _cut_out(share: Ranges, cut: Cut, place: Ix) -> Ranges:
    start, stop = share[cut.axis]
    steps = run_time(stop - start + cut.step - 1) // cut.step
    first, last = (start + (place + i) * steps // cut.pieces * cut.step for i in (0, 1))
    return share | {cut.axis: (first, least(last, stop))}


def _shares(plan: Plan) -> int:
    return max(2, prod(plan.shares.values()))


def _rounds(team: Team) -> Ix:
    """The most shares that one worker has."""
    return (prod(team.parts.values()) + team.workers - 1) // team.workers


def _by_rule(plan: Plan, threads: Ix) -> Team:
    """One axis is cut: the one that leaves the threads least idle, and least to read twice."""
    counts = {axis: cover.count for axis, cover in plan.covers.items() if cover.count != 1}
    pixels = sorted((a for a in counts if a not in "ngk"), key=lambda a: -typical(counts[a]))
    axes = [axis for axis in counts if axis in (*"ngk", *pixels[:1])]
    if threads == 1 or not axes:
        return Team(1, {})
    problem, divisor = plan.problem, run_time(threads)
    image = prod(problem.image_extents.values()) * size_of(problem.compute)
    has_larger_image = is_less(plan.nest.weight_bytes, image)
    costs = {}
    for axis in axes:
        count = run_time(most(1, counts[axis]))
        idle = (count + divisor - 1) // divisor * divisor * _WHOLE // count
        rereading = (_REREADING, 0) if axis == "k" else (0, _REREADING * (axis != "g"))
        costs[axis] = (idle + choose(has_larger_image, *rereading)) * len(axes) + axes.index(axis)
    lowest = reduce(least, costs.values())
    parts: dict[str, Ix] = {}
    for axis, cost in costs.items():
        is_cut: Condition = is_equal(cost, lowest)
        parts[axis] = choose(is_cut, least(threads, most(1, counts[axis])), 1)
    return Team(reduce(most, parts.values()), parts)
