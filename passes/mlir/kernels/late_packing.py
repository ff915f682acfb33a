"""Packs a layer's weights at load, as its emitter's `prepack` does when a library is built."""

from collections.abc import Callable, Iterable
from math import prod

import numpy as np

from tilestep.passes.graph.late import Late
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.guarded_tiles import _factor_count, _preamble
from tilestep.passes.mlir.kernels.packing import (
    blocked_weight_count,
    blocked_weight_span,
    weight_blocks,
)
from tilestep.passes.mlir.kernels.paired_stages import PairedEmitter
from tilestep.passes.mlir.kernels.panels import STEP, panel_size
from tilestep.passes.mlir.kernels.recipe import Job, Kind, Place
from tilestep.passes.mlir.kernels.winograd_tiles import weight_transforms
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Extents, dense_strides
from tilestep.schedules.conv.stepped import SteppedNest
from tilestep.schedules.conv.strassen import FILTER_MATRIX
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError


def pack_late(plan: Plan, weights: Late, scales: Late, job: Job) -> None:
    """`weights` has the axes g, k, c, q, r, s, and `scales` the first two."""
    if (pack := PACKERS.get(plan.family.name)) is None:
        raise InputError(
            f"{plan.family.name} cannot pack external weights; leave it out of --algorithms"
        )
    source, factors = job.dense(weights), job.dense(scales)
    is_shared = isinstance(weights.memory, np.ndarray) or weights.memory is scales.memory
    clean = job.scratch(weights.size) if is_shared else source
    job.step(Kind.CLEAN, [clean, source, factors], scales.size, weights.size // scales.size)
    pack(plan, job, clean)


def _blocks(
    job: Job, to: Place, source: Place, sizes: Extents, taps: int, layout: tuple[Extents, str]
) -> None:
    extents, strides = layout[0], dense_strides(*layout)
    axes = (n for a in "gkc" for n in (sizes[a], extents[a], strides[a.upper()], strides[a]))
    job.step(Kind.BLOCKS, [to, source], *axes, taps, strides["s"])


def _in_blocks(plan: Plan, job: Job, weights: Place) -> None:
    problem = plan.problem
    _blocks(job, job.result, weights, problem.weight_extents, problem.taps, weight_blocks(plan))


def _by_taps(plan: Plan, job: Job, weights: Place) -> Place:
    """Taps by channels by filters, with room for two more rows."""
    k, c, taps = plan.problem.filters, plan.problem.channels, plan.problem.taps
    axes = (1, 1, 0, 0), (k, k, 0, 1), (c, c, 0, k), (taps, c * k)
    job.step(Kind.BLOCKS, [result := job.scratch((taps * c + 2) * k), weights], *sum(axes, ()))
    return result


def _guard(plan: Plan, job: Job, weights: Place) -> Place:
    """Returns where the transformed weights start."""
    problem = plan.problem
    _in_blocks(plan, job, weights)
    places = job.result + blocked_weight_span(plan), weights
    sums = job.scratch(problem.channels * problem.taps)
    sizes = problem.filters, problem.channels, problem.taps, _factor_count(plan)
    job.step(Kind.CHANNEL_WEIGHTS, [*places, sums], *sizes)
    return job.result + _preamble(plan)


def _winograd(plan: Plan, job: Job, weights: Place) -> None:
    matrix, blocks = np.vstack(list(weight_transforms(plan))), plan.covers["k"].count
    places = _guard(plan, job, weights), job.result, job.constants(matrix)
    width = blocked_weight_count(plan) // blocks // len(matrix)
    job.step(Kind.TRANSFORM, places, blocks, *matrix.shape, width)


def _in_panels(plan: Plan, job: Job, panels: Place, points: Iterable[tuple[Place, int]]) -> None:
    """Each point is its channels by filters, with room for two more rows, and its channels."""
    emitter, filters = emitter_of(plan), plan.problem.filters
    assert isinstance(emitter, PairedEmitter)
    stride = emitter.stages.weights_a_turn
    factors = panels + plan.covers["k"].count * stride
    for matrix, depth in points:
        job.step(Kind.BALANCE, [matrix, factors, matrix + depth * filters], depth, filters)
        job.step(Kind.PANELS, [panels, matrix, factors], depth, filters, plan.lanes, STEP, stride)
        panels, factors = panels + panel_size(depth, plan.lanes), factors + depth


def _paired(plan: Plan, job: Job, weights: Place) -> None:
    depth = plan.problem.taps * plan.problem.channels
    _in_panels(plan, job, job.result, [(_by_taps(plan, job, weights), depth)])


def _paired_winograd(plan: Plan, job: Job, weights: Place) -> None:
    channels, filters = plan.problem.channels, plan.problem.filters
    taps, matrices = _by_taps(plan, job, weights), list(weight_transforms(plan))
    point = job.scratch((max(map(len, matrices)) * channels + 2) * filters)

    def transformed(matrix: Array) -> tuple[Place, int]:
        places = point, taps, job.constants(matrix)
        job.step(Kind.TRANSFORM, places, 1, *matrix.shape, channels * filters)
        return point, len(matrix) * channels

    _in_panels(plan, job, _guard(plan, job, weights), map(transformed, matrices))


def _strassen(plan: Plan, job: Job, weights: Place) -> None:
    channels, filters = plan.problem.channels, plan.problem.filters
    matrix, scales = _by_taps(plan, job, weights), job.scratch(2 * filters)
    after = job.result + blocked_weight_count(plan)
    job.step(Kind.BALANCE, [matrix, after, scales], channels, filters)
    job.move([filters], (after + channels, [1]), (scales, [1]))
    # The channel half and the filter half become two taps.
    extents, order = weight_blocks(plan)
    extents |= {"r": 2, "s": 2}
    half, depth, size = plan.nest.extents["k"], channels // 2, prod(extents.values())
    quarters, blocks = job.scratch(4 * half * depth), job.scratch(size)
    for place, count in ((quarters, 4 * half * depth), (blocks, size)):
        job.copy(place, [1], Late.known(0).broadcast((count,)))
    for s, count in enumerate((min(half, filters), filters - half)):
        source = matrix + s * half, [1, filters, depth * filters]
        job.move([max(count, 0), depth, 2], (quarters + s, [4 * depth, 4, 2]), source)
    _blocks(job, blocks, quarters, {"g": 1, "k": half, "c": depth}, 4, (extents, order))
    mixes, count = np.array(FILTER_MATRIX), plan.covers["k"].count
    places = job.result, blocks, job.constants(mixes)
    job.step(Kind.TRANSFORM, places, count, *mixes.shape, size // count // 4)


def _stepped(plan: Plan, job: Job, weights: Place) -> None:
    if not isinstance(plan.nest, SteppedNest):
        raise InputError("external weights cannot be packed for --precision int16-winograd")
    source, words, steps = plan.nest.source, plan.nest.words, plan.nest.source.steps
    sizes = source.groups, source.filters, source.channels, source.taps, plan.lanes
    form = steps.block, steps.weight_bits, words.channels, words.bias, int(words.is_ranged)
    job.step(Kind.STEPS, [job.result, weights], *sizes, *form, *words.weight_limits, words.pairs)


# By the family's name. Each gets the weights row by row, with their scales folded in.
PACKERS: dict[str, Callable[[Plan, Job, Place], None]] = {
    "direct": _in_blocks,
    "winograd": _winograd,
    "paired": _paired,
    "paired_winograd": _paired_winograd,
    "strassen": _strassen,
    "stepped": _stepped,
}
