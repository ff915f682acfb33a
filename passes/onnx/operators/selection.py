"""Picks elements by their values, so that the result's length may depend on the data."""

from collections.abc import Sequence

from tilestep.passes.onnx.language.broadcasting import astype
from tilestep.passes.onnx.language.control import repeat, update
from tilestep.passes.onnx.language.elements import BOOL, I64
from tilestep.passes.onnx.language.loops import compute, full, reduce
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
    product,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, constant, require
from tilestep.passes.onnx.language.views import cut, insert, move_axis, replaced, reshape
from tilestep.passes.onnx.node import Node, operator
from tilestep.passes.onnx.operators.reductions import reduced, running


def _precedes(a: Scalar, b: Scalar, *, is_descending: bool) -> Scalar:
    """NaN counts as the largest, so that the order is total."""
    low, high = (b, a) if is_descending else (a, b)
    return (low < high) | (apply("unequal", high, high) & equal(low, low))


def _best_positions(x: Tensor, count: Size, *, is_descending: bool) -> Tensor:
    """Along the last axis. Each place takes the best of what ranks after the place before it."""

    def ranks_before(row: Sequence[Scalar], i: Scalar, j: Scalar) -> Scalar:
        a, b = (x[(*row, maximum(index, 0))] for index in (i, j))
        is_tied = ~_precedes(b, a, is_descending=is_descending)
        return _precedes(a, b, is_descending=is_descending) | (is_tied & (i < j))

    def consider(now: Tensor, *at: Scalar) -> tuple[Sequence[Size], Scalar]:
        *row, place, i = at
        previous, best = now[(*row, maximum(place - 1, 0))], now[(*row, place)]
        is_free = equal(place, 0) | ranks_before(row, previous, i)
        return (*row, place), where(is_free & ((best < 0) | ranks_before(row, i, best)), i, best)

    shape = [*x.shape[:-1], count]
    return update(full(shape, -1, I64), [*shape, x.shape[-1]], consider)


@operator("TopK")
def top(node: Node) -> tuple[Tensor, Tensor]:
    node.ignore("sorted")
    axis, (count,) = node.axis(node[0].rank, -1), node.sizes("k", 1) or []
    x = move_axis(node[0], axis, node[0].rank - 1)
    require((lift(count) >= 0) & (count <= x.shape[-1]), "its k is larger than its axis")
    indices = _best_positions(x, count, is_descending=bool(node.get("largest", 1)))
    values = compute(indices.shape, lambda *at: x[(*at[:-1], indices[at])], x.dtype)
    return move_axis(values, x.rank - 1, axis), move_axis(indices, x.rank - 1, axis)


def _true_positions(x: Tensor) -> Tensor:
    """In the flattened tensor."""
    flags = reshape(astype(x, BOOL), [x.size])
    if flags.array is not None:
        return constant(flags.array.nonzero()[0], I64)

    def note(now: Tensor, i: Scalar) -> tuple[Sequence[Size], Scalar]:
        return [where(flags[i], ends[i] - 1, x.size)], i  # the spare last place takes the rest

    ends = running("add", astype(flags, I64), 0)
    count = reduced("add", flags, [True], lambda flag: cast(flag, I64)).only()
    return cut(update(full([x.size + 1], 0, I64), [x.size], note), 0, 0, clamp(count, 0, x.size))


def _coordinates(x: Tensor) -> Tensor:
    """Of the true elements: one row for each axis."""
    flat, sizes = _true_positions(x), x.shape or (1,)

    def coordinate(axis: Scalar, i: Scalar) -> Scalar:
        parts = (flat[i] // product(sizes[a + 1 :]) % size for a, size in enumerate(sizes))
        return total([where(equal(axis, a), part, 0) for a, part in enumerate(parts)])

    return compute([len(sizes), flat.size], coordinate)


@operator("NonZero")
def non_zero(node: Node) -> Tensor:
    return _coordinates(node[0])


@operator("Compress")
def compress(node: Node) -> Tensor:
    x = node[0] if "axis" in node.attributes else reshape(node[0], [node[0].size])
    axis = node.axis(x.rank, 0)
    kept = _true_positions(cut(node[1], 0, 0, minimum(node[1].size, x.shape[axis])))
    shape = replaced(x.shape, axis, kept.size)
    return compute(shape, lambda *at: x[replaced(at, axis, kept[at[axis]])], x.dtype)


@operator("NonMaxSuppression")
def suppress_overlaps(node: Node) -> Tensor:
    scores, is_centred = node[1], node.get("center_point_box", 0)
    batch, classes, count = scores.shape
    boxes = conform(node[0], [batch, count, 4], "its boxes do not fit its scores")
    most, overlap, least = (None if x is None else x.only() for x in map(node.optional, (2, 3, 4)))
    rounds = clamp(0 if most is None else most, 0, count)

    def edges(n: Scalar, i: Scalar, axis: int) -> tuple[Scalar, Scalar]:
        a, b = boxes[n, i, axis], boxes[n, i, axis + 2]
        return (a - b / 2, a + b / 2) if is_centred else (minimum(a, b), maximum(a, b))

    def overlaps(n: Scalar, i: Scalar, j: Scalar) -> Scalar:
        shared = first = second = lift(1, boxes[n, i, 0].dtype)
        for axis in range(2):
            (a, b), (c, d) = edges(n, i, axis), edges(n, j, axis)
            shared = shared * maximum(minimum(b, d) - maximum(a, c), 0)
            first, second = first * (b - a), second * (d - c)
        return shared / (first + second - shared) > (0 if overlap is None else overlap)

    def take_best(place: Scalar, state: list[Tensor]) -> list[Tensor]:
        """In every image and class at once. `count` stands for no box."""
        is_open, chosen = state
        lowest, rows = -float("inf"), [batch, classes]
        top = reduce("maximum", rows, [count], lambda *at: where(is_open[at], scores[at], lowest))
        best = reduce(
            "minimum",
            rows,
            [count],
            lambda n, c, i: where(is_open[n, c, i] & equal(scores[n, c, i], top[n, c]), i, count),
        )

        def stays(n: Scalar, c: Scalar, i: Scalar) -> Scalar:
            winner = minimum(best[n, c], count - 1)
            return is_open[n, c, i] & ~equal(i, winner) & ~overlaps(n, i, winner)

        placed = insert(reshape(best, [*rows, 1]), chosen, [0, 0, place])
        return [compute(scores.shape, stays), placed]

    is_open = compute(
        scores.shape,
        lambda *at: equal(scores[at], scores[at]) if least is None else scores[at] > least,
    )
    _, chosen = repeat(rounds, [is_open, full([batch, classes, rounds], 0, I64)], take_best)
    found = _coordinates(compute(chosen.shape, lambda *at: chosen[at] < count))

    def triple(i: Scalar, part: Scalar) -> Scalar:
        return where(part < 2, found[part, i], chosen[found[0, i], found[1, i], found[2, i]])

    return compute([found.shape[1], 3], triple)
