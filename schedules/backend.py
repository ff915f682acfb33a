"""What the tuner needs from a compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilestep.schedules.measurement import Failed, Measurement
from tilestep.schedules.problem import Task
from tilestep.schedules.schedule import Schedule


@dataclass(frozen=True)
class Rival:
    """The best schedule so far. It is timed beside a candidate, to cancel the machine's drift."""

    schedule: Schedule
    seconds: float


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int:
        """Of the code generator. Records of another version describe other code."""

    def peak(self, task: Task) -> float:
        """Measured operations a second of one core, in the task's compute type."""

    def probe(self, task: Task, schedule: Schedule) -> Measurement:
        """Run only what is decided, and scale its time to the whole op."""

    def measure(self, task: Task, schedule: Schedule, rival: Rival | None = None) -> Measurement:
        """Finish by the default rules, time the whole op, and verify it if it may win."""

    def verify(self, task: Task, schedule: Schedule) -> float | Failed:
        """The error against an independent reference, as a share of the largest output."""

    def race(
        self, network: Sequence[Task], finalists: Mapping[Task, Sequence[Schedule]], seconds: float
    ) -> dict[Task, list[float]] | Failed:
        """Time each task's finalists in alternating rounds, each round a pass over `network`."""

    def is_vectorised(self, task: Task, schedule: Schedule) -> bool:
        """Whether the machine code computes in vector instructions."""

    def close(self) -> None: ...
