"""Reads an image between its pixels: GridSample with its AffineGrid, RoiAlign and DeformConv."""

from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from itertools import product as combinations
from math import inf
from operator import mul

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.elements import I64, arithmetic_type
from tilestep.passes.onnx.language.loops import compute, require_all
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    clamp,
    equal,
    flat_position,
    lift,
    maximum,
    minimum,
    product,
    total,
    where,
)
from tilestep.passes.onnx.language.statements import Buffer, Variable, each, each_position
from tilestep.passes.onnx.language.tensors import Tensor, conform, require
from tilestep.passes.onnx.language.views import move_axis, reshape
from tilestep.passes.onnx.node import OnnxNode, operator, sizes_in
from tilestep.passes.onnx.operators.convolutions import with_bias
from tilestep.passes.onnx.operators.products import matmul
from tilestep.passes.onnx.operators.resize import cubic_weight, whole
from tilestep.passes.onnx.operators.windows import sliding_axes

Tap = tuple[Scalar, Scalar]  # along one axis: an index, and its weight
_GRID_CUBIC = -0.75
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _tap(place: Scalar, count: int, number: Size) -> Tap:
    """One of so many around a place."""
    if count == 1:
        return whole(apply("round", place)), lift(1, place.dtype)
    below = apply("floor", place)
    index, rest = whole(below) + number, place - below
    if count == 2:
        return index, where(equal(number, 0), 1 - rest, rest)
    return index - 1, cubic_weight(rest - cast(number - 1, rest.dtype), _GRID_CUBIC)


def _sampled(x: Tensor, points: Sequence[Size], count: int, tap: Callable[..., Tap]) -> Tensor:
    """By point and channel. Pixels outside the image are zero. Points are first by sample.

    `tap` takes an axis, the number of a tap, and a point. It runs once for all the channels, which
    a kernel then reads side by side.
    """
    (batch, channels, *sizes), rank = x.shape, x.rank - 2
    corners = [*[count] * rank, *points]

    def along(axis: int) -> list[Tensor]:
        def part(which: int, *at: Scalar) -> Scalar:
            return tap(axis, *at)[which]

        return [compute([count, *points], partial(part, which)) for which in range(2)]

    def flat_place(*at: Scalar) -> Size:
        own = (indices[axis][(at[axis], *at[rank:])] for axis in range(rank))
        inside = [clamp(i, 0, size - 1) for i, size in zip(own, sizes, strict=True)]
        return flat_position(inside, sizes, at[rank])

    def weight(*at: Scalar) -> Scalar:
        """An infinite one marks a pixel outside, since 0 times the one that is read may be NaN."""
        own = [(at[axis], *at[rank:]) for axis in range(rank)]
        share: Scalar = fold(mul, (table[i] for table, i in zip(shares, own, strict=True)))
        for table, i, size in zip(indices, own, sizes, strict=True):
            share = where((table[i] >= 0) & (table[i] < size), share, inf)
        return share

    def element(point: Scalar, c: Scalar) -> Scalar:
        taps = [(places[i, point], weights[i, point]) for i in range(count**rank)]
        return total([where(equal(w, inf), 0, cast(pixels[i, c], w.dtype) * w) for i, w in taps])

    indices, shares = zip(*map(along, range(rank)), strict=True)
    flat = [count**rank, product(points)]
    places, weights = (reshape(compute(corners, own), flat) for own in (flat_place, weight))
    pixels = reshape(move_axis(x, 1, rank + 1), [batch * product(sizes), channels])
    return reshape(compute([flat[1], channels], element, x.dtype), [*points, channels])


def _require_pixels(x: Tensor) -> None:
    require(product(x.shape[2:]) > 0, "its image is empty")


@operator("GridSample")
def grid_sample(node: OnnxNode) -> Tensor:
    x, grid, aligns = node[0], node[1], node.get("align_corners", 0)
    count = _TAPS[node.choice("mode", "linear", *_TAPS)]
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    sizes, outs = x.shape[2:], grid.shape[1:-1]
    grid = conform(grid, [x.shape[0], *outs, len(sizes)], "its grid does not fit its image")
    _require_pixels(x)

    def tap(axis: int, number: Scalar, *at: Scalar) -> Tap:
        coordinate, size = grid[(*at, len(sizes) - 1 - axis)], sizes[axis]
        length = cast(size, coordinate.dtype)
        place = (
            (coordinate + 1) / 2 * (length - 1) if aligns else ((coordinate + 1) * length - 1) / 2
        )
        index, weight = _tap(place, count, number)
        if padding == "reflection":
            period = 2 * (size - bool(aligns))
            index %= maximum(period, 1)
            index = minimum(index, period - int(not aligns) - index)
        return index if padding == "zeros" else clamp(index, 0, size - 1), weight

    return move_axis(_sampled(x, grid.shape[:-1], count, tap), x.rank - 1, 1)


@operator("AffineGrid")
def affine_grid(node: OnnxNode) -> Tensor:
    """Its definition would squeeze a batch of one away."""
    (batch, _, *sizes), aligns = sizes_in(node[1]), node.get("align_corners", 0)
    rank = len(sizes)
    theta = conform(node[0], [batch, rank, rank + 1], "its matrices do not fit its size")
    kind = arithmetic_type(theta.dtype)

    def place(axis: int, i: Scalar) -> Scalar:
        steps = maximum(sizes[axis] - 1, 1) if aligns else sizes[axis]
        return cast(2 * i + (not aligns), kind) / cast(steps, kind) - 1

    def term(n: Scalar, axis: Scalar, i: Scalar, c: Scalar) -> Scalar:
        """The factor of an outer axis, or else all that does not depend on those."""
        own = theta[n, c, rank - 1 - axis]
        return where(equal(axis, rank - 1), own * place(rank - 1, i) + theta[n, c, rank], own)

    def element(n: Scalar, *at: Scalar) -> Scalar:
        outer = (terms[n, axis, at[-1]] * line[at[axis]] for axis, line in enumerate(lines))
        return total([terms[n, rank - 1, at[-1]], *outer])

    row = sizes[-1] * rank  # whose points and coordinates fill vectors together
    terms = reshape(compute([batch, rank, sizes[-1], rank], term, kind), [batch, rank, row])
    lines = [compute([size], partial(place, axis)) for axis, size in enumerate(sizes[:-1])]
    return reshape(compute([batch, *sizes[:-1], row], element, theta.dtype), [batch, *sizes, rank])


