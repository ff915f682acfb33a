"""Moves elements without computing: the ops that kernels can read and write through."""

from collections.abc import Sequence

import numpy as np

from tilestep.passes.onnx.language.elements import I64, DType, Refusal, stored_type
from tilestep.passes.onnx.language.loops import compute, full
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Size,
    cast,
    equal,
    lift,
    product,
    settled,
    total,
)
from tilestep.passes.onnx.language.tensors import (
    MOST_LISTED,
    Tensor,
    conform,
    from_known,
    listed,
    relabel,
    require,
    require_sizes,
    static_shape,
)
from tilestep.passes.onnx.language.writer import current_writer, tensor_type


def replaced(sizes: Sequence[Size], axis: int, *new: Size) -> list[Size]:
    return [*sizes[:axis], *new, *sizes[axis + 1 :]]


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = tuple(map(settled, shape))
    if shape == x.shape:
        return x
    complaint = f"a tensor of shape {x} cannot take the shape {'x'.join(map(str, shape))}"
    require(equal(x.size, product(shape)), complaint)
    require_sizes(shape)
    if x.known is not None and (sizes := static_shape(shape)) is not None:
        return from_known(x.known.reshape(sizes), x.dtype)
    if 0 in shape or 0 in x.shape:
        return full(shape, 0, x.dtype)
    if not shape or not x.shape:
        ones = [1] * (len(shape) or x.rank)
        source = relabel(x, ones) if x.shape else x
        return relabel(_regroup(source, ones if shape else [], []), shape)
    old, new = _common_groups(x.shape, shape)
    x = _regroup(x, [product([x.shape[i] for i in group]) for group in old], old)
    x = relabel(x, [product([shape[i] for i in group]) for group in new])
    return _regroup(x, shape, new)


def _common_groups(a: Sequence[Size], b: Sequence[Size]) -> tuple[list[range], list[range]]:
    """The finest runs of dimensions of the two shapes that provably hold the same elements."""
    cuts = [(0, 0)]
    for i in range(1, len(a)):
        for j in range(cuts[-1][1] + 1, len(b)):
            # Equal on one side means equal on the other, unless the tensor may be empty.
            sides = [(product(a[:i]), product(b[:j])), (product(a[i:]), product(b[j:]))]
            alike = [left for left, right in sides if left == right]
            if len(alike) == 2 or any(isinstance(size, int) for size in alike):
                cuts.append((i, j))
                break
    ends = [*cuts[1:], (len(a), len(b))]
    old, new = ([range(s[k], e[k]) for s, e in zip(cuts, ends, strict=True)] for k in (0, 1))
    return old, new


def _regroup(x: Tensor, shape: Sequence[Size], groups: list[range]) -> Tensor:
    if len(shape) == x.rank:
        return x
    writer, listing = current_writer(), str([list(group) for group in groups])
    if len(shape) < x.rank:
        text = f"tensor.collapse_shape {x.value} {listing}"
    elif any(sum(not isinstance(shape[i], int) for i in group) > 1 for group in groups):
        # MLIR's lowering asserts on an expansion into two dynamic sizes.
        sizes = listed(shape, I64)
        text = f"tensor.reshape {x.value}({sizes.value}) : ({x.type}, {sizes.type}) ->"
        return _emitted(text, shape, x.dtype)
    else:
        text = f"tensor.expand_shape {x.value} {listing} output_shape {writer.mixed(shape)}"
    return _emitted(f"{text} : {x.type} into", shape, x.dtype)


def _emitted(text: str, shape: Sequence[Size], dtype: DType) -> Tensor:
    """The result of an op that is written up to its result's type."""
    return Tensor(shape, dtype, current_writer().emit(f"{text} {tensor_type(shape, dtype)}"))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise Refusal(f"{list(order)} is no permutation of {x.rank} axes")
    if x.known is not None:
        return from_known(x.known.transpose(order), x.dtype)
    back = [list(order).index(axis) for axis in range(x.rank)]
    return compute([x.shape[axis] for axis in order], lambda *at: x[[at[i] for i in back]], x.dtype)


def move_axis(x: Tensor, axis: int, to: int) -> Tensor:
    order = [other for other in range(x.rank) if other != axis]
    order.insert(to, axis)
    return transpose(x, order)


