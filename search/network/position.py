"""An arrangement with all that a move needs to know about it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from tilestep.schedules.arrangement import Arrangeable, Arrangement, Way
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.trial import History


@dataclass(frozen=True)
class Position:
    network: Arrangeable
    arrangement: Arrangement
    histories: Mapping[Task, History]  # of the outline's tasks
    space_of: Callable[[Task], Space]

    @cached_property
    def tasks(self) -> dict[int, Task]:
        tasks = self.network.tasks(self.arrangement.layouts)
        return {node: task for node, task in enumerate(tasks) if task}

    @cached_property
    def kernels(self) -> dict[int, tuple[Task, Schedule]]:
        pairs = ((node, self.arrangement.schedules[node]) for node in self.tasks)
        return {node: (self.tasks[node], s) for node, s in pairs if s is not None}

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        """Nodes that run the same code move together: one compilation, and more to time."""
        groups: dict[tuple[Task, Schedule], list[int]] = {}
        for node, kernel in self.kernels.items():
            groups.setdefault(kernel, []).append(node)
        return list(map(tuple, groups.values()))

    @cached_property
    def plans(self) -> dict[int, Plan]:
        return {node: self.candidate(node).plan for node in self.tasks}

    @cached_property
    def edges(self) -> list[tuple[int, int]]:
        """From each layer to each layer that reads its result."""
        readers = self.network.outline.readers
        return [(node, r) for node in self.tasks for r in readers[node] if r in self.tasks]

    def space(self, node: int) -> Space:
        return self.space_of(self.tasks[node])

    def candidate(self, node: int) -> Candidate:
        return self.space(node).complete(self.kernels[node][1])

    def history(self, node: int) -> History:
        task = self.network.outline.tasks[node]
        assert task is not None
        return self.histories[task]

    def fitted(self, task: Task, candidate: Candidate) -> Schedule:
        """The nearest schedule for the same layer in other layouts."""
        space = self.space_of(task)
        if _contiguous_axes(task) == _contiguous_axes(candidate.plan.nest.task):
            with suppress(IllegalDecision):
                return space.complete(candidate.schedule).schedule
        return (space.adopt(candidate.schedule) or space.first_guess()).schedule

    def after(self, ways: Mapping[int, Way], schedules: Mapping[int, Schedule]) -> Arrangement:
        """A layer whose operands now lie otherwise gets its schedule fitted to them."""
        moved = self.arrangement.changed(ways, schedules)
        fitted = {
            node: self.fitted(task, self.space(node).complete(schedule))
            for node, task in enumerate(self.network.tasks(moved.layouts))
            if task and task != self.tasks[node] and (schedule := moved.schedules[node]) is not None
        }
        return moved.changed({}, fitted)


def _contiguous_axes(task: Task) -> list[list[str]]:
    operands = task.problem.image, task.problem.output
    return [[axis for axis, stride in x.layout if stride == 1] for x in operands]
