"""A plan's register tile, as a small problem of its own."""

from dataclasses import replace
from typing import Literal

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.plan import PACKED_ORDER, Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, Operand, Problem, Task, Window, ceil_div
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import identity
from tilestep.schedules.protocols import Part
from tilestep.schedules.schedule import Schedule

DEEP = 16  # channels from which the taps no longer matter to a register tile

Pooling = Literal["sum", "max", "min"] | None


def register_tile(plan: Plan) -> Part:
    """One register tile on resident data, as a plain sum of products."""
    problem, nest = plan.problem, plan.nest
    sizes = {axis.replace("t", "w"): cover.size for axis, cover in plan.covers.items()}
    windows, unroll = problem.windows, plan.unroll
    channels = min(problem.channels, DEEP)
    has_taps = nest.reduction_axes != "c"
    if not has_taps or problem.channels >= DEEP:
        step = (sizes["k"] + sizes["w"]) * sizes.get("g", 1) * size_of(problem.compute)
        resident = max(DEEP, nest.task.target.l1 * 3 // 4 // step // DEEP * DEEP)
        channels = min(resident, nest.depth if has_taps else nest.channels)
        windows, unroll = (Window(),) * 3, {"c": min(channels, unroll.get("c", 1))}
    depth, rows, columns = map(_unpadded, windows, (sizes.get(axis, 1) for axis in SPATIAL_AXES))
    counts = sizes.get("n", 1), sizes.get("g", 1), channels, sizes["k"]
    pooling = None if problem.weights else problem.combine
    part = plain(problem.compute, counts, (depth, rows, columns), plan.vector, pooling)
    decisions = Schedule().then(
        d.Vectorize(plan.vector, plan.lanes),
        d.RegisterTile(**{axis: size for axis, size in sizes.items() if size > 1}),
        *(d.Unroll(axis, factor) for axis, factor in unroll.items()),
    )
    # A vector with idle lanes takes as long as a full one.
    extent = nest.extents[plan.vector]
    idle = ceil_div(extent, plan.lanes) / extent * sizes[plan.vector]
    idle /= ceil_div(sizes[plan.vector], plan.lanes)
    scale = nest.flops * idle / part.flops / plan.workers
    return Part(Task(part, nest.task.target), decisions, scale)


def _unpadded(window: Window, outputs: int) -> Window:
    window = replace(window, out=outputs, pad=0, spread=1)
    return replace(window, size=window.reach)


def plain(
    compute: str,
    counts: tuple[int, int, int, int],
    windows: tuple[Window, Window, Window],
    vector: str,
    pooling: Pooling = None,
) -> Problem:
    """Without an epilogue, and in the layouts that a kernel with this vector axis reads."""
    unset, same, order = Operand(compute, ()), identity(compute), PACKED_ORDER[vector]
    sized = Problem(*counts, windows, unset, None, unset, not pooling, pooling or "sum")
    return replace(
        sized,
        image=Operand.dense(compute, sized.image_extents, order.format("c")),
        weights=None if pooling else Operand.dense(compute, sized.weight_extents, "gkcqrs"),
        output=Operand.dense(compute, sized.output_extents, order.format("k")),
        widen_image=same,
        widen_weights=same,
        epilogue=same,
    )
