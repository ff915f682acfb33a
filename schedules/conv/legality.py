"""Why a decision is refused."""

from math import prod

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.plan import MAX_SHUFFLED_STRIDE, Plan, registers_needed, vectors_in
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.schedule import Schedule

MAX_UNROLLED_PRODUCTS = 2048
MAX_TILE_LEVELS = 12


def vector_objection(nest: Nest, axis: str) -> str | None:
    if axis not in set(nest.vector_axes):
        *others, last = list(nest.vector_axes)
        return "vectors lie along " + " or ".join(filter(None, [", ".join(others), last]))
    window = nest.problem.window("w")
    if axis == "w" and (window.spread > 1 or window.stride > MAX_SHUFFLED_STRIDE):
        return "the inputs of neighbouring pixels are too far apart"
    return None


def check_decisions(nest: Nest, schedule: Schedule) -> None:
    """Refuse a decision that is wrong in itself, or that repeats an earlier one."""
    decided: dict[object, d.Decision] = {}
    for decision in schedule:
        if not isinstance(decision, d.Decision):
            raise IllegalDecision(f"{decision!r} is no decision")
        if reason := _objection(nest, decision):
            raise IllegalDecision(f"{decision}: {reason}")
        subject = _subject(decision)
        if subject in decided:
            raise IllegalDecision(f"{decision}: {decided[subject]} has decided this already")
        decided[subject] = decision
    tiles = schedule.all(d.Tile)
    if len(tiles) > MAX_TILE_LEVELS:
        raise IllegalDecision(f"{tiles[-1]}: a schedule has {MAX_TILE_LEVELS} cache tiles at most")
    for position, tile in enumerate(tiles):
        for outer in tiles[:position]:
            if outer.axis == tile.axis and not nest.may_nest(outer, tile):
                raise IllegalDecision(f"{tile}: it does not fit inside {outer}")


def check_plan(plan: Plan) -> None:
    """Refuse decisions that do not fit together, or that do not fit the CPU."""
    tile = d.RegisterTile(**plan.registers)
    size = plan.registers.get(plan.vector, 1)
    if size % plan.lanes and size != plan.nest.extents[plan.vector]:
        raise IllegalDecision(f"{tile}: {plan.vector} must be whole vectors of {plan.lanes} lanes")
    if reason := plan.nest.plan_objection(plan):
        raise IllegalDecision(reason)
    needed = registers_needed(plan.registers, plan.vector, plan.lanes)
    available = plan.nest.task.target.isa.registers
    if needed > available:
        raise IllegalDecision(f"{tile}: it needs {needed} registers and the CPU has {available}")
    is_channels_last = plan.packs_image or plan.problem.image.stride("c") <= 1
    if "image" in plan.prefetches and (plan.vector == "w" or not is_channels_last):
        raise IllegalDecision("prefetch(image): it needs vectors along k or g, and channels last")
    sums = vectors_in(plan.registers, "ngkdhwt", plan.vector, plan.lanes)
    if sums * prod(plan.unroll.values()) > MAX_UNROLLED_PRODUCTS:
        raise IllegalDecision(f"{tile}: unrolled, it has over {MAX_UNROLLED_PRODUCTS} products")


def _subject(decision: d.Decision) -> object:
    match decision:
        case d.Algorithm():
            return "algorithm"
        case d.Unroll(axis=axis) | d.Tile(axis="c" as axis):
            return type(decision), axis
        case d.Tile() | d.Pack() | d.Prefetch():
            return decision
    return type(decision)


def _objection(nest: Nest, decision: d.Decision) -> str | None:
    problem = nest.problem
    match decision:
        case d.Vectorize(axis, lanes):
            widest = nest.task.target.lanes(problem.compute)
            if not 0 <= lanes <= widest or lanes & (lanes - 1):
                return f"lanes must be a power of two up to {widest}"
            return vector_objection(nest, axis)
        case d.RegisterTile(sizes=sizes) | d.Parallel(sizes=sizes):
            return _size_objection(nest.extents, dict(sizes))
        case d.Tile(axis, size):
            return _size_objection(nest.tileable, {axis: size})
        case d.Unroll(axis, factor):
            reductions = {a: problem.extents[a] for a in nest.reduction_axes}
            return _size_objection(reductions, {axis: factor})
        case d.Reorder(axes):
            if len(set(axes)) < len(axes):
                return "it names an axis twice"
            return nest.order_objection(axes) or _size_objection(
                nest.extents, dict.fromkeys(axes, 1)
            )
        case d.Pack(operand) | d.Prefetch(operand):
            known = ["image", *(["weights"] if problem.weights else []), "output"]
            return None if operand in known else f"the operand is one of {', '.join(known)}"
    return None  # the algorithm, which the nest has accepted


def _size_objection(extents: dict[str, int], sizes: dict[str, int]) -> str | None:
    for axis, size in sizes.items():
        if axis not in extents:
            return f"{axis!r} is none of the axes that it can take here: {', '.join(extents)}"
        if not isinstance(size, int) or not 1 <= size <= extents[axis]:
            return f"the size along {axis} must be from 1 to its extent, {extents[axis]}"
    return None
