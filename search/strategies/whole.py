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
        self._ahead: list[Candidate] = []  # with the builders

    def decide(self, step: Transaction, allowance: BudgetLeft) -> None:
        if candidate := self._next(allowance):
            self.history.pending.discard(candidate)
            follow(step, candidate)
            self.measure(step)

    def _next(self, allowance: BudgetLeft) -> Candidate | None:
        """While the worker compiles and times one candidate, idle cores compile the next ones."""
        history, backend, strategy = self.history, self._backend, self._strategy
        if self._ahead:
            return self._ahead.pop(0)
        if history.best and allowance.trials > 2 and isinstance(backend, CompilesAhead):
            for _ in range(int(min(backend.room_to_prepare(), allowance.trials - 1))):
                if following := strategy.ask(allowance.share):
                    backend.prepare(self.space.task, following.schedule)
                    history.pending.add(following)
                    self._ahead.append(following)
        return strategy.ask(allowance.share) or (self._ahead.pop(0) if self._ahead else None)
