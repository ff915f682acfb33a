"""What the records of other tasks suggest for this one."""

from collections.abc import Sequence

from tilestep.schedules.backend import Backend, rules_of
from tilestep.schedules.continuation import Continuation
from tilestep.schedules.conv.problem import AnyTask
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.schedules.workload import Workload
from tilestep.search.store import Store
from tilestep.search.trial import History

_SIMILAR = 2.1  # by `Workload.unlikeness`


def recorded_history(
    task: AnyTask,
    families: Sequence[str],
    backend: Backend,
    store: Store,
    decided: Schedule | None = None,
) -> History:
    """With `decided`, of the schedules that keep those decisions."""
    rules = rules_of(backend)
    space = (
        Continuation(task, families, decided, rules) if decided else Space(task, families, rules)
    )
    history = History(space)
    for trial in store.trials(task, backend.name, backend.version):
        history.add(trial)
    return history


def borrow(space: Space, backend: Backend, store: Store) -> Candidate | None:
    """The winner of a recorded problem of the same sizes, in another layout or epilogue."""
    for sibling in store.siblings(space.task, backend.name, backend.version):
        best = recorded_history(sibling, space.families, backend, store).best
        if best is not None and (candidate := space.adopt(best[0].schedule)):
            return candidate
    return None


def adapt(start: Candidate, space: Space, backend: Backend, store: Store) -> Candidate | None:
    """`start` with each decision that fits of the winner of the most similar recorded problem."""
    problem: Workload = space.task.problem
    others = store.relatives(space.task, backend.name, backend.version)
    nearest = min(others, key=lambda task: problem.unlikeness(task.problem), default=None)
    if nearest is None or problem.unlikeness(nearest.problem) > _SIMILAR:
        return None
    best = recorded_history(nearest, space.families, backend, store).best
    if best is None or best[0].schedule.algorithm not in space.algorithms:
        return None
    for stage in range(len(space.stages)):
        start = space.substitute(start, stage, best[0].parts[stage]) or start
    return start
