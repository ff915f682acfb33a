"""Reads at positions that another tensor gives."""

from collections.abc import Callable, Sequence
from functools import partial

from tilestep.passes.onnx.language.elements import I64, Refusal
from tilestep.passes.onnx.language.loops import compute, require_all
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    cast,
    checked,
    equal,
    flat_position,
    product,
    settled,
    spelled,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, require
from tilestep.passes.onnx.language.views import replaced, reshape, take
from tilestep.passes.onnx.node import OnnxNode, known_integer, operator

Places = Callable[..., Sequence[Size]]  # from a position among the indices to one in the data


def position(index: Scalar, size: Size, what: str = "an index", *, wraps: bool = True) -> Scalar:
    """If it `wraps`, a negative index counts from the end. One out of range fails the call."""
    if index.dtype.kind not in "iu":
        raise Refusal(f"its indices have the type {index.dtype.name}")
    index = cast(index, I64)
    index = where((index < 0) & wraps, index + size, index)
    room = f" for {spelled(size)} entries" * (spelled(size) != "?")
    return checked(index, (index >= 0) & (index < size), f"{what} is out of range{room}")


def sequence_lengths(lengths: Tensor, batch: Size, steps: Size) -> Tensor:
    """Checked to be one for each sequence, and from 0 to `steps`."""
    lengths = conform(lengths, [batch], "it needs one length for each sequence")
    require_all(lengths, lambda n: n >= 0, "the length of a sequence is negative")
    complaint = "the length of a sequence is more than the steps in its input"
    require_all(lengths, lambda n: cast(n, I64) <= steps, complaint)
    return lengths


@operator("Gather")
def gather(node: OnnxNode) -> Tensor:
    x, indices = node[0], node[1]
    axis = node.axis(x.rank, 0)
    size = x.shape[axis]
    if not indices.rank and isinstance(index := settled(position(indices[()], size)), int):
        return take(x, axis, index)
    return picked(x, axis, indices)


def picked(
    x: Tensor, axis: int, indices: Tensor, what: str = "an index", *, wraps: bool = True
) -> Tensor:
    """The slices of `x` at these indices along one axis."""
    place = partial(position, size=x.shape[axis], what=what, wraps=wraps)
    shape, end = replaced(x.shape, axis, *indices.shape), axis + indices.rank
    if axis == x.rank - 1 or (x.holds_sizes and x.array is None):
        return compute(
            shape, lambda *at: x[(*at[:axis], place(indices[at[axis:end]]), *at[end:])], x.dtype
        )
    # A kernel can copy whole slices, once their places are checked and in one list.
    listed = reshape(indices, [indices.size])
    places = compute(listed.shape, lambda i: place(listed[i]), I64)
    flat = replaced(x.shape, axis, indices.size)
    slices = compute(flat, lambda *at: x[replaced(at, axis, places[at[axis]])], x.dtype)
    return reshape(slices, shape)


def element_places(x: Tensor, indices: Tensor, axis: int) -> Places:
    """Each index replaces one coordinate of its own position."""
    for other, (own, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        require(other == axis or own <= size, "its indices are larger than its data")
    return lambda *at: replaced(at, axis, position(indices[at], x.shape[axis]))


def named_slices(x: Tensor, indices: Tensor, batch: int = 0) -> tuple[Tensor, Tensor, list[Size]]:
    """`x` with a slice in each row, the rows that the indices name, and the shape of all those."""
    *outer, last = indices.shape
    end = batch + known_integer(last, "number of coordinates")
    if end > x.rank:
        raise Refusal("its indices have more coordinates than its data has axes")

    def row(*at: Scalar) -> Size:
        named = (position(indices[(*at, i)], n) for i, n in enumerate(x.shape[batch:end]))
        return flat_position([*at[:batch], *named], x.shape[:end])

    rows = reshape(compute(outer, row, I64), [product(outer)])
    slices = reshape(x, [product(x.shape[:end]), product(x.shape[end:])])
    return slices, rows, [*outer, *x.shape[end:]]


@operator("GatherElements")
def gather_elements(node: OnnxNode) -> Tensor:
    x, indices = node[0], node[1]
    place = element_places(x, indices, node.axis(x.rank, 0))
    return compute(indices.shape, lambda *at: x[place(*at)], x.dtype)


@operator("GatherND")
def gather_slices(node: OnnxNode) -> Tensor:
    x, indices, batch = node[0], node[1], node.get("batch_dims", 0)
    x = conform(x, [*indices.shape[:-1][:batch], *x.shape[batch:]], "its batch sizes differ")
    slices, rows, shape = named_slices(x, indices, batch)
    found = compute([rows.size, slices.shape[1]], lambda i, j: slices[rows[i], j], x.dtype)
    return reshape(found, shape)


@operator("OneHot")
def one_hot(node: OnnxNode) -> Tensor:
    indices, depth, (off, on) = node[0], cast(node[1].only(), I64), node[2].elements()
    axis = node.axis(indices.rank + 1, -1)

    def element(*at: Scalar) -> Scalar:
        index = cast(indices[replaced(at, axis)], I64)
        return where(equal(where(index < 0, index + depth, index), at[axis]), on, off)

    return compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element, node[2].dtype)
