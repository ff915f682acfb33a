"""ONNX's own Attention. Its definition would repeat the keys of a group and copy the caches."""

from collections.abc import Callable
from math import inf

from tilestep.passes.onnx.language.broadcasting import (
    astype,
    broadcast_reader,
    broadcast_shapes,
    broadcast_to,
    pointwise,
)
from tilestep.passes.onnx.language.elements import BOOL, F64, I32, I64, Refusal, arithmetic_type
from tilestep.passes.onnx.language.loops import compute, reduce
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    cast,
    clamp,
    equal,
    lift,
    minimum,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, require
from tilestep.passes.onnx.language.views import cut, pad, reshape
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.attention import (
    MISFIT,
    Bias,
    by_group,
    by_head,
    by_position,
    cached,
    mixed,
    numbered,
    scores_of,
    unless,
)
from tilestep.passes.onnx.operators.norms import softmax

_FARTHEST = 2**31  # more than the keys that can be numbered


@operator("Attention")
def attention(node: OnnxNode) -> tuple[Tensor, ...]:
    names = "q_num_heads", "kv_num_heads", "kv_num_heads"
    node.ignore(*names)
    is_flat, past = node[0].rank == 3, node.optional(4) or node.optional(5)
    q, k, v = (by_head(node[i], node.get(x)) if is_flat else node[i] for i, x in enumerate(names))
    if past is not None:
        if node.optional(6) is not None:
            raise Refusal("it has both a past and a nonpad_kv_seqlen")
        require(equal(node[4].shape[2], node[5].shape[2]), MISFIT)
        k, v = cached(node[4], k, None), cached(node[5], v, None)
    (batch, heads, length, _), (_, shared, keys, _), present = q.shape, k.shape, (k, v)
    require((lift(shared) > 0) & equal(lift(heads) % shared, 0) & equal(v.shape[2], keys), MISFIT)
    if (counts := node.optional(6)) is not None and not node.wants(3):
        # A cache may be far longer than what it holds.
        most = reduce("maximum", [], counts.shape, lambda n: cast(counts[n], I64)).only()
        k, v = (cut(x, 2, 0, clamp(most, 0, keys)) for x in present)
    biases, sees = _masks(node, q, k, past.shape[2] if past else 0, keys)
    is_wide = node.dtype("softmax_precision", q.dtype) == F64
    factors = [astype(x, F64) if is_wide else x for x in (q, k)]
    scale, cap = node.get("scale", None), node.get("softcap", 0)
    if scale == 0:  # which would stand for the usual one
        factors[0] = pointwise(lambda value: value * 0, factors[0])
    scores = scores_of(factors[0], factors[1], scale, cap, biases)

    def guarded(x: Tensor) -> Tensor:
        """A query that sees no key gives zeros."""
        return x if sees is None else pointwise(lambda a, top: where(top <= -inf, 0, a), x, sees)

    y = guarded(mixed(scores, v))
    results = by_position(y) if is_flat else y, *present
    mode, shape = node.choice("qk_matmul_output_mode", 0, 1, 2, 3), [batch, heads, length, keys]
    if not node.wants(3):
        return results
    shown = reshape(scores if mode > 1 else scores_of(q, k, scale, cap * mode, []), shape)
    return *results, astype(guarded(softmax(shown, 3)) if mode == 3 else shown, node[0].dtype)


def _masks(
    node: OnnxNode, q: Tensor, k: Tensor, past: Size, room: Size
) -> tuple[list[Bias], Tensor | None]:
    """With the greatest bias of each query, unless all see a key. That broadcasts to the result."""
    (batch, heads, length, _), (_, shared, keys, _) = q.shape, k.shape
    firsts, stops = _bounds(node, batch, length, keys, past)
    places, biases = numbered(keys), list[Bias]()

    def bounded_by(table: Tensor, is_seen: Callable[[Scalar, Scalar], Scalar]) -> Bias:
        read = broadcast_reader(table, [batch, 1, length, 1])
        return lambda n, h, g, i, j: unless(is_seen(places[j], read(n, 0, i, 0)), -inf)

    biases += [bounded_by(firsts, lambda j, first: j >= first)] if firsts else []
    biases += [bounded_by(stops, lambda j, stop: j < stop)] if stops else []
    if (mask := node.optional(3)) is None:
        if firsts is None and node.optional(6) is None:
            return biases, None
        ends = [firsts or compute([], lambda: 0, I32), stops or compute([], lambda: keys, I32)]
        return biases, pointwise(lambda first, stop: unless(first < stop, -inf), *ends)

    mask = reshape(mask, [*[1] * (4 - mask.rank), *mask.shape])
    if mask.dtype == BOOL:
        mask = pointwise(lambda flag: unless(flag, -inf), mask)
    mask = astype(mask, arithmetic_type(q.dtype))
    if (
        node.opset < 24 and (width := mask.shape[3]) != room
    ):  # which repeats one number for all keys
        mask = broadcast_to(mask, [*mask.shape[:3], where(equal(width, 1), room, width)])
    require(mask.shape[3] <= room, "its mask is longer than its keys")
    mask = cut(pad(mask, [0] * 4, [0, 0, 0, room - mask.shape[3]], -inf), 3, 0, keys)
    tables = [(*x.shape[:3], 1) for x in (mask, firsts, stops) if x]
    rows = broadcast_shapes(*tables)[:3]
    own = broadcast_reader(mask, [*rows, keys])

    def bias_of(n: Scalar, h: Scalar, i: Scalar, _: Scalar, j: Scalar) -> Scalar:
        return total([own(n, h, i, j), *(cast(x(n, h, 0, i, j), mask.dtype) for x in biases)])

    greatest, groups = reduce("maximum", [*rows, 1], [keys], bias_of), (shared, heads // shared)
    given = broadcast_reader(by_group(mask, heads, shared), [batch, *groups, length, keys])
    return [*biases, given], greatest


def _bounds(
    node: OnnxNode, batch: Size, length: Size, keys: Size, past: Size
) -> tuple[Tensor | None, Tensor | None]:
    """The first key that each query sees, and the one after its last, if any are hidden."""
    left, right = (min(node.get(f"{x}_window_size", -1), _FARTHEST) for x in ("left", "right"))
    if min(left, right) < -1:
        raise Refusal("the size of its window is less than -1")
    right, counts = 0 if node.get("is_causal", 0) else right, node.optional(6)
    counts = counts and conform(counts, [batch], "it needs one nonpad_kv_seqlen for each sample")

    def table(entry: Callable[[Scalar, Size], Operand], rows: Size) -> Tensor:
        """From the place of a query among the keys, and from how many of those are in use."""

        def element(n: Scalar, _: Scalar, i: Scalar, __: Scalar) -> Scalar:
            count = clamp(cast(counts[n], I64), 0, _FARTHEST) if counts else keys
            return clamp(entry(i + (count - length if counts else past), count), 0, keys)

        return compute([batch if counts else 1, 1, rows, 1], element, I32)

    firsts = table(lambda own, _: own - left, length) if left >= 0 else None
    if right >= 0:
        return firsts, table(lambda own, count: minimum(own + right + 1, count), length)
    return firsts, counts and table(lambda _, count: count, 1)
