"""What runs on a Dask worker. A lane is a measuring process with cores of its own."""

import threading
import time
from dataclasses import dataclass
from typing import Any

from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.measure.cores import claimed_count, idle_cores, usable_count
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.tuning import compiler_named
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.prior.prior import Prior, Trained, shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.trial import History, Trial
from tilestep.search.tuner import Tuner

_START_SECONDS = 120

# The backend's name, the threads, and a number among this worker's lanes.
LaneKey = tuple[str, int, int]


@dataclass(frozen=True)
class Enrolment:
    cpu: str
    generator: int
    lanes: int
    cores: int  # that it may use, whoever holds them now


@dataclass(frozen=True)
class Briefing:
    """What a lane needs to take up a task."""

    task: Task
    families: tuple[str, ...]
    strategy: str
    seed: int
    prior: Trained | None  # None for the shipped one
    start: Schedule | None


@dataclass(frozen=True)
class Shift:
    run: str
    briefing: Briefing | None  # None if the lane stays on its task
    news: list[Trial]  # what the others have found since its last shift
    part: tuple[int, int]  # of the space: no other lane in flight tries the same candidates
    trials: int
    seconds: float
    budget_left: float


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    is_exhausted: bool = False
    needs_briefing: bool = False  # the lane was not to be had, or another client has used it


class _Lane:
    def __init__(self, backend: str, threads: int) -> None:
        self.backend, self.lock = LocalBackend(compiler_named(backend), threads), threading.Lock()
        self.run = ""
        self.tuner: Tuner | None = None

    def claim(self, threads: int) -> bool:
        """Start its process, if that can have cores to itself."""
        worker = self.backend.worker
        if (worker.pid or len(idle_cores()) >= threads) and worker.call(
            _START_SECONDS, claimed_count
        ) == threads:
            return True
        worker.close()
        return False


_lanes: dict[LaneKey, _Lane] = {}


def enrol(backend: str, threads: int, most: int) -> Enrolment:
    """Open as many lanes as there are cores that no other measuring process holds."""
    for key in [key for key in _lanes if key[:2] != (backend, threads)]:
        release(key)
    count = 0
    while count < min(most, usable_count() // threads):
        lane = _lane((backend, threads, count))
        with lane.lock:
            if not lane.claim(threads):
                break
        count += 1
    return Enrolment(host_target().key, compiler_named(backend).version, count, usable_count())


def work(key: LaneKey, shift: Shift) -> Outcome:
    lane, deadline = _lane(key), time.perf_counter() + shift.seconds
    with lane.lock:
        # A process that was ended, by a crash or a release, may have lost its cores to another.
        while lane.backend.worker.pid is None and not lane.claim(key[1]):
            if time.perf_counter() > deadline:
                return Outcome([], needs_briefing=True)
            time.sleep(0.1)
        if shift.briefing:
            lane.run, lane.tuner = shift.run, _tuner(lane.backend, shift.briefing)
        if lane.tuner is None or lane.run != shift.run:
            return Outcome([], needs_briefing=True)
        tuner, history = lane.tuner, lane.tuner.history
        for trial in shift.news:
            tuner.learn(trial)
        (history.part, history.parts), tuner.is_exhausted = shift.part, False
        first = len(history.trials)
        while (left := first + shift.trials - len(history.trials)) > 0 and not tuner.is_exhausted:
            tuner.step(shift.budget_left, left)
            if time.perf_counter() > deadline or lane.backend.worker.pid is None:
                break
        return Outcome(history.trials[first:], tuner.is_exhausted)


def call(key: LaneKey, method: str, *arguments: Any) -> Any:
    """A method of the lane's backend."""
    lane = _lane(key)
    with lane.lock:
        return getattr(lane.backend, method)(*arguments)


def release(key: LaneKey) -> None:
    """Give its cores back. It takes them again when it is next used."""
    call(key, "close")


def _lane(key: LaneKey) -> _Lane:
    return _lanes.get(key) or _lanes.setdefault(key, _Lane(*key[:2]))


def _tuner(backend: LocalBackend, briefing: Briefing) -> Tuner:
    history = History(Space(briefing.task, briefing.families, backend.resolve))
    prior = Prior(briefing.prior) if briefing.prior else shipped_prior()
    strategy = strategy_named(briefing.strategy)
    tuner = Tuner(history, backend, Store(None), strategy, briefing.seed, {}, prior)
    if briefing.start:
        tuner.suggest(briefing.start)
    return tuner
