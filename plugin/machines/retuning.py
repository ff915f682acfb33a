"""Tunes a model's layers on simulated machines: the simulator picks among the prior's best."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product

from tilestep.passes.measure.cores import usable_count
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.network import Network
from tilestep.passes.simulated.terms import Chore, Loops, Terms, chore_terms, layer_terms
from tilestep.passes.simulated.work import CountedWork
from tilestep.plugin.machines.host import HostCalibration
from tilestep.plugin.machines.stalls import Stalls
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import prior_for
from tilestep.schedules.conv.decisions import Parallel
from tilestep.schedules.conv.problem import Problem, Task, task_in_network
from tilestep.schedules.cpu.machine import Machine
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.limits import MOST_COMPILE_SECONDS
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space, leaders
from tilestep.search.prior.guesses import ranked_pool

# The simulator is as sure as the prior that it builds on, so further trials would find its flaws.
_TRIALS = 2


@dataclass(frozen=True)
class Simulated:
    """One op on one machine."""

    terms: Terms
    kept: Terms  # with the schedule that it has today
    schedule: Schedule | None = None


_Found = dict[tuple[Machine, Problem], Simulated]
# By layer, instruction set and whether it has threads: their count, and each algorithm's best.
_Leaders = dict[tuple[Problem, str, bool], tuple[int, list[Schedule]]]


class Retuner:
    """Its times stay in memory, so no store and no prior ever sees them."""

    def __init__(
        self, network: Network, work: Sequence[CountedWork], host: HostCalibration, options: Options
    ):
        self._work, self._options, self._prior = work, options, prior_for(options)
        self._correction, self._loops = host.correction, Loops()
        self._stalls = Stalls(network, work, options, host.machine)
        layers = [(each.what, each.count) for each in work if isinstance(each.what, Problem)]
        self._weight_bytes = sum(problem.weight_bytes * count for problem, count in layers)
        self._leaders: _Leaders = {}
        # Layers of the same sizes share one search.
        self._groups: dict[str, dict[Problem, None]] = {}
        for problem, _ in layers:
            self._groups.setdefault(problem.sizes_key, {})[problem] = None

    def simulate(
        self, machines: Sequence[Machine], today: Mapping[Problem, Schedule]
    ) -> list[list[Simulated]]:
        """For each machine, each op of the work. Each core takes some layers through all."""
        groups = [list(group) for group in self._groups.values()]
        shares = min(usable_count(), len(groups))
        jobs = [partial(self._share, groups[i::shares], machines, today) for i in range(shares)]
        done = isolated(jobs, "the simulation", MOST_COMPILE_SECONDS * len(machines))
        self._loops |= ChainMap(*(loops for _, loops, _ in done))
        self._leaders |= ChainMap(*(leaders for _, _, leaders in done))
        found = ChainMap(*(each for each, _, _ in done))

        def on(machine: Machine, each: CountedWork, stalls: float) -> Simulated:
            if isinstance(each.what, Chore):
                terms = chore_terms(each.what, machine.target)._replace(stalls=stalls)
                return Simulated(terms, terms)
            op = found[machine, each.what]
            terms, kept = (x._replace(stalls=stalls) for x in (op.terms, op.kept))
            return Simulated(terms, kept, op.schedule)

        return [
            list(map(partial(on, each), self._work, self._stalls.on(each))) for each in machines
        ]

    def _share(
        self,
        groups: list[list[Problem]],
        machines: Sequence[Machine],
        today: Mapping[Problem, Schedule],
    ) -> tuple[_Found, Loops, _Leaders]:
        found: _Found = {}
        for group, machine in product(groups, machines):
            sibling = None
            for problem in group:
                task = task_in_network(problem, self._weight_bytes, machine.target, machine.cores)
                found[machine, problem] = own = self._tuned(task, today.get(problem), sibling)
                sibling = sibling or own.schedule
        own_problems = {problem for group in groups for problem in group}
        leaders = {key: each for key, each in self._leaders.items() if key[0] in own_problems}
        return found, self._loops, leaders

    def _tuned(self, task: Task, today: Schedule | None, sibling: Schedule | None) -> Simulated:
        space = Space(task, self._options.algorithms)
        kept = _carried_over(today, space) if today else None
        borrowed = space.adopt(sibling) if sibling else None
        hopefuls = [borrowed] if borrowed else self._hopefuls(space)
        tried = list(dict.fromkeys(filter(None, (kept, *hopefuls))))
        scored = zip(tried, self._prior.scores(tried).tolist(), strict=True)
        terms = [layer_terms(candidate, score, self._loops) for candidate, score in scored]
        best = int(self._correction.seconds(terms).argmin())
        return Simulated(terms[best], terms[0 if kept else best], tried[best].schedule)

    def _hopefuls(self, space: Space) -> list[Candidate]:
        """The best of the likeliest algorithms. The search starts from the last such machine's."""
        task = space.task
        key = task.problem, task.target.isa.name, task.threads > 1
        threads, earlier = self._leaders.get(key, (0, []))
        if threads != task.threads:
            earlier = [
                Schedule().then(*(x for x in s if not isinstance(x, Parallel))) for s in earlier
            ]
        known = [_carried_over(schedule, space) for schedule in earlier if space.allows(schedule)]
        best = leaders(ranked_pool(space, self._prior.scores, known))
        self._leaders[key] = task.threads, [each.schedule for each in best]
        return best[:_TRIALS]


def _carried_over(schedule: Schedule, space: Space) -> Candidate:
    """The schedule, without those of its decisions that this machine cannot follow."""
    with suppress(IllegalDecision):
        if space.allows(schedule):
            return space.complete(schedule)
    kept = Schedule()
    for decision in schedule:
        with suppress(IllegalDecision):
            if space.allows(longer := kept.then(decision)):
                space.complete(longer)
                kept = longer
    return space.complete(kept if kept.algorithm else Schedule((space.algorithms[0],)).then(*kept))
