"""The part of a search space that keeps the decisions which a user has already made."""

from collections.abc import Sequence

from tilestep.schedules.backend import Rules
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.protocols import FamilyPlan, Option
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space


class Continuation(Space):
    """Every schedule is read with `decided` in the place of its own decisions on those subjects."""

    def __init__(
        self, task: Task, families: Sequence[str] | None, decided: Schedule, rules: Rules = resolve
    ) -> None:
        """Raises IllegalDecision if the decisions do not suit the task."""
        implied = rules(task, decided).nest.algorithm
        self._plain_rules = rules
        # Another algorithm would give an axis of pixels another meaning.
        is_bound = decided.algorithm is None and not _axes(decided) <= set("gkc")
        self._decided = Schedule((implied, *decided)) if is_bound else decided
        super().__init__(task, None if self._decided.algorithm else families, self._continued)
        if self._decided.algorithm:
            self.algorithms = [implied]

    def allows(self, schedule: Schedule) -> bool:
        """A recorded schedule counts only if the decisions would not have changed it."""
        if not super().allows(schedule):
            return False
        own = self._plain_rules(self.task, schedule)
        is_whole = own.family.spell_out(own) == schedule
        return not is_whole or self.complete(schedule).schedule == schedule

    def options(self, plan: FamilyPlan, stage: int) -> list[Option]:
        part_of, offered = plan.family.stages[stage].part_of, super().options(plan, stage)
        return list(dict.fromkeys(part_of(overruled(Schedule(o), self._decided)) for o in offered))

    def _continued(self, task: Task, schedule: Schedule) -> FamilyPlan:
        return self._plain_rules(task, overruled(schedule, self._decided))


def overruled(schedule: Schedule, decided: Schedule) -> Schedule:
    """`decided`, and then what the schedule says on other subjects."""
    subjects = set(map(_subject, decided))
    return decided.then(*(x for x in schedule if _subject(x) not in subjects))


def continued(task: Task, schedule: Schedule, decided: Schedule) -> Schedule:
    """The schedule, changed as little as it takes to keep the decisions."""
    space = Continuation(task, None, decided)
    try:
        return space.complete(schedule).schedule
    except IllegalDecision:
        return space.first_guess().schedule


def _subject(decision: d.Decision) -> object:
    if isinstance(decision, d.Algorithm):
        return d.Algorithm
    if isinstance(decision, d.Tile | d.Unroll):
        return type(decision), decision.axis
    return decision if isinstance(decision, d.Pack | d.Prefetch) else type(decision)


def _axes(schedule: Schedule) -> set[str]:
    sized = [*schedule.all(d.Parallel), *schedule.all(d.RegisterTile)]
    return {
        *(tile.axis for tile in schedule.all(d.Tile)),
        *(axis for order in schedule.all(d.Reorder) for axis in order.axes),
        *(axis for decision in sized for axis, _ in decision.sizes),
    }
