"""Picks the best elements, in order. Of equal ones, the first is the better."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tilestep.passes.onnx.language.elements import I32, I64, arithmetic_type
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    cast,
    ceil_divide,
    clamp,
    equal,
    flat_position,
    lift,
    maximum,
    minimum,
    product,
    where,
)
from tilestep.passes.onnx.language.sorting import BLOCK, Heap, key_of, rank_least
from tilestep.passes.onnx.language.statements import (
    Buffer,
    Variable,
    as_long_as,
    each,
    each_position,
    when,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, constant, require
from tilestep.passes.onnx.language.views import cut, move_axis, reshape
from tilestep.passes.onnx.node import OnnxNode, operator

_MOST_PARTS = 32  # of the rows, among which threads divide


@operator("TopK")
def top(node: OnnxNode) -> tuple[Tensor, ...]:
    node.ignore("sorted")
    axis, (count,) = node.axis(node[0].rank, -1), node.sizes("k", 1) or []
    x, is_descending = move_axis(node[0], axis, node[0].rank - 1), node.get("largest", 1)
    *rows, length = x.shape
    require((lift(count) >= 0) & (count <= length), "its k is larger than its axis")

    def restored(*results: Tensor) -> tuple[Tensor, ...]:
        return tuple(move_axis(result, x.rank - 1, axis) for result in results)

    def key(x: Tensor, *at: Scalar) -> Scalar:
        return ~key_of(x[at]) if is_descending else key_of(x[at])

    keys = None if x.array is None else compute(x.shape, partial(key, x)).array
    if keys is not None and isinstance(count, int):
        order = constant(np.argsort(keys, kind="stable")[..., :count])
        return restored(compute(order.shape, lambda *at: x[(*at[:-1], order[at])], x.dtype), order)
    flat = reshape(x, [product(rows), length])
    each_has = ceil_divide(maximum(flat.shape[0], 1), _MOST_PARTS)
    parts = ceil_divide(flat.shape[0], each_has), each_has
    values, indices = Buffer([*parts, count], x.dtype), Buffer([*parts, count], I64)

    def note(place: Sequence[Scalar], rank: Scalar, i: Scalar) -> None:
        values[(*place, rank)] = flat[flat_position(place, parts), i]
        indices[(*place, rank)] = i

    def finished(buffer: Buffer) -> Tensor:
        filled = reshape(buffer.finished(), [product(parts), count])
        return reshape(cut(filled, 0, 0, flat.shape[0]), [*rows, count])

    rank_least(parts, flat.shape[0], length, count, x.dtype, partial(key, flat), note)
    return restored(finished(values), finished(indices))


def _box(numbers: Sequence[Scalar], *, is_centred: bool) -> list[Scalar]:
    """Its two low edges, its two high ones, and its area."""
    pairs = list(zip(numbers[:2], numbers[2:], strict=True))
    lows = [a - b / 2 if is_centred else where(a >= b, b, a) for a, b in pairs]
    highs = [a + b / 2 if is_centred else where(a >= b, a, b) for a, b in pairs]
    return [*lows, *highs, (highs[0] - lows[0]) * (highs[1] - lows[1])]


def _overlap(a: Sequence[Scalar], b: Sequence[Scalar]) -> Scalar:
    """Their intersection over their union."""
    lows = [where(a[i] < b[i], b[i], a[i]) for i in (0, 1)]
    highs = [where(b[i] < a[i], b[i], a[i]) for i in (2, 3)]
    width, height = (
        where(high > low, high - low, 0) for low, high in zip(lows, highs, strict=True)
    )
    return width * height / (a[4] + b[4] - width * height)


def _is_suppressed(box: Sequence[Scalar], kept: Buffer, count: Scalar, limit: Scalar) -> Scalar:
    start, hits = Variable(0), Variable(lift(0, I32))
    with as_long_as(lambda: (start.value < count) & equal(hits.value, 0)):
        first = start.value
        with each(minimum(count - first, BLOCK)) as i:
            other = [kept[part, first + i] for part in range(len(box))]
            hits.set(hits.value | cast(_overlap(box, other) > limit, I32))
        start.set(first + BLOCK)
    return hits.value > 0


@operator("NonMaxSuppression")
def suppress_overlaps(node: OnnxNode) -> Tensor:
    """Takes boxes off a heap only until enough are kept, and compares each with those alone."""
    scores, is_centred = node[1], bool(node.get("center_point_box", 0))
    batch, classes, count = scores.shape
    boxes = conform(node[0], [batch, count, 4], "its boxes do not fit its scores")
    most, limit, least = (None if x is None else x.only() for x in map(node.optional, (2, 3, 4)))
    most, dtype = clamp(0 if most is None else most, 0, count), arithmetic_type(boxes.dtype)
    limit = cast(0 if limit is None else limit, dtype)
    require((limit >= 0) & (limit <= 1), "its overlap threshold is not between 0 and 1")
    heap, kept = Heap([count], scores.dtype), Buffer([5, most], dtype)
    chosen, counts = Buffer([batch, classes, most], I64), Buffer([batch, classes], I64)
    total = Variable(0)
    with each_position([batch, classes]) as (n, c):
        left, taken = Variable(0), Variable(0)
        with each(count) as i:
            heap[left.value] = key_of(scores[n, c, i]), -i
            left.set(left.value + cast(least is None or scores[n, c, i] > least, I64))
        heap.arrange(left.value)
        with as_long_as(lambda: (left.value > 0) & (taken.value < most)):
            i = -heap.pop(left.value)[1]
            left.set(left.value - 1)
            box = _box([boxes[n, i, part] for part in range(4)], is_centred=is_centred)
            with when(~_is_suppressed(box, kept, taken.value, limit)):
                for part, number in enumerate(box):
                    kept[part, taken.value] = number
                chosen[n, c, taken.value] = i
                taken.set(taken.value + 1)
        counts[n, c] = taken.value
        total.set(total.value + taken.value)

    triples = Buffer([clamp(total.finished(), 0, batch * classes * most), 3], I64)
    total.set(0)
    with each_position([batch, classes]) as (n, c), each(counts[n, c]) as i:
        for part, index in enumerate((n, c, chosen[n, c, i])):
            triples[total.value, part] = index
        total.set(total.value + 1)
    return triples.finished()
