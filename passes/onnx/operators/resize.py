"""Resize and Upsample. Interpolation finds its positions in f32, as ONNX Runtime does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce as fold

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.elements import F32, F64, I64, DType, Refusal, extremes, is_float
from tilestep.passes.onnx.language.loops import compute, reduce
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    clamp,
    equal,
    lift,
    maximum,
    minimum,
    settled,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, require
from tilestep.passes.onnx.language.views import replaced
from tilestep.passes.onnx.node import OnnxNode, axis_of, operator, sizes_in
from tilestep.passes.onnx.operators.reductions import reduced

_MOST_UNROLLED_TAPS = 16
_F32_DOUBT, _F64_DOUBT = 2.0**-24, 2.0**-49
_PLAIN_DIVISOR = 1024  # a scale that is a whole number over this was not rounded


@dataclass(frozen=True)
class _Line:
    """One axis that is resized. `start` and `end` are its region of interest."""

    size: Size
    out: Size
    scale: Scalar
    start: Scalar
    end: Scalar
    doubt: Scalar  # the share by which a position may miss, since the model's numbers are rounded

    def real(self, count: Size) -> Scalar:
        return cast(count, self.scale.dtype)

    @property
    def last(self) -> Scalar:
        return self.real(self.size - 1)

    def snapped(self, place: Scalar) -> Scalar:
        """Whole and half positions become exact. No other fraction of two sizes lies so near."""
        half = apply("round", place * 2) / 2
        return where(apply("abs", place - half) <= self.doubt * self.real(self.size), half, place)


def _half_pixel(x: Scalar, line: _Line) -> Scalar:
    return (x + 0.5) / line.scale - 0.5


def _symmetric(x: Scalar, line: _Line) -> Scalar:
    size = line.real(line.size)
    offset = size / 2 * (1 - line.real(line.out) / (line.scale * size))
    return cast(cast(offset, F64) + (cast(x, F64) + 0.5) / cast(line.scale, F64) - 0.5, x.dtype)


def _cropped(x: Scalar, line: _Line) -> Scalar:
    along = x * (line.end - line.start) * line.last / line.real(line.out - 1)
    middle = (line.start + line.end) * 0.5 * line.last
    return where(line.out > 1, line.start * line.last + along, middle)


# From a position in the result to one in the input.
_TRANSFORMS: dict[str, Callable[[Scalar, _Line], Scalar]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, line: where(line.out > 1, _half_pixel(x, line), 0),
    "align_corners": lambda x, line: where(
        line.out > 1, x * line.last / line.real(line.out - 1), 0
    ),
    "asymmetric": lambda x, line: x / line.scale,
    "tf_half_pixel_for_nn": lambda x, line: (x + 0.5) / line.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
}


def whole(x: Scalar) -> Scalar:
    """A whole float as an integer. NaN and huge values become positions far outside any tensor."""
    far = where(x > 0, lift(2.0**40, x.dtype), -(2.0**40))
    return cast(where(apply("abs", x) < 2.0**40, x, far), I64)


def linear_weight(distance: Scalar) -> Scalar:
    return maximum(1 - apply("abs", distance), 0)


def cubic_weight(distance: Scalar, a: float) -> Scalar:
    x = apply("abs", distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return where(x <= 1, near, where(x < 2, far, 0))


@operator("Resize", "Upsample")
def resize(node: OnnxNode) -> Tensor:
    x, is_old = node[0], node.kind == "Upsample" or node.opset < 11
    mode = node.choice("mode", "nearest", "linear", "bilinear", "cubic")
    name = "asymmetric" if is_old else node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    crops, fill = name == "tf_crop_and_resize", node.get("extrapolation_value", 0.0)
    lines = _lines(node, x, F64 if mode == "nearest" else F32, crops=crops, is_old=is_old)

    def positions(line: _Line) -> Tensor:
        def position(i: Scalar) -> Scalar:
            own = line.real(i)
            place = where(equal(line.scale, 1) & (not crops), own, _TRANSFORMS[name](own, line))
            return line.snapped(place) if mode == "nearest" else place

        return compute([line.out], position)

    sources = {axis: positions(line) for axis, line in lines.items()}
    rounding = _ROUNDINGS[node.choice("nearest_mode", *_ROUNDINGS)]
    if mode == "nearest":
        node.ignore("cubic_coeff_a", "exclude_outside")
        y = _nearest(x, lines, sources, None if is_old else rounding)
    else:
        y = _interpolated(node, x, lines, sources, is_cubic=mode == "cubic")

    def element(*at: Scalar) -> Scalar:
        places = [(sources[axis][at[axis]], line.last) for axis, line in lines.items()]
        outside = [(place < 0) | (place > last) for place, last in places]
        return where(fold(lambda a, b: a | b, outside, lift(False)), cast(fill, y[at].dtype), y[at])

    return compute(y.shape, element, x.dtype) if crops else y


def _lines(
    node: OnnxNode, x: Tensor, dtype: DType, *, crops: bool, is_old: bool
) -> dict[int, _Line]:
    axes = [axis_of(axis, x.rank) for axis in node.get("axes", range(x.rank))]
    given, wanted = node.parameter("scales", 1 if is_old else 2), node.optional(3)
    sizes = [x.shape[axis] for axis in axes]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if wanted is not None and wanted.size != 0:
        outs = sizes_in(wanted)
        doubts = [lift(_F64_DOUBT, dtype)] * len(axes)
        scales = [_ratio(out, size, dtype) for out, size in zip(outs, sizes, strict=True)]
        if policy != "stretch":
            scales = [fold(minimum if policy == "not_larger" else maximum, scales)] * len(axes)
            lengths = (cast(scales[0], F32) * cast(size, F32) for size in sizes)
            outs = [whole(apply("floor", length + 0.5)) for length in lengths]
    elif given is not None and given.size != 0:
        scales = [cast(scale, F32) for scale in given.elements()]
        outs = [_scaled(size, scale) for size, scale in zip(sizes, scales, strict=True)]
        scales = [cast(scale, dtype) for scale in scales]
        doubts = list(map(_doubt_of, scales))
    else:
        raise Refusal("it has neither scales nor sizes")
    region = [cast(bound, dtype) for bound in node[1].elements()] if crops else []
    doubts = [lift(_F32_DOUBT, dtype)] * len(axes) if region else doubts
    region = region or [lift(0, dtype)] * len(axes) + [lift(1, dtype)] * len(axes)
    lines, columns = {}, (sizes, outs, scales, region, region[len(axes) :], doubts)
    for axis, *parts in zip(axes, *columns, strict=False):
        line = _Line(*parts)
        if not (line.scale == 1 and line.out == line.size and line.start == 0 and line.end == 1):
            require((lift(line.size) > 0) | equal(line.out, 0), "an empty axis cannot be resized")
            lines[axis] = line
    return lines


def _ratio(out: Size, size: Size, dtype: DType) -> Scalar:
    return lift(1, dtype) if out == size else cast(out, dtype) / cast(size, dtype)


def _doubt_of(scale: Scalar) -> Scalar:
    """A scale of 0.6 means 3/5, which no f32 is."""
    steps = scale * _PLAIN_DIVISOR
    return where(equal(apply("round", steps), steps), lift(_F64_DOUBT, scale.dtype), _F32_DOUBT)


def _scaled(size: Size, scale: Scalar) -> Size:
    require(scale > 0, "a scale is not positive")
    if scale.op == "constant" and scale.literal.is_integer():
        return size * int(scale.literal)
    return settled(whole(apply("floor", scale * cast(size, F32))))


def _nearest(
    x: Tensor,
    lines: dict[int, _Line],
    sources: dict[int, Tensor],
    rounding: Callable[[Scalar], Scalar] | None,
) -> Tensor:
    """Without a rounding, as the old opsets do: up when shrinking, else down."""

    def table(axis: int, line: _Line) -> Tensor:
        def index(place: Scalar) -> Scalar:
            old = where(line.scale < 1, apply("ceil", place), apply("floor", place))
            return clamp(whole(rounding(place) if rounding else old), 0, line.size - 1)

        return pointwise(index, sources[axis])

    tables = {axis: table(axis, line) for axis, line in lines.items()}
    return compute(
        [lines[axis].out if axis in lines else size for axis, size in enumerate(x.shape)],
        lambda *at: x[[tables[axis][i] if axis in tables else i for axis, i in enumerate(at)]],
        x.dtype,
    )


def _interpolated(
    node: OnnxNode,
    x: Tensor,
    lines: dict[int, _Line],
    sources: dict[int, Tensor],
    *,
    is_cubic: bool,
) -> Tensor:
    """One axis after another, the last first: while enlarging, that one gathers the fewest."""
    a, smooths = node.get("cubic_coeff_a", -0.75), bool(node.get("antialias", 0))
    excludes = bool(node.get("exclude_outside", 0))
    kernel = (lambda distance: cubic_weight(distance, a)) if is_cubic else linear_weight
    y = x if is_float(x.dtype) else pointwise(lambda value: cast(value, F32), x)
    for axis, line in reversed(lines.items()):
        narrowing = minimum(line.scale, 1) if smooths else lift(1.0)
        half = whole(apply("ceil", (2.0 if is_cubic else 1.0) / narrowing))
        taps = _taps(line, sources[axis], half, lambda d, n=narrowing: kernel(d * n), excludes)  # type: ignore[misc]
        y = _weighted(y, axis, *(_normalised(*taps) if smooths or excludes else taps))
    if is_float(x.dtype):
        return y
    low, high = extremes(x.dtype)
    rounds = smooths or is_cubic
    return pointwise(
        lambda v: clamp(apply("round", v) if rounds else v, low, high), y, dtype=x.dtype
    )


def _taps(
    line: _Line, places: Tensor, half: Size, kernel: Callable[[Scalar], Scalar], excludes: bool
) -> tuple[Tensor, Tensor]:
    """For each tap and each output: the index that it reads, and its weight."""

    def index(tap: Scalar, i: Scalar) -> Scalar:
        return whole(apply("floor", places[i])) + tap - half + 1

    def weight(tap: Scalar, i: Scalar) -> Scalar:
        is_outside = (index(tap, i) < 0) | (index(tap, i) >= line.size)
        return where(is_outside & excludes, 0, kernel(cast(index(tap, i), F32) - places[i]))

    shape = [2 * half, line.out]
    return compute(shape, lambda *at: clamp(index(*at), 0, line.size - 1)), compute(shape, weight)


def _normalised(indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    sums = reduced("add", weights, [True, False])
    return indices, pointwise(lambda w, s: where(equal(s, 0), 0, w / s), weights, sums)


def _weighted(x: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    count, out = indices.shape

    def term(at: Sequence[Scalar], tap: Size) -> Scalar:
        value = x[replaced(at, axis, indices[tap, at[axis]])]
        return value * cast(weights[tap, at[axis]], value.dtype)

    shape = replaced(x.shape, axis, out)
    if isinstance(count, int) and count <= _MOST_UNROLLED_TAPS:
        return compute(shape, lambda *at: total([term(at, tap) for tap in range(count)]))
    return reduce("add", shape, [count], lambda *at: term(at[:-1], at[-1]))
