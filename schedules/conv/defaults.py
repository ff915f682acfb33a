"""The default rules, which finish any legal prefix of a schedule."""

from math import gcd, prod

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv import legality
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.plan import Plan, vectors_in
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.cpu import registers
from tilestep.schedules.elements import size_of
from tilestep.schedules.schedule import Schedule


def fill_in(nest: Nest, schedule: Schedule) -> Plan:
    """Check `schedule` and fill in what it leaves open. Raises IllegalDecision with the reason."""
    legality.check_decisions(nest, schedule)

    tiles = tuple(schedule.all(d.Tile))
    chosen = schedule.first(d.RegisterTile)
    vector, lanes = _vector(nest, schedule.first(d.Vectorize), chosen)
    sizes = dict(chosen.sizes) if chosen else _default_registers(nest, vector, lanes, tiles)
    unroll = {x.axis: x.factor for x in schedule.all(d.Unroll)}
    parallel, reorder = schedule.first(d.Parallel), schedule.first(d.Reorder)
    named = reorder.axes if reorder else nest.default_order(vector)
    plan = Plan(
        nest,
        vector,
        lanes,
        sizes,
        unroll or default_unroll(nest, vector, lanes, sizes),
        dict(parallel.sizes) if parallel else share_options(nest, sizes)[0],
        nest.with_default_tiles(tiles, sizes),
        (*(axis for axis in nest.extents if axis not in named), *named),
        tuple(sorted(x.operand for x in schedule.all(d.Pack))),
        tuple(sorted(x.operand for x in schedule.all(d.Prefetch))),
    )
    legality.check_plan(plan)
    return plan


def spell_out(plan: Plan) -> Schedule:
    """The canonical schedule of a plan: equal plans give equal text."""
    extents = plan.nest.extents
    order = plan.nest.free_axes(plan)
    made = {"image": plan.packs_image, "weights": plan.packs_weights, "output": plan.packs_output}
    made["weights"] &= not plan.problem.constant_weights
    shares = {axis: count for axis, count in plan.shares.items() if count > 1}
    unrolls = [d.Unroll(axis, n) for axis, n in sorted(plan.unroll.items()) if n > 1]
    return Schedule().then(
        plan.nest.algorithm,
        d.Vectorize(plan.vector, plan.lanes),
        d.RegisterTile(**{a: min(n, extents[a]) for a, n in plan.registers.items() if n > 1}),
        *(unrolls or [d.Unroll("c", 1)]),
        *(d.Pack(operand) for operand, is_made in made.items() if is_made),
        *([d.Parallel(**shares)] if shares or plan.nest.task.threads > 1 else []),
        *([d.Reorder(*order)] if len(order) > 1 else []),
        *filter(None, (_rounded(plan, tile) for tile in plan.tiles)),
        *map(d.Prefetch, plan.prefetches),
    )


def _rounded(plan: Plan, tile: d.Tile) -> d.Tile | None:
    """In whole register tiles, or None if its loop would run once."""
    if tile.axis == "c":
        return tile if tile.size < plan.problem.channels else None
    cover, step = plan.covers[tile.axis], plan.tile_step(tile)
    if step >= cover.count:
        return plan.nest.whole_tile(tile.axis)
    return d.Tile(tile.axis, step * cover.size)


def _vector(nest: Nest, given: d.Vectorize | None, tile: d.RegisterTile | None) -> tuple[str, int]:
    sizes = dict(tile.sizes) if tile else {}
    if given is None:
        options = registers.vector_options(nest)
        given = next((v for v in options if sizes.get(v.axis, 1) > 1), options[0])
        given = d.Vectorize(given.axis) if tile else given
    if given.lanes:
        return given.axis, given.lanes
    lanes = registers.lanes_for(nest, given.axis)
    size = sizes.get(given.axis, 1) if tile else lanes
    return given.axis, lanes if size == nest.extents[given.axis] else gcd(lanes, size)


def _default_registers(
    nest: Nest, vector: str, lanes: int, tiles: tuple[d.Tile, ...]
) -> dict[str, int]:
    options = registers.tile_options(nest, vector, lanes)
    fitting = (o for o in options if all(o.get(t.axis, 1) <= t.size for t in tiles))
    return next(fitting, options[0])


def default_unroll(nest: Nest, vector: str, lanes: int, sizes: dict[str, int]) -> dict[str, int]:
    """Unroll what is too short to be a loop, or what lets neighbouring pixels share a load."""
    problem = nest.problem
    if problem.channels == 1 and "s" in nest.reduction_axes:
        return {"s": min(problem.extents["s"], 7)}
    if problem.channels <= 4:
        return {"c": problem.channels}
    sums = vectors_in(sizes, "ngkdhwt", vector, lanes)
    return {"c": 2 if sums * nest.multiply.fmas < 16 and problem.channels % 2 == 0 else 1}


def share_options(nest: Nest, sizes: dict[str, int]) -> list[dict[str, int]]:
    """Ways to divide the work among the threads, the most even and cheapest first."""
    threads, problem = nest.task.threads, nest.problem
    if threads == 1:
        return [{}]
    counts = {axis: ceil_div(n, sizes.get(axis, 1)) for axis, n in nest.extents.items()}
    pixel_axes = [axis for axis in counts if axis not in "gk" and counts[axis] > 1]
    options: list[dict[str, int]] = []
    for channel_shares in (n for n in range(1, threads + 1) if threads % n == 0):
        for pixel_axis in pixel_axes or [nest.row_axis]:
            for channel_axis in "kg"[: 1 + (problem.groups > 1)]:
                wanted = {pixel_axis: threads // channel_shares, channel_axis: channel_shares}
                shares = {a: min(n, counts[a]) for a, n in wanted.items() if min(n, counts[a]) > 1}
                if shares not in options:
                    options.append(shares)
    weights = nest.weight_bytes // size_of(problem.compute)
    image = prod(problem.image_extents.values())

    def cost(shares: dict[str, int]) -> float:
        longest = prod(ceil_div(counts[axis], n) / counts[axis] for axis, n in shares.items())
        # Each thread reads all of the operand that the division leaves whole.
        reread = sum(image if axis == "k" else weights * (axis != "g") for axis in shares)
        return longest * (1 + 0.15 * reread / (image + weights))

    return sorted(options, key=cost)
