"""The ATen operators that the exporter translates rightly for all values. It may use no other.

`tests/torch_differential.py` is the evidence. An operator that is wrong for some arguments only is
here if `mending` respells or refuses those.
"""

from collections.abc import Iterator
from typing import Any

import torch

from tilestep.schedules.errors import InputError

# By the types that they may read: floats, integers and booleans.
_NAMES = {
    "fib": """
        alias amax amin aminmax broadcast_tensors broadcast_to cat chunk clamp_max clamp_min clone
        contiguous copy detach div dropout embedding eq expand expand_as feature_alpha_dropout
        feature_dropout fill flatten flip full_like gather ge gt hstack index index_copy index_fill
        index_put index_select isfinite isinf isnan le logical_and logical_not logical_or
        logical_xor lt masked_fill masked_scatter max maximum meshgrid min minimum movedim mul
        nan_to_num ne new_full new_ones new_zeros numpy_T ones_like outer pad permute pixel_shuffle
        pixel_unshuffle reciprocal repeat repeat_interleave reshape reshape_as roll scatter
        scatter_add select slice split split_with_sizes squeeze stack sum t take tile to transpose
        tril triu type_as unbind unflatten unfold unsafe_chunk unsafe_split unsqueeze view view_as
        vstack where zero zeros_like
    """,
    "fi": """
        abs add argmax argmin baddbmm bmm clamp constant_pad_nd cross cross_entropy_loss cumsum dot
        einsum fmod hardtanh linalg_cross matmul max_pool2d mm mv neg nll_loss_nd relu relu6 round
        rsqrt rsub sign sqrt square sub tensordot topk
    """,
    "fb": """
        im2col narrow pow prod
    """,
    "ib": """
        __and__ bitwise_and bitwise_right_shift
    """,
    "f": """
        _convolution _convolution_mode _weight_norm acos adaptive_avg_pool1d adaptive_avg_pool2d
        adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d addcmul addmm alpha_dropout asin
        atan avg_pool1d avg_pool2d avg_pool3d batch_norm ceil celu conj_physical cos elu erf exp
        floor gelu glu grid_sampler group_norm gru hardsigmoid hardswish instance_norm layer_norm
        leaky_relu lerp linalg_matrix_norm linalg_norm linalg_vector_norm linear log log10 log1p
        log2 log_softmax logsumexp lstm max_pool1d max_pool1d_with_indices max_pool2d_with_indices
        max_pool3d max_pool3d_with_indices mean mish mse_loss native_layer_norm pairwise_distance
        prelu rnn_relu rnn_tanh rrelu scaled_dot_product_attention selu sigmoid silu sin softmax
        softplus sort std std_mean tan tanh upsample_bicubic2d upsample_bilinear2d upsample_linear1d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d var var_mean
    """,
    "i": """
        Int __rshift__ one_hot remainder
    """,
    "b": """
        __or__ __xor__ all any bitwise_left_shift bitwise_not bitwise_or
    """,
}
PROVEN = {
    (name, kind) for kinds, names in _NAMES.items() for name in names.split() for kind in kinds
}
_KINDS = {"f": "floats", "i": "integers", "b": "booleans"}
_LEAST_THRESHOLD = 15  # from which softplus is its input in f32
_OF_SHAPE = "size", "numel"  # they read no value


def require_proven(trace: Any, *, is_dynamic: bool) -> None:
    for name, kind in operators_in(trace, is_dynamic=is_dynamic):
        if (name, kind) not in PROVEN:
            raise InputError(f"the export of {name} on {_KINDS[kind]} is not known to be right")


def operators_in(trace: Any, *, is_dynamic: bool) -> Iterator[tuple[str, str]]:
    """With each kind of value that may change between calls. The first call checks the rest."""
    changing = {each.unique(): _kinds_of(each) for each in trace.inputs()}
    for node in trace.nodes():
        name = _name_of(node)
        kinds = {kind for each in node.inputs() for kind in changing.get(each.unique(), ())}
        if (kinds and name not in _OF_SHAPE) or (is_dynamic and name == "arange"):
            written = *node.outputs(), *_written_by(node)
            changing |= {each.unique(): _kinds_of(each) or kinds for each in written}
            if not name.startswith(("List", "Tuple")):
                yield from ((name, kind) for kind in sorted(kinds))


def _written_by(node: Any) -> Iterator[Any]:
    """In place: its first input, and all of which that may be a view."""
    if node.kind().endswith("_") and not node.kind().endswith("__"):
        while (first := next(node.inputs(), None)) is not None and _kinds_of(first):
            yield first
            node = first.node()


def _name_of(node: Any) -> str:
    """An argument with which the exporter goes wrong makes it another operator."""
    name: str = node.kind().partition("::")[2]
    name, given = name if name.endswith("__") else name.removesuffix("_"), list(node.inputs())
    if name.startswith("avg_pool") and given[6:] and not given[6].node().mustBeNone():
        return f"{name} with a divisor"
    if name == "softplus" and (given[2].toIValue() or 0) < _LEAST_THRESHOLD:
        return f"{name} with a threshold"
    if name.endswith("dropout") and given[1].toIValue() == 1 and given[2].toIValue():
        return f"{name} of everything"
    if name == "scaled_dot_product_attention" and given[4].toIValue():
        return f"{name} with dropout"
    is_rounded = name in ("div", "divide") and given[2:] and not given[2].node().mustBeNone()
    if is_rounded and _kinds_of(node.output()) == {"f"}:
        return f"{name} with rounding"
    return name


def _kinds_of(value: Any) -> set[str]:
    """A list has none of its own."""
    if not isinstance(value.type(), torch.TensorType) or (own := value.type().dtype()) is None:
        return set()
    return {"b" if own == torch.bool else "f" if own.is_floating_point else "i"}
