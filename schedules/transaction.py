"""Transactions: try decisions, run them, then keep them or leave no trace."""

from collections.abc import Callable
from types import TracebackType
from typing import Self

from tilestep.schedules.backend import Backend, Rival, rules_of
from tilestep.schedules.conv.decisions import Decision
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.measurement import Measurement
from tilestep.schedules.schedule import Schedule


class TransactionError(TilestepError):
    """A transaction was used after its end, or while one inside it was open."""


class Savepoint:
    """A convolution lowered as far as `schedule` goes.

    The IR is a pure function of the source and the schedule, and a schedule is immutable. So a
    savepoint costs nothing, and going back to one gives the same bytes.
    """

    def __init__(
        self,
        task: Task,
        backend: Backend,
        render: Callable[[Schedule], str],
        schedule: Schedule | None = None,
    ) -> None:
        self.task = task
        self._backend = backend
        self._render = render
        self._schedule = schedule or Schedule()
        self._inner: Transaction | None = None

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    @property
    def ir(self) -> str:
        """A valid program that computes the right result."""
        return self._render(self._schedule)

    def transaction(self) -> "Transaction":
        """Open a transaction here, or inside the innermost one that is open."""
        if self._inner is not None:
            return self._inner.transaction()
        self._inner = Transaction(self)
        return self._inner

    def probe(self) -> Measurement:
        """Run only the part decided so far, and scale its time to the whole op."""
        return self._backend.probe(self.task, self._schedule)

    def measure(self, rival: Rival | None = None) -> Measurement:
        """Finish the rest by the default rules, then time and verify the whole op."""
        return self._backend.measure(self.task, self._schedule, rival)


class Transaction(Savepoint):
    """Leaving the `with` block without `commit()`, or by an exception, changes nothing."""

    def __init__(self, outer: Savepoint) -> None:
        super().__init__(outer.task, outer._backend, outer._render, outer.schedule)
        self._outer = outer
        self._start = outer.schedule
        self._is_open = True

    def apply(self, *decisions: Decision | Schedule | str) -> None:
        """Apply all of them or, with an IllegalDecision that gives the reason, none."""
        self._require_innermost()
        schedule = self._schedule
        for decision in decisions:
            parsed = Schedule.parse(decision) if isinstance(decision, str) else decision
            schedule = schedule.then(*(parsed if isinstance(parsed, Schedule) else [parsed]))
        rules_of(self._backend)(self.task, schedule)
        self._schedule = schedule

    def transaction(self) -> "Transaction":
        if not self._is_open:
            raise TransactionError("this transaction has ended")
        return super().transaction()

    def commit(self) -> None:
        """Hand the decisions to the enclosing transaction, which may still roll them back."""
        self._require_innermost()
        self._outer._schedule = self._schedule
        self._end()

    def rollback(self) -> None:
        """Undo this transaction and all inside it."""
        if not self._is_open:
            raise TransactionError("this transaction has ended")
        if self._inner is not None:
            self._inner.rollback()
        self._schedule = self._start
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._is_open:
            self.rollback()
        elif error is not None and self._outer._schedule is self._schedule:
            self._schedule = self._outer._schedule = self._start

    def _end(self) -> None:
        self._is_open = False
        self._outer._inner = None

    def _require_innermost(self) -> None:
        if not self._is_open:
            raise TransactionError("this transaction has ended")
        if self._inner is not None:
            raise TransactionError("a transaction inside this one is still open")
