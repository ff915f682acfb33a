"""What each layer of a network is built with: its arrangement if it has one, else its choices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from tilestep.passes.mlir.network import Site
from tilestep.plugin.arranging import Arranged
from tilestep.schedules.continuation import continued
from tilestep.schedules.conv.opening import on_its_packing
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.measurement import Timed
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.search.choice import Choice

_FAR_APART = 8


class Build:
    def __init__(self, choices: Mapping[Task, Choice], arranged: Arranged | None) -> None:
        self._choices = choices
        self._nodes = arranged.latest.nodes if arranged else ()
        self.layouts = tuple(node.layout for node in self._nodes)
        self.arena = arranged.latest.arena if arranged else None
        self.moves = arranged.moves if arranged else []

    def schedule_of(self, site: Site) -> Schedule:
        return self.choice_of([site]).schedule

    def layout_of(self, site: Site) -> str | None:
        return self.layouts[site.node] if self.layouts else None

    def choice_of(self, sites: Sequence[Site]) -> Choice:
        """Of sites that run the same code. In an arrangement, the time is that in their places."""
        site, choice = sites[0], self._choices[sites[0].task]
        if not isinstance(site.task.problem, Problem):
            return choice  # no arrangement holds a fused kernel's schedule
        # Equal layers share one choice, but a partial lowering may have treated them apart.
        own = site.decided and continued(site.task, choice.schedule, site.decided)
        if own and own != choice.schedule:
            return Choice(own, "guessed", None, choice.trials)
        if not self._nodes:
            return choice if own else self._sharing_weights(site, choice)
        nodes = [self._nodes[site.node] for site in sites]
        timed = Timed(fmean(node.seconds for node in nodes), nodes[0].error)
        schedule = Schedule.parse(nodes[0].schedule or "")
        return replace(choice, schedule=schedule, origin="measured", timed=timed)

    def _sharing_weights(self, site: Site, choice: Choice) -> Choice:
        """A guess does not justify a second packing of the weights, unless sizes are far apart."""
        problem, twin = site.task.problem, site.twin
        if twin is None or choice.origin == "measured" or not problem.constant_weights:
            return choice
        schedule = self.schedule_of(twin)
        if grown := on_its_packing(resolve(twin.task, schedule), site.task):
            schedule = grown
        elif problem.flops > _FAR_APART * twin.task.problem.flops:
            return choice
        try:
            resolve(site.task, schedule)
        except IllegalDecision:
            return choice
        return replace(choice, schedule=schedule)
