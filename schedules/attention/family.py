"""The schedules of an attention. Its axes are queries q, keys k, channels c and the group g.

attention vectorize(q) registers(k=8,q=32) unroll(c,4) tile(k,96)
attention vectorize(c) registers(g=3) tile(k,128) prefetch(keys)
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import log2
from types import MappingProxyType
from typing import ClassVar, Self

from tilestep.schedules.attention.problem import AttentionProblem
from tilestep.schedules.attention.tiling import (
    MOST_CHANNELS,
    ChannelLanes,
    QueryLanes,
    Tiling,
    lanes_of,
    most_members,
    usual_tiling,
)
from tilestep.schedules.conv.decisions import (
    Algorithm,
    Decision,
    Prefetch,
    RegisterTile,
    Tile,
    Unroll,
    Vectorize,
)
from tilestep.schedules.conv.problem import Task, ceil_div, round_up
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.protocols import Candidate, Cost, Depth, Features, Option, Part, Stage
from tilestep.schedules.schedule import Schedule, Syntax

_MOST_ONE_BY_ONE = 32  # queries
_LARGEST_BLOCK, _MOST_UNROLLED = 1024, 16
_BAND_QUERIES = 192
_CYCLE = 1 / 3e9  # seconds
_SOFTMAX = 12  # cycles for a vector of scores


@dataclass(frozen=True)
class Streamed(Algorithm):
    family = "attention"

    def __str__(self) -> str:
        return self.family


@dataclass(frozen=True)
class AttentionPlan:
    task: Task[AttentionProblem]
    own: QueryLanes | ChannelLanes
    algorithm: ClassVar[Algorithm] = Streamed()

    @property
    def family(self) -> "AttentionFamily":
        return FAMILY

    @property
    def nest(self) -> Self:
        return self

    @property
    def flops(self) -> int:
        return self.task.problem.flops

    @property
    def lanes(self) -> int:
        return lanes_of(self.task.target.isa)

    @property
    def tiling(self) -> Tiling:
        """For any number of queries: those of the other kind than the task's go by rule."""
        usual, queries = _usual(self.task), self.task.problem.queries
        if isinstance(self.own, QueryLanes):
            return replace(usual, many=self.own, fewest=min(usual.fewest, queries))
        return replace(usual, few=self.own, fewest=max(usual.fewest, queries + 1))


def _usual(task: Task[AttentionProblem]) -> Tiling:
    problem = task.problem
    return usual_tiling(task.target.isa, problem.group, max(problem.depth, problem.features))


def _may_go_one_by_one(task: Task[AttentionProblem]) -> bool:
    return task.problem.queries <= _MOST_ONE_BY_ONE and _usual(task).fewest > 0


def _directions(plan: AttentionPlan) -> list[Option]:
    axes = "c" * _may_go_one_by_one(plan.task) + "q" * (plan.task.problem.queries > 1)
    return [(Vectorize(axis),) for axis in axes or "q"]


def _register_tiles(plan: AttentionPlan) -> Iterator[Option]:
    problem, isa = plan.task.problem, plan.task.target.isa
    if isinstance(plan.own, ChannelLanes):
        sizes = dict.fromkeys(ceil_div(problem.group, n) for n in (1, 2, 3, 4, problem.group))
        yield from ((RegisterTile(g=n),) for n in sizes if n <= most_members(isa))
        return
    for vectors in range(1, min(4, ceil_div(problem.queries, plan.lanes)) + 1):
        for rows in (4, 6, 8, 12, 16):
            if 8 <= vectors * rows < isa.registers - vectors:
                yield (RegisterTile(q=vectors * plan.lanes, k=rows),)


def _unrollings(plan: AttentionPlan) -> list[Option]:
    return [(Unroll("c", n),) for n in (1, 2, 4, 8)] if isinstance(plan.own, QueryLanes) else [()]


def _blocks(plan: AttentionPlan) -> list[Option]:
    sizes = (48, 96, 192, 384) if isinstance(plan.own, QueryLanes) else (32, 64, 128, 256, 512)
    return [(Tile("k", n),) for n in sizes if n <= plan.own.block or n < 2 * plan.task.problem.keys]


def _prefetches(plan: AttentionPlan) -> list[Option]:
    return [(), *[(Prefetch("keys"),)] * isinstance(plan.own, ChannelLanes)]


def _features(candidate: Candidate) -> list[float]:
    own = candidate.plan.own
    if isinstance(own, QueryLanes):
        return [0, log2(own.vectors), log2(own.rows), log2(own.unroll) / 4, log2(own.block) / 2]
    return [4, 0, log2(own.members), own.prefetches, log2(own.block) / 2]


def _decided(plan: AttentionPlan, decision: Decision) -> QueryLanes | ChannelLanes:
    own, isa, lanes = plan.own, plan.task.target.isa, plan.lanes
    match own, decision:
        case _, Streamed() | Vectorize():
            return own
        case _, Tile("k", size) if 0 < size <= _LARGEST_BLOCK:
            return replace(own, block=round_up(size, 16))
        case QueryLanes(), Unroll("c", factor) if 0 < factor <= _MOST_UNROLLED:
            return replace(own, unroll=factor)
        case QueryLanes(), RegisterTile(sizes=(("k", rows), ("q", width))):
            vectors = ceil_div(width, lanes)
            if 0 < vectors * rows < isa.registers - vectors:
                return replace(own, vectors=vectors, rows=rows)
        case ChannelLanes(), RegisterTile(sizes=(("g", n),)) if 0 < n <= most_members(isa):
            return replace(own, members=min(n, plan.task.problem.group))
        case ChannelLanes(), Prefetch("keys"):
            return replace(own, prefetches=True)
    raise IllegalDecision(
        f"{decision}: it does not fit this attention, as {FAMILY.spell_out(plan)} does"
    )


