"""The stations of a cluster that fit this run, as workers come and go."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Future

from tilestep.passes.measure.backend import Compiler
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.cluster import stations
from tilestep.plugin.cluster.connection import CONNECT_SECONDS, connect
from tilestep.plugin.options import Options
from tilestep.plugin.targets import is_named
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import TilestepError

# How long a run waits with no worker: a batch queue may be slow to start one.
_WORKER_SECONDS = 300
_ROLL_CALL_SECONDS = 0.5


@dataclass(frozen=True)
class Station:
    address: str
    key: stations.StationKey


class Lost:
    """In place of an answer, when the station's worker has gone."""


class Crew:
    def __init__(self, options: Options, compiler: Compiler) -> None:
        self.compiler, self._options = compiler, options
        self.stations: list[Station] = []
        self._target: Target | None = None
        self._seen: set[str] = set()
        self._refusals: dict[str, str] = {}
        self._enrolling: dict[str, Future] = {}
        self._jobs: dict[Station, Future] = {}
        self._finished: SimpleQueue[Future] = SimpleQueue()
        self._called = self._manned = time.monotonic()
        self._warned = 0.0
        with ExitStack() as opened:
            self._client = connect(options.cluster or "", options.threads, opened)
            while not self.stations:
                self._roll_call()
                time.sleep(0.1)
            self._opened = opened.pop_all()

    @property
    def target(self) -> Target:
        assert self._target is not None
        return self._target

    def idle(self) -> list[Station]:
        return [station for station in self.stations if station not in self._jobs]

    def submit(self, station: Station, function: Callable[..., object], *given: object) -> None:
        with self._guarded():
            self._jobs[station] = self._start(station.address, function, station.key, *given)
            self._jobs[station].add_done_callback(self._finished.put)

    def answers(self) -> dict[Station, Any]:
        """Of the jobs that have ended. It waits a moment for the first."""
        with suppress(Empty):
            self._finished.get(timeout=_ROLL_CALL_SECONDS)
            while True:
                self._finished.get_nowait()
        if time.monotonic() - self._called > _ROLL_CALL_SECONDS:
            self._roll_call()
        ended = [s for s, job in self._jobs.items() if job.done() or s not in self.stations]
        jobs = {station: self._jobs.pop(station) for station in ended}
        with self._guarded():
            return {s: self._answer_of(jobs[s]) if s in self.stations else Lost() for s in jobs}

    def close(self) -> None:
        """An unanswered job is left to end by itself."""
        with self._opened, suppress(TilestepError):
            if self._client.status == "running" and not self._jobs:
                for station in self.stations:
                    self.submit(station, stations.release)
                while self._jobs:
                    self.answers()

    def _start(self, address: str, function: Callable[..., object], *arguments: object) -> Future:
        # Bound to its arguments, so that Dask does not search through them for futures.
        return self._client.submit(partial(function, *arguments), workers=[address], pure=False)

    def _answer_of(self, job: Future) -> Any:
        """A result lies on its worker, which may die before it is fetched."""
        if job.status == "error" and type(error := job.exception()).__name__ != "KilledWorker":
            raise TilestepError(f"a worker of the cluster failed: {error}")
        with suppress(TimeoutError):
            return job.result(timeout=CONNECT_SECONDS) if job.status == "finished" else Lost()
        return Lost()

    def _roll_call(self) -> None:
        """Drop the stations of workers that have gone, and enrol those that have come."""
        options, self._called = self._options, time.monotonic()
        with self._guarded():
            present: dict[str, int] = self._client.nthreads()
            for address in present.keys() - self._seen:
                wanted = options.backend, options.threads, present[address]
                self._enrolling[address] = self._start(address, stations.enrol, *wanted)
            for address in {station.address for station in self.stations} - present.keys():
                warnings.warn(f"the worker {address} is lost; its work is redone", stacklevel=1)
            self._seen = set(present)
            self.stations = [station for station in self.stations if station.address in present]
            self._enrolling = {a: job for a, job in self._enrolling.items() if a in present}
            done = {address: job for address, job in self._enrolling.items() if job.done()}
            # The first workers together decide on the CPU.
            if self._target or len(done) == len(self._enrolling):
                self._admit(done)
        if self.stations:
            self._manned = time.monotonic()
        elif present and present.keys() <= self._refusals.keys():
            raise TilestepError(
                f"no worker of the cluster can be used: {self._refusals[min(present)]}"
            )
        elif CONNECT_SECONDS < time.monotonic() - self._manned < _WORKER_SECONDS:
            if self._warned != self._manned:
                warnings.warn("waiting for a worker with a free core", stacklevel=1)
            self._warned = self._manned
        elif time.monotonic() - self._manned > _WORKER_SECONDS:
            raise TilestepError(
                f"the cluster has had no worker with a free core for {_WORKER_SECONDS} s"
            )

    def _admit(self, done: dict[str, Future]) -> None:
        answers = {
            a: self._answer_of(job) if job.status == "finished" else job for a, job in done.items()
        }
        fit = [a.cpu for a in answers.values() if not self._objection(a)]
        if self._target is None and fit:
            self._target = Target.from_key(_preferred(fit))
        for address, answer in answers.items():
            del self._enrolling[address]
            if objection := self._objection(answer):
                self._refusals[address] = f"{address} {objection}"
                warnings.warn(f"the worker {address} is left out: it {objection}", stacklevel=1)
            elif not answer.stations:
                self._seen.remove(address)  # others measure on its cores, so it is asked again
            else:
                kind = self._options.backend, self._options.threads
                self.stations += [Station(address, (*kind, i)) for i in range(answer.stations)]

    def _objection(self, answer: stations.Enrolment | Lost | Future) -> str | None:
        if isinstance(answer, Lost):
            return "is lost"
        if not isinstance(answer, stations.Enrolment):
            cause = answer.exception() if answer.status == "error" else answer.status
            return f"cannot run this tilestep ({cause})"
        if answer.generator != self.compiler.version:
            return f"has code generator {answer.generator}, not {self.compiler.version}"
        cpu = Target.from_key(answer.cpu)
        wanted = self._target.key if self._target else self._options.target
        wanted = host_target().key if wanted == "native" else wanted
        if cpu is None or (wanted and not is_named(cpu, wanted)):
            return f"has the CPU {answer.cpu}, not {wanted}"
        return f"has only {answer.cores} cores" if answer.cores < self._options.threads else None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A client whose scheduler has gone fails in many ways, by where it was at the time."""
        try:
            yield
        except TilestepError:
            raise
        except Exception as error:
            raise TilestepError(
                f"the scheduler is lost ({type(error).__name__}); the finished trials are "
                "recorded, so the same command resumes"
            ) from None


def _preferred(cpus: Collection[str]) -> str:
    """This machine's if a worker has it, else the commonest."""
    return host_target().key if host_target().key in cpus else Counter(cpus).most_common(1)[0][0]
