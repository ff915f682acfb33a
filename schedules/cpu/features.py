"""Describes a candidate by numbers relative to its CPU, so that lessons carry to other layers.

Trained priors name the features that they read: add to these, but keep each name's meaning.
"""

from math import log, prod

from tilestep.schedules.conv.plan import Plan, registers_needed, vectors_in
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.cpu.pace import pace_of
from tilestep.schedules.elements import size_of
from tilestep.schedules.protocols import Candidate, Features

_OF_SCHEDULE = (
    *("rows", "columns", "work", "vector_axis", "lanes", "sums", "registers", "vectors", "row"),
    *("height", "loads", "short_rows", "short_vectors", "unroll_c", "unroll_taps", "body"),
    *("packs_image", "packs_weights", "packs_output", "channel_shares", "shares_a_worker"),
    *("channel_loop", "inner_pixels", "inner_filters", "outer_pixels", "outer_filters"),
    *("channel_blocks", "panel_in_l1", "strip_in_l1", "block_in_l2", "filters_in_l2"),
    *("weights_in_l2", "weights_in_l3", "fetches_weights", "fetches_image", "fetches_output"),
    *("products", "transforms", "near", "far", "streamed", "exposed", "speed"),
    *("innermost", "channel_run", "image_run", "output_run", "weight_passes", "image_passes"),
    "step_channels",
)
_OF_PROBLEM = (
    *("depth", "image_in_l2", "output_in_l2", "width", "breadth", "kernel", "stride", "padded"),
    *("cold", "constant", "extras", "threads", "image_aliasing", "output_aliasing", "in_planes"),
    "far_bytes_a_slot",
)
FEATURES = (*_OF_SCHEDULE, *_OF_PROBLEM)
_OF_TILE = _OF_SCHEDULE[: _OF_SCHEDULE.index("packs_image")]
_DECIDED = (
    *("rows", "columns", "vector_axis", "lanes", "vectors", "row", "height", "unroll_c"),
    *("unroll_taps", "packs_image", "packs_weights", "channel_shares", "channel_loop"),
    *("outer_pixels", "outer_filters", "channel_blocks"),
    *("fetches_weights", "fetches_image", "fetches_output"),
)


def _of_schedule(candidate: Candidate) -> list[float]:
    plan, cost = candidate.plan, candidate.cost
    problem, nest, covers, target = plan.problem, plan.nest, plan.covers, plan.nest.task.target
    sizes, vector, element = plan.registers, plan.vector, size_of(problem.compute)
    sums, pixels, weights = (
        vectors_in(sizes, a, vector, plan.lanes) for a in ("ngkdhwt", "ghwt", "gk")
    )
    live = [axis for axis in plan.order if covers[axis].count > 1]
    inner = {axis: plan.inner_trips(axis) for axis in covers}
    inner_pixels = prod(inner[a] * covers[a].size for a in covers if a not in "gk")
    inner_filters = prod(inner[a] * covers[a].size for a in covers if a in "gk")
    outer = {axis: covers[axis].count / inner[axis] for axis in covers}
    reduction = nest.reduction(plan)
    channels, taps = reduction["c"], prod(reduction[tap] for tap in "qrs")
    across = covers["k"].size * sizes.get("g", 1)
    row, along = covers[nest.row_axis], covers[vector]
    unroll_taps = prod(plan.unroll.get(tap, 1) for tap in "qrs")
    terms = cost.products, cost.transforms, cost.near, cost.far, cost.weights, cost.exposed
    return [
        *nest.points,
        log(nest.flops / problem.flops),
        "kgw".index(vector),
        plan.lanes / target.lanes(problem.compute),
        sums / target.isa.registers,
        registers_needed(sizes, vector, plan.lanes) / target.isa.registers,
        vectors_in(sizes, vector, vector, plan.lanes),
        row.size,
        sizes.get("h", 1),
        (pixels + weights) / sums,
        row.short / row.count,
        along.short * (1 - along.short_size / along.size) / along.count,
        plan.unroll.get("c", 1),
        unroll_taps,
        log(sums * unroll_taps * plan.unroll.get("c", 1)),
        plan.packs_image,
        plan.packs_weights and not problem.constant_weights,
        plan.packs_output,
        plan.shares.get("k", 1) * plan.shares.get("g", 1) / plan.workers,
        prod(plan.shares.values()) / plan.workers,
        next((i for i, axis in enumerate(reversed(live)) if axis in "gk"), -1),
        log(inner_pixels),
        log(inner_filters / across),
        log(prod(trips for axis, trips in outer.items() if axis not in "gk")),
        log(prod(trips for axis, trips in outer.items() if axis in "gk")),
        log(problem.channels / plan.channel_block),
        log(channels * taps * across * element / target.l1),
        log(channels * taps * row.size * element / target.l1),
        log(inner_pixels * channels * nest.products / taps * element / target.l2),
        log(inner_filters * channels * nest.products * element / target.l2),
        log((1 + nest.weight_bytes) / target.l2),
        log((1 + nest.weight_bytes) / target.l3),
        *(operand in plan.prefetches for operand in ("weights", "image", "output")),
        *(term / cost.seconds for term in terms),
        log(problem.flops / target.lanes(problem.compute) / plan.workers / cost.seconds / 1e9),
        next(("ngkdhwt".index(axis) for axis in reversed(live) if inner[axis] > 1), -1),
        *_streams(plan, inner),
        nest.multiply.channels,
    ]


def _streams(plan: Plan, inner: dict[str, int]) -> list[float]:
    """How long the walks through memory are that a prefetcher sees, and how often they repeat."""
    problem, covers, row = plan.problem, plan.covers, plan.nest.row_axis
    element, across = size_of(problem.compute), "g" if problem.groups > 1 else "k"
    pixel_loops = [axis for axis in plan.order if axis not in "gk" and inner[axis] > 1]
    is_inside = not pixel_loops or plan.order.index(across) > plan.order.index(pixel_loops[-1])
    share = min(
        1, covers[across].size * (inner[across] if is_inside else 1) / plan.nest.extents[across]
    )
    pixels = inner[row] * covers[row].size
    read = share if problem.groups > 1 else plan.channel_block / problem.channels
    runs = [
        log(element * problem.groups * width * part * (pixels if part == 1 else 1) / CACHE_LINE)
        for width, part in ((problem.channels, read), (problem.filters, share))
    ]
    passes = plan.nest.weight_passes(plan, is_inside)
    return [log(share), *runs, log(passes), -log(share) * (problem.groups == 1)]


def _of_problem(plan: Plan) -> list[float]:
    task = plan.nest.task
    problem, target, element = task.problem, task.target, size_of(task.problem.compute)
    window = problem.windows[2]
    pitches = (problem.image.stride("w") * window.stride, problem.output.stride("w"))
    return [
        log(problem.channels * problem.taps),
        log(prod(problem.image_extents.values()) * element / target.l2),
        log(prod(problem.output_extents.values()) * element / target.l2),
        log(window.out),
        log(problem.groups * problem.filters / target.lanes(problem.compute)),
        window.kernel,
        window.stride,
        window.is_padded,
        task.cold,
        problem.constant_weights,
        len(problem.extras),
        log(task.threads),
        # Pixels that lie a large power of two apart share few sets of the cache.
        *((pitch * element & -pitch * element).bit_length() for pitch in pitches),
        problem.image.stride("w") == 1,
        log(pace_of(target).wide_slot / pace_of(target).l3),
    ]


ON_A_CPU = Features(FEATURES, lambda c: _of_schedule(c) + _of_problem(c.plan), _DECIDED, _OF_TILE)
