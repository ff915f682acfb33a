"""Pooling over windows."""

from collections.abc import Callable, Sequence

import numpy as np

from tilestep.passes.onnx.language.broadcasting import astype, pointwise
from tilestep.passes.onnx.language.elements import F32, I8, I64, U8, Refusal, extremes
from tilestep.passes.onnx.language.loops import compute, reduce
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    apply,
    cast,
    ceil_divide,
    clamp,
    equal,
    lift,
    maximum,
    product,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.elementary import power
from tilestep.passes.onnx.operators.windows import Axis, padded, sliding_axes

_NO_INDEX = np.iinfo(np.int64).max


def _axes(node: OnnxNode, x: Tensor) -> list[Axis]:
    if "Global" in node.kind:
        return [Axis(size, size, 1, 1, 0, 0) for size in x.shape[2:]]
    # ONNX Runtime gives one window to an input that is a little smaller than it.
    rounding = "up" if node.get("ceil_mode", 0) else "to zero"
    return sliding_axes(node, x, node.get("kernel_shape"), rounding)


def _over_windows(
    operation: str, x: Tensor, axes: Sequence[Axis], term: Callable[..., Operand]
) -> Tensor:
    """`term` takes the position in the result and that in the padded input."""

    def tap(n: Scalar, c: Scalar, *at: Scalar) -> Operand:
        outputs, taps = at[: len(axes)], at[len(axes) :]
        return term((n, c, *outputs), (n, c, *map(Axis.reach, axes, outputs, taps)))

    return reduce(operation, [*x.shape[:2], *(a.out for a in axes)], [a.kernel for a in axes], tap)


@operator("MaxPool", "GlobalMaxPool")
def max_pool(node: OnnxNode) -> tuple[Tensor, ...]:
    x, axes = node[0], _axes(node, node[0])
    lowest, is_row_major = extremes(x.dtype)[0], not node.get("storage_order", 0)
    if x.dtype in (I8, U8) and not node.wants(1):
        # The kernels compare floats, and widen bytes as they load them.
        floats = padded(astype(x, F32), axes, lowest)
        return (astype(_over_windows("maximum", x, axes, lambda _, at: floats[at]), x.dtype),)
    image = padded(x, axes, lowest)
    largest = _over_windows("maximum", x, axes, lambda _, place: image[place])
    if not node.wants(1):
        return (largest,)

    def index(at: Sequence[Scalar], place: Sequence[Scalar]) -> Scalar:
        value, flat = image[place], lift(0)
        is_found = equal(value, largest[at]) | apply("unequal", value, value)
        for axis, i in zip(axes, place[2:], strict=True):
            is_found &= (i >= axis.before) & (i < axis.before + axis.size)
            flat = flat * axis.size + i - axis.before
        return where(is_found, flat, _NO_INDEX)

    first = _over_windows("minimum", x, axes, index)

    def stored(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        flat, sizes = first[(n, c, *at)], x.shape[2:]
        if not is_row_major:
            parts = (flat // product(sizes[i + 1 :]) % size for i, size in enumerate(sizes))
            flat = total([part * product(sizes[:i]) for i, part in enumerate(parts)])
        return (n * x.shape[1] + c) * product(sizes) + flat

    return largest, compute(first.shape, stored, I64)


def average(node: OnnxNode, x: Tensor) -> Tensor:
    axes, counts_padding = _axes(node, x), node.get("count_include_pad", 0)
    if counts_padding and any(
        axis.dilation > 1 and axis.rounding == "up" and axis.overhang != 0 for axis in axes
    ):
        raise Refusal(
            "with dilations, ceil_mode and count_include_pad together, ONNX and ONNX Runtime "
            "divide its last window differently"
        )
    image = padded(x, axes, 0)
    sums = _over_windows("add", x, axes, lambda _, place: image[place])

    def taps_counted(axis: Axis, position: Scalar) -> Size:
        if axis.overhang == 0 and (counts_padding or axis.before == axis.after == 0):
            return axis.kernel
        # Of the window that only ONNX Runtime gives, which then counted all of its taps.
        if counts_padding and axis.rounding == "to zero" and node.opset < 19:
            return axis.kernel
        low = 0 if counts_padding else axis.before
        high = axis.before + axis.size + (axis.after if counts_padding else 0)
        first, end = (ceil_divide(n - position * axis.stride, axis.dilation) for n in (low, high))
        return clamp(end, 0, axis.kernel) - clamp(first, 0, axis.kernel)

    def mean(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        count = maximum(product(list(map(taps_counted, axes, at))), 1)
        return sums[(n, c, *at)] / cast(count, sums.dtype)

    return compute(sums.shape, mean, x.dtype)


@operator("AveragePool", "GlobalAveragePool")
def average_pool(node: OnnxNode) -> Tensor:
    return average(node, node[0])


@operator("LpPool", "GlobalLpPool")
def norm_pool(node: OnnxNode) -> Tensor:
    x, axes, p = node[0], _axes(node, node[0]), node.get("p", 2)
    image = padded(pointwise(lambda v: power(apply("abs", v), p), x), axes, 0)
    sums = _over_windows("add", x, axes, lambda _, place: image[place])
    return pointwise(lambda v: power(v, 1 / p), sums, dtype=x.dtype)
