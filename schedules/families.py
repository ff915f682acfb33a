"""Which families of algorithms there are, and which of them serve a task."""

from functools import cache

import msgspec

from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.installed import installed
from tilestep.schedules.protocols import Family
from tilestep.schedules.workload import Workload


def families(kind: str = "cpu") -> dict[str, Family]:
    """Those for this kind of target. The names of every other kind are among the CPU's."""
    return installed(kind)


def families_for(task: Task[Workload]) -> dict[str, Family]:
    """The first applies to every such task, so it stands in where no chosen family does."""
    return _serving(task.problem.kind, task.target.kind)


@cache
def _serving(workload: str, target: str) -> dict[str, Family]:
    return {name: own for name, own in families(target).items() if own.workload.kind == workload}


class _Kinded(msgspec.Struct):
    kind: str = Problem.kind


def workload_of(key: str) -> Workload | None:
    """None if no installed family computes its kind. Raises ValueError for an unsound key."""
    kind = msgspec.json.decode(key, type=_Kinded).kind
    if kind == Problem.kind:
        return Problem.from_key(key)  # without loading the families
    return next((own.workload.from_key(key) for own in _serving(kind, "cpu").values()), None)
