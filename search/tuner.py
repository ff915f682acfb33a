"""Tunes one task: walks each candidate through nested transactions, and races the finalists."""

import time
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from tilestep.schedules.backend import Backend, CompilesAhead, Rival
from tilestep.schedules.families import families
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Candidate
from tilestep.schedules.transaction import Savepoint, Transaction
from tilestep.search.prior.prior import Prior, shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies.base import Context, StrategyMaker
from tilestep.search.trial import History, Trial, TrialKind
from tilestep.search.warm_start import adapt, borrow, recorded_history

__all__ = ["Tuner", "recorded_history"]

_FINALISTS = 5
_WITHIN_REACH = 1.12


class Tuner:
    def __init__(
        self,
        history: History,
        backend: Backend,
        store: Store,
        make_strategy: StrategyMaker,
        seed: int,
        shared: dict[str, Any],
        prior: Prior | None = None,
    ) -> None:
        self.history, self.task = history, history.space.task
        self._backend, self._store = backend, store
        # Resuming with the same seed must not draw the recorded candidates again.
        random = Random(f"{seed} {history.count}")
        self.strategy = make_strategy(
            Context(history, random, shared, prior or shipped_prior(), backend)
        )
        for candidate, outcome in history.measured.items():
            self.strategy.tell(candidate, outcome)
        self.is_exhausted = False
        self._least_work = min(
            families()[a.family].work(self.task, a) for a in history.space.algorithms
        )
        self._ahead: list[Candidate] = []  # with the builders
        self._root = Savepoint(self.task, backend, str)
        self._open: list[tuple[Transaction, object]] = []  # one for each stage decided

    def step(self, budget_left: float, trials_left: float) -> None:
        """Try one candidate: one whole measurement, or a probe that may spare it."""
        history, started = self.history, time.perf_counter()
        history.space.forget()
        candidate = self._next(budget_left, trials_left)
        if candidate is None:
            self.is_exhausted = True
            return
        history.pending.discard(candidate)
        # Until there is a kernel to show, and on the last trial, a probe would be wasted.
        if (
            self.strategy.probes
            and history.best
            and trials_left > 1
            and history.tile_rate(candidate) is None
        ):
            history.peak = self._backend.peak(self.task) * self.task.threads
            step = self._descend(candidate, history.space.register_stage + 1)
            self._record("probe", step.schedule, step.probe(), started)
            if history.is_pruned(candidate):
                return
            started = time.perf_counter()
        step = self._descend(candidate, len(candidate.parts))
        rival = Rival(history.best[0].schedule, history.best[1].seconds) if history.best else None
        outcome = step.measure(rival)
        if isinstance(outcome, Timed) and outcome.misses is None:
            outcome = replace(outcome, misses=candidate.family.misses(candidate.plan))
        self._record("measure", step.schedule, outcome, started)
        self.strategy.tell(candidate, outcome)

    def suggest(self, schedule: Schedule) -> None:
        """Have it tried next."""
        self._ahead.insert(0, self.history.space.complete(schedule))

    def learn(self, trial: Trial) -> None:
        """Take in a trial that was made and stored elsewhere."""
        candidate = self.history.add(trial)
        if candidate is not None and trial.kind == "measure":
            self.strategy.tell(candidate, trial.outcome)

    def expected_gain(self) -> float:
        """The strategy's hope for one more trial, less where the best is close to the peak."""
        history = self.history
        assert history.best is not None
        peak = self._backend.peak(self.task) * self.task.threads
        headroom = 1 - self._least_work / peak / history.best[1].seconds
        return self.strategy.expected_gain() * min(0.5, max(0.03, headroom - 0.04))

    def finalists(self) -> list[Candidate]:
        """The fastest few, and the fastest of other algorithms, which a colder cache may favour."""
        ranked = self.history.ranked()
        close = [c for c, timed in ranked if timed.seconds <= _WITHIN_REACH * ranked[0][1].seconds]
        leaders = sorted({c.parts[0]: c for c in reversed(close)}.values(), key=close.index)
        return list(dict.fromkeys([*close[:3], *leaders, *close]))[:_FINALISTS]

    def settle(self, finalists: Sequence[Candidate], times: Sequence[float] | Failed) -> None:
        """Record a race. Its winner is the fastest finalist that proves right."""
        if isinstance(times, Failed):
            return  # the earlier measurements stand
        entries: list[Trial] = []
        for seconds, candidate in sorted(
            zip(times, finalists, strict=True), key=lambda pair: pair[0]
        ):
            earlier = self.history.measured[candidate]
            error: float | Failed | None = earlier.error if isinstance(earlier, Timed) else None
            if error is None and not any(entry.outcome.verified for entry in entries):
                error = self._backend.verify(self.task, candidate.schedule)
            outcome = error if isinstance(error, Failed) else Timed(seconds, error)
            entries.append(Trial("race", candidate.schedule, outcome))
        self.keep(sorted(entries, key=lambda entry: entry.outcome.seconds))

    def commit(self) -> Schedule:
        """Go back down to the winner, and commit its decisions."""
        if self.history.best:
            self._descend(self.history.best[0], len(self.history.best[0].parts))
            while self._open:
                self._open.pop()[0].commit()
        return self._root.schedule

    def _next(self, budget_left: float, trials_left: float) -> Candidate | None:
        """While the worker compiles and times one candidate, idle cores compile the next ones."""
        history, backend = self.history, self._backend
        if self._ahead:
            return self._ahead.pop(0)
        if (suggested := self._suggested()) and history.is_open(suggested):
            return suggested
        is_worth_it = history.best and trials_left > 2 and not self.strategy.probes
        if is_worth_it and isinstance(backend, CompilesAhead):
            for _ in range(int(min(backend.idle_builders(), trials_left - 1))):
                if candidate := self.strategy.ask(budget_left):
                    backend.prepare(self.task, candidate.schedule)
                    history.pending.add(candidate)
                    self._ahead.append(candidate)
        return self.strategy.ask(budget_left) or (self._ahead.pop(0) if self._ahead else None)

    def _suggested(self) -> Candidate | None:
        """A new search starts from the records of the same sizes, and then of similar ones."""
        history = self.history
        if not history.trials:
            return borrow(history.space, self._backend, self._store)
        if len(history.trials) == 1 and history.best:
            return adapt(history.best[0], history.space, self._backend, self._store)
        return None

    def _descend(self, candidate: Candidate, stages: int) -> Transaction:
        """Roll back to the last savepoint that the candidate shares, and decide on from there."""
        parts = candidate.parts[:stages]
        shared = 0
        while shared < min(len(self._open), stages) and self._open[shared][1] == parts[shared]:
            shared += 1
        while len(self._open) > shared:
            self._open.pop()[0].rollback()
        for part in parts[shared:]:
            step = self._root.transaction()
            step.apply(*part)
            self._open.append((step, part))
        return self._open[-1][0]

    def _record(
        self, kind: TrialKind, schedule: Schedule, outcome: Measurement, since: float
    ) -> None:
        self.keep([Trial(kind, schedule, outcome, time.perf_counter() - since)])

    def keep(self, trials: list[Trial]) -> None:
        self._store.add(self.task, self._backend.name, self._backend.version, trials)
        for trial in trials:
            self.history.add(trial)
