"""A family of convolution algorithms on a CPU: its own nest, under the rules that all share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv import defaults, probe
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.cpu import cost, registers
from tilestep.schedules.cpu.features import ON_A_CPU
from tilestep.schedules.cpu.stages import REGISTER_STAGE, STAGES, UNROLL_STAGE
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.families import families
from tilestep.schedules.measurement import Misses
from tilestep.schedules.protocols import Candidate, Cost, Depth, Family, Features, Part, Stage
from tilestep.schedules.schedule import Schedule, Syntax


@dataclass(frozen=True, eq=False)
class ConvFamily(Family):
    name: str
    nest: Callable[[Task, d.Algorithm], Nest]
    words: Mapping[str, Syntax]
    variants: Callable[[Task, bool], list[d.Algorithm]]
    is_default: bool = True
    stages: Sequence[Stage] = STAGES
    features: Features = ON_A_CPU
    register_stage: int = REGISTER_STAGE
    workload: type[Problem] = Problem

    def stages_for(self, depth: Depth) -> int:
        return UNROLL_STAGE + 1 if depth == "tile" else len(self.stages)

    def offers(self, task: Task, is_forced: bool) -> list[d.Algorithm]:
        return self.variants(task, is_forced)

    def resolve(self, task: Task, schedule: Schedule) -> Plan:
        for algorithm in schedule.all(d.Algorithm):
            if reason := nest_of(task, algorithm).objection():
                raise IllegalDecision(f"{algorithm}: {reason}")
        algorithm = schedule.algorithm or self.unnamed_algorithm(task, schedule)
        return defaults.fill_in(nest_of(task, algorithm), schedule)

    def unnamed_algorithm(self, task: Task, schedule: Schedule) -> d.Algorithm:
        """For a schedule that names none."""
        return self.offers(task, True)[0]

    def spell_out(self, plan: Plan) -> Schedule:
        return defaults.spell_out(plan)

    def carried_over(self, candidate: Candidate, stage: int) -> list[d.Decision]:
        later = super().carried_over(candidate, stage)
        if stage == self.register_stage:
            return [x for x in later if not isinstance(x, d.Unroll)]
        if stage > self.register_stage:
            return later
        # Sizes chosen for other axes mean nothing here.
        task = candidate.plan.nest.task
        is_streamed = task.cold or task.problem.weight_bytes > task.target.l2 // 8
        fetches = [x for x in later if isinstance(x, d.Prefetch) and x != d.Prefetch()]
        return [*[d.Prefetch()] * (is_streamed and task.problem.constant_weights), *fetches]

    def transferable(self, schedule: Schedule) -> Schedule:
        return Schedule(tuple(x for x in schedule if not isinstance(x, d.Pack)))

    def suits_layouts(self, plan: Plan) -> bool:
        return plan.vector == registers.vector_options(plan.nest)[0].axis

    def work(self, task: Task, algorithm: d.Algorithm) -> int:
        return nest_of(task, algorithm).flops

    def estimate(self, plan: Plan) -> Cost:
        return cost.estimate(plan)

    def misses(self, plan: Plan) -> Misses:
        return cost.predicted_misses(plan)

    def part(self, plan: Plan, depth: Depth) -> Part:
        """A band is no task of its own: a compiler steers the op's kernel through it."""
        return probe.register_tile(plan) if depth == "tile" else super().part(plan, depth)


class WordFamily(ConvFamily):
    """Its register tiles multiply words that hold several channels."""

    def part(self, plan: Plan, depth: Depth) -> Part:
        """A register tile by itself would be one of plain products."""
        return super().part(plan, "band")


@lru_cache(maxsize=1024)
def nest_of(task: Task, algorithm: d.Algorithm) -> Nest:
    family = families()[algorithm.family]
    assert isinstance(family, ConvFamily)
    return family.nest(task, algorithm)
