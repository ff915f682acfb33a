"""Tunes one task: hands a strategy its transactions, keeps its runs, and races the finalists."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from tilestep.schedules.backend import Backend, CompilesAhead, clock_of
from tilestep.schedules.families import families_for
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import leaders
from tilestep.schedules.transaction import Savepoint, Transaction
from tilestep.search.descent import commit_all, follow
from tilestep.search.journal import Journal
from tilestep.search.pieces import Pieces
from tilestep.search.prior.paces import PacedPrior
from tilestep.search.prior.prior import Prior, shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies.base import BudgetLeft, Context, StepStrategy, StrategyMaker
from tilestep.search.strategies.whole import WholeSchedules
from tilestep.search.trial import History, Trial
from tilestep.search.warm_start import adapt, borrow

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
        prior = (prior or shipped_prior()).suited_to(next(iter(families_for(self.task).values())))
        if (name := f"pieces of {self.task.target.key}") not in shared:
            shared[name] = Pieces(store, backend, self.task.target)
        self._pieces: Pieces = shared[name]
        prior = PacedPrior(prior, self._pieces.paces)
        context = Context(history, random, shared, prior, backend, self._pieces)
        self.strategy = strategy = make_strategy(context)
        self._decider = (
            strategy if isinstance(strategy, StepStrategy) else WholeSchedules(context, strategy)
        )
        for candidate, outcome in history.measured.items():
            self.strategy.tell(candidate, outcome)
        self.is_exhausted = False
        self._least_work = min(
            families_for(self.task)[a.family].work(self.task, a) for a in history.space.algorithms
        )
        self.committed = Schedule()  # by the last outermost transaction that was committed
        self._suggestions: list[Candidate] = []
        self._journal = Journal(history, clock_of(backend))
        self._root = self._new_root()

    def step(self, left: BudgetLeft) -> None:
        """Hand the strategy the open transaction, for one run or one batch."""
        self.history.space.forget()
        self._journal.start_clock()
        step, count = self._open_step(), self.history.count
        try:
            if suggested := self._suggested():
                follow(step, suggested)
                self._decider.measure(step)
            else:
                self._decider.decide(step, left)
        finally:
            self._close_step()
        self._pieces.earn(self.history.count - count)

    def prepare_first(self) -> None:
        """Have an idle core compile its likeliest first kernel."""
        if isinstance(self._backend, CompilesAhead) and not self.history.trials:
            borrowed = borrow(self.history.space, self._backend, self._store)
            self._backend.prepare(self.task, (borrowed or self.strategy.guesses[0]).schedule)

    def suggest(self, schedule: Schedule) -> None:
        """Have it tried next."""
        self._suggestions.append(self.history.space.complete(schedule))

    def learn(self, trial: Trial) -> None:
        """Take in a trial that was made and stored elsewhere."""
        candidate = self.history.add(trial)
        if candidate is not None and trial.kind == "measure":
            self.strategy.tell(candidate, trial.outcome)

    def expected_gain(self) -> float:
        """The strategy's hope for one more trial, less where the best is close to the peak."""
        peak = self._backend.peak(self.task) * self.task.threads
        headroom = 1 - self._least_work / peak / self.history.best_seconds
        return self.strategy.expected_gain() * min(0.5, max(0.03, headroom - 0.04))

    def finalists(self) -> list[Candidate]:
        """The fastest few, and the fastest of other algorithms, which a colder cache may favour."""
        ranked = self.history.ranked()
        close = [c for c, timed in ranked if timed.seconds <= _WITHIN_REACH * ranked[0][1].seconds]
        return list(dict.fromkeys([*close[:3], *leaders(close), *close]))[:_FINALISTS]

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
        entries.sort(key=lambda entry: entry.outcome.seconds)
        if entries and entries[0].outcome.verified:
            self._commit(self.history.space.complete(entries[0].schedule))
            entries[0] = replace(entries[0], endings=self._journal.take_endings())
        self.keep(entries)

    def commit(self) -> Schedule:
        """The winner. One that came from the records or another machine is committed now."""
        if self.history.best:
            self._commit(self.history.winner)
        return self.committed

    def _new_root(self) -> Savepoint:
        return Savepoint(self.task, self._backend, str, guide=lambda: self._journal)

    def _open_step(self) -> Transaction:
        """The strategy's transaction. It lies in the tuner's own, which has the last word."""
        while len(self._root.nested) < 2:
            self._root.transaction()
        return self._root.nested[1]

    def _close_step(self) -> None:
        """Store what ran. What the strategy has committed stands if it is the best verified run."""
        history, self.is_exhausted = self.history, not self._journal.has_trials
        own, *inner = self._root.nested
        if not inner:
            is_best = history.best and history.winner == history.space.complete(own.schedule)
            self._end(own, is_kept=bool(is_best and own.schedule))
        if ran := self._journal.take_trials():
            trials = [trial for trial, _ in ran]
            self._store.add(self.task, self._backend.name, self._backend.version, trials)
        for trial, candidate in ran:
            if candidate is not None and trial.kind == "measure":
                self.strategy.tell(candidate, trial.outcome)

    def _commit(self, winner: Candidate) -> None:
        step = self._open_step()
        own = self._root.nested[0]
        if winner.schedule != self.committed:
            step.rollback()
            follow(step := self._open_step(), winner)
            commit_all(step)
        self._end(own, is_kept=winner.schedule != self.committed)

    def _end(self, own: Transaction, *, is_kept: bool) -> None:
        if is_kept:
            own.commit()
            self.committed = self.history.space.complete(self._root.schedule).schedule
            self._root = self._new_root()
        else:
            own.rollback()

    def _suggested(self) -> Candidate | None:
        """A new search starts from the records of the same sizes, and then of similar ones."""
        history, found = self.history, None
        if self._suggestions:
            return self._suggestions.pop()
        if not history.trials:
            found = borrow(history.space, self._backend, self._store)
        elif len(history.trials) == 1 and history.best:
            found = adapt(history.winner, history.space, self._backend, self._store)
        return found if found and history.is_open(found) else None

    def keep(self, trials: list[Trial]) -> None:
        self._store.add(self.task, self._backend.name, self._backend.version, trials)
        for trial in trials:
            self.history.add(trial)
