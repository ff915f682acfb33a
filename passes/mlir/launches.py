"""Each kind of launch as code for a CPU. A library and a rehearsal both emit through this."""

from collections.abc import Sequence
from typing import cast

from tilestep.passes.launch.plan import FusedKernel, LayerKernel, MapKernel, Room
from tilestep.passes.mlir.kernels.by_size import convolve_by_size, scratch_for_any_size
from tilestep.passes.mlir.kernels.elementwise import Lookup, Table, elementwise
from tilestep.passes.mlir.kernels.fused import CpuFusion
from tilestep.passes.mlir.kernels.totals import Totals
from tilestep.passes.mlir.kernels.unrounded import Unrounded
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.watched import Watched
from tilestep.schedules.conv.opening import opened
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.sizes import unknowns_in


def plan_of(kernel: LayerKernel, threads: int) -> Plan:
    """As it was tuned, carried over to the sizes and threads that are known only at run time."""
    plan: Plan = kernel.plan
    return opened(plan, kernel.problem, threads) if unknowns_in((kernel.problem, threads)) else plan


def scratch_of(
    kernel: LayerKernel | MapKernel | FusedKernel,
    views: Sequence[View],
    isa: InstructionSet,
    threads: int,
) -> Room | None:
    if isinstance(kernel, LayerKernel):
        count = scratch_for_any_size(kernel.plan, plan_of(kernel, threads))
        return Room(kernel.problem.compute, count)
    if isinstance(kernel, FusedKernel):
        fusion = cast(CpuFusion, kernel.fusion)
        element = views[0].type if isinstance(fusion, Totals) else "f32"
        own = views[: len(views) - kernel.notes_range]
        return Room(element, fusion.scratch(dict(kernel.extents), own, isa, threads))
    return None


def emit(
    kernel: LayerKernel | MapKernel | FusedKernel, views: Sequence[View], threads: int
) -> None:
    """One view for each argument, with constant weights packed, and then any scratch."""
    views = list(views)
    if kernel.notes_range:
        ends = views.pop(-1 if isinstance(kernel, MapKernel) else -2)
        at = 2 if isinstance(kernel, LayerKernel) else 0
        views[at] = Watched(*views[at].parts, ends=ends)
    if isinstance(kernel, LayerKernel):
        image, *others, scratch = (view.laid_out({}) for view in views)
        own = 2 + len(kernel.problem.extras)
        if formula := kernel.rounding:
            image = Unrounded(*image.parts, formula=formula, sources=others[own:], target=image)
        convolve_by_size(kernel.plan, plan_of(kernel, threads), [image, *others[:own], scratch])
    elif isinstance(kernel, FusedKernel):
        result, *sources, scratch = views
        cast(CpuFusion, kernel.fusion).emit(dict(kernel.extents), result, sources, scratch, threads)
    else:
        lookups = [
            Lookup(source, tuple(Table(*each) for each in tables))
            for source, tables in kernel.sources(views)
        ]
        walk = 1 if kernel.walk.is_alone else threads, kernel.walk.is_backwards
        elementwise(dict(kernel.extents), views[0], kernel.formula, lookups, *walk)
