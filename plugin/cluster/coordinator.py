"""Deals tasks to a cluster's stations in shifts, and keeps what they find."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar, cast
from uuid import uuid4

from tilestep.passes.measure.backend import LocalBackend
from tilestep.plugin.cluster import stations
from tilestep.plugin.cluster.crew import Crew, Lost, Station
from tilestep.plugin.cluster.stations import Briefing, Shift, StationTrials
from tilestep.plugin.options import Options
from tilestep.schedules.backend import Rival
from tilestep.schedules.conv.problem import Task, ceil_div
from tilestep.schedules.measurement import Failed, Measurement
from tilestep.schedules.schedule import Schedule
from tilestep.search.budget import Observer, Purse
from tilestep.search.prior.prior import Prior, shipped_prior
from tilestep.search.store import Store
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import borrow

# A shift is long enough that the coordinator hands out no more than so many a second.
_LEAST_SHIFT_SECONDS, _SHIFTS_A_SECOND = 2.0, 10
_TRIALS_A_SECOND = 15  # that one station may reach
# A station that changes its task makes new buffers, a new reference and new guesses.
_LOYALTY = 2.0
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Assignment:
    tuner: Tuner
    part: tuple[int, int]
    trials: int


@dataclass
class _Knowledge:
    """What a station has of its task's trials: the first so many, and its own."""

    tuner: Tuner
    told: int = 0
    own: range = range(0)


