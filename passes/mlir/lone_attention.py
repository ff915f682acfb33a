"""One attention by itself, as the worker calls it."""

from collections.abc import Callable, Sequence

import numpy as np

from tilestep.passes.graph.access import row_major
from tilestep.passes.measure.attention_bench import OPERANDS, extents_of, scale_of
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.mlir.kernels.attention import Attention
from tilestep.passes.mlir.kernels.attention_parts import Formulas
from tilestep.passes.mlir.kernels.builder import Index, Ix, loop
from tilestep.passes.mlir.kernels.routine import Routine, describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.attention.family import AttentionPlan
from tilestep.schedules.attention.problem import AttentionProblem
from tilestep.schedules.formula import FormulaBuilder, identity

_SIGNED_LESS = 2  # a predicate of `arith.cmpi`


def entry(plan: AttentionPlan) -> Routine:
    """Takes a count of calls, the bench's operands and the scratch."""
    extents, views = extents_of(plan.task.problem), []
    for element, axes in OPERANDS[plan.task.problem.mask]:
        strides = row_major([extents[axis] for axis in axes])
        views.append(View(None, element, 0, dict(zip(axes, strides, strict=True))))
    facts = _kernel_of(plan), extents, plan.task.threads
    return describe(_repeat, (Index(None), *facts, [*views, View(None, "f32")]), [])


def as_kernel(plan: AttentionPlan, run: Callable[[int, Sequence[int]], None]) -> Kernel:
    task = plan.task
    scratch = _kernel_of(plan).scratch(extents_of(task.problem), (), task.target.isa, task.threads)
    return Kernel(run, scratch, np.asarray, 0)


def _repeat(
    calls: Ix, kernel: Attention, extents: dict[str, int], threads: int, views: list[View]
) -> None:
    for _ in loop(0, calls):
        kernel.emit(extents, views[0], views[1:-1], views[-1], threads)


def _kernel_of(plan: AttentionPlan) -> Attention:
    return Attention(_formulas(plan.task.problem), plan.task.problem.mask).planned(plan)


def _formulas(problem: AttentionProblem) -> Formulas:
    steps, scale, mask = FormulaBuilder(), scale_of(problem), None
    query, key, value = (steps.finish(steps.input("f32", i)) for i in (1, 2, 3))
    factor = steps.add("const", "f32", literal=scale)
    score = steps.add("arith.mulf", "f32", steps.input("f32", 0), factor)
    if problem.mask != "none":
        added = steps.input("f32", 4)
        if problem.mask == "causal":
            places = steps.input("i32", 4), steps.input("i32", 5)
            is_seen = steps.add("arith.cmpi", "i1", *places, literal=_SIGNED_LESS)
            ends = (steps.add("const", "f32", literal=x) for x in (0.0, -np.inf))
            added = steps.add("arith.select", "f32", is_seen, *ends)
        score, mask = steps.add("arith.addf", "f32", score, added), steps.finish(added)
    slope = scale if problem.is_paired else None
    return Formulas(query, key, value, steps.finish(score), identity("f32"), False, slope, mask)
