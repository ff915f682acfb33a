"""What runs on a Dask worker. A station is a measuring process with cores of its own."""

import threading
import time
from dataclasses import dataclass

from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.measure.cores import claimed_count, idle_cores, usable_count
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.devices import compiler_named
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.prior.prior import Prior, Trained, shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.strategies.base import BudgetLeft
from tilestep.search.trial import History, Trial
from tilestep.search.tuner import Tuner

_START_SECONDS = 120

# The backend's name, the threads, and a number among this worker's stations.
StationKey = tuple[str, int, int]


@dataclass(frozen=True)
class Enrolment:
    cpu: str
    generator: int
    stations: int
    cores: int  # that it may use, whoever holds them now


@dataclass(frozen=True)
class Briefing:
    """What a station needs to take up a task."""

    task: Task
    families: tuple[str, ...]
    strategy: str
    seed: int
    prior: Trained | None  # None for the shipped one
    start: Schedule | None


@dataclass(frozen=True)
class Shift:
    run: str
    briefing: Briefing | None  # None if the station stays on its task
    news: list[Trial]  # what the others have found since its last shift
    part: tuple[int, int]  # of the space: no other station in flight tries the same candidates
    trials: int
    seconds: float
    budget_left: float


@dataclass(frozen=True)
class StationTrials:
    trials: list[Trial]
    is_exhausted: bool = False
    needs_briefing: bool = False  # the station was not to be had, or another client has used it


class _Station:
    def __init__(self, backend: str, threads: int) -> None:
        self.backend, self.lock = LocalBackend(compiler_named(backend), threads), threading.Lock()
        self.run = ""
        self.tuner: Tuner | None = None

    def claim(self, threads: int) -> bool:
        """Start its process, if that can have cores to itself."""
        worker = self.backend.worker
        has_room = worker.pid or len(idle_cores()) >= threads
        if has_room and worker.call(_START_SECONDS, claimed_count) == threads:
            return True
        worker.close()
        return False


_stations: dict[StationKey, _Station] = {}


def enrol(backend: str, threads: int, most: int) -> Enrolment:
    """Open as many stations as there are cores that no other measuring process holds."""
    for key in [key for key in _stations if key[:2] != (backend, threads)]:
        release(key)
    count = 0
    while count < min(most, usable_count() // threads):
        station = _station((backend, threads, count))
        with station.lock:
            if not station.claim(threads):
                break
        count += 1
    return Enrolment(host_target().key, compiler_named(backend).version, count, usable_count())


def work(key: StationKey, shift: Shift) -> StationTrials:
    station, deadline = _station(key), time.perf_counter() + shift.seconds
    with station.lock:
        # A process that was ended, by a crash or a release, may have lost its cores to another.
        while station.backend.worker.pid is None and not station.claim(key[1]):
            if time.perf_counter() > deadline:
                return StationTrials([], needs_briefing=True)
            time.sleep(0.1)
        if shift.briefing:
            station.run, station.tuner = shift.run, _tuner(station.backend, shift.briefing)
        if station.tuner is None or station.run != shift.run:
            return StationTrials([], needs_briefing=True)
        tuner, history = station.tuner, station.tuner.history
        for trial in shift.news:
            tuner.learn(trial)
        (history.part, history.parts), tuner.is_exhausted = shift.part, False
        first, last = len(history.trials), history.count + shift.trials
        while (left := last - history.count) > 0 and not tuner.is_exhausted:
            tuner.step(BudgetLeft(shift.budget_left, left))
            if time.perf_counter() > deadline or station.backend.worker.pid is None:
                break
        return StationTrials(history.trials[first:], tuner.is_exhausted)


def call(key: StationKey, method: str, *arguments: object) -> object:
    """A method of the station's backend."""
    station = _station(key)
    with station.lock:
        return getattr(station.backend, method)(*arguments)


def release(key: StationKey) -> None:
    """Give its cores back. It takes them again when it is next used."""
    call(key, "close")


def _station(key: StationKey) -> _Station:
    return _stations.get(key) or _stations.setdefault(key, _Station(*key[:2]))


def _tuner(backend: LocalBackend, briefing: Briefing) -> Tuner:
    history = History(Space(briefing.task, briefing.families, backend.resolve))
    prior = Prior(briefing.prior) if briefing.prior else shipped_prior()
    strategy = strategy_named(briefing.strategy)
    tuner = Tuner(history, backend, Store(None), strategy, briefing.seed, {}, prior)
    if briefing.start:
        tuner.suggest(briefing.start)
    return tuner