class Coordinator:
    """The Backend of a cluster. Single calls, as for the final race, go to any one station."""

    def __init__(self, crew: Crew, options: Options, prior: Prior, store: Store) -> None:
        self.name, self.version = crew.compiler.name, crew.compiler.version
        self.resolve, self.target, self.close = crew.compiler.resolve, crew.target, crew.close
        self._crew, self._options, self._store = crew, options, store
        self._prior = None if prior is shipped_prior() else prior.trained
        self._run, self._seeds = uuid4().hex, count(options.seed << 20)
        self._flying: dict[Station, _Assignment] = {}
        self._knowledge: dict[Station, _Knowledge] = {}
        self._crowded: set[Tuner] = set()  # a part of their space has run out
        self._peaks: dict[str, float] = {}

    def run_trials(self, purse: Purse, observe: Observer) -> None:
        for tuner in purse.counts:
            self.peak(tuner.task)  # the priorities need it, and later no station is idle
        is_first = True

        def deal() -> bool:
            is_due = (is_first or purse.spent() < 1) and any(map(purse.is_active, purse.counts))
            if is_due:
                self._deal(purse)
            return is_due

        while deal() or self._flying:
            for station, answer in self._crew.answers().items():
                tuner = self._flying[station].tuner
                self._collect(station, answer)
                observe(tuner, min(1, purse.spent()))
                is_first &= isinstance(answer, Lost) or answer.needs_briefing
                deal()  # this station need not wait until all the other answers are stored

    def peak(self, task: Task) -> float:
        if task.problem.compute not in self._peaks:
            self._peaks[task.problem.compute] = self._call(LocalBackend.peak, task)
        return self._peaks[task.problem.compute]

    def probe(self, task: Task, schedule: Schedule) -> Measurement:
        return self._call(LocalBackend.probe, task, schedule)

    def measure(self, task: Task, schedule: Schedule, rival: Rival | None = None) -> Measurement:
        return self._call(LocalBackend.measure, task, schedule, rival)

    def verify(self, task: Task, schedule: Schedule) -> float | Failed:
        return self._call(LocalBackend.verify, task, schedule)

    def race(
        self, network: Sequence[Task], finalists: Mapping[Task, Sequence[Schedule]], seconds: float
    ) -> dict[Task, list[float]] | Failed:
        return self._call(LocalBackend.race, network, finalists, seconds)

    def is_vectorised(self, task: Task, schedule: Schedule) -> bool:
        return self._call(LocalBackend.is_vectorised, task, schedule)

    def waited_share(self) -> float:
        numbers = range(len(self._crew.stations) or 1)
        return max(self._call(LocalBackend.waited_share, number=i) for i in numbers)

    @property
    def _shift_seconds(self) -> float:
        return max(_LEAST_SHIFT_SECONDS, len(self._crew.stations) / _SHIFTS_A_SECOND)

    def _deal(self, purse: Purse) -> None:
        if not (idle := [station for station in self._crew.idle() if station not in self._flying]):
            return
        priorities = {t: purse.priority(t) for t in purse.counts if purse.is_active(t)}
        stations_a_task = ceil_div(len(self._crew.stations), max(1, len(priorities)))
        offers = {tuner: self._offer(tuner, stations_a_task, purse) for tuner in priorities}
        budget_left = max(0, 1 - purse.spent())
        seconds = min(self._shift_seconds, purse.seconds_left())
        for station in idle:
            last = self._knowledge[station].tuner if station in self._knowledge else None
            urgency = {
                job: (is_first, gain * (_LOYALTY if tuner is last else 1))
                for tuner, (is_first, gain) in priorities.items()
                if (job := offers[tuner])
            }
            if not urgency:
                return
            job = max(urgency, key=urgency.__getitem__)
            self._send(station, job, seconds, budget_left)
            offers[job.tuner] = self._offer(job.tuner, stations_a_task, purse)

    def _offer(self, tuner: Tuner, parts: int, purse: Purse) -> _Assignment | None:
        """What one more station could do on this task, beside the shifts in flight."""
        flying = [job for job in self._flying.values() if job.tuner is tuner]
        if tuner.history.best is None:
            # The first kernel sets the scale of a task's times, so only one station looks for it.
            return None if flying else _Assignment(tuner, (0, 1), 1)
        parts = 1 if tuner in self._crowded else parts
        most = int(_TRIALS_A_SECOND * self._shift_seconds)
        left = min(purse.trials_left(tuner), parts * most) - sum(j.trials for j in flying)
        # After the number of stations has changed, the new parts overlap those still in flight.
        if len(flying) >= parts or left <= 0 or any(job.part[1] != parts for job in flying):
            return None
        part = min(set(range(parts)) - {job.part[0] for job in flying})
        trials = min(most, ceil_div(int(left), parts - len(flying)))
        return _Assignment(tuner, (part, parts), trials)

    def _send(self, station: Station, job: _Assignment, seconds: float, budget_left: float) -> None:
        history, options, briefing = job.tuner.history, self._options, None
        if station not in self._knowledge or self._knowledge[station].tuner is not job.tuner:
            self._knowledge[station] = _Knowledge(job.tuner)
            start = None if history.trials else borrow(history.space, self, self._store)
            settings = options.algorithms, options.strategy, next(self._seeds), self._prior
            briefing = Briefing(job.tuner.task, *settings, start.schedule if start else None)
        known = self._knowledge[station]
        news = [
            history.trials[i] for i in range(known.told, len(history.trials)) if i not in known.own
        ]
        known.told, self._flying[station] = len(history.trials), job
        shift = Shift(self._run, briefing, news, job.part, job.trials, seconds, budget_left)
        self._crew.submit(station, stations.work, shift)

    def _collect(self, station: Station, answer: StationTrials | Lost) -> None:
        job = self._flying.pop(station)
        if isinstance(answer, Lost) or answer.needs_briefing:
            del self._knowledge[station]
            return
        first = len(job.tuner.history.trials)
        job.tuner.keep(answer.trials)
        self._knowledge[station].own = range(first, len(job.tuner.history.trials))
        if answer.is_exhausted:
            self._crowded.add(job.tuner)
            job.tuner.is_exhausted = job.part == (0, 1)

    def _call(self, method: Callable[..., _Result], *arguments: object, number: int = 0) -> _Result:
        while True:
            if idle := self._crew.idle():
                station = idle[number % len(idle)]
                self._crew.submit(station, stations.call, method.__name__, *arguments)
                while station not in (answers := self._crew.answers()):
                    pass
                if not isinstance(answers[station], Lost):
                    return cast(_Result, answers[station])
            else:
                self._crew.answers()  # which waits for a worker to come
