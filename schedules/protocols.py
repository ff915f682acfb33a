"""A family of algorithms, and the values in which it answers the search."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from zlib import crc32

from tilestep.schedules.conv.decisions import Algorithm, Decision
from tilestep.schedules.conv.problem import AnyTask
from tilestep.schedules.measurement import Misses
from tilestep.schedules.schedule import Schedule, Syntax
from tilestep.schedules.workload import Workload

Option = tuple[Decision, ...]
# How much of an op a partial run covers: a register tile on resident data, or a band of it.
Depth = Literal["tile", "band"]
# Each kind of target has its own. The search reads only its `family`, and its `nest`'s `task`,
# `algorithm` and `flops`.
FamilyPlan = Any


@dataclass(frozen=True)
class Cost:
    """Seconds on the busiest thread."""

    products: float  # the register tiles, on resident data
    transforms: float  # packing, and the transforms of Winograd and Strassen
    near: float  # traffic from L2
    far: float  # traffic of activations from further away
    weights: float  # and of weights
    exposed: float  # the part of all that traffic that the products wait for

    @property
    def seconds(self) -> float:
        busy = max(self.products + self.exposed, self.near, 1.1 * (self.far + self.weights))
        return busy + self.transforms


@dataclass(frozen=True)
class Part:
    task: AnyTask
    schedule: Schedule
    scale: float  # how many such parts the whole op is, on each thread


@dataclass(frozen=True)
class Piece:
    """Code that many layers have in common, as a small task. It is timed once for a CPU."""

    task: AnyTask
    schedule: Schedule
    term: Literal["products", "transforms"]  # of a `Cost`. All else of the task is left out

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, as every candidate's score looks its pieces up. It is alike in all processes."""
        return crc32(str(self).encode())

    def __str__(self) -> str:
        return f"{self.task.problem}: {self.schedule}"


@dataclass(frozen=True)
class Candidate:
    """A whole schedule in its canonical form. Within one space, its text identifies it."""

    text: str
    schedule: Schedule = field(compare=False)
    plan: FamilyPlan = field(compare=False)
    parts: tuple[Option, ...] = field(compare=False)  # one for each stage
    cost: Cost = field(compare=False)
    notes: dict[object, Any] = field(default_factory=dict, compare=False)  # what models derived

    @property
    def family(self) -> Family:
        family: Family = self.plan.family
        return family

    @cached_property
    def estimate(self) -> float:
        """Seconds, by the one-shot model."""
        return self.cost.seconds

    @cached_property
    def band_code(self) -> str:
        """Candidates that agree in this share the kernel of their bands."""
        staged = zip(self.family.stages, self.parts, strict=True)
        return str([stage.compiled(self.plan) if stage.compiled else own for stage, own in staged])

    def prefix(self, stages: int) -> Schedule:
        return Schedule(tuple(decision for part in self.parts[:stages] for decision in part))


@dataclass(frozen=True)
class Stage:
    name: str
    kinds: tuple[type, ...]
    # Those worth trying after the earlier decisions of a plan. The space lists the algorithms.
    options: Callable[[FamilyPlan], Iterable[Option]] = lambda _: ()
    # How far an option that was never measured may be from its estimate, as a share of the time.
    surprise: float = 0.03
    attention: float = 1.0  # how often a survey varies it, against the other stages
    # What a band's kernel is compiled for, if not all of the decision. The rest is an argument.
    compiled: Callable[[FamilyPlan], object] | None = None
    # Further options, which are worth trying only where that compiles nothing.
    finer: Callable[[FamilyPlan], Iterable[Option]] = lambda _: ()

    def part_of(self, schedule: Schedule) -> Option:
        return tuple(decision for decision in schedule if isinstance(decision, self.kinds))


@dataclass(frozen=True, eq=False)
class Features:
    """Numbers that describe a candidate to the models. A name keeps its meaning for good."""

    names: tuple[str, ...]
    of: Callable[[Candidate], list[float]]
    decided: tuple[str, ...]  # those that restate a decision
    of_tile: tuple[str, ...]  # those that a register tile alone settles


class Family(ABC):
    """An algorithm, in all its variants. The families of one task have stages of equal names."""

    name: str  # as `--algorithms` spells it
    workload: type[Workload]  # what it computes. A workload's first family must apply to every one
    is_default: bool  # whether it is searched unless `--algorithms` says otherwise
    words: Mapping[str, Syntax]  # the decisions that choose it
    stages: Sequence[Stage]
    features: Features
    register_stage: int  # it shapes the register tile. Sizes mean nothing across earlier stages

    @abstractmethod
    def offers(self, task: AnyTask, is_forced: bool) -> list[Algorithm]:
        """Its variants that are worth trying. If it is forced, at least one that applies."""

    @abstractmethod
    def resolve(self, task: AnyTask, schedule: Schedule) -> FamilyPlan:
        """Check a prefix and fill in the rest. Raises IllegalDecision with the reason."""

    @abstractmethod
    def spell_out(self, plan: FamilyPlan) -> Schedule:
        """The canonical schedule: equal plans give equal text."""

    @abstractmethod
    def estimate(self, plan: FamilyPlan) -> Cost: ...

    def stages_for(self, depth: Depth) -> int:
        """How many stages a run at this depth depends on."""
        return len(self.stages)

    def carried_over(self, candidate: Candidate, stage: int) -> list[Decision]:
        """The later decisions that are worth keeping when this stage changes."""
        return [decision for part in candidate.parts[stage + 1 :] for decision in part]

    def transferable(self, schedule: Schedule) -> Schedule:
        """Without the decisions that suit only the layouts that it was made for."""
        return schedule

    def suits_layouts(self, plan: FamilyPlan) -> bool:
        return True

    def work(self, task: AnyTask, algorithm: Algorithm) -> int:
        """The operations that its register tiles do."""
        return int(task.problem.flops)

    def misses(self, plan: FamilyPlan) -> Misses | None:
        return None

    def part(self, plan: FamilyPlan, depth: Depth) -> Part:
        """What to run at this depth, as a small task of its own."""
        return Part(plan.nest.task, self.spell_out(plan), 1)
