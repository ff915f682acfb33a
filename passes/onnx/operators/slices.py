"""Cutting and padding."""

from collections.abc import Callable

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.elements import I64, Refusal
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    cast,
    ceil_divide,
    clamp,
    equal,
    lift,
    maximum,
    minimum,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, require
from tilestep.passes.onnx.language.views import cut, pad, replaced, window
from tilestep.passes.onnx.node import OnnxNode, axis_of, operator
from tilestep.passes.onnx.operators.gathers import sequence_lengths

_LONGEST_STEP = 2**41  # past every size, yet far from overflow


@operator("Slice")
def slice_of(node: OnnxNode) -> Tensor:
    x, starts, ends = node[0], node.sizes("starts", 1) or [], node.sizes("ends", 2) or []
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.sizes("steps", 4) or [1] * len(starts)
    firsts: list[Size] = [0] * x.rank
    strides: list[Size] = [1] * x.rank
    shape = list(x.shape)
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(given, x.rank)
        size, step = x.shape[axis], clamp(step, -_LONGEST_STEP, _LONGEST_STEP)
        require(~equal(step, 0), "a step is zero")
        start, end = (_from_end(bound, size) for bound in (start, end))
        first = where(step > 0, clamp(start, 0, size), clamp(start, 0, size - 1))
        span = where(step > 0, clamp(end, 0, size) - first, first - clamp(end, -1, size - 1))
        shape[axis] = ceil_divide(maximum(span, 0), maximum(step, -step))
        firsts[axis], strides[axis] = first, 1 if shape[axis] == 1 else step
    return window(x, firsts, shape, strides)


def _from_end(bound: Size, size: Size) -> Scalar:
    bound = clamp(bound, -_LONGEST_STEP, _LONGEST_STEP) if isinstance(bound, int) else bound
    return where(bound < 0, bound + size, bound)


def split_by(x: Tensor, axis: int, sizes: list[Size]) -> list[Tensor]:
    require(equal(total(sizes), x.shape[axis]), "its parts do not add up to the whole")
    for size in sizes:
        require(size >= 0, "a part has a negative size")
    return [cut(x, axis, total([0, *sizes[:i]]), size) for i, size in enumerate(sizes)]


@operator("Split")
def split(node: OnnxNode) -> tuple[Tensor, ...]:
    x, count = node[0], node.get("num_outputs", len(node.outputs))
    axis = node.axis(x.rank, 0)
    if count != len(node.outputs):
        raise Refusal(f"its attribute num_outputs = {count} is not the number of its outputs")
    each = ceil_divide(x.shape[axis], count) if node.opset >= 18 else x.shape[axis] // count
    last = x.shape[axis] - each * (count - 1) if node.opset >= 18 else each
    return tuple(split_by(x, axis, node.sizes("split", 1) or [*[each] * (count - 1), last]))


def _reflected(index: Scalar, size: Size) -> Scalar:
    period = maximum(2 * size - 2, 1)
    return minimum(index % period, period - index % period) if size != 1 else lift(0)


_BORDERS: dict[str, Callable[[Scalar, Size], Scalar]] = {
    "edge": lambda index, size: clamp(index, 0, size - 1),
    "wrap": lambda index, size: index % size,
    "reflect": lambda index, size: minimum(_reflected(index, size), size - 1),
}


@operator("Pad")
def padded(node: OnnxNode) -> Tensor:
    x, mode = node[0], node.choice("mode", "constant", *_BORDERS)
    amounts = node.sizes("paddings" if node.opset < 2 else "pads", 1) or []
    axes = [axis_of(axis, x.rank) for axis in node.integers("axes", 3) or range(x.rank)]
    if len(amounts) != 2 * len(axes):
        raise Refusal(f"its pads have {len(amounts)} numbers for {len(axes)} axes")
    before, after = (
        [dict(zip(axes, half, strict=True)).get(axis, 0) for axis in range(x.rank)]
        for half in (amounts[: len(axes)], amounts[len(axes) :])
    )
    shape = [low + size + high for low, size, high in zip(before, x.shape, after, strict=True)]
    # Negative amounts cut first.
    starts = [clamp(-low, 0, size) for low, size in zip(before, x.shape, strict=True)]
    kept = [
        maximum(size + minimum(high, 0) - start, 0)
        for size, high, start in zip(x.shape, after, starts, strict=True)
    ]
    x, fill = window(x, starts, kept, [1] * x.rank), node.parameter("value", 2)
    before = [clamp(low, 0, new - old) for low, new, old in zip(before, shape, kept, strict=True)]
    after = [new - old - low for low, new, old in zip(before, shape, kept, strict=True)]
    for size in shape:
        require(size >= 0, "it cuts away more than there is")
    if mode == "constant":
        return pad(x, before, after, 0 if fill is None or fill.size == 0 else fill.only())
    for old, new in zip(x.shape, shape, strict=True):
        require((lift(old) > 0) | equal(new, 0), "an empty tensor has no border to repeat")

    def places(low: Size, old: Size, new: Size) -> Tensor | None:
        """In a table, which a kernel can read through whatever the sizes are."""
        return None if old == new else compute([new], lambda i: _BORDERS[mode](i - low, old))

    tables = list(map(places, before, x.shape, shape))

    def element(*at: Scalar) -> Scalar:
        return x[[i if table is None else table[i] for i, table in zip(at, tables, strict=True)]]

    return compute(shape, element, x.dtype)


@operator("Trilu")
def triangle(node: OnnxNode) -> Tensor:
    x, given, is_upper = node[0], node.optional(1), node.get("upper", 1)
    offset = 0 if given is None else given.only()

    def is_kept(row: Scalar, column: Scalar) -> Scalar:
        return column - row >= offset if is_upper else column - row <= offset

    if x.rank > 2:  # one mask serves all matrices, and a kernel applies it
        return pointwise(lambda own, keeps: where(keeps, own, 0), x, compute(x.shape[-2:], is_kept))
    return compute(x.shape, lambda *at: where(is_kept(*at), x[at], 0), x.dtype)


@operator("ReverseSequence")
def reverse_sequence(node: OnnxNode) -> Tensor:
    x, time, batch = node[0], node.axis(2, 0, "time_axis"), node.axis(2, 1, "batch_axis")
    lengths = sequence_lengths(node[1], x.shape[batch], x.shape[time])

    def element(*at: Scalar) -> Scalar:
        length = cast(lengths[at[batch]], I64)
        return x[replaced(at, time, where(at[time] < length, length - 1 - at[time], at[time]))]

    return compute(x.shape, element, x.dtype)
