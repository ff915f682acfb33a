"""Multiplies two constant matrices once, as DeBERTa's positions and LoRA's factors need."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tilestep.passes.onnx.language.elements import F64, arithmetic_type, is_float
from tilestep.passes.onnx.language.scalars import Size
from tilestep.passes.onnx.language.tensors import Tensor, constant, static_shape

_MOST_ELEMENTS = 1 << 24  # a larger product stays an op, so that it does not swell the library


def folded_product(left: Tensor, right: Tensor, shape: Sequence[Size]) -> Tensor | None:
    a, b, sizes = left.array, right.array, static_shape(shape)
    if a is None or b is None or sizes is None or prod(sizes) > _MOST_ELEMENTS:
        return None
    dtype = arithmetic_type(a.dtype)
    if dtype != arithmetic_type(b.dtype):
        return None
    wide = F64 if is_float(dtype) else dtype
    with np.errstate(all="ignore"):
        return constant((a.astype(wide) @ b.astype(wide)).reshape(sizes), dtype)
