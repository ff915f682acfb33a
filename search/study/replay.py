"""Runs the real tuner and any strategy on a recorded space."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import fmean, median

import numpy as np

from tilestep.schedules.backend import InnerLoop, Rival
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.protocols import Candidate, Depth, Option, Piece
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.models.coordinates import coordinates
from tilestep.search.prior.prior import Prior
from tilestep.search.store import Store
from tilestep.search.strategies.base import BudgetLeft, StrategyMaker
from tilestep.search.study.recording import RecordedSchedule, Recording
from tilestep.search.trial import History
from tilestep.search.tuner import Tuner


class RecordedSpace(Space):
    """Every option leads to the recorded schedule nearest to the one that it would give."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.task, recording.families)
        self.recording, self._true = recording, Space(recording.task, recording.families)
        self.all = {self._true.complete(Schedule.parse(e.schedule)): e for e in recording.entries}
        self.entries = {c: e for c, e in self.all.items() if e.origin != "unconstrained"}
        self.members = list(self.entries)
        if not self.members:
            raise InputError(f"{recording.name}: this recorded space is empty")
        self.best_seconds = min(entry.seconds for entry in self.entries.values())
        self.log_seconds = np.log([entry.seconds for entry in self.entries.values()])
        self._options = coordinates(self.members)[:, -len(self.stages) :]
        self._undrawn: list[Candidate] = []

    def start_drawing(self, random: Random) -> None:
        """The uniform sample in any order is a run of pure random. The rest come after it."""
        shuffled = random.sample(self.members, len(self.members))
        self._undrawn = sorted(shuffled, key=lambda c: self.entries[c].origin == "uniform")

    def draw(self, random: Random) -> Candidate:
        return self._undrawn.pop() if self._undrawn else random.choice(self.members)

    def complete(self, schedule: Schedule) -> Candidate:
        if schedule not in self._candidates:
            distances = self._distances(self._true.complete(schedule))
            self._candidates[schedule] = self.members[int(distances.argmin())]
        return self._candidates[schedule]

    def alternatives(self, candidate: Candidate, stage: int) -> list[Candidate]:
        if (candidate, stage) not in self._alternatives:
            order = self._distances(candidate).argsort(kind="stable")
            # What an option means depends on the algorithm and the vectors.
            shared = min(stage, self.register_stage)
            kin = order[(self._options[order, :shared] == self._options[order[0], :shared]).all(1)]
            _, firsts = np.unique(self._options[kin, stage], return_index=True)
            self._alternatives[candidate, stage] = [self.members[i] for i in kin[np.sort(firsts)]]
        return self._alternatives[candidate, stage]

    def finer(self, candidate: Candidate, stage: int) -> list[Candidate]:
        return [
            c for c in self.alternatives(candidate, stage) if c.band_code == candidate.band_code
        ]

    def substitute(self, candidate: Candidate, stage: int, option: Option) -> Candidate | None:
        others = self.alternatives(candidate, stage)
        return next((other for other in others if other.parts[stage] == option), None)

    def forget(self) -> None:
        """It is no larger than its recording."""

    def _distances(self, candidate: Candidate) -> Array:
        own = coordinates([candidate])[0, -len(self.stages) :]
        # A changed decision in an early stage takes a schedule further than one in a late stage.
        return np.asarray((self._options != own) @ np.linspace(2, 1, len(own)))


