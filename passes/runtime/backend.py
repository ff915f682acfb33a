"""The Backend protocol on top of a worker, for any compiler that can build a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilestep.passes.runtime import network_race, trials
from tilestep.passes.runtime.kernel import Builder
from tilestep.passes.runtime.worker import Worker
from tilestep.schedules.backend import Rival
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.probe import decided_part
from tilestep.schedules.problem import Task
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.target import Target

_Result = TypeVar("_Result")
# A candidate hangs if it takes this long, plus the time of many calls at a crawl.
_PATIENCE, _CRAWL = 30.0, 1e8


@dataclass(frozen=True)
class Compiler:
    """Its functions run in the worker, so they must be importable."""

    name: str
    version: int
    build: Builder
    is_vectorised: Callable[[Task, Schedule], bool]
    measure_peak: Callable[[Target, str], float]


class LocalBackend:
    def __init__(self, compiler: Compiler, threads: int, patience: float = _PATIENCE) -> None:
        self.name, self.version = compiler.name, compiler.version
        self.worker = Worker(threads, compiler.build.__module__)
        self._compiler, self._patience = compiler, patience
        self._peaks: dict[str, float] = {}
        self._probes: dict[tuple[Task, Schedule], Measurement] = {}

    def peak(self, task: Task) -> float:
        element = "f64" if task.problem.compute.endswith("64") else "f32"
        if element not in self._peaks:
            peak = self.worker.call(_PATIENCE, self._compiler.measure_peak, task.target, element)
            if isinstance(peak, Failed):
                raise TilestepError(f"the worker cannot run generated code: {peak.detail}")
            self._peaks[element] = peak
        return self._peaks[element]

    def probe(self, task: Task, schedule: Schedule) -> Measurement:
        part = decided_part(task, schedule)
        key = (part.task, part.schedule)
        if key not in self._probes:
            self._probes[key] = self._call(trials.probe, *key)
        outcome = self._probes[key]
        return Timed(outcome.seconds * part.scale) if isinstance(outcome, Timed) else outcome

    def measure(self, task: Task, schedule: Schedule, rival: Rival | None = None) -> Measurement:
        return self._call(trials.measure, task, schedule, rival)

    def verify(self, task: Task, schedule: Schedule) -> float | Failed:
        return self._call(trials.verify, task, schedule)

    def race(
        self, network: Sequence[Task], finalists: Mapping[Task, Sequence[Schedule]], seconds: float
    ) -> dict[Task, list[float]] | Failed:
        limit = (
            self._patience * len(finalists)
            + seconds
            + sum(t.problem.flops for t in network) / _CRAWL
        )
        race = trials.race if len(network) == 1 else network_race.race
        return self.worker.call(limit, race, self._compiler.build, network, finalists, seconds)

    def is_vectorised(self, task: Task, schedule: Schedule) -> bool:
        return self.worker.call(_PATIENCE, self._compiler.is_vectorised, task, schedule) is True

    def close(self) -> None:
        self.worker.close()

    def _call(self, function: Callable[..., _Result], task: Task, *args: Any) -> _Result | Failed:
        limit = self._patience + task.problem.flops / _CRAWL
        return self.worker.call(limit, function, self._compiler.build, task, *args)
