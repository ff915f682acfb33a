"""Convolutions, spelled so that the graph reader finds their padding, groups and bias."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import sub

from tilestep.passes.onnx.language.broadcasting import added
from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.onnx.language.loops import compute, full, reduce
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    equal,
    lift,
    maximum,
    settled,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, require
from tilestep.passes.onnx.language.views import insert, reshape, window
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.windows import Axis, axes_of, padded, padding_mode, sliding_axes


def along_channels(values: Tensor, like: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast."""
    values = conform(values, like.shape[1:2], f"it needs {like.shape[1]} values, not {values}")
    return reshape(values, [like.shape[1], *[1] * (like.rank - 2)])


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return added(y, bias and along_channels(bias, y))


def _filter_of(node: OnnxNode, weights: Tensor) -> tuple[Tensor, int]:
    shape = [*weights.shape[:2], *node.get("kernel_shape", weights.shape[2:])]
    if (groups := node.get("group", 1)) < 1:
        raise Refusal(f"its attribute group = {groups} is not positive")
    return conform(weights, shape, "its attribute kernel_shape is not that of its weights"), groups


def _with_channels(x: Tensor, channels: Size) -> Tensor:
    complaint = f"its weights take {channels} channels, but its input has the shape {x}"
    return conform(x, [x.shape[0], channels, *x.shape[2:]], complaint)


def _slide(
    image: Tensor, weights: Tensor, groups: int, axes: Sequence[Axis], outs: Sequence[Size]
) -> Tensor:
    """The sums over an image that is padded already."""
    (batch, _, *sizes), (filters, channels, *taps), rank = image.shape, weights.shape, len(axes)
    require(equal(filters % groups, 0), "its groups do not divide its filters")
    split = [groups] * (groups > 1)
    image = reshape(image, [batch, *split, channels, *sizes])
    weights = reshape(weights, [*split, filters // groups, channels, *taps])

    def term(n: Scalar, *at: Scalar) -> Scalar:
        group, (k, *rest) = at[: len(split)], at[len(split) :]
        outputs, c, offsets = rest[:rank], rest[rank], rest[rank + 1 :]
        place = map(Axis.reach, axes, outputs, offsets)
        return image[(n, *group, c, *place)] * weights[(*group, k, c, *offsets)]

    sums = reduce("add", [batch, *split, filters // groups, *outs], [channels, *taps], term)
    return reshape(sums, [batch, filters, *outs])


def convolve(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    fill: Operand = 0,
    widen: Callable[[Tensor], Tensor] = lambda image: image,
) -> Tensor:
    weights, groups = _filter_of(node, weights)
    axes = sliding_axes(node, x, weights.shape[2:])
    image = widen(padded(_with_channels(x, weights.shape[1] * groups), axes, fill))
    return _slide(image, weights, groups, axes, [axis.out for axis in axes])


@operator("Conv")
def convolution(node: OnnxNode) -> Tensor:
    return with_bias(convolve(node, node[0], node[1]), node.optional(2))


@operator("ConvTranspose")
def transposed_convolution(node: OnnxNode) -> Tensor:
    """A convolution by the mirrored filter, over the input with zeros between its elements."""
    weights, groups = _filter_of(node, node[1])
    x = _with_channels(node[0], weights.shape[0])
    axes, outs = _transposed_axes(node, x, weights.shape[2:])
    starts = [settled(maximum(a.span - 1 - a.before, 0)) for a in axes]
    skipped = [start - (a.span - 1 - a.before) for a, start in zip(axes, starts, strict=True)]
    sizes = [
        maximum(start + (a.size - 1) * a.stride + 1, skip + out + a.span - 1)
        for a, start, skip, out in zip(axes, starts, skipped, outs, strict=True)
    ]
    zeros = full([*x.shape[:2], *sizes], 0, x.dtype)
    image = insert(x, zeros, [0, 0, *starts], [1, 1, *(a.stride for a in axes)])
    image = window(image, [0, 0, *skipped], [*x.shape[:2], *map(sub, sizes, skipped)], [1] * x.rank)
    dense = [replace(axis, stride=1) for axis in axes]
    sums = _slide(image, _mirrored(weights, groups), groups, dense, outs)
    return with_bias(sums, node.optional(2))


def _transposed_axes(
    node: OnnxNode, x: Tensor, kernel: Sequence[Size]
) -> tuple[list[Axis], list[Size]]:
    mode, axes, outs = padding_mode(node), [], []
    extras = node.get("output_padding", [0] * len(kernel))
    wanted = node.get("output_shape", [None] * len(kernel))[-len(kernel) :]
    for axis, extra, out in zip(axes_of(node, x.shape[2:], kernel), extras, wanted, strict=True):
        whole = (axis.size - 1) * axis.stride + axis.span + extra
        if out is not None or mode.startswith("SAME"):
            axis = axis.padded_by(whole - (axis.size * axis.stride if out is None else out), mode)
        axes.append(axis)
        outs.append(whole - axis.before - axis.after if out is None else out)
        require((lift(outs[-1]) > 0) & (axis.size > 0), "its input or its result is empty")
    return axes, outs


def _mirrored(weights: Tensor, groups: int) -> Tensor:
    channels, filters, *taps = weights.shape
    grouped = reshape(weights, [groups, channels // groups, filters, *taps])

    def element(g: Scalar, k: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        return grouped[(g, c, k, *(n - 1 - i for n, i in zip(taps, at, strict=True)))]

    turned = compute([groups, filters, channels // groups, *taps], element, weights.dtype)
    return reshape(turned, [groups * filters, channels // groups, *taps])
