"""What the records of other tasks suggest for this one."""

from collections.abc import Sequence
from math import inf, log2

from tilestep.schedules.backend import Backend, rules_of
from tilestep.schedules.continuation import Continuation
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Candidate, Space
from tilestep.search.store import Store
from tilestep.search.trial import History

# In doublings of a size, added over all sizes.
_SIMILAR = 2.1


def recorded_history(
    task: Task,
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
    problem = space.task.problem
    others = store.relatives(space.task, backend.name, backend.version)
    nearest = min(others, key=lambda task: _unlikeness(problem, task.problem), default=None)
    if nearest is None or _unlikeness(problem, nearest.problem) > _SIMILAR:
        return None
    best = recorded_history(nearest, space.families, backend, store).best
    if best is None or best[0].plan.nest.algorithm not in space.algorithms:
        return None
    for stage in range(len(space.stages)):
        start = space.substitute(start, stage, best[0].parts[stage]) or start
    return start


def _unlikeness(a: Problem, b: Problem) -> float:
    def kind(p: Problem) -> object:
        windows = [(w.kernel, w.stride, w.dilation, w.spread) for w in p.windows]
        return windows, p.compute, p.weights is None, p.constant_weights, p.image.stride("w") == 1

    if kind(a) != kind(b) or a.sizes_key == b.sizes_key:
        return inf
    # The batch only adds an outer loop.
    return sum(
        abs(log2(n / b.extents[axis])) / (1 + 3 * (axis == "n")) for axis, n in a.extents.items()
    )
