"""Constants, shape arithmetic, and the operators that only give elements another shape or order."""

from collections.abc import Sequence

import numpy as np

from tilestep.passes.onnx.language.broadcasting import broadcast_shapes, broadcast_to
from tilestep.passes.onnx.language.elements import F32, F64, I64, Refusal, is_float
from tilestep.passes.onnx.language.loops import compute, full
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    clamp,
    equal,
    lift,
    maximum,
    product,
    settled,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, bounded, constant, listed, require
from tilestep.passes.onnx.language.views import concatenate, reshape, transpose
from tilestep.passes.onnx.node import OnnxNode, Value, axis_of, operator, sizes_in

_LONGEST_RANGE = 2.0**40


@operator("Constant")
def given_constant(node: OnnxNode) -> Tensor:
    (name,) = node.attributes
    return constant(node.get(name), F32 if "float" in name else I64 if "int" in name else None)


@operator("ConstantOfShape")
def filled(node: OnnxNode) -> Tensor:
    value = constant(node.get("value", np.zeros(1, F32)))
    return full(sizes_in(node[0]), value.only(), value.dtype)


@operator("Identity")
def identity(node: OnnxNode) -> Value:
    return node.inputs[0]


@operator("Shape")
def shape_of(node: OnnxNode) -> Tensor:
    return listed(node[0].shape[node.get("start", 0) : node.get("end", None)], I64)


@operator("Size")
def size_of(node: OnnxNode) -> Tensor:
    return listed([node[0].size], I64, ())


