"""Describes a candidate by numbers relative to its CPU, so that lessons carry between layers."""

from math import log, prod

from tilestep.schedules.plan import vectors_in
from tilestep.schedules.space import Candidate


def features(candidate: Candidate) -> list[float]:
    plan, cost = candidate.plan, candidate.cost
    problem, nest, target = plan.problem, plan.nest, plan.nest.task.target
    sizes, row = plan.registers, nest.row_axis
    rows, columns = nest.points
    live = [axis for axis in plan.order if plan.covers[axis].count > 1]
    tiled = {tile.axis: tile.size for tile in plan.tiles}
    terms = (cost.products, cost.transforms, cost.near, cost.far, cost.weights)
    return [
        rows,
        columns,
        "kgw".index(plan.vector),
        plan.lanes / target.lanes(problem.compute),
        vectors_in(sizes, "ngkdhwt", plan.vector, plan.lanes) / target.isa.registers,
        vectors_in(sizes, plan.vector, plan.vector, plan.lanes),
        plan.covers[row].size,
        sizes.get("h", 1),
        sum(cover.short > 0 for cover in plan.covers.values()),
        plan.unroll.get("c", 1),
        prod(plan.unroll.get(tap, 1) for tap in "qrs"),
        plan.packs_image,
        plan.packs_weights and not problem.constant_weights,
        plan.packs_output,
        plan.shares.get("k", 1) * plan.shares.get("g", 1),
        prod(plan.shares.values()) / plan.workers,
        next((i for i, axis in enumerate(reversed(live)) if axis in "gk"), -1),
        log(plan.inner_trips(row) * (1 if nest.is_transformed else plan.inner_trips("h"))),
        log(tiled.get("k", tiled.get("g", 1))),
        log(problem.channels / plan.channel_block),
        log(plan.channel_block * nest.products * plan.covers["k"].size / target.l1),
        *(operand in plan.prefetches for operand in ("weights", "image", "output")),
        *(term / candidate.prior for term in terms),
        log(problem.channels * problem.taps),
        log(prod(problem.output_extents.values()) / target.l2),
        log((1 + problem.weight_bytes) / target.l2),
    ]
