"""ONNX's quantised operators, and ONNX Runtime's. Sums of products are exact, in 32 bits."""

from collections.abc import Callable
from functools import partial

from tilestep.passes.onnx.language.broadcasting import added, astype, broadcast_reader, pointwise
from tilestep.passes.onnx.language.elements import F32, I8, U8, DType, Refusal, scalar_type
from tilestep.passes.onnx.language.loops import compute, reduce
from tilestep.passes.onnx.language.origins import Blockwise, made_of
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    apply,
    cast,
    ceil_divide,
    equal,
    maximum,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform
from tilestep.passes.onnx.language.views import concatenate, move_axis, replaced, reshape
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, operator
from tilestep.passes.onnx.operators.activations import activated
from tilestep.passes.onnx.operators.bytes import (
    along,
    by_unsigned,
    centred,
    convolved_steps,
    dequantised,
    product_of_steps,
    quantised,
    real,
    rounded,
    widened,
    zero_or,
)
from tilestep.passes.onnx.operators.convolutions import with_bias
from tilestep.passes.onnx.operators.norms import maximum_like
from tilestep.passes.onnx.operators.pools import average
from tilestep.passes.onnx.operators.products import transposed_product
from tilestep.passes.onnx.operators.reductions import reduce_as


def _dequantised(node: OnnxNode, first: int) -> Tensor:
    """The input at this position, under the one scale and zero point that follow it."""
    x, scale, zero = node[first], node[first + 1], node.optional(first + 2)
    return dequantised(x, reshape(scale, []), reshape(zero_or(zero, x.dtype), []))


def _requantised(node: OnnxNode, y: Tensor, first: int, dtype: DType) -> Tensor:
    scale, zero = node[first], zero_or(node.optional(first + 1), dtype)
    return quantised(y, reshape(scale, []), reshape(zero, []))


