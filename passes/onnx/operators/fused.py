"""The fused operators that ONNX Runtime's optimiser leaves in the models that it saves."""

from tilestep.passes.onnx.language.broadcasting import astype, pointwise
from tilestep.passes.onnx.language.elements import F32, I32, I64, Refusal
from tilestep.passes.onnx.language.loops import compute, full
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    equal,
    minimum,
    spelled,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, require
from tilestep.passes.onnx.language.views import reshape, transpose
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, operator
from tilestep.passes.onnx.operators.activations import (
    ACTIVATIONS,
    clip,
    gelu,
    gelu_by_tanh,
    sigmoid,
)
from tilestep.passes.onnx.operators.convolutions import convolve, with_bias
from tilestep.passes.onnx.operators.gathers import picked, position, sequence_lengths
from tilestep.passes.onnx.operators.norms import layer_norm, root_mean_square_norm, softmax
from tilestep.passes.onnx.operators.products import (
    general_product,
    matmul,
    times,
    transposed_product,
)
from tilestep.passes.onnx.operators.reductions import reduced
from tilestep.passes.onnx.operators.slices import split_by


def _sum(*terms: Tensor | None) -> Tensor:
    return pointwise(lambda *values: total(values), *filter(None, terms))


def _refuse_inputs(node: OnnxNode, **positions: int) -> None:
    for name, at in positions.items():
        if node.optional(at) is not None:
            raise Refusal(f"its input {name} is not supported")


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_gelu(node: OnnxNode) -> Tensor:
    return pointwise(
        gelu_by_tanh if node.kind == "FastGelu" else gelu, _sum(node[0], node.optional(1))
    )


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: OnnxNode) -> Tensor:
    return pointwise(lambda x: x * sigmoid(x * node.get("alpha", 1.702)), node[0])


def _activated(node: OnnxNode, y: Tensor, values: list[float]) -> Tensor:
    name = node.choice("activation", "Clip", *ACTIVATIONS)
    if name == "Clip":
        return pointwise(lambda x: clip(x, *values), y)
    activation = ACTIVATIONS[name]
    values = [*values, *list(activation.parameters.values())[len(values) :]]
    return pointwise(lambda x: activation.function(x, *values), y)


@operator("FusedConv", domain=MICROSOFT)
def fused_convolution(node: OnnxNode) -> Tensor:
    y = _sum(with_bias(convolve(node, node[0], node[1]), node.optional(2)), node.optional(3))
    return (
        _activated(node, y, node.get("activation_params", [])) if node.get("activation", "") else y
    )


@operator("FusedGemm", domain=MICROSOFT)
def fused_general_product(node: OnnxNode) -> Tensor:
    given = (node.get(f"activation_{name}", None) for name in ("alpha", "beta", "gamma"))
    return _activated(node, general_product(node), [value for value in given if value is not None])


@operator("FusedMatMul", domain=MICROSOFT)
def fused_product(node: OnnxNode) -> Tensor:
    a, b = (
        transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1])
        if node.get(f"transBatch{side}", 0)
        else x
        for x, side in ((node[0], "A"), (node[1], "B"))
    )
    return pointwise(lambda x: times(x, node.get("alpha", 1)), transposed_product(node, a, b))


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(node: OnnxNode) -> tuple[Tensor, ...]:
    x = _sum(node[0], node[1], node.optional(4))
    return *layer_norm(x, x.rank - 1, node.get("epsilon", 1e-12), node[2], node.optional(3)), x


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(node: OnnxNode) -> tuple[Tensor, ...]:
    x = _sum(node[0], node[1], node.optional(3))
    y, factor = root_mean_square_norm(x, x.rank - 1, node.get("epsilon", 1e-12), node[2])
    return y, full(factor.shape, 0, F32), factor, x


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embedded_layer_norm(node: OnnxNode) -> tuple[Tensor, ...]:
    node.ignore("mask_index_type")
    words, mask, (batch, length) = node[0], node.optional(7), node[0].shape
    places = node.optional(8) or compute([1, length], lambda _, i: i)

    mask = mask and conform(mask, words.shape, "its mask does not have the shape of its tokens")
    x = _sum(
        picked(node[2], 0, words, "a token", wraps=False),
        picked(node[3], 0, places, "a position in the sequence", wraps=False),
        node.optional(1) and picked(node[4], 0, node[1], "a segment", wraps=False),
    )
    y, *_ = layer_norm(x, 2, node.get("epsilon", 1e-12), node[5], node[6])
    counts = mask and reduced("add", mask, [False, True], lambda flag: cast(flag > 0, I32))
    lengths = reshape(counts, [batch]) if counts else full([batch], 0, I32)
    return astype(y, node[2].dtype), lengths, astype(x, node[2].dtype)


