"""The changes worth trying on a network. A new kind of move is one more function in `KINDS`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from tilestep.schedules.arrangement import BLOCKED, Way
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.problem import SPATIAL_AXES
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import firsts
from tilestep.search.network.position import Position
from tilestep.search.network.traffic import relief

_FINALISTS = 4
# Alone, a schedule this much slower than the winner may still be the faster one in its place.
_WITHIN_REACH = 1.3
# A shorter epilogue leaves the register tile all the registers that it needs.
_HEAVY_EPILOGUE = 10
# The axes of each way to divide a layer, the better ones first.
_DIVISIONS = {"rows": "ndhtw", "channels": "gk"}


@dataclass(frozen=True)
class Move:
    kind: str
    text: str
    promise: float  # the share of its nodes' time that such a move is expected to save
    schedules: Mapping[int, Schedule] = field(default_factory=dict)
    ways: Mapping[int, Way] = field(default_factory=dict)
    arena: str | None = None  # such a move also names every node's way, as it touches them all

    @property
    def nodes(self) -> list[int]:
        return sorted({*self.schedules, *self.ways})


def to_winners(position: Position) -> Move:
    """Every layer takes what won alone."""
    winners = {
        node: position.fitted(task, best[0])
        for node, task in position.tasks.items()
        if (best := position.history(node).best)
    }
    return Move("finalist", "each layer's own winner", 1.0, _news(position, winners))


def finalists(position: Position) -> Iterator[Move]:
    for group in position.groups:
        ranked = position.history(group[0]).ranked()
        close = [(c, t.seconds / ranked[0][1].seconds) for c, t in ranked]
        close = [pair for pair in close if pair[1] <= _WITHIN_REACH]
        # The caches and the neighbours favour another algorithm or division more than a detail.
        leaders = firsts(close, lambda pair: (pair[0].parts[0], tuple(pair[0].plan.shares)))
        for candidate, ratio in dict([*close[:2], *leaders[:_FINALISTS]]).items():
            schedule = position.fitted(position.tasks[group[0]], candidate)
            own, space = position.candidate(group[0]), position.space(group[0])
            stage = _stage(own, d.Parallel)
            # Alone, a layer cannot know how its neighbours are divided.
            alike = space.substitute(space.complete(schedule), stage, own.parts[stage])
            for each in dict.fromkeys([alike.schedule if alike else schedule, schedule]):
                yield _swap("finalist", str(each), 0.06 / ratio**6, group, each)


def divisions(position: Position) -> Iterator[Move]:
    """Neighbours that are divided alike each read what their own core wrote."""
    threaded = [node for node, task in position.tasks.items() if task.threads > 1]
    groups = position.groups if threaded else []
    readers = position.network.outline.readers
    runs: list[tuple[Sequence[int], float]] = [
        *((stretch, 0.1) for stretch in _stretches(position, threaded)),
        *(([*group, *(r for node in group for r in readers[node])], 0.04) for group in groups),
        *((group, 0.03) for group in groups),
    ]
    for way, axes in _DIVISIONS.items():
        divided = {node: _divided(position, node, axes) for node in threaded}
        for nodes, promise in runs:
            if changed := _news(position, {n: divided[n] for n in nodes if n in divided}):
                yield Move("division", f"by {way}", promise, changed)


def fusions(position: Position) -> Iterator[Move]:
    """An epilogue runs on the sums in their registers, or in a pass of its own over a copy."""
    apart = d.Pack("output")
    for group in position.groups:
        candidate = position.candidate(group[0])
        if len(candidate.plan.problem.epilogue) >= _HEAVY_EPILOGUE:
            stage = _stage(candidate, d.Pack)
            packs = candidate.parts[stage]
            is_apart = apart in packs
            option = tuple(x for x in packs if x != apart) if is_apart else (*packs, apart)
            if other := position.space(group[0]).substitute(candidate, stage, option):
                text = "epilogue fused" if is_apart else "epilogue in a pass of its own"
                yield _swap("fusion", text, 0.04, group, other.schedule)


def layouts(position: Position) -> Iterator[Move]:
    """And bands of rows, of which a result can have only one or the other."""
    for group in position.groups:
        for way, nodes in _other_ways(position, group):
            yield Move("bands" if way.bands else "layout", str(way), 0.04, ways=nodes)


def walks(position: Position) -> Iterator[Move]:
    """Kernels that are offered the same walks move together, as one alone is too short to time."""
    alike: dict[tuple[Way, ...], list[int]] = {}
    for node, offered in enumerate(position.network.outline.ways):
        if any(way.walk for way in offered):
            alike.setdefault(offered, []).append(node)
    for group in alike.values():
        for way, nodes in _other_ways(position, group):
            yield Move("walk", str(way), 0.1, ways=nodes)


def blocked_stretches(position: Position) -> Iterator[Move]:
    """Blocks pay where neighbours share them, most of all if each thread keeps to its own."""
    offered, current = position.network.outline.ways, position.arrangement.layouts
    way = Way(BLOCKED)
    for stretch in _stretches(position, list(position.tasks)):
        nodes = [node for node in stretch if way in offered[node] and current[node] != BLOCKED]
        if len(nodes) > 1:
            blocked = dict.fromkeys(nodes, way)
            yield Move("layout", BLOCKED, 0.05, ways=blocked)
            if position.tasks[nodes[0]].threads > 1:
                divided = {node: _divided(position, node, _DIVISIONS["channels"]) for node in nodes}
                if changed := _news(position, divided):
                    yield Move("layout", f"{BLOCKED}, divided by them", 0.05, changed, blocked)


def cache_decisions(position: Position) -> Iterator[Move]:
    """What to fetch, and in which order, depends on what the layers before left in the caches."""
    for group in position.groups:
        candidate, space = position.candidate(group[0]), position.space(group[0])
        for kind, promise in ((d.Prefetch, 0.04), (d.Reorder, 0.025), (d.Tile, 0.025)):
            stage = _stage(candidate, kind)
            others = [c for c in space.alternatives(candidate, stage) if c != candidate]
            # Among those that the estimate cannot tell apart, the smallest change comes first.
            others.sort(key=lambda c: (c.estimate, len({*c.schedule} ^ {*candidate.schedule})))
            for rank, other in enumerate(others[:_FINALISTS]):
                schedule = other.schedule
                yield _swap("caching", str(schedule), promise / (1 + rank), group, schedule)


def arenas(position: Position) -> Iterator[Move]:
    offered, arrangement = position.network.outline.arenas, position.arrangement
    for name in offered:
        if name != (arrangement.arena or offered[0]):
            yield Move("arena", name, 0.01, ways=dict(enumerate(arrangement.ways)), arena=name)


KINDS: tuple[Callable[[Position], Iterable[Move]], ...] = (
    finalists,
    divisions,
    fusions,
    layouts,
    walks,
    blocked_stretches,
    cache_decisions,
    arenas,
)


def open_moves(position: Position) -> Iterator[Move]:
    for move in (move for kind in KINDS for move in kind(position)):
        if move.ways or _news(position, move.schedules):
            # Most divisions part a core from its data, and are not worth an early try.
            hope = min(3, max(0.1, relief(position, move.schedules) ** 2))
            yield replace(move, promise=move.promise * hope)


def _other_ways(position: Position, group: Sequence[int]) -> Iterator[tuple[Way, dict[int, Way]]]:
    """Each that some of these nodes could change to, the rule's last, and those changes."""
    offered, current = position.network.outline.ways, position.arrangement.ways
    for way in dict.fromkeys([*(way for node in group for way in offered[node]), Way()]):
        if nodes := [n for n in group if way in (*offered[n], Way()) and way != current[n]]:
            yield way, dict.fromkeys(nodes, way)


