"""How a whole network is laid out and scheduled, and what it takes to try another way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule

# The layout of each node's result. None leaves it to the rule.
Layouts = tuple[str | None, ...]
BLOCKED = "channels in blocks"


class Walk(NamedTuple):
    """How a kernel that is no layer, such as a norm or an elementwise op, goes over its tensor."""

    is_backwards: bool = False  # it then starts on what the kernel before it left in the cache
    is_alone: bool = False  # on one thread
    together: int = 0  # rows of a norm at a time. 0 leaves that to the rule


BY_RULE = Walk()
# Stored arrangements hold these names.
BandName = Literal["whole", "in bands", "in small bands"]
WalkName = Literal[
    "backwards",
    "on one thread",
    "rows in groups of 1",
    "rows in groups of 2",
    "rows in groups of 8",
]


class Way(NamedTuple):
    """How one node makes its result. None leaves each part to the rule."""

    layout: str | None = None
    bands: BandName | None = None  # of rows. A result with a layout of its own stays whole
    walk: WalkName | None = None

    def __str__(self) -> str:
        return ", ".join(filter(None, self)) or "by rule"


Ways = tuple[Way, ...]  # one for each node, or none at all


def layouts_of(ways: Ways) -> Layouts:
    return tuple(way.layout for way in ways)


@dataclass(frozen=True)
class Arrangement:
    """One entry for each node, in the order in which they run.

    A schedule also says how the node is divided among threads, and whether its epilogue is fused.
    A node that only maps or copies has none.
    """

    ways: Ways
    schedules: tuple[Schedule | None, ...]
    arena: str | None = None  # how the buffers share memory. None leaves it to the rule

    @property
    def layouts(self) -> Layouts:
        return layouts_of(self.ways)

    def changed(self, ways: Mapping[int, Way], schedules: Mapping[int, Schedule]) -> "Arrangement":
        return Arrangement(
            tuple(ways.get(node, old) for node, old in enumerate(self.ways)),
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
    ways: tuple[tuple[Way, ...], ...]  # worth trying in place of the rule's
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
