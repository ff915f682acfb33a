"""Common operators that the exporter lacks, spelled by others. The parameters are PyTorch's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # a kind of mask that has a row for each sequence


def _diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Hugging Face's decoders all call it."""
    x = torch.cat([each for each in (prepend, input, append) if each is not None], dim)
    before = [slice(None)] * (dim % x.dim())
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


def _attention(*given: Any) -> tuple[Tensor, Tensor]:
    """The fast path of `nn.MultiheadAttention`."""
    *inputs, width, heads, weights, biases = given[:7]
    out_weights, out_bias, mask, _, is_averaged, mask_kind = given[7:]
    queries, keys, values = (
        functional.linear(x, weights[start : start + width], biases[start : start + width])
        .reshape(x.size(0), x.size(1), heads, width // heads)
        .transpose(1, 2)
        for x, start in zip(inputs, range(0, 3 * width, width), strict=True)
    )
    scores = queries @ keys.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_kind == _PADDING_MASK else mask
        scores = scores.masked_fill(mask.bool(), -torch.inf)
    shares = scores.softmax(-1)
    mixed = (shares @ values).transpose(1, 2).flatten(2)
    reported = shares.mean(1) if is_averaged else shares
    return functional.linear(mixed, out_weights, out_bias), reported


def _encoder_layer(x: Tensor, width: int, *given: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    of_attention, (has_gelu, is_norm_first, epsilon) = given[:5], given[5:8]
    norms, (first, second), (mask, kind) = given[8:12], (given[12:14], given[14:16]), given[16:]
    activation = functional.gelu if has_gelu else functional.relu

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, width, *of_attention, mask, False, False, kind)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return functional.linear(activation(functional.linear(y, *first)), *second)

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, epsilon)
    return x


def unflatten(x: Tensor, dim: int, sizes: Any) -> Tensor:
    """After the exporter's own, every size is a constant. `nn.MultiheadAttention` calls it."""
    shape, axis = [x.size(i) for i in range(x.dim())], dim % x.dim()
    return x.view(*shape[:axis], *sizes, *shape[axis + 1 :])


STAND_INS = {
    torch.diff: _diff,
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
