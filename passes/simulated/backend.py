"""The simulated device, as the tuner sees any other."""

from collections.abc import Callable, Mapping, Sequence
from math import log

from tilestep.passes.simulated.correction import Correction
from tilestep.passes.simulated.terms import Loops, Terms, layer_terms
from tilestep.schedules.backend import Rival
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.machine import SIMULATED
from tilestep.schedules.cpu.pace import pace_of
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space


class SimulatedBackend:
    """Its name keeps its trials apart from real ones. Nothing runs, so nothing can be wrong."""

    name, version = SIMULATED, 1

    def __init__(
        self, correction: Correction, scores: Callable[[Sequence[Candidate]], Array]
    ) -> None:
        """`scores` are the prior's."""
        self.correction, self._scores = correction, scores
        self.loops: Loops = {}
        self.space: Space | None = None  # the latest, whose candidates are thus not built again

    def terms(self, task: Task, schedule: Schedule) -> Terms:
        if self.space is None or self.space.task != task:
            self.space = Space(task)
        candidate = self.space.complete(schedule)
        opinion = float(self._scores([candidate])[0]) - log(candidate.estimate)
        return layer_terms(candidate, opinion, self.loops)

    def peak(self, task: Task) -> float:
        return 2 * task.target.lanes(task.problem.compute) / pace_of(task.target).slot(task.target)

    def probe(self, task: Task, schedule: Schedule) -> Timed:
        return Timed(self.measure(task, schedule).seconds)

    def measure(self, task: Task, schedule: Schedule, rival: Rival | None = None) -> Timed:
        return Timed(float(self.correction.seconds([self.terms(task, schedule)])[0]), 0.0)

    def verify(self, task: Task, schedule: Schedule) -> float | Failed:
        return 0.0

    def race(
        self, network: Sequence[Task], finalists: Mapping[Task, Sequence[Schedule]], seconds: float
    ) -> dict[Task, list[float]] | Failed:
        return {t: [self.measure(t, s).seconds for s in each] for t, each in finalists.items()}

    def is_vectorised(self, task: Task, schedule: Schedule) -> bool:
        return True

    def close(self) -> None:
        """There is no process to end."""
