"""Which problems and decisions upstream's transforms can express."""

from dataclasses import replace

from tilestep.schedules import rules
from tilestep.schedules.conv.decisions import Pack, Prefetch, Vectorize
from tilestep.schedules.conv.direct import Direct, Matmul
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Extents, Operand, Problem, Task, Window, dense_strides
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.formula import identity
from tilestep.schedules.schedule import Schedule


def resolve(task: Task, schedule: Schedule) -> Plan:
    """As the default rules, on the loops that the op itself has. Raises IllegalDecision."""
    problem = task.problem
    if reason := problem_objection(problem):
        raise IllegalDecision(f"the transform backend {reason}")
    if schedule.family != Direct.family:
        raise IllegalDecision(f"{schedule.algorithm}: the transform backend only rearranges loops")
    if fetch := schedule.first(Prefetch):
        raise IllegalDecision(f"{fetch}: upstream has no transform that prefetches")
    # No transform merges the loops over pixels into one.
    if problem.as_matmul != problem and schedule.algorithm in (None, Matmul()):
        schedule = Schedule((Direct(), *(x for x in schedule if x != Matmul())))
    plan: Plan = rules.resolve(task, schedule)
    if _vector_objection(plan) and not schedule.first(Vectorize):
        longest = "k" if problem.filters >= problem.groups else "g"
        plan = rules.resolve(task, schedule.then(Vectorize(longest)))
    if reason := _vector_objection(plan):
        raise IllegalDecision(f"{Vectorize(plan.vector)}: {reason}")
    unasked = replace(plan, packs=())
    is_offered = {"image": unasked.packs_image, "output": unasked.packs_output}
    for operand in plan.packs:
        if not is_offered.get(operand, plan.vector != "w"):
            raise IllegalDecision(f"{Pack(operand)}: upstream packs only along the vector axis")
    return plan


def problem_objection(problem: Problem) -> str | None:
    if problem.weights is None or problem.combine != "sum":
        return "takes only sums of products"
    if {operand.type for operand, _ in problem.operands} not in ({"f32"}, {"f64"}):
        return "takes f32 and f64 alone"
    formulas = problem.widen_image, problem.widen_weights, problem.epilogue
    if any(formula != identity(problem.compute) for formula in formulas):
        return "takes no other arithmetic beside the sum of products"
    if any(window.spread > 1 for window in problem.windows) or problem.constant_weights:
        return "takes an op as it stands, with its operands as they lie"
    if not all(_is_gapless(*operand) for operand in problem.operands):
        return "takes only ops that use the whole of each operand"
    return "takes no product of two single numbers" if problem.flops <= 2 else None


def is_packed(plan: Plan) -> bool:
    """Upstream packs all operands that lie along the vector axis, or none."""
    is_scattered = any(operand.stride(plan.vector) > 1 for operand, _ in plan.problem.operands)
    return plan.problem.extents[plan.vector] > 1 and (is_scattered or "weights" in plan.packs)


def _is_gapless(operand: Operand, extents: Extents) -> bool:
    is_whole = all(axis in operand.order or extent == 1 for axis, extent in extents.items())
    return is_whole and operand.strides == dense_strides(extents, operand.order)


def _vector_objection(plan: Plan) -> str | None:
    window = plan.problem.window("w")
    slides = plan.vector == "w" and window != Window(window.out, window.out)
    if slides and (window.stride > 1 or is_packed(plan)):
        return "upstream's vectoriser needs the pixels of a window side by side"
    return None
