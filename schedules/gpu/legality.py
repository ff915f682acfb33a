"""What a GPU cannot do: the problems that it does not take, and the plans that pass its limits."""

from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.formula import Formula, identity, inputs_of
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.sizes import unknowns_in

REGISTERS_A_UNIT = 1 << 16
_MOST_UNROLLED = 2048  # products: more would compile slowly, and miss the instruction cache
_MOST_SPLIT = 256
_STEP_TYPES = "f32", "i32", "i1"


def problem_refusal(problem: Problem) -> str | None:
    if unknowns_in(problem):
        return "it has a dynamic size"
    for operand, _ in problem.operands:
        if operand.type != "f32":
            return f"it works on {operand.type}"
    # A pooling may first compute on each element, as a sum of squares does.
    is_plain = problem.widen_image == identity("f32") or (
        problem.weights is None and not any(inputs_of(problem.widen_image))
    )
    if not is_plain or problem.widen_weights != identity("f32"):
        return "it converts its operands"
    return formula_refusal(problem.widen_image) or formula_refusal(problem.epilogue)


def formula_refusal(formula: Formula) -> str | None:
    if wave := next((s.op for s in formula if s.op in ("math.sin", "math.cos")), None):
        return f"its body holds {wave}"  # which the APIs compute only roughly
    return next((f"it computes in {s.type}" for s in formula if s.type not in _STEP_TYPES), None)


def plan_fault(plan: GpuPlan) -> str | None:
    nest, gpu = plan.nest, plan.nest.gpu
    if plan.vector not in (1, 2, 4):
        return "a vector has 1, 2 or 4 values"
    if plan.threads > gpu.most_threads:
        return f"a workgroup has at most {gpu.most_threads} threads on this device"
    if plan.staged and not nest.may_stage:
        return f"{nest.algorithm} stages nothing"
    if plan.buffers > 1 + bool(plan.staged):
        return "there is one buffer, or there are two of what is staged"
    if plan.split > (min(nest.depth, _MOST_SPLIT) if nest.may_split else 1):
        return f"the reduction of {nest.algorithm} cannot be split {plan.split} ways here"
    if plan.step % plan.unroll or plan.unroll % plan.depth_width:
        return "the unrolled terms must divide the step, and be whole vectors"
    if plan.unroll != plan.step and not plan.staged:
        return "without staging, the whole step is unrolled"
    if plan.rows * plan.columns * plan.unroll > _MOST_UNROLLED:
        return f"at most {_MOST_UNROLLED} products may be unrolled"
    if plan.shared_bytes > gpu.l1:
        return f"it needs {plan.shared_bytes} bytes of workgroup memory, of {gpu.l1}"
    if plan.registers > (most := min(gpu.isa.registers, REGISTERS_A_UNIT // plan.threads)):
        return f"a thread needs about {plan.registers} registers, of {most}"
    if 4 * max(plan.temporaries.values(), default=0) > gpu.most_buffer_bytes:
        return "a temporary would be larger than this device's largest buffer"
    return None
