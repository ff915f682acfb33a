"""Reads an image between its pixels: GridSample, RoiAlign and DeformConv."""

from collections.abc import Sequence
from functools import reduce as fold
from itertools import product as combinations

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.elements import I64
from tilestep.passes.onnx.language.loops import compute, reduce, require_all
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    clamp,
    divide,
    equal,
    lift,
    maximum,
    minimum,
    product,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, require
from tilestep.passes.onnx.language.views import reshape
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.convolutions import with_bias
from tilestep.passes.onnx.operators.products import matmul
from tilestep.passes.onnx.operators.reductions import reduced
from tilestep.passes.onnx.operators.resize import cubic_weight, whole
from tilestep.passes.onnx.operators.windows import sliding_axes

Taps = list[tuple[Scalar, Scalar]]  # along one axis: each index, and its weight
_GRID_CUBIC = -0.75


def _taps(place: Scalar, mode: str) -> Taps:
    if mode == "nearest":
        return [(whole(apply("round", place)), lift(1, place.dtype))]
    below = apply("floor", place)
    index, rest = whole(below), place - below
    if mode.endswith("linear"):
        return [(index, 1 - rest), (index + 1, rest)]
    return [(index + step, cubic_weight(rest - step, _GRID_CUBIC)) for step in range(-1, 3)]


def _corners(x: Tensor, leading: Sequence[Size], taps: Sequence[Taps]) -> list[Scalar]:
    """The weighted pixels under all combinations of taps. Those outside the image are zero."""
    terms = []
    for corner in combinations(*taps):
        is_inside, place, weight = lift(True), list(leading), lift(1, corner[0][1].dtype)
        for (index, share), size in zip(corner, x.shape[len(leading) :], strict=True):
            is_inside, weight = is_inside & (index >= 0) & (index < size), weight * share
            place.append(clamp(index, 0, size - 1))
        terms.append(where(is_inside, cast(x[place], weight.dtype) * weight, 0))
    return terms


def _require_pixels(x: Tensor) -> None:
    require(product(x.shape[2:]) > 0, "its image is empty")


def _reflect(place: Scalar, low: Scalar, high: Scalar) -> Scalar:
    period = 2 * (high - low)
    rest = divide("remainder", apply("abs", place - low), period)
    return where(period > 0, low + minimum(rest, period - rest), low)


@operator("GridSample")
def grid_sample(node: OnnxNode) -> Tensor:
    x, grid, aligns = node[0], node[1], node.get("align_corners", 0)
    mode = node.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    sizes, outs = x.shape[2:], grid.shape[1:-1]
    grid = conform(grid, [x.shape[0], *outs, len(sizes)], "its grid does not fit its image")
    _require_pixels(x)

    def taps(coordinate: Scalar, size: Size) -> Taps:
        length = cast(size, coordinate.dtype)
        place = (
            (coordinate + 1) / 2 * (length - 1) if aligns else ((coordinate + 1) * length - 1) / 2
        )
        found = _taps(place, mode)
        if padding == "reflection":
            low, high = lift(0 if aligns else -0.5, place.dtype), length - (1 if aligns else 0.5)
            found = [(whole(_reflect(cast(i, place.dtype), low, high)), w) for i, w in found]
        return found if padding == "zeros" else [(clamp(i, 0, size - 1), w) for i, w in found]

    def element(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        coordinates = (grid[(n, *at, axis)] for axis in reversed(range(len(sizes))))
        return total(_corners(x, (n, c), list(map(taps, coordinates, sizes))))

    return compute([*x.shape[:2], *outs], element, x.dtype)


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

    def most_samples(axis: int) -> Size:
        counts = compute(images.shape, lambda region: bins(region, axis)[2], I64)
        return ratio if ratio > 0 else maximum(reduced("maximum", counts, [True]).only(), 1)

    def sample(region: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        is_taken, is_near, taps = lift(True), lift(True), []
        for axis, size in enumerate(x.shape[2:]):
            start, step, count = bins(region, axis)
            index, own = (cast(i, step.dtype) for i in (at[axis], at[2 + axis]))
            place = start + index * step + (own + 0.5) * step / cast(count, step.dtype)
            last = cast(size - 1, step.dtype)
            is_taken &= at[2 + axis] < count
            is_near &= (place >= -1) & (place <= last + 1)
            taps.append(_taps(clamp(place, 0, last), "linear"))
        terms = _corners(x, (cast(images[region], I64), c), taps)
        value = where(is_near, total(terms) if averages else fold(maximum, terms), 0)
        count = maximum(bins(region, 0)[2] * bins(region, 1)[2], 1)
        share = value / cast(count, value.dtype) if averages else value
        return where(is_taken, share, 0 if averages else -float("inf"))

    shape, samples = [*images.shape, x.shape[1], *outs], [most_samples(0), most_samples(1)]
    pooled = reduce("add" if averages else "maximum", shape, samples, sample)
    return pointwise(lambda value: where(equal(value, -float("inf")), 0, value), pooled)


@operator("DeformConv")
def deformable_convolution(node: OnnxNode) -> Tensor:
    """Samples each filter's inputs into columns, which the weights then multiply."""
    node.ignore("kernel_shape")
    x, weights, mask = node[0], node[1], node.optional(4)
    groups, fields = node.get("group", 1), node.get("offset_group", 1)
    (batch, channels, *_), (filters, depth, *kernel) = x.shape, weights.shape
    axes = sliding_axes(node, x, kernel)
    outs, rank = [axis.out for axis in axes], len(axes)
    offsets = reshape(node[2], [batch, fields, *kernel, rank, *outs])
    mask = mask and reshape(mask, [batch, fields, *kernel, *outs])
    require(equal(channels % fields, 0), "its offset_group does not divide its channels")
    _require_pixels(x)

    def column(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        own, pixel, taps = (n, c // (channels // fields), *at[:rank]), at[rank:], []
        for i, axis in enumerate(axes):
            offset = offsets[(*own, i, *pixel)]
            regular = cast(axis.reach(pixel[i], at[i]) - axis.before, offset.dtype)
            taps.append(_taps(regular + offset, "linear"))
        value = total(_corners(x, (n, c), taps))
        return value if mask is None else value * mask[(*own, *pixel)]

    inner = depth * product(kernel)
    columns = compute([batch, channels, *kernel, *outs], column, x.dtype)
    sums = matmul(
        reshape(weights, [groups, filters // groups, inner]),
        reshape(columns, [batch, groups, inner, product(outs)]),
    )
    return with_bias(reshape(sums, [batch, filters, *outs]), node.optional(3))
