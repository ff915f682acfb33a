"""The three seams: what is computed, by which algorithm, and where it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from tilestep.schedules.conv.decisions import Algorithm, Decision
    from tilestep.schedules.conv.probe import Part
    from tilestep.schedules.conv.problem import Operand, Task
    from tilestep.schedules.cpu.cost import Cost
    from tilestep.schedules.elements import Array
    from tilestep.schedules.measurement import Misses
    from tilestep.schedules.schedule import Schedule
    from tilestep.schedules.space import Candidate

    Option = tuple[Decision, ...]

# How much of an op a partial run covers: a register tile on resident data, or a band of it.
Depth = Literal["tile", "band"]
# Each kind of target has its own. The search reads only its `family`, and its `nest`'s `task`,
# `algorithm` and `flops`.
FamilyPlan = Any


class Expectation(Protocol):
    """The right result for some operands."""

    @property
    def bound(self) -> float: ...

    def error_of(self, actual: Array) -> float: ...


class Workload(Protocol):
    """What an op computes, whichever way it was spelled."""

    @property
    def key(self) -> str:
        """Under which its records are stored. It never changes from release to release."""

    @property
    def sizes_key(self) -> str:
        """Equal for workloads that may borrow each other's schedules."""

    @property
    def flops(self) -> int: ...

    @property
    def operands(self) -> Sequence[tuple[Operand, Mapping[str, int]]]:
        """Each one with its extents."""

    def reference(
        self, image: Array, weights: Array | None, extras: Sequence[Array], init: Array | None
    ) -> Expectation: ...


@dataclass(frozen=True)
class Syntax:
    """How a decision is written."""

    kind: Callable[..., Decision]
    arguments: str  # a regular expression
    example: str


@dataclass(frozen=True)
class Stage:
    name: str
    kinds: tuple[type, ...]
    # Those worth trying after the earlier decisions of a plan. The space lists the algorithms.
    options: Callable[[FamilyPlan], Iterable[Option]] = lambda _: ()
    # How far an option that was never measured may be from its estimate, as a share of the time.
    surprise: float = 0.03
    attention: float = 1.0  # how often a survey varies it, against the other stages

    def part_of(self, schedule: Schedule) -> Option:
        return tuple(decision for decision in schedule if isinstance(decision, self.kinds))


@dataclass(frozen=True, eq=False)
class Features:
    """Numbers that describe a candidate to the models. A name keeps its meaning for good."""

    names: tuple[str, ...]
    of: Callable[[Candidate], list[float]]
    decided: tuple[str, ...]  # those that restate a decision
    of_tile: tuple[str, ...]  # those that a register tile alone settles


class Family(Protocol):
    """An algorithm, in all its variants. The families of one task have stages of equal names."""

    @property
    def name(self) -> str:
        """As `--algorithms` spells it."""

    @property
    def is_default(self) -> bool:
        """Whether it is searched unless `--algorithms` says otherwise."""

    @property
    def words(self) -> Mapping[str, Syntax]:
        """The decisions that choose it."""

    @property
    def stages(self) -> Sequence[Stage]: ...

    @property
    def features(self) -> Features: ...

    @property
    def register_stage(self) -> int:
        """The stage that shapes the register tile. Sizes mean nothing across earlier ones."""

    def __hash__(self) -> int: ...

    def stages_for(self, depth: Depth) -> int:
        """How many stages a run at this depth depends on."""

    def offers(self, task: Task, is_forced: bool) -> list[Algorithm]:
        """Its variants that are worth trying. If it is forced, at least one that applies."""

    def resolve(self, task: Task, schedule: Schedule) -> FamilyPlan:
        """Check a prefix and fill in the rest. Raises IllegalDecision with the reason."""

    def spell_out(self, plan: FamilyPlan) -> Schedule:
        """The canonical schedule: equal plans give equal text."""

    def carried_over(self, candidate: Candidate, stage: int) -> list[Decision]:
        """The later decisions that are worth keeping when this stage changes."""

    def transferable(self, schedule: Schedule) -> Schedule:
        """Without the decisions that suit only the layouts that it was made for."""

    def suits_layouts(self, plan: FamilyPlan) -> bool: ...

    def work(self, task: Task, algorithm: Algorithm) -> int:
        """The operations that its register tiles do."""

    def estimate(self, plan: FamilyPlan) -> Cost: ...

    def misses(self, plan: FamilyPlan) -> Misses | None: ...

    def part(self, plan: FamilyPlan, depth: Depth) -> Part:
        """What to run at this depth, as a small task of its own."""


class Runnable(Protocol):
    """A linked candidate."""

    @property
    def prepack(self) -> Callable[[Array], Array]:
        """Lays out constant weights as `run` reads them."""

    @property
    def run(self) -> Callable[[int, Sequence[int]], None]:
        """Takes a count of calls, and the addresses of the operands."""


class Device(Protocol):
    """A way to make and run code. `Backend` is the tuner's handle on one, in another process."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int:
        """Records of another version describe other code."""

    @property
    def resolve(self) -> Callable[[Task, Schedule], FamilyPlan]:
        """As the family's rules, but refusing what this device cannot express."""

    @property
    def build(self) -> Callable[[Task, Schedule], Runnable]:
        """Emits and links."""
