"""Which problems and decisions TVM's schedule primitives can express."""

from dataclasses import replace

from tilestep.schedules import rules
from tilestep.schedules.conv.decisions import Prefetch, Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Extents, Operand, Problem, Task, dense_strides
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.schedule import Schedule


def resolve(task: Task, schedule: Schedule) -> Plan:
    """As the default rules, with the copies that TVM needs. Raises IllegalDecision."""
    if reason := problem_objection(task.problem):
        raise IllegalDecision(f"the TVM backend {reason}")
    for decision in schedule:
        if isinstance(decision, Prefetch):
            raise IllegalDecision(f"{decision}: TVM has no primitive that prefetches")
        if isinstance(decision, Tile) and decision.axis == "c":
            raise IllegalDecision(f"{decision}: TVM cannot resume a register tile's partial sums")
    plan: Plan = rules.resolve(task, schedule)
    if plan.nest.is_transformed:
        raise IllegalDecision(f"{plan.nest.algorithm}: TVM's primitives only rearrange loops")
    # TVM has no edge tiles and no masks, so it reads padding and idle lanes from a copy.
    is_ragged = plan.covers[plan.vector].short > 0
    packs = set(plan.packs)
    if any(window.is_padded for window in plan.problem.windows) or (
        is_ragged and plan.vector != "k"
    ):
        packs.add("image")
    if plan.problem.weights and is_ragged and plan.vector != "w":
        packs.add("weights")
    return replace(plan, packs=tuple(sorted(packs)))


def problem_objection(problem: Problem) -> str | None:
    operands = problem.operands
    types = {x.type for x, _ in operands} | {step.type for step in problem.epilogue} - {"i1"}
    if types != {"f32"} or len(problem.widen_image) > 1 or len(problem.widen_weights) > 1:
        return "takes f32 alone"
    if any(window.spread > 1 for window in problem.windows):
        return "takes no transposed convolution"
    if problem.accumulate or not all(_is_gapless(*operand) for operand in operands):
        return "takes whole tensors, not memrefs or views"
    if any(step.op in ("arith.andi", "arith.ori", "arith.xori") for step in problem.epilogue):
        return "takes no logic in an epilogue"
    if any(step.op == "math.roundeven" for step in problem.epilogue):
        return "takes no rounding in an epilogue"
    return None


def memory_order(operand: Operand) -> str:
    """Its axes longer than 1, outermost first."""
    return "".join(sorted(operand.strides, key=operand.stride, reverse=True))


def _is_gapless(operand: Operand, extents: Extents) -> bool:
    return operand.strides == dense_strides(extents, memory_order(operand))