class AttentionFamily:
    name, workload, is_default, register_stage = "attention", AttentionProblem, True, 2
    words = MappingProxyType({name: Syntax(Streamed, "", name)})
    stages = (
        Stage("algorithm", (Algorithm,)),
        Stage("vectorize", (Vectorize,), _directions),
        Stage("registers", (RegisterTile,), _register_tiles),
        Stage("unroll", (Unroll,), _unrollings),
        Stage("tile", (Tile,), _blocks),
        Stage("prefetch", (Prefetch,), _prefetches),
    )
    _NAMES = tuple(f"attention_{x}" for x in ("lanes", "vectors", "rows", "inner", "block"))
    features = Features(_NAMES, _features, _NAMES, _NAMES[:4])

    def stages_for(self, depth: Depth) -> int:
        return self.register_stage + 2 if depth == "tile" else len(self.stages)

    def offers(self, task: Task[AttentionProblem], is_forced: bool) -> list[Algorithm]:
        return [Streamed()]

    def resolve(self, task: Task[AttentionProblem], schedule: Schedule) -> AttentionPlan:
        if len({*map(type, schedule)}) < len(schedule):
            raise IllegalDecision(f"{schedule}: an attention takes each kind of decision once")
        usual = _usual(task)
        ruled = Vectorize("c" if task.problem.queries < usual.fewest else "q")
        chosen = schedule.first(Vectorize) or ruled
        if chosen != Vectorize("q") and not (chosen == Vectorize("c") and _may_go_one_by_one(task)):
            raise IllegalDecision(
                f"{chosen}: the lanes lie along q, or along c for at most {_MOST_ONE_BY_ONE} "
                f"queries of {MOST_CHANNELS} channels"
            )
        few = replace(usual.few, prefetches=False)
        plan = AttentionPlan(task, usual.many if chosen.axis == "q" else few)
        for decision in schedule:
            plan = AttentionPlan(task, _decided(plan, decision))
        return plan

    def spell_out(self, plan: AttentionPlan) -> Schedule:
        own, block = plan.own, Tile("k", plan.own.block)
        if isinstance(own, QueryLanes):
            tile = RegisterTile(q=own.vectors * plan.lanes, k=own.rows)
            return Schedule((Streamed(), Vectorize("q"), tile, Unroll("c", own.unroll), block))
        ahead = [Prefetch("keys")] * own.prefetches
        return Schedule((Streamed(), Vectorize("c"), RegisterTile(g=own.members), block, *ahead))

    def carried_over(self, candidate: Candidate, stage: int) -> list[Decision]:
        later = candidate.parts[stage + 1 :] if stage >= self.register_stage else ()
        return [decision for part in later for decision in part]

    def transferable(self, schedule: Schedule) -> Schedule:
        return schedule

    def suits_layouts(self, plan: AttentionPlan) -> bool:
        return True

    def work(self, task: Task[AttentionProblem], algorithm: Algorithm) -> int:
        return task.problem.flops

    def estimate(self, plan: AttentionPlan) -> Cost:
        problem, own, lanes = plan.task.problem, plan.own, plan.lanes
        channels = problem.depth + problem.features
        if isinstance(own, QueryLanes):
            width = own.vectors * lanes
            # A short last tile has fewer vectors, and a causal one reaches past most queries.
            waste = round_up(problem.queries, lanes) / problem.queries
            waste *= 1 + (problem.mask == "causal") * min(width, problem.queries) / problem.keys
            loads = 0.1 * (1 / own.vectors + 1 / own.rows) + 0.002 * abs(log2(own.unroll / 4))
            is_spilled = 4 * width * (channels + 2 * own.block) > plan.task.target.l1 * 5 // 4
            step = (0.5 + loads) * (1 + 0.03 * is_spilled)
            step *= round_up(problem.features, own.rows) / problem.features / 4 + 3 / 4
            cycles = waste * (channels * step + _SOFTMAX + 1.5 * problem.features / own.block)
            cycles += 2 * channels / (problem.queries * problem.group)  # to pack the keys
        else:
            reads = ceil_div(problem.group, own.members) / problem.group * (2 - own.prefetches / 4)
            cycles = (channels * (0.7 + reads / 2) + 2 * lanes) * (
                1 + abs(log2(own.block / 128)) / 50
            )
        return Cost(problem.scores / lanes * cycles * _CYCLE / plan.task.threads, 0, 0, 0, 0, 0)

    def misses(self, plan: AttentionPlan) -> None:
        return None

    def part(self, plan: AttentionPlan, depth: Depth) -> Part:
        """A band is the last queries of one head for each thread. A tile meets only a few keys."""
        task, whole, own = plan.task, plan.task.problem, plan.own
        if depth == "tile":
            small = replace(whole, heads=1, keys=min(whole.keys, 2 * own.block))
            task = replace(task, threads=1, cold=False)
        else:
            small = replace(whole, heads=min(whole.heads, task.threads))
        if isinstance(own, QueryLanes):
            small = replace(small, group=1, queries=min(whole.queries, _BAND_QUERIES))
        scale = whole.flops / small.flops * task.threads / plan.task.threads
        return Part(replace(task, problem=small), self.spell_out(plan), scale)


FAMILY = AttentionFamily()
