"""The default rules, which finish any legal prefix of a schedule."""

from functools import lru_cache
from math import gcd, prod

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv import legality
from tilestep.schedules.conv.plan import Nest, Plan, vectors_in
from tilestep.schedules.conv.problem import Task, ceil_div
from tilestep.schedules.cpu import registers
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.schedule import Schedule

nest_of = lru_cache(maxsize=1024)(Nest)


def resolve(task: Task, schedule: Schedule) -> Plan:
    """Check `schedule` and fill in what it leaves open. Raises IllegalDecision with the reason."""
    algorithm = schedule.algorithm or _default_algorithm(task, schedule)
    if reason := legality.algorithm_objection(task.problem, algorithm):
        raise IllegalDecision(f"{algorithm}: {reason}")
    nest = nest_of(task, algorithm)
    legality.check_decisions(nest, schedule)

    tiles = tuple(schedule.all(d.Tile))
    chosen = schedule.first(d.RegisterTile)
    vector, lanes = _vector(nest, schedule.first(d.Vectorize), chosen)
    sizes = dict(chosen.sizes) if chosen else _default_registers(nest, vector, lanes, tiles)
    unroll = {x.axis: x.factor for x in schedule.all(d.Unroll)}
    parallel, reorder = schedule.first(d.Parallel), schedule.first(d.Reorder)
    named = reorder.axes if reorder else default_order(nest, vector)
    if nest.is_transformed and not any(tile.axis == "t" for tile in tiles):
        tiles = (d.Tile("t", default_tile_block(nest, sizes)), *tiles)
    plan = Plan(
        nest,
        vector,
        lanes,
        sizes,
        unroll or default_unroll(nest, vector, lanes, sizes),
        dict(parallel.sizes) if parallel else share_options(nest, sizes)[0],
        tiles,
        (*(axis for axis in nest.extents if axis not in named), *named),
        tuple(sorted(x.operand for x in schedule.all(d.Pack))),
        tuple(sorted(x.operand for x in schedule.all(d.Prefetch))),
    )
    legality.check_plan(plan)
    return plan


def spell_out(plan: Plan) -> Schedule:
    """The canonical schedule of a plan: equal plans give equal text."""
    extents = plan.nest.extents
    order = [axis for axis in plan.order if plan.covers[axis].count > 1]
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
        *([d.Reorder(*order)] if len(order) > 1 and not plan.nest.is_transformed else []),
        *filter(None, (_rounded(plan, tile) for tile in plan.tiles)),
        *map(d.Prefetch, plan.prefetches),
    )


def _rounded(plan: Plan, tile: d.Tile) -> d.Tile | None:
    """In whole register tiles, or None if its loop would run once."""
    if tile.axis == "c":
        return tile if tile.size < plan.problem.channels else None
    cover, step = plan.covers[tile.axis], plan.tile_step(tile)
    if step >= cover.count:
        return d.Tile(tile.axis, plan.nest.extents[tile.axis]) if plan.nest.is_transformed else None
    return d.Tile(tile.axis, step * cover.size)


def _default_algorithm(task: Task, schedule: Schedule) -> d.Algorithm:
    """Direct, whose axes are those of the source, unless no decision depends on the axes."""
    on_axes = d.Tile | d.RegisterTile | d.Parallel | d.Reorder
    names_axes = any(isinstance(decision, on_axes) for decision in schedule)
    return d.Direct() if names_axes or task.problem.as_matmul is None else d.Matmul()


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


def default_order(nest: Nest, vector: str) -> tuple[str, ...]:
    """Stream the larger of image and weights past the smaller."""
    problem = nest.problem
    if nest.is_transformed:
        return "t", "k"
    if vector == "g":
        return tuple("ndhwgk")
    if problem.weight_bytes <= nest.task.target.l2 // 4:
        return tuple("ngdhwk" if vector == "w" else "ndhwgk")
    return tuple("gkndhw")


def default_unroll(nest: Nest, vector: str, lanes: int, sizes: dict[str, int]) -> dict[str, int]:
    """Unroll what is too short to be a loop, or what lets neighbouring pixels share a load."""
    problem = nest.problem
    if problem.channels == 1 and not nest.is_transformed:
        return {"s": min(problem.extents["s"], 7)}
    if problem.channels <= 4:
        return {"c": problem.channels}
    sums = vectors_in(sizes, "ngkdhwt", vector, lanes)
    return {"c": 2 if sums < 16 and problem.channels % 2 == 0 else 1}


def default_tile_block(nest: Nest, sizes: dict[str, int]) -> int:
    """Tiles to transform at a time: what L2 holds, or enough to pay for the weights."""
    problem, row = nest.problem, sizes.get("t", 1)
    element = size_of(problem.compute)
    per_tile = nest.products * (nest.channels + sizes.get("k", 1)) * element
    weights = nest.weight_bytes
    least = 12 if weights < nest.task.target.l2 else 24 if weights < nest.task.target.l3 / 4 else 48
    tiles = ceil_div(nest.extents["t"], row)
    blocks = max(1, tiles // ceil_div(max(least, nest.task.target.l2 // 4 // per_tile), row))
    return min(nest.extents["t"], ceil_div(tiles, blocks) * row)


def share_options(nest: Nest, sizes: dict[str, int]) -> list[dict[str, int]]:
    """Ways to divide the work among the threads, the most even and cheapest first."""
    threads, problem = nest.task.threads, nest.problem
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
