"""Between real values and their steps. Each result remembers what it was made of."""

from collections.abc import Callable

import numpy as np

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.elements import F32, I8, I32, U8, DType, extremes
from tilestep.passes.onnx.language.origins import (
    Concatenated,
    Dequantised,
    Signed,
    made_of,
    whole_steps,
)
from tilestep.passes.onnx.language.scalars import Scalar, apply, cast, minimum, product, where
from tilestep.passes.onnx.language.tensors import Tensor, constant, static_shape
from tilestep.passes.onnx.language.views import concatenate, reshape
from tilestep.passes.onnx.node import OnnxNode
from tilestep.passes.onnx.operators.convolutions import convolve
from tilestep.passes.onnx.operators.products import matmul

_NARROW_INTEGERS = ("int4", "uint4", "int2", "uint2")
_SIGN = 0x80


def widened(x: Tensor) -> Tensor:
    """Constants of 4-bit and 8-bit float types are read as the wider types that hold them."""
    if x.array is None or x.dtype.itemsize > 1 or x.dtype in (I8, U8):
        return x
    return constant(x.array.astype(I8 if x.dtype.name in _NARROW_INTEGERS else F32))


def zero_or(given: Tensor | None, dtype: DType) -> Tensor:
    return constant(0, dtype) if given is None else widened(given)


def along(parameter: Tensor, axis: int, rank: int) -> Tensor:
    """One value for all, or one for each index of an axis, shaped to broadcast."""
    if parameter.size == 1:
        return reshape(parameter, [])
    if parameter.rank != 1:
        return parameter
    return reshape(parameter, [parameter.size, *[1] * (rank - 1 - axis % rank)])


def rounded(value: Scalar, zero: Scalar) -> Scalar:
    """To the nearest step, with ties to even. It saturates, and a NaN becomes the lowest."""
    low, high = extremes(zero.dtype)
    if zero.dtype.itemsize > 2:
        moved = apply("round", value) + cast(zero, value.dtype)
        return cast(where(moved > low, minimum(moved, high), low), zero.dtype)
    least, most = (end - cast(zero, value.dtype) for end in (low, high))
    steps = cast(apply("round", minimum(where(value > least, value, least), most)), I32)
    return cast(steps if zero == 0 else steps + cast(zero, I32), zero.dtype)


def real(value: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
    steps = _less(value, zero) if value.dtype.kind in "iu" else value
    return cast(steps, scale.dtype) * scale


def signed(unsigned: Tensor) -> Tensor:
    result = pointwise(lambda byte: cast(apply("xor", byte, _SIGN), I8), unsigned)
    return made_of(result, Signed(unsigned))


def by_unsigned(make: Callable[[Tensor], Tensor], zero: Tensor, x: Tensor) -> Tensor:
    """What `make` gives for this zero point. Signed steps are made as unsigned ones."""
    if zero.dtype != I8 or zero.array is None or x.known is not None:
        return make(zero)
    return signed(make(_unsigned(zero)))


def quantised(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """With one scale and zero point."""

    def make(x: Tensor, zero: Tensor) -> Tensor:
        if isinstance(x.origin, Concatenated):
            return concatenate([make(part, zero) for part in x.origin.parts], x.origin.axis)
        origin = whole_steps(x)
        if origin and _is_same(origin.scale, scale) and _is_same(origin.zero, zero):
            return origin.steps
        return pointwise(lambda v, s, z: rounded(cast(v, F32) / cast(s, F32), z), x, scale, zero)

    return by_unsigned(lambda own: make(x, own), zero, x)


def dequantised(x: Tensor, scale: Tensor, zero: Tensor, axis: int = 0) -> Tensor:
    x, zero = _without_sign(x, zero)
    scale, zero = (along(each, axis, x.rank) for each in (scale, zero))
    result = pointwise(real, x, scale, zero)
    if x.dtype not in (I8, U8) or scale.dtype != F32 or result.shape != x.shape:
        return result
    is_whole = scale.rank == zero.rank == 0
    return made_of(result, Dequantised(x, scale, zero, None if is_whole else axis))


def centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    x, zero = _without_sign(x, zero_or(zero, x.dtype))
    return pointwise(_less, x, along(zero, axis, x.rank))


def convolved_steps(node: OnnxNode, x: Tensor, zero: Tensor | None, weights: Tensor) -> Tensor:
    """Under a zero point that the model computes, the bytes are padded before they are widened."""
    if zero is None or zero.array is not None or zero.size != 1:
        return convolve(node, centred(x, zero, 1), weights)
    return convolve(node, x, weights, zero.only(), lambda image: centred(image, zero, 1))


def product_of_steps(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """A batch is merged before it is widened, so that the kernel can read the bytes."""
    a, a_zero = _without_sign(a, zero_or(a_zero, a.dtype))
    right, batch = centred(b, b_zero, -1), a.shape[:-2]
    if len(batch) < 2 or b.rank != 2 or a_zero.size != 1 or static_shape(batch) is None:
        return matmul(centred(a, a_zero, -2), right)
    sums = matmul(centred(reshape(a, [product(batch), *a.shape[-2:]]), a_zero, -2), right)
    return reshape(sums, [*batch, *sums.shape[1:]])


def _less(value: Scalar, zero: Scalar) -> Scalar:
    return cast(value, I32) if zero == 0 else cast(value, I32) - cast(zero, I32)


def _without_sign(x: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(x.origin, Signed) and zero.dtype == I8 and zero.array is not None:
        return x.origin.unsigned, _unsigned(zero)
    return x, zero


def _unsigned(zero: Tensor) -> Tensor:
    assert zero.array is not None
    return constant(zero.array.astype(I32) + _SIGN, U8)


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Of two constants. A scale must be a normal number to give its steps back."""
    if a.array is None or b.array is None or a.dtype != b.dtype:
        return False
    is_tame = a.dtype != F32 or 1e-30 < abs(a.array.item()) < 1e30
    return is_tame and np.array_equal(a.array, b.array)
