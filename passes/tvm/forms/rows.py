"""Reductions, softmax, norms and attention."""

import numpy as np
from tvm import relax, tirx

from tilestep.passes.tvm.expressions import (
    FLOATS,
    Untranslatable,
    element_of,
    is_same,
    numbers,
    op_name,
    shape_of,
)
from tilestep.passes.tvm.forms.shapes import repeated, transposed
from tilestep.passes.tvm.to_onnx import OnnxWriter, form

_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
_NORMS = {
    "nn.layer_norm": "LayerNormalization",
    "nn.rms_norm": "RMSNormalization",
    "nn.group_norm": "GroupNormalization",
    "nn.instance_norm": "InstanceNormalization",
}


@form("mean", "variance", elements=FLOATS)
@form("sum", elements=(*FLOATS, "int32", "int64"))
@form("max", "min", elements=(*FLOATS, "int8", "uint8", "int32", "int64", "bool"))
def _reduction(writer: OnnxWriter, call: relax.Call) -> str:
    x, given = call.args[0], call.attrs.axis
    if not (listed := numbers(range(len(shape_of(x))) if given is None else given)):
        raise Untranslatable("it has no axis")
    axes, kind = writer.constant(listed), _REDUCTIONS.get(op_name(call), "ReduceMean")
    if op_name(call) == "variance":
        centred = writer.node("Sub", x, writer.node("ReduceMean", x, axes))
        x = writer.node("Mul", centred, centred)
    return writer.node(kind, x, axes, keepdims=int(bool(call.attrs.keepdims)))


@form("cumsum", elements=(*FLOATS, "int32", "int64", "bool"))
def _running_sum(writer: OnnxWriter, call: relax.Call) -> str:
    x = writer.cast(call.args[0], element_of(call, (*FLOATS, "int32", "int64")))
    axis, is_exclusive = writer.constant(int(call.attrs.axis or 0)), bool(call.attrs.exclusive)
    flat = writer.reshaped(x, shape_of(call))  # which it is without an axis
    return writer.node("CumSum", flat, axis, exclusive=int(is_exclusive))


@form("nn.softmax", "nn.log_softmax", elements=FLOATS, has_kernel=True)
def _softmax(writer: OnnxWriter, call: relax.Call) -> str:
    x, shape, axis = call.args[0], shape_of(call), int(call.attrs.axis)
    kind = "LogSoftmax" if "log" in op_name(call) else "Softmax"
    # TVM's importer flattens the heads of attention here, which would keep it from being fused.
    if op_name(flat := writer.value_of(x)) == "reshape" and axis in (-1, len(shape) - 1):
        whole = shape_of(flat.args[0])
        if whole and is_same(whole[-1], shape[-1]):
            return writer.reshaped(writer.node(kind, flat.args[0], axis=-1), shape)
    return writer.node(kind, x, axis=axis)


@form(*_NORMS, elements=FLOATS, has_kernel=True)
def _norm(writer: OnnxWriter, call: relax.Call) -> str:
    attrs, rank, (x, *affine) = call.attrs, len(shape_of(call)), call.args
    if not (getattr(attrs, "center", True) and getattr(attrs, "scale", True)):
        raise Untranslatable("it is told to leave out its scale or its shift")
    axes = [axis % rank for axis in numbers(attrs.axes)]
    settings: dict[str, object] = {"epsilon": float(attrs.epsilon)}
    if hasattr(attrs, "channel_axis"):
        axes = [int(attrs.channel_axis) % rank, *axes]
        if len({*axes}) != len(axes) or len(axes) < rank - 1:
            raise Untranslatable("it has several batch axes")
    else:
        settings["axis"] = -len(axes)
    if hasattr(attrs, "num_groups"):
        settings["num_groups"] = int(attrs.num_groups)
    order = [axis for axis in range(rank) if axis not in axes] + axes
    affine = [writer.cast(each, element_of(x)) for each in affine]
    norm, y = _NORMS[op_name(call)], transposed(writer, x, order)
    if "axis" in settings or len(axes) < rank:
        y = writer.node(norm, y, *affine, **settings)
    else:  # ONNX needs a batch
        y = writer.node("Unsqueeze", y, first := writer.constant([0]))
        y = writer.node("Squeeze", writer.node(norm, y, *affine, **settings), first)
    return transposed(writer, y, list(map(order.index, range(rank))))


@form("nn.attention", "nn.attention_bias", elements=FLOATS, has_kernel=True)
def _attention(writer: OnnxWriter, call: relax.Call) -> str:
    """Its tensors have the axes batch, token, head and channel."""
    attrs, element, (query, key, value, *bias) = call.attrs, element_of(call), call.args
    (_, queries, heads, depth), (_, keys, key_heads, _) = shape_of(query), shape_of(key)
    if attrs.window_size is not None:
        raise Untranslatable("it has a sliding window")
    if not all(isinstance(size, int) for size in (heads, key_heads, depth)):
        raise Untranslatable("the number or the size of its heads is dynamic")

    def by_head(x: relax.Expr, order: list[int]) -> str:
        y, shape = transposed(writer, x, order), [shape_of(x)[axis] for axis in order]
        return y if shape[1] == heads else repeated(writer, y, shape, 1, heads // key_heads)

    scores = writer.node("MatMul", by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1]))
    scale = depth**-0.5 if attrs.scale is None else attrs.scale.value
    scores = writer.node("Mul", scores, writer.constant(scale, element))
    for addend in bias:
        scores = writer.node("Add", scores, addend)
    if attrs.causal_mask is not None:
        offset = 0 if attrs.causal_mask == "TopLeft" else tirx.max(keys - queries, queries - keys)
        hidden = writer.node(
            "Expand", writer.constant(-np.inf, element), writer.sizes([queries, keys])
        )
        first = writer.reshaped(writer.sizes([offset + 1]), [])
        scores = writer.node("Add", scores, writer.node("Trilu", hidden, first, upper=1))
    shares = writer.node("Softmax", scores, axis=-1)
    mixed = writer.node("MatMul", shares, by_head(value, [0, 2, 1, 3]))
    return transposed(writer, mixed, [0, 2, 1, 3])
