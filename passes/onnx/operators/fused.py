"""The fused operators that ONNX Runtime's optimiser leaves in the models that it saves."""

from tilestep.passes.onnx.language.broadcasting import added, astype, pointwise
from tilestep.passes.onnx.language.elements import F32, I32
from tilestep.passes.onnx.language.loops import compute, full
from tilestep.passes.onnx.language.scalars import cast
from tilestep.passes.onnx.language.tensors import Tensor, conform
from tilestep.passes.onnx.language.views import reshape, transpose
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, operator
from tilestep.passes.onnx.operators.activations import (
    ACTIVATIONS,
    clip,
    gelu,
    gelu_by_tanh,
    sigmoid,
)
from tilestep.passes.onnx.operators.bytes import real
from tilestep.passes.onnx.operators.convolutions import convolve, with_bias
from tilestep.passes.onnx.operators.gathers import picked
from tilestep.passes.onnx.operators.norms import layer_norm, root_mean_square_norm
from tilestep.passes.onnx.operators.products import general_product, times, transposed_product
from tilestep.passes.onnx.operators.reductions import reduced


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_gelu(node: OnnxNode) -> Tensor:
    x = added(node[0], node.optional(1))
    return pointwise(gelu_by_tanh if node.kind == "FastGelu" else gelu, x)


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
    y = added(with_bias(convolve(node, node[0], node[1]), node.optional(2)), node.optional(3))
    is_activated = node.get("activation", "")
    return _activated(node, y, node.get("activation_params", [])) if is_activated else y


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
    x = added(node[0], node[1], node.optional(4))
    return *layer_norm(x, x.rank - 1, node.get("epsilon", 1e-12), node[2], node.optional(3)), x


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(node: OnnxNode) -> tuple[Tensor, ...]:
    x = added(node[0], node[1], node.optional(3))
    y, factor = root_mean_square_norm(x, x.rank - 1, node.get("epsilon", 1e-12), node[2])
    return y, full(factor.shape, 0, F32), factor, x


@operator("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embedded_layer_norm(node: OnnxNode) -> tuple[Tensor, ...]:
    node.ignore("mask_index_type")
    words, mask, (batch, length) = node[0], node.optional(7), node[0].shape
    is_quantised = node.kind.startswith("Q")
    places = (None if is_quantised else node.optional(8)) or compute([1, length], lambda _, i: i)

    def widened(at: int, x: Tensor) -> Tensor:
        """Of the input at this position. The five scales follow the mask, and then the zeros."""
        return pointwise(real, x, node[at + 6], node[at + 11]) if is_quantised else x

    def rows(at: int, indices: Tensor, what: str) -> Tensor:
        return widened(at, picked(node[at], 0, indices, what, wraps=False))

    mask = mask and conform(mask, words.shape, "its mask does not have the shape of its tokens")
    x = added(
        rows(2, words, "a token"),
        rows(3, places, "a position in the sequence"),
        node.optional(1) and rows(4, node[1], "a segment"),
    )
    y, *_ = layer_norm(x, 2, node.get("epsilon", 1e-12), widened(5, node[5]), widened(6, node[6]))
    counts = mask and reduced("add", mask, [False, True], lambda flag: cast(flag > 0, I32))
    lengths = reshape(counts, [batch]) if counts else full([batch], 0, I32)
    dtype = F32 if is_quantised else node[2].dtype
    return astype(y, dtype), lengths, astype(x, dtype)