def _attend(
    node: OnnxNode, parts: list[Tensor], mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The parts are the queries, keys and values, each by sample, position and feature."""
    heads, is_causal = node.get("num_heads"), bool(node.get("unidirectional", 0))
    q, k, v = (
        transpose(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])
        for x in parts
    )
    scores, (batch, _, length, depth) = matmul(q, transpose(k, [0, 1, 3, 2])), q.shape
    scale = node.get("scale", 0) or apply("rsqrt", cast(depth, F32))
    masked, keys = node.get("mask_filter_value", -10000.0), k.shape[2]
    if mask is not None:
        shape: list[Size] = [[batch], [batch, keys], [batch, length, keys]][mask.rank - 1]
        mask = conform(mask, shape, f"its mask must have the shape [{spelled(*shape)}]")
        mask = sequence_lengths(mask, batch, keys) if mask.rank == 1 else mask

    def score(n: Scalar, h: Scalar, i: Scalar, j: Scalar) -> Scalar:
        value = scores[n, h, i, j] * scale
        if mask is not None:
            is_seen = (
                j < cast(mask[n], I64) if mask.rank == 1 else mask[(n, i, j)[:: 4 - mask.rank]] > 0
            )
            value = where(is_seen, value, value + masked)
        # Of more keys than queries, ONNX Runtime shows all to the last query.
        is_later = (j > i) & (keys == length or i < length - 1)
        return where(is_later & is_causal, -float("inf"), value)

    y = matmul(softmax(_sum(compute(scores.shape, score), bias), 3), v)
    return reshape(transpose(y, [0, 2, 1, 3]), [batch, length, parts[2].shape[2]])


@operator("Attention", domain=MICROSOFT)
def projected_attention(node: OnnxNode) -> Tensor:
    _refuse_inputs(node, past=4)
    node.choice("do_rotary", 0)
    node.choice("past_present_share_buffer", 0)
    packed = _sum(matmul(node[0], node[1]), node.optional(2))
    parts = split_by(packed, 2, node.get("qkv_hidden_sizes", [packed.shape[2] // 3] * 3))
    return _attend(node, parts, node.optional(3), node.optional(5))


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: OnnxNode) -> Tensor:
    _refuse_inputs(node, past_key=6)
    parts, bias = [node[0], node[1], node[2]], node.optional(3)
    if any(x.rank != 3 for x in parts):
        raise Refusal("packed queries, keys or values are not supported")
    if bias is not None:
        parts = list(map(_sum, parts, split_by(bias, 0, [x.shape[2] for x in parts])))
    return _attend(node, parts, node.optional(4), node.optional(5))


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: OnnxNode) -> Tensor:
    x, places, cosines = node[0], node[1], node[2]
    sines = conform(node[3], cosines.shape, "its caches differ in shape")
    node.choice("scale", 1)
    node.choice("is_packed_batching", 0)
    (longest, cached), rotated = cosines.shape, node.get("rotary_embedding_dim", 0)
    half = rotated // 2 or cached
    is_interleaved, count = node.get("interleaved", 0), node.get("num_heads", 0)
    require(half <= cached, "its caches are narrower than its rotary_embedding_dim")
    # ONNX Runtime takes rows of `half` from the caches' memory, however wide their own rows are.
    cosines, sines = (reshape(cache, [cache.size]) for cache in (cosines, sines))
    width = x.shape[3] if x.rank == 4 else x.shape[2] // count if count else 2 * half
    heads = x if x.rank == 4 else reshape(x, [*x.shape[:2], x.shape[2] // width, width])
    time = 2 if x.rank == 4 else 1
    require(2 * half <= width, "its caches are wider than its heads")
    if places.size != 1:
        places = conform(places, [x.shape[0], x.shape[time]], "its positions do not fit its input")

    def element(*at: Scalar) -> Scalar:
        i, j = at[time], minimum(at[3], 2 * half - 1)
        place = places[[0] * places.rank] + i if places.size == 1 else places[at[0], i]
        row = position(place, longest, "a position in the sequence", wraps=False)
        angle = row * half + (j // 2 if is_interleaved else j % half)
        is_first, gap = (equal(j % 2, 0), 1) if is_interleaved else (j < half, half)
        cross = heads[(*at[:3], where(is_first, j + gap, j - gap))] * sines[angle]
        return where(
            at[3] < 2 * half, heads[at] * cosines[angle] + where(is_first, -cross, cross), heads[at]
        )

    return reshape(compute(heads.shape, element, x.dtype), x.shape)
