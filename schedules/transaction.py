"""Transactions: try decisions, run them, then keep them or leave no trace."""

from collections.abc import Callable, Sequence
from functools import cache
from types import TracebackType
from typing import Literal, Self, get_args

from tilestep.schedules.backend import Backend, Rival, RunsParts, rules_of
from tilestep.schedules.conv.decisions import Decision
from tilestep.schedules.conv.problem import AnyTask
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.guide import Ending, Guide, NextDecision, Prediction
from tilestep.schedules.measurement import Measurement
from tilestep.schedules.protocols import Depth, Option
from tilestep.schedules.rules import decided_depth
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space


class TransactionError(TilestepError):
    """A transaction was used after its end, or while one inside it was open."""


class Savepoint:
    """A convolution lowered as far as `schedule` goes.

    The IR is a pure function of the source and the schedule, and a schedule is immutable. So a
    savepoint costs nothing, and going back to one gives the same bytes.
    """

    def __init__(
        self,
        task: AnyTask,
        backend: Backend,
        render: Callable[[Schedule], str],
        schedule: Schedule | None = None,
        guide: Callable[[], Guide] | None = None,
    ) -> None:
        """`guide` gives the same one each time. It is not asked for until it is needed."""
        self.task = task
        self._backend = backend
        self._render = render
        self._schedule = schedule or Schedule()
        self._guide = guide or cache(lambda: Guide(Space(task, rules=rules_of(backend))))
        self._passed: frozenset[str] = frozenset()
        self._level = 0
        self._inner: Transaction | None = None

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    @property
    def ir(self) -> str:
        """A valid program that computes the right result."""
        return self._render(self._schedule)

    @property
    def nested(self) -> list["Transaction"]:
        """The transactions that are open inside this, outermost first."""
        return [self._inner, *self._inner.nested] if self._inner else []

    def next_decisions(self) -> list[NextDecision]:
        """The legal ways to decide the first stage that is still open. None at the end."""
        return self._guide().next_decisions(self._schedule, self._passed)

    def transaction(self) -> "Transaction":
        """Open a transaction here, or inside the innermost one that is open."""
        if self._inner is not None:
            return self._inner.transaction()
        self._inner = Transaction(self)
        return self._inner

    def probe(self, depth: Depth | None = None, rival: Rival | None = None) -> Measurement:
        """Run a part of the op, and scale its time to the whole.

        A `tile` is one register tile on resident data. A `band` is a few rows at the real strides,
        with their packing and transforms. By default the decisions so far choose between them.
        """
        if depth not in (None, *get_args(Depth)):
            raise InputError(f"depth must be one of {', '.join(get_args(Depth))}, not {depth!r}")
        chosen = depth or decided_depth(self._schedule)
        if depth or rival:
            return self.probe_each([self._schedule], chosen, rival)[0]
        outcome = self._backend.probe(self.task, self._schedule)
        self._guide().ran(self._schedule, chosen, None, outcome)
        return outcome

    def probe_each(
        self, schedules: Sequence[Schedule], depth: Depth, rival: Rival | None = None
    ) -> list[Measurement]:
        """Run a part of each of some whole schedules that go on from here, all in one call."""
        if not isinstance(backend := self._backend, RunsParts):
            raise InputError(f"the backend {backend.name} cannot run a part at a given depth")
        outcomes = backend.run_parts(self.task, schedules, depth, rival)
        for schedule, outcome in zip(schedules, outcomes, strict=True):
            self._guide().ran(schedule, depth, rival, outcome)
        return outcomes

    def measure(self, rival: Rival | None = None) -> Measurement:
        """Finish the rest by the default rules, then time and verify the whole op."""
        outcome = self._backend.measure(self.task, self._schedule, rival)
        self._guide().ran(self._schedule, None, rival, outcome)
        return outcome


class Transaction(Savepoint):
    """Leaving the `with` block without `commit()`, or by an exception, changes nothing."""

    def __init__(self, outer: Savepoint) -> None:
        super().__init__(outer.task, outer._backend, outer._render, outer.schedule, outer._guide)
        self._passed = self._passed_before = outer._passed
        self._level = outer._level + 1
        self._outer = outer
        self._start = outer.schedule
        self._is_open = True
        self._option: Prediction | None = None

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def own_decisions(self) -> Option:
        """Those applied in it, or committed to it."""
        return self._schedule.decisions[len(self._start) :]

    def apply(self, *decisions: Decision | NextDecision | Schedule | str) -> None:
        """Apply all of them or, with an IllegalDecision that gives the reason, none."""
        self._require_innermost()
        schedule, passed = self._schedule, self._passed
        for decision in decisions:
            if isinstance(decision, NextDecision):
                schedule, passed = schedule.then(*decision.decisions), passed | {decision.stage}
            else:
                parsed = Schedule.parse(decision) if isinstance(decision, str) else decision
                schedule = schedule.then(*(parsed if isinstance(parsed, Schedule) else [parsed]))
        rules_of(self._backend)(self.task, schedule)
        self._schedule, self._passed = schedule, passed

    def transaction(self) -> "Transaction":
        if not self._is_open:
            raise TransactionError("this transaction has ended")
        return super().transaction()

    def commit(self) -> None:
        """Hand the decisions to the enclosing transaction, which may still roll them back."""
        self._require_innermost()
        self._outer._schedule, self._outer._passed = self._schedule, self._passed
        self._end("commit")

    def rollback(self) -> None:
        """Undo this transaction and all inside it."""
        if not self._is_open:
            raise TransactionError("this transaction has ended")
        if self._inner is not None:
            self._inner.rollback()
        self._end("rollback")
        self._schedule, self._passed = self._start, self._passed_before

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
            self._passed = self._outer._passed = self._passed_before

    def settle(self, options: Sequence[NextDecision]) -> None:
        """Give each a transaction. Commit the first, and roll back the others."""
        for option in reversed(options):
            attempt = self.transaction()
            attempt._option = Prediction(option.stage, option.seconds, option.uncertainty)
            attempt.apply(option)
            (attempt.commit if option is options[0] else attempt.rollback)()

    def _end(self, action: Literal["commit", "rollback"]) -> None:
        self._is_open = False
        self._outer._inner = None
        if self.own_decisions or self._option:
            decisions = str(Schedule(self.own_decisions))
            self._guide().ended(Ending(action, self._level, decisions, self._option))

    def _require_innermost(self) -> None:
        if not self._is_open:
            raise TransactionError("this transaction has ended")
        if self._inner is not None:
            raise TransactionError("a transaction inside this one is still open")
