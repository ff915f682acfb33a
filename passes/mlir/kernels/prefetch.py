"""What a register tile fetches for later ones while it multiplies.

A stream is a view that advances with the reduction. Its requests are spread over the FMAs, which
hide them; in a burst they would fill the queue of cache misses and stall the tile's own loads.
"""

from collections.abc import Mapping
from itertools import product
from math import prod

from tilestep.passes.mlir.kernels.builder import Ix
from tilestep.passes.mlir.kernels.packing import blocked_weight_span
from tilestep.passes.mlir.kernels.streams import Bounds, Stream, image_bounds, kept_inside, pace
from tilestep.passes.mlir.kernels.tile_shape import Lines, Operands
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.blocks import block_of, offset_of
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import dense_strides
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import is_open, typical

_TILES_AHEAD = 2


def direct_streams(
    plan: Plan, whole: Operands, image: View, weights: View | None, turns: Mapping[str, Ix]
) -> tuple[View, ...]:
    """`turns` says which register tile of its cache tile this is, along each axis."""
    streams = []
    if whole.weights and weights and plan.dials["fetches_weights"]:
        bounds = Bounds(whole.weights, blocked_weight_span(plan))
        streams.append(Stream(_next_weights(plan, weights, turns), bounds))
    if plan.dials["fetches_image"] and plan.vector == "k":
        streams.append(Stream(_next_pixels(plan, image), image_bounds(plan, whole.image)))
    return kept_inside(streams, plan.nest.reduction(plan))


def next_rows(plan: Plan, whole: View, image: View, sizes: Mapping[str, int]) -> Lines | None:
    """For depthwise tiles, too short for a stream: the lines that the tile below will add."""
    _, rows, columns = plan.windows
    if not plan.dials["fetches_image"] or plan.vector != "g" or is_open(rows.kernel):
        return None
    lowest = (sizes["h"] - 1) * rows.stride + (rows.kernel - 1) * rows.dilation
    places = product(
        range(sizes["h"] * rows.stride),
        range(sizes["w"] * columns.stride),
        range(0, sizes["g"], CACHE_LINE // size_of(image.type)),
    )
    first = image.at(h=lowest + 1)
    offsets = tuple(offset_of(image.strides, {"h": h, "w": w, "g": g}) for h, w, g in places)
    start = image_bounds(plan, whole).clamped(first, offsets[-1])
    return Lines(start.laid_out({}), offsets, plan.dials["fetches_image"]) if start else None


def _next_weights(plan: Plan, weights: View, turns: Mapping[str, Ix]) -> View:
    """Each tile that uses this block of weights fetches an equal part of the next."""
    turn: Ix = sum(turns[axis] * plan.dials[f"pass_along_{axis}"] for axis in "ndhw")
    reduction = {axis: n for axis in "qrsc" if (n := typical(weights.stride(axis)))}
    step = min(reduction.values(), default=1)
    steps = typical(plan.problem.taps * plan.channel_block)
    part = pace(step * plan.dials["fetches_weights"], plan.dials["passes"])
    strides = {axis: stride // step * part for axis, stride in reduction.items()}
    return (weights + steps * step + turn * (steps * part)).laid_out(strides)


def _next_pixels(plan: Plan, image: View) -> View:
    """Further along the lowest row under the filter. The rows above it have been read before."""
    _, rows, columns = plan.windows
    pixels = plan.covers["w"].size * columns.stride
    block = block_of(image.strides)
    reduction = plan.problem.weight_extents | {"c": block.size if block else plan.channel_block}
    elements = typical(pixels * image.stride("w")) * plan.dials["fetches_image"]
    part = pace(elements, typical(prod(reduction[a] for a in "qrsc")))
    strides = {axis: typical(n) * part for axis, n in dense_strides(reduction, "qrsc").items()}
    start = image.at(h=(rows.kernel - 1) * rows.dilation, w=_TILES_AHEAD * pixels)
    return start.laid_out(strides | ({block.key: block.stride} if block else {}))
