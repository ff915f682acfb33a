"""What the tuner needs from a compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol, runtime_checkable

from tilestep.schedules.conv.problem import AnyTask
from tilestep.schedules.measurement import Failed, Measurement
from tilestep.schedules.protocols import Depth, FamilyPlan, Piece
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

# Checks a schedule and fills in what it leaves open. Raises IllegalDecision with the reason.
Rules = Callable[[AnyTask, Schedule], FamilyPlan]


@dataclass(frozen=True)
class Rival:
    """The best schedule so far. It is timed beside a candidate, to cancel the machine's drift."""

    schedule: Schedule
    seconds: float


@dataclass(frozen=True)
class InnerLoop:
    """The machine code of a register tile's reduction."""

    instructions: tuple[str, ...]
    operations: int  # its vector arithmetic
    cycles: float  # of a trip, by llvm-mca
    share_of_peak: float  # its operations a cycle against those of a loop of nothing else


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int:
        """Of the code generator. Records of another version describe other code."""

    def peak(self, task: AnyTask) -> float:
        """Measured operations a second of one core, in the task's compute type."""

    def probe(self, task: AnyTask, schedule: Schedule) -> Measurement:
        """Run only what is decided, and scale its time to the whole op."""

    def measure(self, task: AnyTask, schedule: Schedule, rival: Rival | None = None) -> Measurement:
        """Finish by the default rules, time the whole op, and verify it if it may win."""

    def verify(self, task: AnyTask, schedule: Schedule) -> float | Failed:
        """The error against an independent reference, as a share of its output channel's size."""

    def race(
        self,
        network: Sequence[AnyTask],
        finalists: Mapping[AnyTask, Sequence[Schedule]],
        seconds: float,
    ) -> dict[AnyTask, list[float]] | Failed:
        """Time each task's finalists in alternating rounds, each round a pass over `network`."""

    def is_vectorised(self, task: AnyTask, schedule: Schedule) -> bool:
        """Whether the machine code computes in vector instructions."""

    def close(self) -> None: ...


@runtime_checkable
class RunsParts(Protocol):
    """A backend that can run a part of an op at any depth."""

    def has_part(self, task: AnyTask, schedule: Schedule, depth: Depth) -> bool:
        """Whether a run at this depth is much less than a whole one."""

    def run_parts(
        self, task: AnyTask, schedules: Sequence[Schedule], depth: Depth, rival: Rival | None = None
    ) -> list[Measurement]:
        """Scaled to the whole op. With a rival, its seconds times the ratio of the two parts."""


@runtime_checkable
class TimesPieces(Protocol):
    """A backend that can run register tiles and transforms alone."""

    def time_pieces(self, pieces: Sequence[Piece]) -> list[float] | Failed:
        """In alternating rounds. Empty if its compiler cannot."""


@runtime_checkable
class Inspects(Protocol):
    """A backend that can show its machine code, and its machine's roofline."""

    def inner_loop(self, task: AnyTask, schedule: Schedule) -> InnerLoop: ...

    def bandwidths(self, task: AnyTask) -> tuple[float, float, float]:
        """Measured bytes a second that one core reads from L2, from L3 and from memory."""


@runtime_checkable
class CompilesAhead(Protocol):
    """A backend with cores to spare."""

    def room_to_prepare(self) -> int:
        """How many more kernels its builders would take now."""

    def prepare(self, task: AnyTask, schedule: Schedule, depth: Depth | None = None) -> None:
        """Have a builder compile what will run soon, at this depth or else whole."""

    def is_preparing(self, task: AnyTask, schedule: Schedule, depth: Depth | None) -> bool: ...


def clock_of(backend: Backend) -> Callable[[], float]:
    """A backend whose runs take no real time counts their seconds in a method `clock`."""
    return getattr(backend, "clock", perf_counter)


def rules_of(backend: Backend) -> Rules:
    """A backend that cannot express every decision declares which in a method `resolve`."""
    return getattr(backend, "resolve", resolve)
