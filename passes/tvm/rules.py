"""Which problems and decisions TVM's schedule primitives can express."""

from dataclasses import replace

from tilestep.schedules import rules
from tilestep.schedules.conv.decisions import Prefetch, Tile
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Problem, Task, dense_strides
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.schedule import Schedule

FUNCTIONS = "sqrt", "rsqrt", "floor", "ceil", "exp", "log", "sin", "cos", "tanh", "erf"
_ARITHMETIC = "addf subf mulf divf negf maximumf minimumf maxnumf minnumf cmpf select"
_EPILOGUE_OPS = {"input", "const", "math.absf", *(f"math.{name}" for name in FUNCTIONS)}
_EPILOGUE_OPS |= {f"arith.{name}" for name in _ARITHMETIC.split()}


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
    is_padded = any(window.is_padded for window in plan.problem.windows)
    if is_padded or (is_ragged and plan.vector != "k"):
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
    if problem.accumulate or any(x.strides != dense_strides(n, x.order) for x, n in operands):
        return "takes whole tensors, not memrefs or views"
    if other := next((step.op for step in problem.epilogue if step.op not in _EPILOGUE_OPS), None):
        return f"takes no {other} in an epilogue"
    return None
