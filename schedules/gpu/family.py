"""A family of convolution algorithms on a GPU: its own nests, under the rules that all share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tilestep.schedules.conv.decisions import Algorithm, Decision, Unroll
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.gpu import cost, defaults
from tilestep.schedules.gpu.decisions import Buffers, Split, Staging, Step, Vector
from tilestep.schedules.gpu.features import ON_A_GPU
from tilestep.schedules.gpu.legality import problem_refusal
from tilestep.schedules.gpu.plan import GpuNest, GpuPlan
from tilestep.schedules.gpu.stages import REGISTER_STAGE, STAGES
from tilestep.schedules.protocols import Candidate, Cost, Depth, Family, Features, Part, Stage
from tilestep.schedules.schedule import Schedule, Syntax

# A partial run fills the device at least so many times, and lasts at least about so long.
_WAVES, _PART_SECONDS = 2, 0.002
# Decisions that mean something else once the one that they follow has changed.
_DEPENDENT: dict[type, tuple[type, ...]] = {
    Vector: (Unroll,),
    Staging: (Buffers, Step, Unroll),
    Step: (Unroll,),
}


@dataclass(frozen=True, eq=False)
class GpuFamily(Family):
    name: str
    nests: Mapping[type, type[GpuNest]]  # by the type of the algorithm's decision
    words: Mapping[str, Syntax]
    variants: Callable[[Task, bool], list[Algorithm]]
    is_default: bool = True
    stages: Sequence[Stage] = STAGES
    features: Features = ON_A_GPU
    register_stage: int = REGISTER_STAGE
    workload: type[Problem] = Problem

    def offers(self, task: Task, is_forced: bool) -> list[Algorithm]:
        return self.variants(task, is_forced)

    def resolve(self, task: Task, schedule: Schedule) -> GpuPlan:
        algorithm = schedule.algorithm or self.offers(task, True)[0]
        nest = _checked_nest(self.nests[type(algorithm)], task, algorithm)
        return defaults.fill_in(nest, schedule)

    def spell_out(self, plan: GpuPlan) -> Schedule:
        return defaults.spell_out(plan)

    def carried_over(self, candidate: Candidate, stage: int) -> list[Decision]:
        (kind,) = self.stages[stage].kinds
        # The best split follows from the count of workgroups, which the early stages set.
        dropped = _DEPENDENT.get(kind, (Split,) if stage <= self.register_stage + 1 else ())
        later = super().carried_over(candidate, stage)
        return [decision for decision in later if not isinstance(decision, dropped)]

    def work(self, task: Task, algorithm: Algorithm) -> int:
        return self.nests[type(algorithm)](task, algorithm).flops

    def estimate(self, plan: GpuPlan) -> Cost:
        return cost.estimate(plan)

    def part(self, plan: GpuPlan, depth: Depth) -> Part:
        """A band is the first few workgroups of the same code. A register tile cannot run alone."""
        wave = plan.nest.gpu.units * cost.resident_workgroups(plan)
        share = _PART_SECONDS / self.estimate(plan).seconds
        waves = max(_WAVES, round(plan.workgroups / wave * share))
        scale = max(1, plan.workgroups / (waves * wave)) if depth == "band" else 1
        return Part(plan.nest.task, self.spell_out(plan), scale)


@lru_cache(maxsize=1024)
def _checked_nest(kind: type[GpuNest], task: Task, algorithm: Algorithm) -> GpuNest:
    if reason := problem_refusal(task.problem):
        raise IllegalDecision(f"{task.problem} cannot run on a GPU: {reason}")
    if reason := (nest := kind(task, algorithm)).objection():
        raise IllegalDecision(f"{algorithm}: {reason}")
    return nest
