"""Writes at positions that another tensor gives."""

from collections.abc import Sequence

from tilestep.passes.onnx.language.broadcasting import astype, pointwise
from tilestep.passes.onnx.language.caches import appended
from tilestep.passes.onnx.language.control import update
from tilestep.passes.onnx.language.elements import BOOL, F64, I64, arithmetic_type, is_float
from tilestep.passes.onnx.language.loops import compute, full
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    checked,
    equal,
    lift,
    product,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform
from tilestep.passes.onnx.language.views import replaced, reshape, window
from tilestep.passes.onnx.node import OnnxNode, known_integer, operator, sizes_in
from tilestep.passes.onnx.operators.gathers import Places, element_places, named_slices, position
from tilestep.passes.onnx.operators.windows import axes_of
from tilestep.schedules.elements import LONGEST_PLAIN_SUM

_REDUCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_ON_BOOLEANS = {"add": "or", "multiply": "and"}
_MISFIT = "its updates do not fit its indices"


def _scatter(x: Tensor, updates: Tensor, place: Places, reduction: str = "none") -> Tensor:
    if reduction == "mean":  # of the old element and its updates
        wide = arithmetic_type(x.dtype) if is_float(x.dtype) else I64
        sums = _scatter(astype(x, wide), astype(updates, wide), place, "add")
        counts = _scatter(full(x.shape, 1, I64), full(updates.shape, 1, I64), place, "add")
        name = "divide" if is_float(x.dtype) else "floor_divide"
        return pointwise(lambda s, n: apply(name, s, cast(n, s.dtype)), sums, counts, dtype=x.dtype)

    def step(now: Tensor, *at: Scalar) -> tuple[Sequence[Size], Scalar]:
        target = place(*at)
        if reduction == "none":
            return target, updates[at]
        name = _REDUCTIONS[reduction]
        name = _ON_BOOLEANS.get(name, name) if x.dtype == BOOL else name
        old = now[target]
        return target, apply(name, old, cast(updates[at], old.dtype))

    return update(x, updates.shape, step)


def _reducing(node: OnnxNode, x: Tensor, updates: Tensor, place: Places, rivals: Size) -> Tensor:
    """As many as `rivals` updates may meet in one element."""
    reduction = node.choice("reduction", "none", "mean", *_REDUCTIONS)
    is_long = reduction in ("add", "mean") and lift(rivals).bounds[1] > LONGEST_PLAIN_SUM
    wide = astype(x, F64) if is_long and is_float(x.dtype) else x
    return astype(_scatter(wide, updates, place, reduction), x.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(node: OnnxNode) -> Tensor:
    x, indices = node[0], node[1]
    axis = node.axis(x.rank, 0)
    place = element_places(x, indices, axis)
    return _reducing(node, x, conform(node[2], indices.shape, _MISFIT), place, indices.shape[axis])


@operator("ScatterND")
def scatter_slices(node: OnnxNode) -> Tensor:
    slices, rows, shape = named_slices(node[0], node[1])
    updates = reshape(conform(node[2], shape, _MISFIT), [rows.size, slices.shape[1]])
    y = _reducing(node, slices, updates, lambda i, j: [rows[i], j], rows.size)
    return reshape(y, node[0].shape)


@operator("TensorScatter")
def scatter_sequence(node: OnnxNode) -> Tensor:
    cache, updates, starts = node[0], node[1], node.optional(2)
    axis = node.axis(cache.rank, -2)
    length, wraps = cache.shape[axis], node.choice("mode", "linear", "circular") == "circular"
    starts = starts and conform(starts, cache.shape[:1], "it needs one index for each sequence")

    def place(*at: Scalar) -> list[Size]:
        index = at[axis] + (0 if starts is None else cast(starts[at[0]], I64))
        index = where(index < 0, index, index % length) if wraps else index
        return replaced(at, axis, position(index, length, "a place in its cache", wraps=False))

    count = updates.shape[axis]
    updates = conform(updates, replaced(cache.shape, axis, count), _MISFIT)
    is_one_run = axis > 0 and (count == 1 or not wraps)
    if not is_one_run or cache.dtype == BOOL or 0 in (*cache.shape, count):
        return _scatter(cache, updates, place)

    def first_row(n: Scalar) -> Scalar:
        start = cast(0 if starts is None else starts[n], I64)
        start = where(start < 0, start, start % length) if wraps else start
        fits = ((start >= 0) & (start <= length - count)) | equal(count, 0)
        return checked(start, fits, "a place in its cache is out of range")

    def by_rows(x: Tensor) -> Tensor:
        batch, *heads, rows = x.shape[: axis + 1]
        return reshape(x, [batch, product(heads), rows, product(x.shape[axis + 1 :])])

    firsts = compute(cache.shape[:1], first_row)
    return reshape(appended(by_rows(cache), by_rows(updates), firsts, None), cache.shape)


@operator("MaxUnpool")
def max_unpool(node: OnnxNode) -> Tensor:
    x, given = node[0], node.optional(2)
    indices = conform(node[1], x.shape, _MISFIT)
    axes = axes_of(node, x.shape[2:], node.get("kernel_shape"))
    shape = [*x.shape[:2], *((a.size - 1) * a.stride + a.span - a.before - a.after for a in axes)]
    shape = shape if given is None else sizes_in(given)
    count = product(shape)
    flat = _scatter(
        full([count], 0, x.dtype), x, lambda *at: [position(indices[at], count, wraps=False)]
    )
    return reshape(flat, shape)


@operator("Col2Im")
def columns_to_image(node: OnnxNode) -> Tensor:
    x, sizes = node[0], sizes_in(node[1])
    axes = axes_of(node, sizes, [known_integer(n, "block_shape") for n in sizes_in(node[2])])
    taps = [axis.kernel for axis in axes]
    leading = [x.shape[0], x.shape[1] // product(taps)]
    columns = reshape(x, [*leading, *taps, *(axis.out for axis in axes)])

    def place(n: Scalar, c: Scalar, *at: Scalar) -> list[Size]:
        return [n, c, *(a.reach(at[len(axes) + i], at[i]) for i, a in enumerate(axes))]

    padded = full([*leading, *(a.before + a.size + a.after for a in axes)], 0, x.dtype)
    image = _scatter(padded, columns, place, "add")
    return window(image, [0, 0, *(a.before for a in axes)], [*leading, *sizes], [1] * image.rank)
