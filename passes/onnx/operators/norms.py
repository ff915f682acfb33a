"""Normalisations, and softmax."""

from tilestep.passes.onnx.language.broadcasting import astype, pointwise
from tilestep.passes.onnx.language.elements import F32, Refusal, arithmetic_type
from tilestep.passes.onnx.language.loops import compute, reduce
from tilestep.passes.onnx.language.scalars import Scalar, apply, cast, equal, product, total, where
from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.passes.onnx.language.views import pad, replaced, reshape
from tilestep.passes.onnx.node import OnnxNode, axis_of, operator
from tilestep.passes.onnx.operators.convolutions import along_channels
from tilestep.passes.onnx.operators.elementary import power
from tilestep.passes.onnx.operators.reductions import (
    Marks,
    marks_of,
    mean,
    position_of_extreme,
    reduced,
)


def _moments(x: Tensor, marks: Marks) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less the mean, and the variance."""
    centre = mean(x, marks)
    centred = pointwise(lambda value, m: value - m, x, centre)
    return centre, centred, mean(centred, marks, lambda value: value * value)


def _inverse_root(variance: Tensor, epsilon: float) -> Tensor:
    return pointwise(lambda value: apply("rsqrt", value + epsilon), variance)


def _scaled(x: Tensor, factor: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    def element(value: Scalar, inverse: Scalar, *affine: Scalar) -> Scalar:
        gain, *shift = (cast(each, value.dtype) for each in affine)
        return total([value * inverse * gain, *shift])

    return pointwise(element, x, factor, scale, *([] if bias is None else [bias]))


@operator("BatchNormalization")
def batch_norm(node: OnnxNode) -> tuple[Tensor, ...]:
    node.ignore("is_test")
    x, epsilon, momentum = node[0], node.get("epsilon", 1e-5), node.get("momentum", 0.9)
    whole = x if x.rank > 1 else reshape(x, [x.size, 1])
    is_spatial = node.get("spatial", 1) or node[1].rank == 1
    dtype = arithmetic_type(x.dtype)
    scale, bias, centre, variance = (
        astype(along_channels(each, whole) if is_spatial else each, dtype)
        for each in node.tensors(1)
    )
    running: list[Tensor] = []
    if node.get("training_mode", 0):
        own, centred, spread = _moments(whole, [axis != 1 for axis in range(whole.rank)])
        for old, new in ((centre, own), (variance, spread)):
            mixed = pointwise(lambda a, b: a * momentum + b * (1 - momentum), old, new)
            running.append(reshape(mixed, node[3].shape))
        variance = spread
    else:
        centred = pointwise(lambda value, m: value - m, whole, centre)
    y = _scaled(centred, _inverse_root(variance, epsilon), scale, bias)
    return reshape(y, x.shape), *running


@operator("InstanceNormalization")
def instance_norm(node: OnnxNode) -> Tensor:
    x = node[0]
    _, centred, variance = _moments(x, marks_of(range(2, x.rank), x.rank))
    factor = _inverse_root(variance, node.get("epsilon", 1e-5))
    return _scaled(centred, factor, along_channels(node[1], x), along_channels(node[2], x))


@operator("GroupNormalization")
def group_norm(node: OnnxNode) -> Tensor:
    node.ignore("stash_type")
    x, groups = node[0], node.get("num_groups")
    grouped = reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    _, centred, variance = _moments(grouped, marks_of(range(2, grouped.rank), grouped.rank))
    # Before opset 21, a group had one scale and one bias.
    shape = [groups, 1 if node[1].size == groups else grouped.shape[2], *[1] * (x.rank - 2)]
    factor = _inverse_root(variance, node.get("epsilon", 1e-5))
    y = _scaled(centred, factor, reshape(node[1], shape), reshape(node[2], shape))
    return reshape(y, x.shape)


def layer_norm(
    x: Tensor, axis: int, epsilon: float, scale: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    centre, centred, variance = _moments(x, marks_of(range(axis, x.rank), x.rank))
    factor = _inverse_root(variance, epsilon)
    return _scaled(centred, factor, scale, bias), centre, factor


def root_mean_square_norm(
    x: Tensor, axis: int, epsilon: float, scale: Tensor
) -> tuple[Tensor, Tensor]:
    power = mean(x, marks_of(range(axis, x.rank), x.rank), lambda value: value * value)
    factor = _inverse_root(power, epsilon)
    return astype(_scaled(x, factor, scale, None), scale.dtype), factor


@operator("LayerNormalization")
def layer_normalisation(node: OnnxNode) -> tuple[Tensor, ...]:
    x, stash = node[0], node.dtype("stash_type", F32)
    axis, epsilon = node.axis(x.rank, -1), node.get("epsilon", 1e-5)
    y, centre, factor = layer_norm(x, axis, epsilon, node[1], node.optional(2))
    return y, astype(centre, stash), astype(factor, stash)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalisation(node: OnnxNode) -> tuple[Tensor, Tensor]:
    node.ignore("stash_type")
    x = node[0]
    return root_mean_square_norm(x, node.axis(x.rank, -1), node.get("epsilon", 1e-5), node[1])


@operator("MeanVarianceNormalization")
def mean_variance_norm(node: OnnxNode) -> Tensor:
    x = node[0]
    epsilon = node.get("epsilon", 1e-9)
    axes = [axis_of(axis, x.rank) for axis in node.get("axes", [0, 2, 3]) or range(x.rank)]
    _, centred, variance = _moments(x, marks_of(axes, x.rank))
    return pointwise(lambda value, v: value / (apply("sqrt", v) + epsilon), centred, variance)


@operator("LpNormalization")
def unit_norm(node: OnnxNode) -> Tensor:
    x, p = node[0], node.choice("p", 2, 1)
    marks = marks_of([node.axis(x.rank, -1)], x.rank)
    sums = reduced("add", x, marks, lambda value: value * value if p == 2 else apply("abs", value))
    norm = pointwise(lambda value: apply("sqrt", value) if p == 2 else value, sums)
    return pointwise(lambda value, length: where(equal(length, 0), 0, value / length), x, norm)


@operator("LRN")
def local_response_norm(node: OnnxNode) -> Tensor:
    x, size = node[0], node.get("size")
    alpha, beta, bias = node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1.0)
    if size < 1:
        raise Refusal(f"its attribute size = {size} is not positive")
    before, after = (replaced([0] * x.rank, 1, n) for n in ((size - 1) // 2, size // 2))
    squares = pad(pointwise(lambda value: value * value, x), before, after, 0)
    sums = reduce("add", x.shape, [size], lambda *at: squares[replaced(at[:-1], 1, at[1] + at[-1])])
    return pointwise(lambda v, s: v * power(s * (alpha / size) + bias, -beta), x, sums)


def softmax(x: Tensor, axis: int, *, takes_log: bool = False) -> Tensor:
    marks = marks_of([axis], x.rank)
    shifted = pointwise(lambda value, top: value - top, x, reduced("maximum", x, marks))
    powers = pointwise(lambda value: apply("exp", value), shifted)
    if takes_log:
        return pointwise(lambda value, log: value - log, shifted, _log_of_sum(powers, marks))
    return pointwise(lambda power, s: power / s, powers, reduced("add", powers, marks))


def _log_of_sum(powers: Tensor, marks: Marks) -> Tensor:
    """The largest power is 1. The rest are added apart, so that a tiny loss keeps its digits."""
    small = reduced("add", powers, marks, lambda power: where(equal(power, 1), 0, power))
    ones = reduced("add", powers, marks, lambda power: where(equal(power, 1), power, 0))

    def log(rest: Scalar, count: Scalar) -> Scalar:
        excess = rest + (count - 1)
        rounded = excess + 1
        return where(equal(rounded, 1), excess, apply("log", rounded) * (excess / (rounded - 1)))

    return pointwise(log, small, ones)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    first = position_of_extreme(x, axis, "maximum", takes_last=False)
    return compute(x.shape, lambda *at: equal(first[replaced(at, axis, 0)], at[axis]), x.dtype)


def maximum_like(kind: str, node: OnnxNode, x: Tensor, opset: int) -> Tensor:
    """Before opset 13, all axes from `axis` on counted as one."""
    axis = node.axis(x.rank, -1 if opset >= 13 else 1 if x.rank > 1 else 0)
    rows = x if opset >= 13 else reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    if kind == "Hardmax":
        return reshape(_hardmax(rows, axis), x.shape)
    return reshape(softmax(rows, axis, takes_log=kind == "LogSoftmax"), x.shape)


@operator("Softmax", "LogSoftmax", "Hardmax")
def soft_or_hard_maximum(node: OnnxNode) -> Tensor:
    return maximum_like(node.kind, node, node[0], node.opset)
