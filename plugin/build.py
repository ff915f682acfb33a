"""What each layer of a network is built with: its arrangement if it has one, else its choices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.network import Network, Site, Tunable
from tilestep.plugin.arranging import Arranged, recorded_arrangement
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import recorded_choices
from tilestep.schedules.continuation import continued
from tilestep.schedules.conv.direct import Direct, Matmul
from tilestep.schedules.conv.multiply import PAIR_AND_FMA
from tilestep.schedules.conv.opening import on_its_packing, packing_of
from tilestep.schedules.conv.other_sizes import PROMPT_ROWS, TOKEN_ROWS, pixels_of, with_rows
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.measurement import Timed
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.search.choice import Choice

_FAR_APART = 8


class Build:
    """A layer's measured winner always stays. Any other schedule shares a packing if it can."""

    def __init__(
        self,
        choices: Mapping[Task, Choice],
        arranged: Arranged | None,
        prompts: Mapping[int, Plan] = {},
    ) -> None:
        """`prompts` are plans for more rows than any named shape has, by their nodes."""
        self._choices, self._prompts = choices, prompts
        self._nodes = arranged.latest.nodes if arranged else ()
        self.ways = tuple(node.way for node in self._nodes)
        self.arena = arranged.latest.arena if arranged else None
        self.moves = arranged.moves if arranged else []

    def schedule_of(self, site: Site) -> Schedule:
        return self.choice_of([site]).schedule

    def layout_of(self, site: Site) -> str | None:
        return self.ways[site.node].layout if self.ways else None

    def choice_of(self, sites: Sequence[Site]) -> Choice:
        """Of sites that run the same code. In an arrangement, the time is that in their places."""
        site, choice = sites[0], self._alone(sites)
        problem = site.task.problem
        if site.decided or not isinstance(problem, Problem) or not problem.constant_weights:
            return choice
        if self._choices[site.task].origin == "measured":
            return choice
        try:
            if problem.is_matrix_product:
                schedule = self._on_one_packing(site, choice.schedule)
            else:
                schedule = self._as_its_twin(site, choice)
        except IllegalDecision:
            return choice
        if schedule == choice.schedule:
            return choice
        origin = "guessed" if choice.origin == "measured" else choice.origin
        return Choice(schedule, origin, None, choice.trials)

    def _alone(self, sites: Sequence[Site]) -> Choice:
        site, choice = sites[0], self._choices[sites[0].task]
        if not isinstance(site.task.problem, Problem):
            return choice  # no arrangement holds a fused kernel's schedule
        # Equal layers share one choice, but a partial lowering may have treated them apart.
        own = site.decided and continued(site.task, choice.schedule, site.decided)
        if own and own != choice.schedule:
            return Choice(own, "guessed", None, choice.trials)
        if not self._nodes:
            return choice
        nodes = [self._nodes[site.node] for site in sites]
        timed = Timed(fmean(node.seconds for node in nodes), nodes[0].error)
        schedule = Schedule.parse(nodes[0].schedule or "")
        return replace(choice, schedule=schedule, origin="measured", timed=timed)

    def _on_one_packing(self, site: Site, own: Schedule) -> Schedule:
        """That of the most rows, whose speed rests on it. Few rows stream any packing alike."""
        copies = [each for each in site.copies if each.task in self._choices]
        prompts = [self._prompts[each.node] for each in copies if each.node in self._prompts]
        if not prompts and not any(each.twin for each in copies):
            return own
        plans = [resolve(each.task, self._alone([each]).schedule) for each in copies] + prompts
        if len(set(map(packing_of, plans))) == 1:
            return own
        for leader in sorted(plans, key=lambda plan: -plan.problem.flops):
            if shared := on_its_packing(leader, site.task):
                ours, theirs = (packing_of(resolve(site.task, x)) for x in (own, shared))
                return own if ours == theirs else self._in_any_layout(site, shared)
        return own

    def _in_any_layout(self, site: Site, schedule: Schedule) -> Schedule:
        is_moved = self.layout_of(site) and schedule.algorithm == Matmul()
        return Schedule((Direct(), *list(schedule)[1:])) if is_moved else schedule

    def _as_its_twin(self, site: Site, choice: Choice) -> Schedule:
        """A guess does not justify a second packing of the weights, unless sizes are far apart."""
        twin = site.twin
        if twin is None or choice.origin == "measured":
            return choice.schedule
        if site.task.problem.flops > _FAR_APART * twin.task.problem.flops:
            return choice.schedule
        resolve(site.task, schedule := self.schedule_of(twin))
        return schedule


def recorded_build(network: Tunable, choices: Mapping[Task, Choice], options: Options) -> Build:
    arranged = recorded_arrangement(network, options)
    untuned = [site.task for site in network.sites if site.task not in choices]
    choices = {**choices, **recorded_choices(untuned, options, network.decided)}
    if arranged or options.backend != MLIR.name or not isinstance(network, Network):
        return Build(choices, arranged)
    return Build(choices, None, _plans_for_prompts(network, choices, options))


def _plans_for_prompts(
    network: Network, choices: Mapping[Task, Choice], options: Options
) -> dict[int, Plan]:
    prompts = {
        site.node: replace(site.task, problem=problem)
        for site in network.sites
        if _is_a_guessed_token(site, choices)
        if isinstance(node := network.layout(()).nodes[site.node], Convolution)
        if (problem := with_rows(node.problem, PROMPT_ROWS))
    }
    own = recorded_choices(list(prompts.values()), options)
    plans = {node: resolve(task, own[task].schedule) for node, task in prompts.items()}
    # On any other packing, the token's own tile grows to a prompt's.
    return {node: plan for node, plan in plans.items() if plan.nest.multiply == PAIR_AND_FMA}


def _is_a_guessed_token(site: Site, choices: Mapping[Task, Choice]) -> bool:
    """It waits for memory on any packing, so it may as well take the one that suits a prompt."""
    task, is_guess = site.task, choices[site.task].origin != "measured"
    is_token = all(pixels_of(each.task.problem) <= TOKEN_ROWS for each in site.copies)
    weights = task.problem.weights  # narrower ones would be widened for a prompt
    return is_guess and is_token and task.cold and weights is not None and weights.type == "f32"
