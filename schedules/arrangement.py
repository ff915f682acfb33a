"""How a whole network is laid out and scheduled, and what it takes to try another way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule

# For each node, how its result lies or in which order it is written. None leaves it to the rule.
Layouts = tuple[str | None, ...]
BLOCKED = "channels in blocks"


class Walk(NamedTuple):
    """How a kernel that is no layer, such as a norm or an elementwise op, goes over its tensor."""

    is_backwards: bool = False  # it then starts on what the kernel before it left in the cache
    is_alone: bool = False  # on one thread
    together: int = 0  # rows of a norm at a time. 0 leaves that to the rule


# Stored arrangements hold these names, as layouts.
BACKWARDS, ALONE = "backwards", "on one thread"
ROWS_TOGETHER = {f"rows in groups of {count}": Walk(together=count) for count in (1, 2, 8)}
WALKS = {BACKWARDS: Walk(is_backwards=True), ALONE: Walk(is_alone=True), **ROWS_TOGETHER}
BY_RULE = Walk()


@dataclass(frozen=True)
class Arrangement:
    """One entry for each node, in the order in which they run.

    A schedule also says how the node is divided among threads, and whether its epilogue is fused.
    A node that only maps or copies has none.
    """

    layouts: Layouts
    schedules: tuple[Schedule | None, ...]
    arena: str | None = None  # how the buffers share memory. None leaves it to the rule

    def changed(
        self, layouts: Mapping[int, str | None], schedules: Mapping[int, Schedule]
    ) -> "Arrangement":
        return Arrangement(
            tuple(layouts.get(node, old) for node, old in enumerate(self.layouts)),
            tuple(schedules.get(node, old) for node, old in enumerate(self.schedules)),
            self.arena,
        )


@dataclass(frozen=True)
class Outline:
    """What all arrangements of a network share. Most of it has an entry for each node."""

    key: str
    names: tuple[str, ...]
    tasks: tuple[Task | None, ...]  # where every layout is the rule's
    readers: tuple[tuple[int, ...], ...]
    layouts: tuple[tuple[str, ...], ...]  # worth trying in place of the rule's
    arenas: tuple[str, ...]  # for the whole network, that of the rule first


class Arrangeable(Protocol):
    @property
    def outline(self) -> Outline: ...

    def tasks(self, layouts: Layouts) -> tuple[Task | None, ...]:
        """A pure function of the layouts."""


class NetworkRunner(Protocol):
    def race(
        self, arrangements: Sequence[Arrangement], rounds: int, seconds: float
    ) -> Array | Failed:
        """Seconds by round, arrangement and node, for at least that many rounds and that long."""

    def verify(self, task: Task, schedule: Schedule) -> float | Failed: ...
