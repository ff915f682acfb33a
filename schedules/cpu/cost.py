"""A one-shot model of a plan's time. It orders the first trials; measurement corrects it."""

from math import gcd, prod

from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, ceil_div
from tilestep.schedules.cpu.pace import pace_of
from tilestep.schedules.cpu.registers import TRANSPOSE_COST, tile_cost
from tilestep.schedules.elements import size_of
from tilestep.schedules.measurement import Misses
from tilestep.schedules.protocols import Cost

_FORK = 2e-6
CACHE_LINE = 64
# Addresses this far apart share a set of L1. Each time that a walk crowds them costs this much.
_WAY_BYTES, _CROWDING = 4096, 0.1


def estimate(plan: Plan) -> Cost:
    problem, task = plan.problem, plan.nest.task
    target, element = task.target, size_of(problem.compute)
    pace, lanes = pace_of(target), target.lanes(problem.compute)
    slot = pace.slot(target)
    rounds = ceil_div(prod(plan.shares.values()), plan.workers)
    counts = {axis: cover.count for axis, cover in plan.covers.items()}
    share = rounds * prod(ceil_div(counts[a], n) / counts[a] for a, n in plan.shares.items())

    products = tile_cost(plan.nest, plan.vector, plan.lanes, plan.registers) * share * slot
    if plan.lanes < lanes and target.isa.vector_bytes == 64:
        products *= min(1, pace.narrow_slot / slot)  # they may issue on more ports
    image = prod(problem.image_extents.values())
    output = prod(problem.output_extents.values())
    weights = plan.nest.weight_bytes // element
    copied = image * plan.packs_image + output * plan.packs_output
    copied += weights * (plan.packs_weights and not problem.constant_weights)
    copy_cost = TRANSPOSE_COST * slot / lanes + element * pace.l3 * (copied * element > target.l2)
    transforms = copied * copy_cost / plan.workers + _FORK * (plan.workers > 1)

    work = plan.nest.work(plan)
    products *= work.products
    transforms += work.transform_slots * slot * share
    near, far, streamed = work.near, work.far, work.weights
    resident = (image + output + weights) * element / plan.workers < 0.75 * target.l2
    source = pace.memory if (image + output) * element > target.l3 / 2 else pace.l3
    is_cold = task.cold or weights * element > target.l3 / 2
    own_weights = weights * element / plan.shares.get("k", 1) / plan.shares.get("g", 1)
    # Weights that L3 cannot hold come from memory on every pass, the others only on the first.
    from_memory = streamed if weights * element > target.l3 else own_weights * is_cold
    from_memory *= plan.workers**0.6  # the cores share the way to memory
    near *= pace.l2
    far *= 0 if resident else source
    streamed = (0 if resident else streamed * pace.l3) + from_memory * (pace.memory - pace.l3)
    fetched = (
        image * ("image" in plan.prefetches) + output * ("output" in plan.prefetches) / 2
    ) / (image + output)
    exposed = (
        0.05 * near + 0.7 * (1 - 0.8 * fetched) * far + 0.004 * len(plan.prefetches) * products
    )
    exposed += (0.2 if "weights" in plan.prefetches else 0.6) * streamed
    exposed += _CROWDING * _crowding(plan) * image * element * pace.l2 / plan.workers
    exposed += products * _evicts_its_planes(plan)
    return Cost(products, transforms, near, far, streamed, exposed)


def _crowding(plan: Plan) -> float:
    """A depthwise tile reads a few channels of each pixel, and so may meet only a few sets."""
    problem, element = plan.problem, size_of(plan.problem.compute)
    if plan.vector != "g" or problem.channels != 1 or problem.windows[2].size <= 1:
        return 0
    image = plan.packed_image if plan.packs_image else problem.image
    period = gcd(image.stride("w") * element, _WAY_BYTES)
    return max(0, period / (plan.covers["g"].size * element) - 1)


def _evicts_its_planes(plan: Plan) -> bool:
    """A tile reads a line of each channel's plane, and the next tile finds none of them in L1."""
    problem, target = plan.problem, plan.nest.task.target
    if plan.vector != "k" or plan.packs_image or plan.nest.is_transformed or problem.image.block:
        return False
    period = gcd(problem.image.stride("c") * size_of(problem.image.type), _WAY_BYTES)
    return period > CACHE_LINE and plan.channel_block * period > 2 * target.l1


def bytes_moved(plan: Plan) -> tuple[float, float, float]:
    """What one thread brings into L1, L2 and L3 in a call that follows another like it."""
    problem, task, element = plan.problem, plan.nest.task, size_of(plan.problem.compute)
    image, output = (
        element * prod(e.values()) for e in (problem.image_extents, problem.output_extents)
    )
    weights = plan.nest.weight_bytes
    # A copy reads its operand and writes as much again.
    copied = 2 * (image * plan.packs_image + output * plan.packs_output) / plan.workers
    passes = plan.nest.bytes_into_caches(plan)
    footprint = (image + output + weights) / plan.workers + copied / 2
    capacities = task.target.l1, task.target.l2, task.target.l3 / plan.workers
    l1, l2, l3 = (
        moved + copied if footprint > capacity else weights / plan.workers * task.cold
        for moved, capacity in zip(passes, capacities, strict=True)
    )
    return l1, l2, l3


def predicted_misses(plan: Plan) -> Misses:
    l1, l2, _ = bytes_moved(plan)
    return Misses(round(l1 / CACHE_LINE), round(l2 / CACHE_LINE), "model")


def traffic(plan: Plan, capacity: int) -> dict[str, float]:
    """Bytes of each operand that one share moves into a fully associative cache of this size.

    Loops are taken from the inside out while their data fits. Consecutive trips of the first loop
    that overflows still reuse all that they have in common; the loops outside it reuse nothing.
    """
    sizes = {axis: cover.size for axis, cover in plan.covers.items()} | {"c": plan.channel_block}
    footprint, repeats = _footprints(plan, sizes), 1.0
    for axis, size in _loops_outwards(plan):
        if sum(footprint.values()) <= 0.75 * capacity:
            footprint = _footprints(plan, sizes | {axis: size})
        else:
            repeats *= size / sizes[axis]
        sizes[axis] = size
    return {operand: size * repeats for operand, size in footprint.items()}


def _loops_outwards(plan: Plan) -> list[tuple[str, int]]:
    """Each loop's axis, and the extent that all its trips cover."""
    extents = {a: ceil_div(n, plan.shares.get(a, 1)) for a, n in plan.nest.extents.items()}
    extents["c"] = plan.problem.channels
    loops = []
    for tile in plan.tiles:
        loops.append((tile.axis, extents[tile.axis]))
        extents[tile.axis] = min(tile.size, extents[tile.axis])
    loops += [(axis, extents[axis]) for axis in plan.order if plan.covers[axis].count > 1]
    return loops[::-1]


def _footprints(plan: Plan, sizes: dict[str, int]) -> dict[str, float]:
    problem, element = plan.problem, size_of(plan.problem.compute)
    pixels = prod(
        min(w.size, (sizes[axis] - 1) * min(w.stride, w.kernel) + w.kernel)
        for axis, w in zip(SPATIAL_AXES, plan.windows, strict=True)
    )
    return {
        "image": element * sizes["n"] * sizes["g"] * sizes["c"] * pixels,
        "output": element * prod(sizes[axis] for axis in "ngkdhw"),
        "weights": element * sizes["g"] * sizes["k"] * sizes["c"] * problem.taps,
    }
