"""Operators on 16-bit floats compute in f32. Each reads the f32 that the one before it had."""

from collections.abc import Sequence

import onnx

from tilestep.passes.onnx.language.broadcasting import astype
from tilestep.passes.onnx.language.elements import arithmetic_type
from tilestep.passes.onnx.language.origins import Narrowed, made_of
from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.passes.onnx.node import Value

# These show the type of an input, or hand it to a graph that declares it.
_TYPED = ("Cast", "Quantize", "Dequantize", "Sequence", "Optional", "If", "Loop", "Scan", "EyeLike")
_WITH_CACHES = "Attention", "TensorScatter"  # which would be copied to be widened
_WITH_WEIGHTS = "Conv", "ConvTranspose", "MatMul", "Gemm"


def unrounded(kind: str, inputs: Sequence[Value], schema: onnx.defs.OpSchema | None) -> list[Value]:
    """All inputs in f32, if one was computed so. Constant weights stay as narrow as they are."""
    is_computed = any(isinstance(x, Tensor) and isinstance(x.origin, Narrowed) for x in inputs)
    if schema is None or not is_computed or any(word in kind for word in _TYPED + _WITH_CACHES):
        return list(inputs)

    def wide(position: int, x: Value) -> Value:
        if not isinstance(x, Tensor) or arithmetic_type(x.dtype) == x.dtype:
            return x
        if isinstance(x.origin, Narrowed):
            return x.origin.wide
        is_weights = position == 1 and kind in _WITH_WEIGHTS and x.array is not None
        return x if is_weights else astype(x, arithmetic_type(x.dtype))

    return [wide(position, x) for position, x in enumerate(inputs)]


def rounded(
    value: Value, position: int, inputs: Sequence[Value], schema: onnx.defs.OpSchema | None
) -> Value:
    """An output that was computed in f32 gets the 16-bit type that it shares with an input."""
    for index, source in enumerate(inputs):
        if not (isinstance(value, Tensor) and isinstance(source, Tensor)):
            continue
        if source.dtype != value.dtype and arithmetic_type(source.dtype) == value.dtype:
            if schema is None:
                return astype(value, source.dtype) if index == 0 else value
            ours, theirs = schema.outputs[: position + 1][-1], schema.inputs[: index + 1][-1]
            if ours.type_str == theirs.type_str and ours.is_homogeneous:
                narrow = astype(value, source.dtype)
                is_new = narrow.known is None and narrow not in inputs
                return made_of(narrow, Narrowed(value)) if is_new else narrow
    return value
