"""Operators between DequantizeLinear and QuantizeLinear work on the bytes themselves.

Each wraps the plain operator of its name, which still takes all other inputs.
"""

from collections.abc import Callable
from dataclasses import replace
from operator import mul

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.elements import F32
from tilestep.passes.onnx.language.origins import (
    Concatenated,
    Dequantised,
    Signed,
    made_of,
    whole_steps,
)
from tilestep.passes.onnx.language.scalars import cast
from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.passes.onnx.language.views import reshape
from tilestep.passes.onnx.node import OPERATORS, OnnxNode, Operator, Value
from tilestep.passes.onnx.operators import pools, resize, shapes, slices  # noqa: F401
from tilestep.passes.onnx.operators.bytes import (
    centred,
    convolved_steps,
    dequantised,
    product_of_steps,
    signed,
)
from tilestep.passes.onnx.operators.convolutions import with_bias
from tilestep.passes.onnx.operators.products import scaled_and_added, transposed_product

_MOVING = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
    *("Slice", "Split", "MaxPool", "GlobalMaxPool", "Resize", "Upsample"),
)
_DEEPEST = 1 << 15  # more products of two bytes might not fit 32 bits

Outputs = Value | tuple[Value, ...]
_Wrapper = Callable[[OnnxNode, Operator], Outputs]


def wraps(*names: str) -> Callable[[_Wrapper], _Wrapper]:
    def register(wrapper: _Wrapper) -> _Wrapper:
        for name in names:
            OPERATORS["", name] = lambda node, plain=OPERATORS["", name]: wrapper(node, plain)  # type: ignore[misc]
        return wrapper

    return register


@wraps(*_MOVING)
def _move(node: OnnxNode, plain: Operator) -> Outputs:
    x, given = node[0], node.attributes
    makes_values = node.kind in ("Resize", "Upsample") and (
        given.get("mode", "nearest") != "nearest"
        or given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    )
    origin = whole_steps(x)
    is_rising = origin and origin.scale.array is not None and origin.scale.array > 0
    unsigned = x.origin.unsigned if isinstance(x.origin, Signed) else None
    if makes_values or not (steps := origin.steps if origin and is_rising else unsigned):
        return plain(node)

    def restored(y: Value) -> Value:
        if not isinstance(y, Tensor) or y.dtype != steps.dtype:
            return y
        return dequantised(y, origin.scale, origin.zero) if origin else signed(y)

    outputs = plain(replace(node, inputs=[steps, *node.inputs[1:]]))
    return tuple(map(restored, outputs)) if isinstance(outputs, tuple) else restored(outputs)


@wraps("Concat")
def _join(node: OnnxNode, plain: Operator) -> Outputs:
    whole, parts = plain(node), node.tensors()
    if isinstance(whole, Tensor) and whole not in parts and all(map(whole_steps, parts)):
        return made_of(whole, Concatenated(parts, node.axis(whole.rank, 1)))
    return whole


def _factors(node: OnnxNode, filter_axis: int) -> tuple[Dequantised, Dequantised] | None:
    """The image and the weights, if their steps can be multiplied as integers."""
    image, weights = whole_steps(node[0]), node[1].origin
    if not image or not isinstance(weights, Dequantised) or weights.steps.array is None:
        return None
    filters = weights.steps.array.shape[filter_axis]
    is_shallow = weights.steps.array.size <= _DEEPEST * filters
    return (image, weights) if weights.axis in (None, filter_axis) and is_shallow else None


def _integers(factors: tuple[Dequantised, Dequantised]) -> tuple[Tensor, Tensor]:
    image, weights = (centred(each.steps, each.zero, each.axis or 0) for each in factors)
    return image, weights


def _scaled(sums: Tensor, factors: tuple[Dequantised, Dequantised], later_axes: int) -> Tensor:
    image, weights = (each.scale for each in factors)
    scale = pointwise(mul, image, reshape(weights, [weights.size, *[1] * later_axes]))
    return pointwise(lambda total, factor: cast(total, F32) * factor, sums, scale)


@wraps("Conv")
def _convolution(node: OnnxNode, plain: Operator) -> Outputs:
    if node[1].rank < 3 or (factors := _factors(node, 0)) is None:
        return plain(node)
    sums = convolved_steps(node, factors[0].steps, factors[0].zero, _integers(factors)[1])
    return with_bias(_scaled(sums, factors, sums.rank - 2), node.optional(2))


@wraps("MatMul")
def _product(node: OnnxNode, plain: Operator) -> Outputs:
    if node[1].rank != 2 or (factors := _factors(node, 1)) is None:
        return plain(node)
    image, weights = factors
    sums = product_of_steps(image.steps, image.zero, weights.steps, weights.zero)
    return _scaled(sums, factors, 0)


@wraps("Gemm")
def _general_product(node: OnnxNode, plain: Operator) -> Outputs:
    if node[1].rank != 2 or (factors := _factors(node, 0 if node.get("transB", 0) else 1)) is None:
        return plain(node)
    sums = transposed_product(node, *_integers(factors))
    return scaled_and_added(node, _scaled(sums, factors, 0))