def _stretches(position: Position, nodes: Sequence[int]) -> list[list[int]]:
    """Runs of consecutive layers whose results have one image size."""

    def pixels(node: int) -> list[int]:
        return [position.tasks[node].problem.output_extents[axis] for axis in SPATIAL_AXES]

    return [list(stretch) for _, stretch in groupby(nodes, key=pixels)]


def _swap(kind: str, text: str, promise: float, group: Sequence[int], schedule: Schedule) -> Move:
    return Move(kind, text, promise, dict.fromkeys(group, schedule))


def _news(position: Position, schedules: Mapping[int, Schedule]) -> dict[int, Schedule]:
    return {n: s for n, s in schedules.items() if s != position.arrangement.schedules[n]}


def _stage(candidate: Candidate, kind: type) -> int:
    return next(i for i, stage in enumerate(candidate.family.stages) if kind in stage.kinds)


def _divided(position: Position, node: int, axes: str) -> Schedule:
    """One share for each thread, along the first of these axes that allows it."""
    candidate, threads = position.candidate(node), position.tasks[node].threads
    covers, stage = candidate.plan.covers, _stage(candidate, d.Parallel)
    for axis in (a for a in axes if a in covers and covers[a].count >= threads):
        option = (d.Parallel(**{axis: threads}),)
        if other := position.space(node).substitute(candidate, stage, option):
            return other.schedule
    return candidate.schedule
