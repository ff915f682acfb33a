"""What tuning is measured against: kernels in which each thread computes one output."""

from contextlib import suppress

from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

_PLAIN = "vector(1) registers(k=1,p=1) staging(none) step(1) split(1)"


def one_thread_an_output(task: Task) -> list[Schedule]:
    """In a few spellings, of which the fastest counts."""
    found = []
    for algorithm in ("depthwise", "pointwise"):
        for workgroup in ("", "workgroup(k=64,p=1)", "workgroup(k=8,p=8)"):
            with suppress(IllegalDecision):
                plan = resolve(task, Schedule.parse(f"{algorithm} {_PLAIN} {workgroup}"))
                found.append(plan.family.spell_out(plan))
    return list(dict.fromkeys(found))