def window(
    x: Tensor, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[Size]
) -> Tensor:
    """The elements from `starts` on, `steps` apart. All must lie in `x`."""
    starts, shape, steps = (list(map(settled, each)) for each in (starts, shape, steps))
    if tuple(shape) == x.shape and all(n == 0 for n in starts) and all(n == 1 for n in steps):
        return x
    is_forward = all(isinstance(step, int) and step > 0 for step in steps)
    # Between dynamic strides, bufferisation would take a slice for a tensor without gaps.
    has_static_rows = static_shape([*x.shape[1:], *shape[1:]]) is not None
    is_empty, is_listed = 0 in shape or 0 in x.shape, x.holds_sizes and x.array is None
    if is_empty or is_listed or not (is_forward and has_static_rows):
        lines = list(zip(starts, steps, strict=True))
        return compute(
            shape, lambda *at: x[[a + i * b for i, (a, b) in zip(at, lines, strict=True)]], x.dtype
        )
    if x.array is not None and static_shape([*starts, *shape]) is not None:
        ends = (a + n * b for a, n, b in zip(starts, shape, steps, strict=True))
        return from_known(x.array[tuple(map(slice, starts, ends, steps))], x.dtype)
    place = " ".join(map(current_writer().mixed, (starts, shape, steps)))
    return _emitted(f"tensor.extract_slice {x.value}{place} : {x.type} to", shape, x.dtype)


def cut(x: Tensor, axis: int, start: Size, size: Size, step: Size = 1) -> Tensor:
    starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
    return window(x, starts, replaced(x.shape, axis, size), steps)


def take(x: Tensor, axis: int, index: Size) -> Tensor:
    return reshape(cut(x, axis, index, 1), replaced(x.shape, axis))


def insert(
    x: Tensor, into: Tensor, starts: Sequence[Size], steps: Sequence[Size] | None = None
) -> Tensor:
    if 0 in x.shape:
        return into
    place = " ".join(map(current_writer().mixed, (starts, x.shape, steps or [1] * x.rank)))
    text = f"tensor.insert_slice {x.value} into {into.value}{place} : {x.type} into"
    return _emitted(text, into.shape, into.dtype)


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], fill: Operand) -> Tensor:
    """No amount may be negative."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    writer, value = current_writer(), cast(fill, x.dtype)
    shape = [low + size + high for low, size, high in zip(before, x.shape, after, strict=True)]
    count = product(shape)
    is_small = isinstance(count, int) and count <= 2 * lift(x.size).bounds[1] + 4096
    if x.array is not None and is_small and value.op == "constant":
        widths = np.array([static_shape(before), static_shape(after)]).T
        return from_known(np.pad(x.array, widths, constant_values=value.literal), x.dtype)
    if static_shape([*before, *after]) is None or 0 in x.shape:
        return insert(x, full(shape, value, x.dtype), before)
    indices = ", ".join(f"{writer.new_name()}: index" for _ in shape)
    text = (
        f"tensor.pad {x.value} low{writer.mixed(before)} high{writer.mixed(after)} {{\n"
        f"^bb0({indices}):\ntensor.yield {writer.stored(value)} : {stored_type(x.dtype)}\n"
    )
    return _emitted(f"{text}}} : {x.type} to", shape, x.dtype)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    complaint = f"its inputs, of shapes {', '.join(map(str, parts[:8]))}, do not fit together"
    dtype = parts[0].dtype
    parts = [x for x in parts if x.shape[axis : axis + 1] != (0,) and x.shape != (0,)] or parts[:1]
    if any((x.rank, x.dtype) != (parts[0].rank, dtype) for x in parts):
        raise Refusal(complaint)
    columns = zip(*(x.shape for x in parts), strict=True)
    common = [next((n for n in sizes if isinstance(n, int)), sizes[0]) for sizes in columns]
    parts = [conform(x, replaced(common, axis, x.shape[axis]), complaint) for x in parts]
    shape = replaced(common, axis, settled(total([x.shape[axis] for x in parts])))
    if len(parts) == 1:
        return parts[0]
    if len(arrays := [x.array for x in parts if x.array is not None]) == len(parts):
        return from_known(np.concatenate(arrays, axis), dtype)
    count = product(shape)
    if isinstance(count, int) and count <= MOST_LISTED and all(x.holds_sizes for x in parts):
        grids = [np.array(x.elements(), object).reshape(static_shape(x.shape) or ()) for x in parts]
        joined = np.concatenate(grids, axis)
        return listed(list(joined.flat), dtype, joined.shape)
    values, kinds = ", ".join(x.value for x in parts), ", ".join(x.type for x in parts)
    return _emitted(f"tensor.concat dim({axis}) {values} : ({kinds}) ->", shape, dtype)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]]) for x in parts], axis)