class ReplayBackend:
    """Answers with one of the recorded timings, and counts the seconds that they had cost."""

    name, version = "replay", 1

    def __init__(self, space: RecordedSpace, random: Random, runs_parts: bool = True) -> None:
        self._runs_parts = runs_parts
        self._space, self._recording, self._random = space, space.recording, random
        self._seen: set[object] = set()
        self._probe_cost = median([c for _, c in self._recording.probes.values() if c] or [0])
        self.spent = 0.0

    def peak(self, task: Task) -> float:
        return self._recording.peak

    def bandwidths(self, task: Task) -> tuple[float, float, float]:
        return self._recording.bandwidths

    def inner_loop(self, task: Task, schedule: Schedule) -> InnerLoop:
        number = self._entry(schedule).loop
        self.spent += self._probe_cost * (number not in self._seen)  # it is compiled as a probe is
        self._seen.add(number)
        return self._recording.loops[number]

    def probe(self, task: Task, schedule: Schedule) -> Measurement:
        if schedule.first(Tile) or str(schedule) not in self._recording.probes:
            return Failed("compile", "this probe was not recorded")
        seconds, cost = self._recording.probes[str(schedule)]
        self.spent += cost
        return Timed(seconds)

    def measure(self, task: Task, schedule: Schedule, rival: Rival | None = None) -> Measurement:
        entry = self._entry(schedule)
        self.spent += entry.cost + self._first_cost(schedule, "whole", entry.first_costs[0])
        return Timed(self._random.choice(entry.timings), 0.0, entry.misses)

    def has_part(self, task: Task, schedule: Schedule, depth: Depth) -> bool:
        return self._runs_parts and depth == "band" and bool(self._entry(schedule).bands)

    def run_parts(
        self, task: Task, schedules: Sequence[Schedule], depth: Depth, rival: Rival | None = None
    ) -> list[Measurement]:
        if depth != "band" or rival is None:
            return [self.probe(task, schedule) for schedule in schedules]
        timings = []
        for schedule in (rival.schedule, *schedules):
            entry = self._entry(schedule)
            self.spent += entry.band_cost + self._first_cost(schedule, depth, entry.first_costs[1])
            timings.append(entry.bands or entry.timings)
        scale = rival.seconds / fmean(timings[0])
        return [Timed(scale * self._random.choice(each)) for each in timings[1:]]

    def time_pieces(self, pieces: Sequence[Piece]) -> list[float] | Failed:
        recorded = [self._recording.pieces.get(str(piece)) for piece in pieces]
        if not self._runs_parts or len(known := list(filter(None, recorded))) < len(pieces):
            return []
        self.spent += sum(cost for _, cost in known[1:])
        return [seconds for seconds, _ in known]

    def clock(self) -> float:
        return self.spent

    def verify(self, task: Task, schedule: Schedule) -> float | Failed:
        return 0.0

    def race(
        self, network: Sequence[Task], finalists: Mapping[Task, Sequence[Schedule]], seconds: float
    ) -> dict[Task, list[float]] | Failed:
        return {task: [self._entry(s).seconds for s in each] for task, each in finalists.items()}

    def is_vectorised(self, task: Task, schedule: Schedule) -> bool:
        return True

    def close(self) -> None:
        """There is no process to end."""

    def _first_cost(self, schedule: Schedule, depth: str, seconds: float) -> float:
        kernel = depth, self._space.complete(schedule).band_code
        is_new = kernel not in self._seen
        self._seen.add(kernel)
        return seconds * is_new

    def _entry(self, schedule: Schedule) -> RecordedSchedule:
        return self._space.entries[self._space.complete(schedule)]


@dataclass(frozen=True)
class Run:
    """After each trial: the best speed found, as a share of the best known, and the seconds."""

    shares: list[float]
    seconds: list[float]
    thinking: float  # the optimiser's own part of the last of those
    served: list["Served"] = field(default_factory=list)


@dataclass(frozen=True)
class Served:
    """One trial, were it a round of real calls. Times are multiples of the best known."""

    waited: int  # rounds before it that the strategy left to its best so far
    paid: float
    kept: float  # of its best so far, afterwards


def replay(
    space: RecordedSpace,
    strategy: StrategyMaker,
    prior: Prior,
    trials: int,
    seed: int,
    runs_parts: bool = True,
) -> Run:
    random = Random(seed)
    space.start_drawing(random)
    backend, store, history = ReplayBackend(space, random, runs_parts), Store(None), History(space)
    shares: list[float] = []
    seconds: list[float] = []
    served: list[Served] = []
    started = time.process_time()
    tuner = Tuner(history, backend, store, strategy, seed, {}, prior)
    while history.count < trials and not tuner.is_exhausted:
        waited = tuner.strategy.rounds_waited
        tuner.step(BudgetLeft(1 - history.count / trials, trials - history.count))
        for trial in history.trials[-1:] * (history.count - len(shares)):
            entry = space.entries[space.complete(trial.schedule)]
            share = space.best_seconds / entry.seconds * (trial.kind == "measure")
            shares.append(max([share, *shares[-1:]]))
            seconds.append(time.process_time() - started + backend.spent)
            if share and history.best:
                kept = space.entries[history.winner].seconds / space.best_seconds
                served.append(Served(tuner.strategy.rounds_waited - waited, 1 / share, kept))
    store.close()
    return Run(shares, seconds, time.process_time() - started, served)
