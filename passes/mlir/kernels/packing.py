"""The weights, laid out as a plan reads them."""

from itertools import product
from math import prod

import numpy as np

from tilestep.passes.mlir.kernels.builder import Ix, both, choose, is_equal
from tilestep.passes.mlir.kernels.elementwise import elementwise
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div, dense_strides, round_up
from tilestep.schedules.elements import Array, dtype_of, size_of


def weight_blocks(plan: Plan) -> tuple[dict[str, int], str]:
    """The extents and axis order of packed weights. `G`, `K` and `C` count blocks."""
    problem = plan.problem
    assert problem.weights is not None
    extents = problem.weight_extents | {"G": 1, "C": 1}
    for axis in "gk":
        if cover := plan.covers.get(axis):
            padded = round_up(cover.size, plan.lanes if axis == plan.vector else 1)
            extents |= {axis: padded, axis.upper(): cover.count}
    if not problem.constant_weights:
        # Keeping the source's order makes packing one plain transposition.
        taps = sorted("qrsc", key=problem.weights.stride, reverse=True)
        return extents, "GKC" + "".join(taps) + "kg"
    block = plan.nest.reduction(plan)["c"]
    extents |= {"c": block, "C": ceil_div(plan.nest.channels, block)}
    return extents, ("GCK" if plan.filters_follow_channels else "GKC") + "qrsckg"


def blocked_strides(plan: Plan) -> dict[str, int]:
    """Strides of the weights as the kernel reads them, packed or in place."""
    assert plan.problem.weights is not None
    if plan.packs_weights:
        extents, order = weight_blocks(plan)
        strides = {a: s for a, s in dense_strides(extents, order).items() if extents[a] > 1}
    else:
        strides = plan.problem.weights.strides
        strides |= {a.upper(): strides.get(a, 0) * plan.covers[a].size for a in "gk"}
    if not plan.problem.constant_weights:
        strides["C"] = strides.get("c", 0) * plan.channel_block
    return strides


def blocked_weight_span(plan: Plan) -> int:
    """The elements of the weights as the kernel reads them."""
    assert plan.problem.weights is not None
    in_place = plan.problem.weights.span(plan.problem.weight_extents)
    return prod(weight_blocks(plan)[0].values()) if plan.packs_weights else in_place


def pack_weights(plan: Plan, weights: View, extras: list[View], packed: View) -> None:
    """In the call. The lanes past the last filter are left as they are, and never read."""
    problem = plan.problem
    covers = {axis: plan.covers.get(axis, Cover.blocks(1, 1)) for axis in "gk"}
    between = {axis.upper(): weights.stride(axis) * covers[axis].size for axis in "gk"}
    source = weights.laid_out({**weights.strides, **between})

    def whole_and_last(axis: str) -> list[tuple[int, int, int]]:
        """The first block, the size of each, and their count."""
        extent, size = problem.extents[axis], covers[axis].size
        return [(0, size, extent // size), (extent // size, extent % size, 1)]

    for parts in product(*map(whole_and_last, covers)):
        extents, first = problem.weight_extents, {}
        for axis, (start, size, count) in zip(covers, parts, strict=True):
            extents |= {axis: size, axis.upper(): count}
            first[axis.upper()] = start
        sources = [source.at(first), *extras]
        elementwise(extents, packed.at(first), problem.widen_weights, sources, plan.workers)


def prepack_weights(plan: Plan, weights: Array) -> Array:
    """At compile time. `weights` has the axes g, k, c, q, r, s; the result is flat."""
    return emitter_of(plan).pack(weights)


def packed_weight_count(plan: Plan) -> int:
    return emitter_of(plan).packed_weight_count()


def packed_size(plan: Plan) -> int:
    """In elements of the compute type, as a `Kernel` counts."""
    size = packed_weight_count(plan) * size_of(plan.nest.weight_type)
    return ceil_div(size, size_of(plan.problem.compute))


def packed_for_kernel(plan: Plan, weights: Array) -> Array:
    """The bytes of `prepack_weights`, as so many of those elements."""
    packed = prepack_weights(plan, weights).view(np.uint8)
    spare = packed_size(plan) * size_of(plan.problem.compute) - packed.size
    return (np.pad(packed, (0, spare)) if spare else packed).view(dtype_of(plan.problem.compute))


def blocked_weight_count(plan: Plan) -> int:
    extents, _ = weight_blocks(plan)
    return prod(extents.values()) // plan.problem.taps * plan.nest.packed_products


def unread_channels(plan: Plan, i: Ix, j: Ix, depth: Ix) -> tuple[Ix, Ix]:
    """Of a larger tile's packing: those before this point, and those between it and the next.

    `depth` is that of the first point in its row.
    """
    if plan.nest.unread is None:
        return 0, 0
    (rows, columns), (across, of_a_row, of_whole_rows) = plan.nest.points, plan.nest.unread
    is_last = is_equal(j, columns - 1)
    before = i * of_a_row + choose(is_last, across * depth, 0)
    below = choose(both(is_last, is_equal(i, rows - 2)), of_whole_rows, 0)
    after = choose(is_equal(j, columns - 2), across * depth, below)
    return before + choose(is_equal(i, rows - 1), of_whole_rows, 0), after


def in_blocks(plan: Plan, weights: Array) -> Array:
    """Six-axis weights in the order of `weight_blocks`, with however many taps they have."""
    extents, order = weight_blocks(plan)
    extents |= dict(zip("qrs", weights.shape[3:], strict=True))
    split = "GgKkCcqrs"
    padding = [
        (0, extents[axis.upper()] * extents[axis] - size)
        for axis, size in zip("gkc", weights.shape[:3], strict=True)
    ]
    if any(after for _, after in padding):
        weights = np.pad(weights, [*padding, *[(0, 0)] * 3])
    blocks = weights.reshape([extents[axis] for axis in split])
    return np.ascontiguousarray(blocks.transpose([split.index(axis) for axis in order])).reshape(-1)
