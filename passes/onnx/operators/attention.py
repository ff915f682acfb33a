"""ONNX Runtime's attention operators, as it computes them on a CPU."""

from collections.abc import Callable
from math import inf

from tilestep.passes.onnx.language.broadcasting import (
    astype,
    broadcast_reader,
    broadcast_to,
    pointwise,
)
from tilestep.passes.onnx.language.caches import appended
from tilestep.passes.onnx.language.elements import F32, I32, I64, Refusal, arithmetic_type
from tilestep.passes.onnx.language.loops import compute, reduce, require_all
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    apply,
    cast,
    equal,
    lift,
    maximum,
    minimum,
    product,
    spelled,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, bounded, conform, require
from tilestep.passes.onnx.language.views import (
    concatenate,
    cut,
    replaced,
    reshape,
    stack,
    take,
    transpose,
)
from tilestep.passes.onnx.node import MICROSOFT, OPERATORS, OnnxNode, operator
from tilestep.passes.onnx.operators.gathers import sequence_lengths
from tilestep.passes.onnx.operators.norms import softmax
from tilestep.passes.onnx.operators.products import matmul
from tilestep.passes.onnx.operators.rotary import angles_at, rotated
from tilestep.passes.onnx.operators.slices import split_by

# Added to the score of a sample, a head of keys, a member of its group, a query and a key.
Bias = Callable[[Size, Size, Size, Size, Size], Scalar]
MISFIT = "its queries, keys, values and caches do not fit together"
_SWAPPED = [0, 2, 1, 3]  # heads and positions


def product_as(kind: str, *inputs: Tensor | None) -> Tensor:
    """By one of ONNX Runtime's operators for quantised products."""
    result = OPERATORS[MICROSOFT, kind](OnnxNode(kind, 1, list(inputs), {}, ["product"]))
    assert isinstance(result, Tensor)
    return result


def _refuse_inputs(node: OnnxNode, **positions: int) -> None:
    for name, at in positions.items():
        if node.optional(at) is not None:
            raise Refusal(f"its input {name} is not supported")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else pointwise(lambda a, b: a + b, x, bias)


def by_head(x: Tensor, heads: int) -> Tensor:
    """From sample, position and channel to sample, head, position and channel."""
    return transpose(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), _SWAPPED)


def scores_of(q: Tensor, k: Tensor, scale: float, cap: float, biases: list[Bias]) -> Tensor:
    """The heads that share keys are rows of one product. Without a `scale` it is the usual one."""
    (batch, heads, length, depth), (_, shared, keys, _) = q.shape, k.shape
    k = conform(k, [batch, shared, keys, depth], MISFIT)
    q, k = (astype(x, arithmetic_type(x.dtype)) for x in (q, k))
    group, factor = heads // shared, scale or apply("rsqrt", cast(depth, q.dtype))
    rows = reshape(q, [batch, shared, group * length, depth])
    shape = [batch, shared, *[group] * (group != 1), length, keys]
    products = reshape(matmul(rows, transpose(k, [0, 1, 3, 2])), shape)

    def score(*at: Scalar) -> Scalar:
        n, h, *member, i, j = at
        value = products[at] * factor
        value = apply("tanh", value / cap) * cap if cap > 0 else value
        terms = (cast(bias(n, h, total([0, *member]), i, j), value.dtype) for bias in biases)
        return total([value, *terms])

    return compute(shape, score)


def mixed(scores: Tensor, v: Tensor) -> Tensor:
    """The values under the softmax of such scores, by sample, head, position and channel."""
    batch, shared, *group, length, keys = scores.shape
    v = astype(conform(v, [batch, shared, keys, v.shape[3]], MISFIT), arithmetic_type(v.dtype))
    rows = [batch, shared, product(group) * length, keys]
    y = matmul(astype(reshape(softmax(scores, scores.rank - 1), rows), v.dtype), v)
    return reshape(y, [batch, shared * product(group), length, v.shape[3]])


def by_position(y: Tensor) -> Tensor:
    """Undoes `by_head`."""
    batch, heads, length, depth = y.shape
    return reshape(transpose(y, _SWAPPED), [batch, length, heads * depth])


def _weighted(node: OnnxNode, q: Tensor, k: Tensor, v: Tensor, biases: list[Bias]) -> Tensor:
    scores = scores_of(q, k, node.get("scale", 0), node.get("softcap", 0), biases)
    return by_position(mixed(scores, v))