@operator("RoiAlign")
def region_align(node: OnnxNode) -> Tensor:
    x, images = node[0], node[2]
    boxes = conform(
        node[1], [*images.shape, 4], "it needs four corners and an image for each region"
    )
    outs = node.get("output_height", 1), node.get("output_width", 1)
    scale, ratio = node.get("spatial_scale", 1.0), node.get("sampling_ratio", 0)
    averages = node.choice("mode", "avg", "max") == "avg"
    modes = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    shift = 0.5 * (node.choice("coordinate_transformation_mode", *modes) == "half_pixel")
    _require_pixels(x)
    complaint = "a region's batch index is out of range"
    require_all(images, lambda n: (n >= 0) & (cast(n, I64) < x.shape[0]), complaint)

    def bins(region: Size, axis: int) -> tuple[Scalar, Scalar, Scalar]:
        """Where they start, their length, and how many samples each takes."""
        start, end = (boxes[region, corner - axis] * scale - shift for corner in (1, 3))
        step = (end - start if shift else maximum(end - start, 1)) / outs[axis]
        return start, step, lift(ratio) if ratio > 0 else whole(apply("ceil", step))

    def taps(
        start: Scalar, step: Scalar, count: Scalar, at: Sequence[Scalar], size: Size
    ) -> list[Tap]:
        """Around one sample of a bin. Those that count for nothing have an infinite weight."""
        index, own, last = (cast(i, step.dtype) for i in (*at, size - 1))
        place = start + index * step + (own + 0.5) * step / cast(count, step.dtype)
        is_near = (place >= -1) & (place <= last + 1)
        found = (_tap(clamp(place, 0, last), 2, number) for number in range(2))
        return [(clamp(i, 0, size - 1), where(is_near & (i < size), w, inf)) for i, w in found]

    # A sample's taps serve all the channels, which lie side by side.
    pixels, channels, kind = move_axis(x, 1, 3), x.shape[1], arithmetic_type(x.dtype)
    pooled = Buffer([*images.shape, *outs, channels], kind)
    with each_position(pooled.shape[:3]) as (region, *cell):
        lines = [bins(region, axis) for axis in range(2)]
        image = Variable(cast(images[region], I64)).value  # read here, so that the rest vectorises
        counts, own = [line[2] for line in lines], pooled.row(region).row(cell[0]).row(cell[1])
        with each(channels) as c:
            own[c] = where(
                (counts[0] > 0) & (counts[1] > 0), lift(0 if averages else -inf, kind), 0
            )
        with each_position(counts) as sample:
            pairs = (taps(*lines[a], (cell[a], sample[a]), x.shape[2 + a]) for a in range(2))
            corners = [
                [Variable(n).value for n in (i, j, equal(u, inf) | equal(v, inf), u * v)]
                for (i, u), (j, v) in combinations(*pairs)
            ]
            share = Variable(1 / cast(counts[0] * counts[1], kind)).value
            with each(channels) as c:
                terms = [
                    where(is_out, 0, pixels[image, i, j, c] * cast(weight, kind))
                    for i, j, is_out, weight in corners
                ]
                old = own[c]
                own[c] = old + total(terms) * share if averages else fold(maximum, [old, *terms])
    return move_axis(pooled.finished(), 3, 1)


@operator("DeformConv")
def deformable_convolution(node: OnnxNode) -> Tensor:
    """Samples each filter's inputs into columns, which the weights then multiply."""
    node.ignore("kernel_shape")
    x, weights, mask = node[0], node[1], node.optional(4)
    groups, fields = node.get("group", 1), node.get("offset_group", 1)
    (batch, channels, *_), (filters, depth, *kernel) = x.shape, weights.shape
    axes = sliding_axes(node, x, kernel)
    outs, rank = [axis.out for axis in axes], len(axes)
    offsets = reshape(node[2], [batch * fields, *kernel, rank, *outs])
    mask = mask and reshape(mask, [batch * fields, 1, *kernel, *outs])
    require(equal(channels % fields, 0), "its offset_group does not divide its channels")
    _require_pixels(x)

    def tap(axis: int, number: Scalar, image: Scalar, *at: Scalar) -> Tap:
        own, pixel, line = (image, *at[:rank]), at[rank:], axes[axis]
        offset = offsets[(*own, axis, *pixel)]
        regular = cast(line.reach(pixel[axis], at[axis]) - line.before, offset.dtype)
        return _tap(regular + offset, 2, number)

    images = reshape(x, [batch * fields, channels // fields, *x.shape[2:]])
    columns = _sampled(images, [batch * fields, *kernel, *outs], 2, tap)
    columns, inner = move_axis(columns, columns.rank - 1, 1), depth * product(kernel)
    columns = columns if mask is None else pointwise(mul, columns, mask)
    sums = matmul(
        reshape(weights, [groups, filters // groups, inner]),
        reshape(columns, [batch, groups, inner, product(outs)]),
    )
    return with_bias(reshape(sums, [batch, filters, *outs]), node.optional(3))
