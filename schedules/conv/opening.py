"""From sizes that are known only at run time to a task to tune, and from its plan back to them."""

from dataclasses import fields, replace

from tilestep.schedules.conv.decisions import Prefetch, RegisterTile, Reorder, Tile, Vectorize
from tilestep.schedules.conv.direct import Direct, DirectNest
from tilestep.schedules.conv.multiply import PAIR_AND_FMA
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
from tilestep.schedules.conv.stepped import SteppedNest
from tilestep.schedules.cpu.stages import worth_fetching
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import is_open, typical, unknowns_in

_MOST_GROWN_ROWS = 12
_LIGHT_WEIGHTS = 5  # times L2; with more, the products hide the wait for the pixels
FEWEST_SHARING_ROWS = 4  # with fewer, a tile waits for its weights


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
    """For other rows, on the weights as this product packs them."""
    algorithm, rows = tuned.nest.algorithm, task.problem.extents["w"]
    start = Schedule().then(algorithm, Vectorize("k", tuned.lanes))
    fetches = [Prefetch(name) for name in {*tuned.prefetches, *worth_fetching(tuned)} - {"image"}]
    fetches.sort(key=str)
    if tuned.nest.multiply == PAIR_AND_FMA:  # its panels are the same for every tile
        return start.then(*fetches)
    if not _streams_its_weights(tuned) or tuned.vector != "k":
        return None
    grown = _grown(tuned)
    sizes = _with_more_rows(grown, {axis: cover.size for axis, cover in grown.covers.items()})
    tiles = [Tile("c", grown.channel_block)] * bool(_blocks_of(grown))
    tiles[:0] = (
        [Tile("k", grown.covers["k"].size)] * len(tiles) * (not grown.filters_follow_channels)
    )
    tile = RegisterTile(k=grown.covers["k"].size, w=min(sizes["w"], rows))
    fetches = [Prefetch()] if tiles else fetches * (rows > 1)
    return start.then(tile, Reorder("k", "w"), *tiles, *fetches)


def packing_of(tuned: Plan) -> object:
    """Equal for products that pack their weights alike, once their rows are opened."""
    if isinstance(tuned.nest, SteppedNest):
        return tuned.lanes  # its panels are single vectors
    plan = _grown(tuned)
    return plan.family.name, plan.vector, plan.lanes, plan.covers["k"].size, _blocks_of(plan)


def _grown(tuned: Plan) -> Plan:
    row = tuned.nest.row_axis
    if tuned.covers[row].count > 1 or tuned.vector == row:
        return tuned
    sizes = _with_more_rows(tuned, {axis: cover.size for axis, cover in tuned.covers.items()})
    return replace(
        _for_more_rows(tuned) if tuned.nest.extents[row] == 1 else tuned, registers=sizes
    )


def _blocks_of(plan: Plan) -> tuple[int, bool] | None:
    """Of channels, unless the weights lie as they would without any."""
    is_plain = not plan.filters_follow_channels and plan.nest.channels % plan.channel_block == 0
    return None if is_plain else (plan.channel_block, plan.filters_follow_channels)


def _streams_its_weights(tuned: Plan) -> bool:
    problem = tuned.problem
    return not tuned.nest.is_transformed and problem.constant_weights and problem.is_matrix_product


def _for_more_rows(tuned: Plan) -> Plan:
    """Unless it prefetches them, one row reads its weights as one stream. More rows need panels."""
    if not _streams_its_weights(tuned):
        return tuned
    fetches = {*tuned.prefetches, *{"weights"}.intersection(worth_fetching(tuned))}
    tiles = tuned.tiles if "weights" in tuned.prefetches else ()
    return replace(tuned, tiles=tiles, prefetches=tuple(sorted(fetches)))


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

    while sizes["k"] > plan.lanes and not fits(sizes | {row: FEWEST_SHARING_ROWS}):
        sizes = sizes | {"k": round_up(sizes["k"], plan.lanes) - plan.lanes}
    most = min(_MOST_GROWN_ROWS, nest.most_rows)
    while sizes[row] < most and fits(sizes | {row: sizes[row] + 1}):
        sizes = sizes | {row: sizes[row] + 1}
    return sizes