def _given_bias(bias: Tensor | None, q: Tensor, k: Tensor) -> list[Bias]:
    if bias is None:
        return []
    (batch, heads, length, _), (_, shared, keys, _) = q.shape, k.shape
    bias = conform(bias, [*bias.shape[:2], length, keys], "its attention_bias does not fit")
    groups = shared, heads // shared
    return [broadcast_reader(by_group(bias, heads, shared), [batch, *groups, length, keys])]


def by_group(bias: Tensor, heads: Size, shared: Size) -> Tensor:
    """Its second axis becomes two: the heads of the keys, and the members of their groups."""
    if bias.shape[1] == 1:
        return reshape(bias, replaced(bias.shape, 1, 1, 1))
    bias = broadcast_to(bias, replaced(bias.shape, 1, heads))
    return reshape(bias, replaced(bias.shape, 1, shared, heads // shared))


def numbered(count: Size) -> Tensor:
    """A kernel can read an index from memory, but cannot compute one."""
    require(count < 2**31, "its sequences are too long")
    return compute([count], lambda j: j, I32)


def unless(is_seen: Scalar, penalty: float) -> Scalar:
    return where(is_seen, lift(0.0), penalty)


def _given_mask(mask: Tensor | None, q: Tensor, keys: Size, penalty: float) -> list[Bias]:
    """The length of each sample, or flags for its keys, or for its queries and keys."""
    if mask is None:
        return []
    batch, _, length, _ = q.shape
    if mask.rank == 1:
        ends, places = astype(sequence_lengths(mask, batch, keys), I32), numbered(keys)
        return [lambda n, h, g, i, j: unless(places[j] < ends[n], penalty)]
    if mask.rank == 2:
        # One flag for all keys hides none.
        read, off = broadcast_reader(mask, [batch, keys]), where(equal(mask.shape[1], 1), -1, 0)
        return [lambda n, h, g, i, j: unless(read(n, j) > cast(off, mask.dtype), penalty)]
    shape = batch, length, keys
    flags = conform(mask, shape, f"its mask must have the shape [{spelled(*shape)}]")
    return [lambda n, h, g, i, j: unless(flags[n, i, j] > 0, penalty)]


def _attend(node: OnnxNode, parts: list[Tensor], past: Size, mask: int, bias: int | None) -> Tensor:
    """`mask` and `bias` are the positions of those inputs."""
    length, keys = parts[0].shape[2], parts[1].shape[2]
    biases = _given_mask(node.optional(mask), parts[0], keys, node.get("mask_filter_value", -1e4))
    if node.get("unidirectional", 0):
        # Of more keys than queries, ONNX Runtime shows all to the last query.
        stops = compute([length], lambda i: where(i < length - 1, past + i + 1, keys), I32)
        places = numbered(keys)
        biases.append(lambda n, h, g, i, j: unless(places[j] < stops[i], -inf))
    biases += _given_bias(node.optional(bias) if bias else None, parts[0], parts[1])
    return _weighted(node, parts[0], parts[1], parts[2], biases)


def cached(past: Tensor, new: Tensor, held: Size | None) -> Tensor:
    """A cache that says how many rows it holds has room for the new ones. Any other one grows."""
    (batch, heads, count, depth), rows = new.shape, past.shape[2]
    past = conform(past, [batch, heads, rows, depth], MISFIT)
    if held is not None:
        require(held + count <= rows, "its past_sequence_length does not fit its cache")
    if 0 in past.shape or 0 in new.shape:
        return concatenate([past, astype(new, past.dtype)], 2)
    starts = compute([batch], lambda _: rows if held is None else held, I64)
    return appended(past, astype(new, past.dtype), starts, rows + count if held is None else None)


def _rows_held(length: Tensor | None, past: Tensor | None) -> Size | None:
    if length is None:
        return None
    if past is None:
        raise Refusal("it has a past_sequence_length, but no past")
    rows = cast(length.only(), I64)
    require(rows >= 0, "its past_sequence_length does not fit its cache")
    return bounded(rows)


def _self_attention(
    node: OnnxNode, packed: Tensor, past: Tensor | None, mask: int, bias: int | None
) -> tuple[Tensor, ...]:
    """The cache holds the keys and then the values, along its first axis."""
    node.choice("do_rotary", 0)
    is_shared = node.choice("past_present_share_buffer", 0, *[1] * (node.kind == "Attention"))
    held = _rows_held(node[6] if is_shared else None, past)
    sizes = node.get("qkv_hidden_sizes", [packed.shape[2] // 3] * 3)
    q, k, v = (by_head(x, node.get("num_heads")) for x in split_by(packed, 2, sizes))
    if past is None and not node.wants(1):
        return (_attend(node, [q, k, v], 0, mask, bias),)
    present, (batch, heads, length, depth) = stack([k, v], 0), k.shape
    if past is not None:
        past = conform(past, [2, batch, heads, past.shape[3], depth], MISFIT)
        old, new = (reshape(x, [2 * batch, *x.shape[2:]]) for x in (past, present))
        both = cached(old, new, held)
        present = reshape(both, [2, batch, *both.shape[1:]])
    earlier = present.shape[3] - length if held is None else held
    k, v = (cut(take(present, 0, part), 2, 0, earlier + length) for part in range(2))
    y = _attend(node, [q, k, v], earlier, mask, bias)
    return y, present if node.kind == "QAttention" else astype(present, node[0].dtype)


@operator("Attention", domain=MICROSOFT)
def projected_attention(node: OnnxNode) -> tuple[Tensor, ...]:
    packed = _biased(matmul(node[0], node[1]), node.optional(2))
    return _self_attention(node, packed, node.optional(4), mask=3, bias=5)


@operator("QAttention", domain=MICROSOFT)
def quantised_attention(node: OnnxNode) -> tuple[Tensor, ...]:
    packed = product_as("MatMulIntegerToFloat", *map(node.optional, (0, 1, 3, 4, 6, 7, 2)))
    return _self_attention(node, packed, node.optional(8), mask=5, bias=None)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: OnnxNode) -> tuple[Tensor, ...]:
    _refuse_inputs(node, cache_indirection=9)
    if node[0].rank != 3 or node.optional(2) is None:
        raise Refusal("packed queries, keys or values are not supported")
    heads, bias, parts = node.get("num_heads"), node.optional(3), [node[0], node[1], node[2]]
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
    biases: list[Tensor | None] = [*split_by(bias, 0, widths)] if bias else [None] * 3
    # Keys and values that come by head are an earlier call's, and have their bias already.
    q, k, v = (
        by_head(_biased(x, own), heads) if x.rank == 3 else x
        for x, own in zip(parts, biases, strict=True)
    )
    require(equal(k.shape[1], heads), MISFIT)
    k, v, past = astype(k, node[1].dtype), astype(v, node[2].dtype), node.optional(6)
    held = _rows_held(node.optional(8), past)
    if past is None:
        return _attend(node, [q, k, v], 0, mask=4, bias=5), k, v
    if node[1].rank != 3:
        raise Refusal("keys that come by head cannot follow past ones")
    require(equal(past.shape[2], node[7].shape[2]) & equal(k.shape[2], v.shape[2]), MISFIT)
    present = cached(past, k, held), cached(node[7], v, held)
    earlier = past.shape[2] if held is None else held
    used = [cut(x, 2, 0, earlier + k.shape[2]) for x in present]
    return _attend(node, [q, *used], earlier, mask=4, bias=5), *present


@operator("GroupQueryAttention", domain=MICROSOFT)
def grouped_attention(node: OnnxNode) -> tuple[Tensor, ...]:
    _refuse_inputs(node, head_sink=11, k_scale=12, v_scale=13, query_seqlens=16)
    _refuse_inputs(node, q_norm_weight=14, k_norm_weight=15)
    node.choice("smooth_softmax", 0, -1)
    node.choice("qk_output", 0)
    (batch, length, _), past = node[0].shape, node.optional(3)
    past = None if past is None or 0 in past.shape else past
    longest = bounded(cast(node[6].only(), I64))
    room = maximum(longest, past.shape[2]) if past else length
    lasts = reshape(node[5], [batch])
    require(longest >= length, "its total_sequence_length is less than its new tokens")
    require(past is not None or equal(longest, length), "it has earlier tokens, but no past_key")

    def start_of(last: Scalar) -> Scalar:
        """A first prompt starts at 0, and a shorter one of its batch is padded at the end."""
        return where(equal(longest, length), 0, cast(last, I64) + 1 - length)

    def is_sound(last: Scalar) -> Scalar:
        is_kept = (start_of(last) >= 0) & (start_of(last) <= (past.shape[2] if past else 0))
        return is_kept & (last >= 0) & (cast(last, I64) < room)

    require_all(lasts, is_sound, "its seqlens_k do not fit its tokens and its cache")
    starts = pointwise(start_of, lasts)
    q, k, v = _grouped_heads(node, starts)
    present = [k, v]
    if past is not None:
        shape = [*k.shape[:2], past.shape[2], k.shape[3]]
        olds = (conform(x, shape, MISFIT) for x in (past, node[4]))
        present = [appended(old, new, starts, room) for old, new in zip(olds, present, strict=True)]
        # A cache may be far longer than what it holds.
        last = cast(reduce("maximum", [], [batch], lambda n: lasts[n]).only(), I64)
        keys = minimum(room, maximum(longest, last + 1))
        k, v = (cut(x, 2, 0, keys) for x in present)
    return _attend_within(node, [q, k, v], starts, lasts), *present


def _grouped_heads(node: OnnxNode, starts: Tensor) -> list[Tensor]:
    """The queries and the new keys and values."""
    heads, shared = node.get("num_heads"), node.get("kv_num_heads")
    if min(heads, shared) < 1 or heads % shared:
        raise Refusal("its num_heads is no multiple of its kv_num_heads")
    counts, (batch, length, width) = (heads, shared, shared), node[0].shape
    is_packed = node.optional(1) is None
    depth = width // (sum(counts) if is_packed else heads)
    widths = [count * depth for count in counts]
    flat = split_by(node[0], 2, widths) if is_packed else [node[0], node[1], node[2]]
    parts = [
        by_head(conform(x, [batch, length, own], MISFIT), count)
        for x, own, count in zip(flat, widths, counts, strict=True)
    ]
    is_interleaved = node.get("rotary_interleaved", 0)
    if node.get("do_rotary", 0):
        places = node.optional(9) or compute([batch, length], lambda n, i: starts[n] + i)
        places = conform(places, [batch, length], "its position_ids do not fit its tokens")
        angles = angles_at(places, node[7], node[8], node[7].shape[1])
        parts[:2] = (rotated(x, angles, 2, is_interleaved=is_interleaved) for x in parts[:2])
    return parts


def _attend_within(node: OnnxNode, parts: list[Tensor], starts: Tensor, lasts: Tensor) -> Tensor:
    """A query sees the keys of its sample up to its own, or the last few of those."""
    (q, k, v), window = parts, node.get("local_window_size", -1)
    is_causal, (batch, _, length, _), keys = node.choice("causal", 1, 0), q.shape, k.shape[2]
    if window >= 0 and not is_causal:
        raise Refusal("a local window is supported only with a causal mask")

    def table(entry: Callable[[Scalar, Scalar], Operand]) -> Tensor:
        """From the number of keys up to a query's own, and from how many of them it sees."""

        def element(n: Scalar, i: Scalar) -> Operand:
            own, count = starts[n] + i + 1, cast(lasts[n], I64) + 1
            if node.get("softcap", 0) > 0:  # then padding has the window of the last token
                own = minimum(own, count)
            return entry(own, minimum(own, count) if is_causal else count)

        return compute([batch, length], element, I32)

    places, stops = numbered(keys), table(lambda _, stop: stop)
    biases: list[Bias] = [lambda n, h, g, i, j: unless(places[j] < stops[n, i], -inf)]
    if (bias := node.optional(10)) is not None:
        require(bias.shape[3] >= keys, "its attention_bias is shorter than its keys")
        biases += _given_bias(cut(bias, 3, 0, keys), q, k)
    if window < 0:
        return _weighted(node, q, k, v, biases)
    # Padding may have no key in its window. It looks at one, so as not to be NaN, and gives zeros.
    firsts = table(lambda own, stop: minimum(own - window, stop - 1))
    sees = astype(table(lambda own, stop: own - window < stop), F32)
    biases.append(lambda n, h, g, i, j: unless(places[j] >= firsts[n, i], -inf))
    y = _weighted(node, q, k, v, biases)
    return compute(y.shape, lambda n, i, c: y[n, i, c] * sees[n, i])
