"""Picks the elements that are true, so that the result's length depends on the data."""

from tilestep.passes.onnx.language.elements import BOOL, I64
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import cast, clamp, minimum
from tilestep.passes.onnx.language.statements import Buffer, Variable, each, each_position
from tilestep.passes.onnx.language.tensors import Tensor, constant
from tilestep.passes.onnx.language.views import cut, replaced, reshape
from tilestep.passes.onnx.node import OnnxNode, operator


def _coordinates(x: Tensor) -> Tensor:
    """Of the true elements: one row for each axis."""
    x = x if x.rank else reshape(x, [1])
    if x.array is not None:
        return constant(x.array.nonzero(), I64)
    count = Variable(0)
    with each_position(x.shape) as at:
        count.set(count.value + cast(cast(x[at], BOOL), I64))
    total = clamp(count.finished(), 0, x.size)
    found, columns = Buffer([x.rank, total], I64), Buffer([x.shape[-1]], I64)
    count.set(0)
    with each_position(x.shape[:-1]) as row:
        length = Variable(0)
        with each(x.shape[-1]) as i:  # no branch, which would be mispredicted
            columns[length.value] = i
            length.set(length.value + cast(cast(x[(*row, i)], BOOL), I64))
        with each(length.value) as i:
            for axis, coordinate in enumerate([*row, columns[i]]):
                found[axis, count.value + i] = coordinate
        count.set(count.value + length.value)
    return found.finished()


@operator("NonZero")
def non_zero(node: OnnxNode) -> Tensor:
    return _coordinates(node[0])


@operator("Compress")
def compress(node: OnnxNode) -> Tensor:
    x = node[0] if "axis" in node.attributes else reshape(node[0], [node[0].size])
    axis = node.axis(x.rank, 0)
    kept = _coordinates(cut(node[1], 0, 0, minimum(node[1].size, x.shape[axis])))
    shape = replaced(x.shape, axis, kept.shape[1])
    return compute(shape, lambda *at: x[replaced(at, axis, kept[0, at[axis]])], x.dtype)
