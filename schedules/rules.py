"""Finishes any prefix of a schedule, by the rules of the family that it chooses."""

from tilestep.schedules.conv.decisions import RegisterTile, Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.probe import Part
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.families import families
from tilestep.schedules.protocols import Depth
from tilestep.schedules.schedule import Schedule


def resolve(task: Task, schedule: Schedule) -> Plan:
    """Check `schedule` and fill in what it leaves open. Raises IllegalDecision with the reason."""
    if schedule.family not in families():
        raise IllegalDecision(f"{schedule.algorithm}: no installed package offers this algorithm")
    return families()[schedule.family].resolve(task, schedule)


def decided_depth(schedule: Schedule) -> Depth:
    """The register tile alone if only that is decided. Any other prefix needs its loops."""
    return "tile" if schedule.first(RegisterTile) and not schedule.first(Tile) else "band"


def decided_part(task: Task, schedule: Schedule) -> Part:
    plan = resolve(task, schedule)
    return plan.family.part(plan, decided_depth(schedule))
