"""Finishes any prefix of a schedule, by the rules of the family that it chooses."""

from tilestep.schedules.conv.decisions import RegisterTile, Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.probe import Part
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.families import families
from tilestep.schedules.schedule import Schedule


def resolve(task: Task, schedule: Schedule) -> Plan:
    """Check `schedule` and fill in what it leaves open. Raises IllegalDecision with the reason."""
    if schedule.family not in families():
        raise IllegalDecision(f"{schedule.algorithm}: no installed package offers this algorithm")
    return families()[schedule.family].resolve(task, schedule)


def decided_part(task: Task, schedule: Schedule) -> Part:
    """A band if a cache tile is decided, else the register tile if that is, else the whole op."""
    plan = resolve(task, schedule)
    if schedule.first(Tile):
        return plan.family.part(plan, "band")
    if schedule.first(RegisterTile):
        return plan.family.part(plan, "tile")
    return Part(task, schedule, 1)
