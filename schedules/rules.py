"""Finishes any prefix of a schedule, by the rules of the family that it chooses."""

from functools import cache

from tilestep.schedules.conv.decisions import RegisterTile, Tile
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.families import families, families_for
from tilestep.schedules.installed import KINDS
from tilestep.schedules.protocols import Depth, FamilyPlan
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.workload import Workload


def resolve(task: Task[Workload], schedule: Schedule) -> FamilyPlan:
    """Check `schedule` and fill in what it leaves open. Raises IllegalDecision with the reason."""
    kind, serving = task.target.kind, families_for(task)
    name = schedule.family if schedule.algorithm else next(iter(serving))
    if name not in families():
        raise IllegalDecision(f"{schedule.algorithm}: no installed package offers this algorithm")
    for decision in schedule:
        if type(decision) in _foreign_to(kind) or name not in families(kind):
            raise IllegalDecision(f"{decision}: this is no decision for a {kind.upper()}")
    if name not in serving:
        raise IllegalDecision(f"{schedule.algorithm}: it computes no {task.problem.kind}")
    return serving[name].resolve(task, schedule)


@cache
def _foreign_to(kind: str) -> set[object]:
    """The types of decision that only other kinds of target have."""

    def types(kind: str) -> set[object]:
        own = families(kind).values()
        staged = {each for family in own for stage in family.stages for each in stage.kinds}
        return {*staged, *(syntax.kind for family in own for syntax in family.words.values())}

    return {each for other in KINDS for each in types(other)} - types(kind)


def decided_depth(schedule: Schedule) -> Depth:
    """The register tile alone if only that is decided. Any other prefix needs its loops."""
    return "tile" if schedule.first(RegisterTile) and not schedule.first(Tile) else "band"