def _parameter_reader(node: OnnxNode, parameter: Tensor, x: Tensor) -> Callable[..., Scalar]:
    block = node.get("block_size", 0)
    node.ignore("axis")
    if parameter.size == 1:
        return lambda *_: parameter[[0] * parameter.rank]
    axis = node.axis(x.rank, 1)
    if not block:
        return broadcast_reader(along(parameter, axis, x.rank), x.shape)
    shape = replaced(x.shape, axis, ceil_divide(x.shape[axis], block))
    blocks = conform(parameter, shape, "its scales do not fit its attribute block_size")
    return lambda *at: blocks[replaced(at, axis, at[axis] // block)]


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantise_linearly(node: OnnxNode) -> Tensor:
    node.ignore("saturate")  # it concerns 8-bit floats alone
    x, given = node[0], node.optional(2)
    dtype = node.dtype("output_dtype", U8 if given is None else given.dtype)
    if scalar_type(dtype)[0] != "i":
        raise Refusal(f"it cannot quantise to the type {dtype.name}")
    offset = zero_or(given, dtype)
    scale, zero = (_parameter_reader(node, each, x) for each in (node[1], offset))
    precision = node.dtype("precision", node[1].dtype if node[1].dtype.itemsize > 4 else F32)
    if node[1].size == offset.size == 1 and (precision, offset.dtype) == (F32, dtype):
        return quantised(x, reshape(node[1], []), reshape(offset, []))

    def element(*at: Scalar) -> Scalar:
        ratio = cast(x[at], F32) / cast(scale(*at), F32)
        return rounded(cast(cast(ratio, precision), F32), zero(*at))

    return compute(x.shape, element, dtype)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantise_linearly(node: OnnxNode) -> Tensor:
    x, scales = widened(node[0]), widened(node[1])
    dtype, offset = node.dtype("output_dtype", scales.dtype), zero_or(node.optional(2), x.dtype)
    scale, zero = (_parameter_reader(node, each, x) for each in (scales, offset))
    if dtype == scales.dtype == F32 and not node.get("block_size", 0) and scales.rank <= 1:
        is_whole = scales.size == offset.size == 1
        return dequantised(x, scales, offset, 0 if is_whole else node.axis(x.rank, 1))
    result = compute(x.shape, lambda *at: real(x[at], scale(*at), zero(*at)), dtype)
    block, (steps, zeros, known) = node.get("block_size", 0), (y.array for y in (x, offset, scales))
    if steps is None or zeros is None or known is None or x.dtype not in (I8, U8):
        return result
    if not block or known.size == 1:
        return result
    return made_of(result, Blockwise(steps, zeros, known, block, node.axis(x.rank, 1)))


def _dynamically_quantised(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def distance(side: Scalar, *at: Scalar) -> Scalar:
        return maximum(x[at] * (1 - 2 * cast(side, x[at].dtype)), 0)

    def step() -> Scalar:
        width = maximum(reach[0] + reach[1], 0)
        return where(equal(width, 0), 1, width / 255)

    reach = reduce("maximum", [2], x.shape, distance)  # above and below zero, in one pass
    scale = compute([], step)
    zero = compute([], lambda: rounded(reach[1] / scale[()], cast(0, U8)))
    return quantised(x, scale, zero), scale, zero


@operator("DynamicQuantizeLinear")
def quantise_dynamically(node: OnnxNode) -> tuple[Tensor, Tensor, Tensor]:
    return _dynamically_quantised(node[0])


def _rescaled(sums: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    factor = pointwise(lambda a, b, c: a * b / c, first, second, reshape(scale, []))

    def make(zero: Tensor) -> Tensor:
        return pointwise(lambda s, f, z: rounded(cast(s, F32) * f, z), sums, factor, zero)

    return by_unsigned(make, reshape(zero, []), sums)


def _channels_first(node: OnnxNode, x: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
    if not node.get("channels_last", 0):
        return work(x)
    return move_axis(work(move_axis(x, x.rank - 1, 1)), 1, x.rank - 1)


@operator("ConvInteger")
def integer_convolution(node: OnnxNode) -> Tensor:
    return convolved_steps(node, node[0], node.optional(2), centred(node[1], node.optional(3), 0))


@operator("QLinearConv")
@operator("QLinearConv", domain=MICROSOFT)
def quantised_convolution(node: OnnxNode) -> Tensor:
    def convolved(x: Tensor) -> Tensor:
        sums = convolved_steps(node, x, node[2], centred(node[3], node[5], 0))
        scales = along(node[1], 1, x.rank), along(node[4], 1, x.rank)
        return _rescaled(with_bias(sums, node.optional(8)), *scales, node[6], node[7])

    return _channels_first(node, node[0], convolved)


@operator("MatMulInteger")
def integer_product(node: OnnxNode) -> Tensor:
    return product_of_steps(node[0], node.optional(2), node[1], node.optional(3))


@operator("QLinearMatMul")
def quantised_product(node: OnnxNode) -> Tensor:
    sums = product_of_steps(node[0], node[2], node[3], node[5])
    return _rescaled(sums, along(node[1], -2, 2), along(node[4], -1, 2), node[6], node[7])


@operator("QGemm", domain=MICROSOFT)
def quantised_general_product(node: OnnxNode) -> Tensor:
    columns = 0 if node.get("transB", 0) else 1
    factors = centred(node[0], node[2], 0), centred(node[3], node[5], columns)
    sums = added(transposed_product(node, *factors), node.optional(6))
    first = pointwise(lambda scale: scale * node.get("alpha", 1.0), reshape(node[1], []))
    if node.optional(7) is None:
        return _scaled_sums(sums, first, node[4], None)
    return _rescaled(sums, first, along(node[4], -1, 2), node[7], node[8])


def _scaled_sums(sums: Tensor, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    scales = along(first, -2, 2), along(second, -1, 2)
    y = pointwise(lambda s, a, b: cast(s, F32) * (a * b), sums, *scales)
    return astype(added(y, bias), second.dtype)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def integer_product_as_float(node: OnnxNode) -> Tensor:
    sums = product_of_steps(node[0], node.optional(4), node[1], node.optional(5))
    return _scaled_sums(sums, node[2], node[3], node.optional(6))


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamically_quantised_product(node: OnnxNode) -> Tensor:
    a, scale, zero = _dynamically_quantised(node[0])
    sums = product_of_steps(a, zero, node[1], node.optional(3))
    return _scaled_sums(sums, scale, node[2], node.optional(4))


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantised_arithmetic(node: OnnxNode) -> Tensor:
    combine = partial(apply, "add" if node.kind == "QLinearAdd" else "multiply")
    y = pointwise(combine, _dequantised(node, 0), _dequantised(node, 3))
    return _requantised(node, y, 6, node[0].dtype)


@operator("QLinearWhere", domain=MICROSOFT)
def quantised_choice(node: OnnxNode) -> Tensor:
    y = pointwise(where, node[0], _dequantised(node, 1), _dequantised(node, 4))
    return _requantised(node, y, 7, node[1].dtype)


@operator("QLinearConcat", domain=MICROSOFT)
def quantised_concatenation(node: OnnxNode) -> Tensor:
    firsts = range(2, len(node.inputs), 3)
    parts = [_requantised(node, _dequantised(node, first), 0, node[2].dtype) for first in firsts]
    return concatenate(parts, node.axis(parts[0].rank))


def _pooled(node: OnnxNode, x: Tensor) -> Tensor:
    return _channels_first(node, x, partial(average, node))


_ON_ONE_INPUT: dict[str, Callable[[OnnxNode, Tensor], Tensor]] = {
    "QLinearSigmoid": partial(activated, "Sigmoid"),
    "QLinearLeakyRelu": partial(activated, "LeakyRelu"),
    "QLinearAveragePool": _pooled,
    "QLinearGlobalAveragePool": _pooled,
    "QLinearSoftmax": lambda node, x: maximum_like("Softmax", node, x, node.get("opset")),
    "QLinearReduceMean": lambda node, x: reduce_as("ReduceMean", node, x, node.get("axes", None)),
}


@operator(*_ON_ONE_INPUT, domain=MICROSOFT)
def quantised_function(node: OnnxNode) -> Tensor:
    y = _ON_ONE_INPUT[node.kind](node, _dequantised(node, 0))
    return _requantised(node, y, 3, node[0].dtype)
