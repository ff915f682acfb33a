"""From sizes that are known only at run time to a task to tune, and from its plan back to them."""

from dataclasses import fields, replace

from tilestep.schedules.conv.decisions import Prefetch, RegisterTile, Reorder, Vectorize
from tilestep.schedules.conv.direct import Direct, DirectNest
from tilestep.schedules.conv.plan import Plan, registers_needed
from tilestep.schedules.conv.problem import (
    NEUTRAL,
    SPATIAL_AXES,
    TAP_OF,
    Extents,
    Operand,
    Problem,
    Task,
    Window,
    round_up,
)
from tilestep.schedules.cpu.stages import worth_fetching
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import is_open, typical, unknowns_in

_MOST_GROWN_ROWS = 12
_LIGHT_WEIGHTS = 5  # times L2; with more, the products hide the wait for the pixels
_FEWEST_SHARING_ROWS = 4  # with fewer, a tile waits for its weights


def at_typical_sizes(problem: Problem) -> Problem:
    """Equal to the problem of a source that has those sizes, so the two share their records."""
    if not unknowns_in(problem):
        return problem
    depth, rows, columns = (
        Window(*(max(0, typical(getattr(window, each.name))) for each in fields(Window)))
        for window in problem.windows
    )
    counts = map(typical, (problem.batch, problem.groups, problem.channels, problem.filters))
    sized = replace(
        problem,
        windows=(depth, rows, columns),
        **dict(zip(("batch", "groups", "channels", "filters"), counts, strict=True)),  # type: ignore[arg-type]
    )

    def operand(old: Operand, extents: Extents) -> Operand:
        return Operand.of(old.type, extents, {axis: typical(n) for axis, n in old.layout})

    is_padded = any(window.is_padded for window in sized.windows)
    return replace(
        sized,
        image=operand(problem.image, sized.image_extents),
        weights=problem.weights and operand(problem.weights, sized.weight_extents),
        output=operand(problem.output, sized.output_extents),
        extras=tuple(operand(extra, sized.output_extents) for extra in problem.extras),
        pad_value=problem.pad_value if is_padded else NEUTRAL[problem.combine],
    )


def opened(tuned: Plan, problem: Problem, threads: int) -> Plan:
    """The decisions of `tuned` for a problem and a count of threads that may be open."""
    task = replace(tuned.nest.task, problem=problem, threads=threads)
    nest = replace(tuned.nest, task=task)
    has_open_weights = is_open(*problem.weight_extents.values())
    if (nest.is_transformed and has_open_weights) or nest.objection():
        if nest.is_transformed:
            tuned = resolve(tuned.nest.task, Schedule((Direct(),)))
        nest = DirectNest(task, Direct())
    plan = replace(tuned, nest=nest)
    sizes = {
        axis: _whole_steps(plan, axis, cover.size) if plan.is_open(axis) else cover.size
        for axis, cover in tuned.covers.items()
    }
    row, order = nest.row_axis, tuned.order
    if plan.is_open(row) and tuned.covers[row].count == 1 and plan.vector != row:
        # Further rows, as of a larger batch, share each pass over the weights.
        order = order if nest.is_transformed else (*(a for a in order if a != row), row)
        sizes = _with_more_rows(plan, sizes)
        tuned = _for_more_rows(tuned) if tuned.nest.extents[row] == 1 else tuned
    plan = replace(tuned, nest=nest, registers=sizes, order=order)
    return replace(plan, tiles=nest.open_tiles(plan, tuned), prefetches=_prefetches(plan, tuned))


def on_its_packing(tuned: Plan, task: Task) -> Schedule | None:
    """For many rows, on the weights as they are packed for a product that was tuned for one."""
    if tuned.nest.extents.get("w") != 1 or not _streams_its_weights(tuned) or tuned.vector != "k":
        return None
    sizes = _with_more_rows(tuned, {axis: cover.size for axis, cover in tuned.covers.items()})
    tile = RegisterTile(k=sizes["k"], w=min(sizes["w"], task.problem.windows[2].out))
    fetches = map(Prefetch, {"weights"}.intersection(worth_fetching(tuned)))
    decisions = Vectorize("k", tuned.lanes), tile, Reorder("k", "w"), *fetches
    return Schedule((tuned.nest.algorithm, *decisions))


def _streams_its_weights(tuned: Plan) -> bool:
    problem = tuned.problem
    return not tuned.nest.is_transformed and problem.constant_weights and problem.is_matrix_product


def _for_more_rows(tuned: Plan) -> Plan:
    """One row reads its weights as one stream, whatever the loops. More rows need panels."""
    if not _streams_its_weights(tuned):
        return tuned
    fetches = {*tuned.prefetches, *{"weights"}.intersection(worth_fetching(tuned))}
    return replace(tuned, tiles=(), prefetches=tuple(sorted(fetches)))


def _prefetches(plan: Plan, tuned: Plan) -> tuple[str, ...]:
    """Tensors that the cache held when they were tuned leave it as they grow."""
    nest, own = plan.nest, plan.prefetches
    is_light = tuned.nest.weight_bytes < _LIGHT_WEIGHTS * nest.task.target.l2
    if not (nest.points != (1, 1) and plan.is_open(nest.row_axis) and is_light):
        return own
    return tuple(sorted({*own, "image", "output"}))


def _whole_steps(plan: Plan, axis: str, size: int) -> int:
    """All tiles along an open axis run the same code, so each must start as the first does."""
    if axis == plan.vector:
        return round_up(size, plan.lanes)
    if axis not in SPATIAL_AXES:
        return size
    window = plan.problem.window(axis)
    if size == window.dilation == plan.unroll.get(TAP_OF[axis], 1) == 1:
        return size  # it finds its taps at run time
    return max(1, size // window.spread) * window.spread


def _with_more_rows(plan: Plan, sizes: dict[str, int]) -> dict[str, int]:
    nest, row = plan.nest, plan.nest.row_axis
    has_gaps = any(window.is_padded or window.spread > 1 for window in plan.problem.windows)
    if plan.vector != "k" or (has_gaps and not nest.is_transformed):
        return sizes

    def fits(wanted: dict[str, int]) -> bool:
        return registers_needed(wanted, "k", plan.lanes) <= nest.task.target.isa.registers

    while sizes["k"] > plan.lanes and not fits(sizes | {row: _FEWEST_SHARING_ROWS}):
        sizes = sizes | {"k": round_up(sizes["k"], plan.lanes) - plan.lanes}
    most = min(_MOST_GROWN_ROWS, nest.most_rows)
    while sizes[row] < most and fits(sizes | {row: sizes[row] + 1}):
        sizes = sizes | {row: sizes[row] + 1}
    return sizes
