"""The part of a convolution that a partial schedule has decided, as a small problem of its own."""

from dataclasses import replace
from math import lcm, log2

from tilestep.schedules.conv import decisions as d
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
from tilestep.schedules.cpu.cost import estimate
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.formula import identity
from tilestep.schedules.protocols import Part
from tilestep.schedules.schedule import Schedule

# A band lasts about this long: enough to stream through L2 many times, and to be timed well.
_BAND_SECONDS = 0.002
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


def band(plan: Plan) -> Part:
    """A few rows or samples at the real strides, with all that the plan does to them.

    It holds at least one of each cache tile for each thread, so it may be the whole op.
    """
    task, schedule = plan.nest.task, plan.family.spell_out(plan)
    # By the algorithm alone, so that its candidates get one band and share its compiled routines.
    usual = estimate(plan.family.resolve(task, Schedule((plan.nest.algorithm,))))
    count = 2 ** round(log2(max(1, usual.seconds / _BAND_SECONDS)))
    while count > 1:
        problem = _cropped(plan, count)
        # The whole op fetches cold weights once, and not for each band.
        part = replace(task, problem=problem, cold=False)
        if (own := _plan_on(part, plan, schedule)) and problem != task.problem:
            return Part(part, schedule, plan.nest.flops / own.nest.flops, _places(task, problem))
        count //= 2
    return Part(task, schedule, 1)


def _plan_on(part: Task, whole: Plan, schedule: Schedule) -> Plan | None:
    """None if the schedule would mean other loops on the part."""
    try:
        plan = whole.family.resolve(part, schedule)
    except IllegalDecision:
        return None
    is_alike = all(
        plan.covers[axis].size == cover.size and plan.covers[axis].count >= plan.shares.get(axis, 1)
        for axis, cover in whole.covers.items()
    )
    holds_tiles = all(
        plan.inner_trips(tile.axis) == whole.inner_trips(tile.axis)
        for tile in whole.tiles
        if tile.axis in whole.covers
    )
    return plan if is_alike and holds_tiles else None


def _cropped(plan: Plan, count: float) -> Problem:
    """About one part in `count`, cut along the outermost axes."""
    problem = plan.nest.task.problem
    sizes = {}
    for axis in "n" + SPATIAL_AXES:
        extent, window = problem.extents[axis], Window() if axis == "n" else problem.window(axis)
        tile = plan.nest.pixels_a_tile.get(axis) or plan.registers.get(axis, 1)
        step = lcm(tile * plan.shares.get(axis, 1), window.spread)
        # With fewer rows than taps, it would read each input far more often than the whole does.
        wanted = max(round(extent / count), window.kernel) if count > 1.5 else extent
        sizes[axis] = min(extent, round_up(wanted, step))
        count *= sizes[axis] / extent
    depth, rows, columns = (_crop(problem.window(axis), sizes[axis]) for axis in SPATIAL_AXES)
    sized = replace(problem, batch=sizes["n"], windows=(depth, rows, columns))
    output, *extras = (
        Operand.of(x.type, sized.output_extents, x.strides)
        for x in (problem.output, *problem.extras)
    )
    image = Operand.of(problem.image.type, sized.image_extents, problem.image.strides)
    return replace(sized, image=image, output=output, extras=tuple(extras))


def _crop(window: Window, outputs: int) -> Window:
    """From the inside of the image, as most bands are."""
    if outputs == window.out:
        return window
    cut = replace(window, out=outputs, pad=window.pad % window.spread)
    return replace(cut, size=max(1, min(window.size, ceil_div(cut.reach - cut.pad, cut.spread))))


def _places(task: Task, band: Problem) -> tuple[tuple[str, range], ...]:
    whole = task.problem
    places = [("n", range(0, whole.batch - band.batch + 1, band.batch))]
    for axis, all_of_it, cut in zip(SPATIAL_AXES, whole.windows, band.windows, strict=True):
        last = min(all_of_it.out - cut.out, (all_of_it.size - cut.size) * cut.spread // cut.stride)
        places.append((axis, range(0, last + 1, cut.out)))
    return tuple(places)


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
