"""A plan's register tile, as a small problem of its own."""

from dataclasses import replace

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import (
    SPATIAL_AXES,
    Operand,
    Problem,
    Task,
    Window,
    ceil_div,
)
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import identity
from tilestep.schedules.protocols import Part
from tilestep.schedules.schedule import Schedule

_DEEP = 16  # channels from which the taps no longer matter to a register tile


def register_tile(plan: Plan) -> Part:
    """One register tile on resident data, as a plain sum of products."""
    problem, nest = plan.problem, plan.nest
    sizes = {axis.replace("t", "w"): cover.size for axis, cover in plan.covers.items()}
    windows, unroll = problem.windows, plan.unroll
    channels = min(problem.channels, _DEEP)
    has_taps = nest.reduction_axes != "c"
    if not has_taps or problem.channels >= _DEEP:
        step = (sizes["k"] + sizes["w"]) * sizes.get("g", 1) * size_of(problem.compute)
        resident = max(_DEEP, nest.task.target.l1 * 3 // 4 // step // _DEEP * _DEEP)
        channels = min(resident, nest.depth if has_taps else nest.channels)
        windows, unroll = (Window(),) * 3, {"c": min(channels, unroll.get("c", 1))}
    part = _shrunk(plan, sizes | {"c": channels}, windows)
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


def _shrunk(plan: Plan, sizes: dict[str, int], windows: tuple[Window, ...]) -> Problem:
    """Without padding or epilogue, and already in the layouts that the kernel reads."""
    problem, compute = plan.problem, plan.problem.compute
    unpadded = (
        replace(window, out=sizes.get(axis, 1), pad=0, spread=1)
        for axis, window in zip(SPATIAL_AXES, windows, strict=True)
    )
    depth, rows, columns = (replace(window, size=window.reach) for window in unpadded)
    unset, same = Operand(compute, ()), identity(compute)
    sized = Problem(
        batch=sizes.get("n", 1),
        groups=sizes.get("g", 1),
        channels=sizes["c"],
        filters=sizes["k"],
        windows=(depth, rows, columns),
        image=unset,
        weights=None,
        output=unset,
        constant_weights=problem.weights is not None,
        combine=problem.combine,
        widen_image=same,
        widen_weights=same,
        epilogue=same,
    )
    return replace(
        sized,
        image=Operand.dense(compute, sized.image_extents, plan.packed_order("image")),
        weights=problem.weights and Operand.dense(compute, sized.weight_extents, "gkcqrs"),
        output=Operand.dense(compute, sized.output_extents, plan.packed_order("output")),
    )