@operator("Range")
def arange(node: OnnxNode) -> Tensor:
    node.ignore("stash_type")
    start, limit, delta = (x.only() for x in node.tensors())
    require(~equal(delta, 0), "its delta is zero")
    if is_float(start.dtype):
        steps = apply("ceil", (cast(limit, F64) - cast(start, F64)) / cast(delta, F64))
        count = cast(where(steps > 0, clamp(steps, 0, _LONGEST_RANGE), 0), I64)
    else:
        count = maximum(-((cast(start, I64) - cast(limit, I64)) // cast(delta, I64)), 0)
        count = maximum(cast(limit, I64) - cast(start, I64), 0) if delta == 1 else count
    return compute([bounded(count)], lambda i: start + cast(i, start.dtype) * delta, node[0].dtype)


@operator("EyeLike")
def eye(node: OnnxNode) -> Tensor:
    offset, dtype = node.get("k", 0), node.dtype("dtype", node[0].dtype)
    return compute(node[0].shape, lambda i, j: equal(i + offset, j), dtype)


@operator("Reshape")
def reshaped(node: OnnxNode) -> Tensor:
    x, asked, keeps_zeros = node[0], node.sizes("shape", 1) or [], node.get("allowzero", 0)
    if asked.count(-1) > 1:
        raise Refusal("its shape holds more than one -1")
    is_open = [equal(size, -1) if _may_be_special(size) else lift(False) for size in asked]
    sizes = [
        where(equal(size, 0), x.shape[i], size)
        if i < x.rank and not keeps_zeros and _may_be_special(size)
        else size
        for i, size in enumerate(asked)
    ]
    if all(each == 0 for each in is_open):
        return reshape(x, sizes)
    given = product([where(test, 1, size) for test, size in zip(is_open, sizes, strict=True)])
    if given == 0:
        raise Refusal("its shape holds -1 beside a size of 0")
    rest = lift(x.size) // given
    return reshape(x, [where(test, rest, size) for test, size in zip(is_open, sizes, strict=True)])


def _may_be_special(size: Size) -> bool:
    """Whether it may be 0 or -1 by intent. Arithmetic on the sizes of tensors is not."""
    return isinstance(size, int) or any(part.op in ("load", "where") for part in size.walk())


@operator("Flatten")
def flatten(node: OnnxNode) -> Tensor:
    x, axis = node[0], node.get("axis", 1)
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def marked_axes(axes: Sequence[Size], rank: int) -> list[Scalar]:
    """For each axis, whether it is in the list, which may be known only at run time."""
    marks = [lift(False)] * rank
    for axis in axes:
        require((lift(axis) >= -rank) & (axis < rank), f"its axis {axis} is out of range")
        marks = [mark | equal(axis, i) | equal(axis, i - rank) for i, mark in enumerate(marks)]
    return marks


def _count(marks: Sequence[Scalar]) -> Scalar:
    return total([0, *(cast(mark, I64) for mark in marks)])


def _pick(sizes: Sequence[Size], tests: Sequence[Scalar]) -> Size:
    return settled(total([0, *(where(test, n, 0) for test, n in zip(tests, sizes, strict=True))]))


def without_axes(x: Tensor, axes: Sequence[Size]) -> Tensor:
    kept = [~mark for mark in marked_axes(axes, x.rank)]
    for is_kept, size in zip(kept, x.shape, strict=True):
        require(is_kept | equal(size, 1), "an axis that it removes is longer than 1")
    count = settled(_count(kept))
    shape = [
        _pick(x.shape, [is_kept & equal(_count(kept[:i]), j) for i, is_kept in enumerate(kept)])
        for j in range(count if isinstance(count, int) else x.rank - len(axes))
    ]
    return reshape(x, shape)


@operator("Squeeze")
def squeeze(node: OnnxNode) -> Tensor:
    x = node[0]
    if axes := node.sizes("axes", 1):
        return without_axes(x, axes)
    return reshape(x, [size for size in x.shape if size != 1])  # see `squeezed.py`


@operator("Unsqueeze")
def unsqueeze(node: OnnxNode) -> Tensor:
    x, axes = node[0], node.sizes("axes", 1) or []
    kept = [~mark for mark in marked_axes(axes, x.rank + len(axes))]
    require(equal(_count(kept), x.rank), "it names an axis twice")
    sizes = [
        _pick(x.shape, [equal(_count(kept[:j]), i) for i in range(x.rank)])
        for j in range(len(kept))
    ]
    return reshape(x, [where(is_kept, n, 1) for is_kept, n in zip(kept, sizes, strict=True)])


@operator("Transpose")
def transposed(node: OnnxNode) -> Tensor:
    return transpose(node[0], node.get("perm", range(node[0].rank)[::-1]))


@operator("Concat")
def concat(node: OnnxNode) -> Tensor:
    return concatenate(node.tensors(), node.axis(max(x.rank for x in node.tensors()), 1))


@operator("Expand")
def expand(node: OnnxNode) -> Tensor:
    return broadcast_to(node[0], broadcast_shapes(node[0].shape, sizes_in(node[1])))


@operator("Tile")
def tile(node: OnnxNode) -> Tensor:
    x, repeats = node[0], sizes_in(node[1])
    pairs = list(zip(repeats, x.shape, strict=True))
    copies = compute([size for pair in pairs for size in pair], lambda *at: x[at[1::2]], x.dtype)
    return reshape(copies, [count * size for count, size in pairs])


@operator("DepthToSpace")
def depth_to_space(node: OnnxNode) -> Tensor:
    (n, channels, h, w), block = node[0].shape, node.get("blocksize")
    depth = channels // block**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        x = transpose(reshape(node[0], [n, block, block, depth, h, w]), [0, 3, 4, 1, 5, 2])
    else:
        x = transpose(reshape(node[0], [n, depth, block, block, h, w]), [0, 1, 4, 2, 5, 3])
    return reshape(x, [n, depth, h * block, w * block])


@operator("SpaceToDepth")
def space_to_depth(node: OnnxNode) -> Tensor:
    (n, channels, h, w), block = node[0].shape, node.get("blocksize")
    x = reshape(node[0], [n, channels, h // block, block, w // block, block])
    order = [0, 3, 5, 1, 2, 4] if node.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    return reshape(transpose(x, order), [n, channels * block**2, h // block, w // block])
