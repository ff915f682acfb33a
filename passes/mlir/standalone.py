"""One convolution by itself, as the worker calls it."""

from collections.abc import Callable, Sequence
from functools import partial

from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.mlir.kernels import boxes, packing
from tilestep.passes.mlir.kernels.builder import Index, Ix, loop
from tilestep.passes.mlir.kernels.convolution import buffer_types, convolution, scratch_parts
from tilestep.passes.mlir.kernels.routine import Routine, describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan


def entry(plan: Plan, *, is_steered: bool = False) -> Routine:
    """Takes a count of calls and the buffers. A steered one then takes its boxes and its dials."""
    buffers = [View(None, element) for element in buffer_types(plan)]
    table = [View(None, boxes.ELEMENT)] * is_steered
    return describe(_repeat, (Index(None), plan, buffers, *table), [])


def _repeat(calls: Ix, plan: Plan, buffers: list[View], table: View | None = None) -> None:
    for _ in loop(0, calls):
        convolution(plan, buffers, table)


def as_kernel(plan: Plan, run: Callable[[int, Sequence[int]], None]) -> Kernel:
    return Kernel(
        run,
        sum(scratch_parts(plan).values()),
        partial(packing.packed_for_kernel, plan),
        packing.packed_size(plan) if plan.nest.task.problem.constant_weights else 0,
    )
