"""Lets a strategy that thinks in whole schedules work on transactions."""

from tilestep.schedules.backend import CompilesAhead
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.transaction import Transaction
from tilestep.search.descent import follow
from tilestep.search.strategies.base import BudgetLeft, Context, StepStrategy, Strategy


class WholeSchedules(StepStrategy):
    def __init__(self, context: Context, strategy: Strategy) -> None:
        super().__init__(context)
        assert context.backend is not None
        self._strategy, self._backend = strategy, context.backend
        self._ahead: list[Candidate] = []  # with the builders, or waiting on their probe

    def decide(self, step: Transaction, allowance: BudgetLeft) -> None:
        history = self.history
        if (candidate := self._next(allowance)) is None:
            return
        history.pending.discard(candidate)
        # Until there is a kernel to show, and on the last trial, a probe would be wasted.
        may_probe = self._strategy.probes and history.best and allowance.trials > 1
        if may_probe and history.tile_rate(candidate) is None:
            task = self.space.task
            history.peak = self._backend.peak(task) * task.threads
            follow(step, candidate, self.space.register_stage + 1).probe()
            self._ahead.insert(0, candidate)
        else:
            follow(step, candidate)
            self.measure(step)

    def _next(self, allowance: BudgetLeft) -> Candidate | None:
        """While the worker compiles and times one candidate, idle cores compile the next ones."""
        history, backend, strategy = self.history, self._backend, self._strategy
        while self._ahead:
            candidate = self._ahead.pop(0)
            history.pending.discard(candidate)
            if not history.is_pruned(candidate):
                return candidate
        is_worth_it = history.best and allowance.trials > 2 and not strategy.probes
        if is_worth_it and isinstance(backend, CompilesAhead):
            for _ in range(int(min(backend.room_to_prepare(), allowance.trials - 1))):
                if following := strategy.ask(allowance.share):
                    backend.prepare(self.space.task, following.schedule)
                    history.pending.add(following)
                    self._ahead.append(following)
        return strategy.ask(allowance.share) or (self._ahead.pop(0) if self._ahead else None)
