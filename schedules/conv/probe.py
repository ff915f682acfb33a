"""The part of a convolution that a partial schedule has decided, as a small problem of its own."""

from dataclasses import dataclass, replace
from math import prod

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.defaults import resolve
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import (
    SPATIAL_AXES,
    Operand,
    Problem,
    Task,
    Window,
    ceil_div,
    round_up,
)
from tilestep.schedules.conv.strassen import ALIGNMENT
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import identity
from tilestep.schedules.schedule import Schedule

_DEEP = 16  # channels from which the taps no longer matter to a register tile


@dataclass(frozen=True)
class Part:
    task: Task
    schedule: Schedule
    scale: float  # how many such parts the whole op is, on each thread


def decided_part(task: Task, schedule: Schedule) -> Part:
    """One cache tile if there is one, else one register tile on resident data, else all of it."""
    plan = resolve(task, schedule)
    if schedule.first(d.Tile):
        return _cache_tile(plan)
    if schedule.first(d.RegisterTile):
        return _register_tile(plan)
    return Part(task, schedule, 1)


def _register_tile(plan: Plan) -> Part:
    problem, nest = plan.problem, plan.nest
    sizes = {axis.replace("t", "w"): cover.size for axis, cover in plan.covers.items()}
    windows, unroll = problem.windows, plan.unroll
    channels = min(problem.channels, _DEEP)
    if nest.is_transformed or problem.channels >= _DEEP:
        step = (sizes["k"] + sizes["w"]) * sizes.get("g", 1) * size_of(problem.compute)
        resident = max(_DEEP, nest.task.target.l1 * 3 // 4 // step // _DEEP * _DEEP)
        channels = min(resident, nest.channels if nest.is_transformed else nest.depth)
        windows, unroll = (Window(),) * 3, {"c": min(channels, unroll.get("c", 1))}
    part = _shrunk(plan, sizes | {"c": channels}, windows)
    decisions = Schedule().then(
        d.Direct(),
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


def _cache_tile(plan: Plan) -> Part:
    nest = plan.nest
    sizes = {a: min(n, plan.inner_trips(a) * plan.covers[a].size) for a, n in nest.extents.items()}
    share = prod(nest.extents.values()) / prod(sizes.values())
    registers = {axis: min(size, sizes[axis]) for axis, size in plan.registers.items()}
    if nest.is_strassen:
        sizes |= {"w": 2 * sizes.pop("t"), "k": round_up(2 * sizes["k"], 2 * ALIGNMENT)}
    elif nest.is_transformed:
        rows, columns = nest.filterings
        tiles = sizes.pop("t")
        sizes |= {"h": rows.outputs, "w": tiles * columns.outputs}
    part = _shrunk(plan, sizes | {"c": plan.channel_block}, plan.problem.windows)
    decisions = Schedule().then(
        nest.algorithm if nest.is_transformed else d.Direct(),
        d.Vectorize(plan.vector, plan.lanes),
        d.RegisterTile(**registers),
        *(d.Unroll(a, min(n, part.extents[a])) for a, n in plan.unroll.items()),
        d.Reorder(*plan.order),
    )
    scale = share * plan.problem.channels / plan.channel_block / plan.workers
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
