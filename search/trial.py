"""Trials, and what one task's trials add up to."""

from dataclasses import dataclass
from typing import Literal
from zlib import crc32

from tilestep.schedules.backend import Rival
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.guide import Ending
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.protocols import Candidate, Depth, Option
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space

TrialKind = Literal["probe", "measure", "race"]


@dataclass(frozen=True)
class Trial:
    """A `race` entry is a finalist's second timing. It does not count as a trial."""

    kind: TrialKind
    schedule: Schedule
    outcome: Measurement
    cost: float = 0.0  # wall seconds
    depth: Depth | None = None  # of a probe
    rival: Rival | None = None  # that a probe was timed beside, and whose scale its time has
    # The commits and rollbacks of the step that made it, in order.
    endings: tuple[Ending, ...] = ()


@dataclass(frozen=True)
class PartialRun:
    candidate: Candidate
    depth: Depth
    rival: Candidate
    ratio: float  # of the two parts' times, each scaled to the whole op. Infinite if it failed
    seconds: float
    cost: float
    is_new: bool  # whether it was the first to need its kernel

    @property
    def prefix(self) -> tuple[Option, ...]:
        """The decisions that it tested."""
        return _tested(self.candidate, self.depth)


def _tested(candidate: Candidate, depth: Depth) -> tuple[Option, ...]:
    return candidate.parts[: candidate.family.stages_for(depth)]


class History:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.trials: list[Trial] = []
        self.count = 0  # of the runs that were whole, or needed a kernel of their own
        self.measured: dict[Candidate, Measurement] = {}
        self.best: tuple[Candidate, Timed] | None = None
        self.whole_costs: list[float] = []
        self.since_gain = 0  # trials since the best improved by 1%
        self.pending: set[Candidate] = set()  # asked for, and not yet measured
        # Searches of one task on several machines each keep to their own part of the space.
        self.part, self.parts = 0, 1
        self.partial_runs: list[PartialRun] = []
        self.parts_before_whole = 0  # the partial runs that came before the last whole one
        self._band_codes: set[str] = set()
        self._tested: set[tuple[Depth, tuple[Option, ...]]] = set()

    def add(self, trial: Trial) -> Candidate | None:
        """The trial's candidate, or None if it is no part of this space and was left out."""
        try:
            candidate = self.space.complete(trial.schedule)
            rival = trial.rival and self.space.complete(trial.rival.schedule)
        except IllegalDecision:
            return None  # a record that was imported, or made for another instruction set
        if not self.space.allows(trial.schedule):
            return None
        starts_race = trial.kind == "race" and not (self.trials and self.trials[-1].kind == "race")
        self.trials.append(trial)
        is_new = trial.depth != "band" or self.is_new(candidate.band_code)
        self._band_codes |= {candidate.band_code} if trial.depth == "band" else set()
        self.count += trial.kind != "race" and is_new
        if trial.depth and trial.rival and rival:
            seconds, ratio = trial.outcome.seconds, trial.outcome.seconds / trial.rival.seconds
            run = PartialRun(candidate, trial.depth, rival, ratio, seconds, trial.cost, is_new)
            self.partial_runs.append(run)
            self.since_gain += is_new
            self._tested.add((run.depth, run.prefix))
        if trial.kind == "probe":
            return candidate
        outcome, earlier = trial.outcome, self.measured.get(candidate)
        if starts_race and isinstance(outcome, Timed) and isinstance(earlier, Timed):
            # The race sets a new pace. Keep those that were not in it comparable.
            for other, timed in self.ranked():
                seconds = timed.seconds * outcome.seconds / earlier.seconds
                self.measured[other] = Timed(max(seconds, outcome.seconds), timed.error)
        self.measured[candidate], self.parts_before_whole = outcome, len(self.partial_runs)
        before = self.best[1].seconds if self.best else float("inf")
        if trial.kind == "measure":
            self.whole_costs.append(trial.cost)
            self.since_gain = 0 if outcome.seconds < 0.99 * before else self.since_gain + 1
        # A race is the better evidence: its times replace those from before it.
        if isinstance(outcome, Timed) and outcome.verified:
            if starts_race or outcome.seconds < before:
                self.best = candidate, outcome
        elif isinstance(outcome, Failed) and self.best and self.best[0] == candidate:
            self.best = next((pair for pair in self.ranked() if pair[1].verified), None)
        return candidate

    def ranked(self) -> list[tuple[Candidate, Timed]]:
        """The whole measurements that did not fail: the best, then the others by time."""
        timed = [(c, m) for c, m in self.measured.items() if isinstance(m, Timed)]
        best = self.best[0].text if self.best else None
        return sorted(timed, key=lambda pair: (pair[0].text != best, pair[1].seconds))

    def seconds_by_any_depth(self) -> dict[Candidate, float]:
        """Of each one's whole run, or else by its band. Those that failed are left out."""
        seconds = {
            run.candidate: run.ratio * self.measured[run.rival].seconds
            for run in self.partial_runs
            if run.depth == "band" and run.rival in self.measured
        }
        seconds |= {candidate: outcome.seconds for candidate, outcome in self.measured.items()}
        return {candidate: own for candidate, own in seconds.items() if own < float("inf")}

    def ranked_by_any_depth(self) -> list[Candidate]:
        """The best, then the others by their times."""
        seconds = self.seconds_by_any_depth() | ({self.best[0]: 0.0} if self.best else {})
        return sorted(seconds, key=seconds.__getitem__)

    def is_new(self, band_code: str) -> bool:
        """Whether a band on that kernel would count as a trial."""
        return band_code not in self._band_codes

    def has_run(self, candidate: Candidate, depth: Depth) -> bool:
        return (depth, _tested(candidate, depth)) in self._tested

    @property
    def winner(self) -> Candidate:
        """Once there is a best run."""
        assert self.best is not None
        return self.best[0]

    @property
    def best_seconds(self) -> float:
        assert self.best is not None
        return self.best[1].seconds

    @property
    def rival(self) -> Rival | None:
        """What the next candidate is timed beside."""
        return Rival(self.best[0].schedule, self.best[1].seconds) if self.best else None

    @property
    def needs_race(self) -> bool:
        return self.best is not None and self.trials[-1].kind != "race"

    def is_open(self, candidate: Candidate) -> bool:
        if candidate in self.measured or candidate in self.pending:
            return False
        return self.parts == 1 or crc32(candidate.text.encode()) % self.parts == self.part
