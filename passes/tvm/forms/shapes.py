"""Ops that make tensors from sizes, or only move elements about."""

import numpy as np
from tvm import relax

from tilestep.passes.tvm.expressions import (
    INTEGERS,
    NUMBERS,
    RelaxSize,
    Untranslatable,
    element_of,
    numbers,
    op_name,
    shape_of,
)
from tilestep.passes.tvm.to_onnx import OnnxWriter, form

RESHAPES = "reshape", "flatten", "expand_dims", "squeeze", "nn.batch_flatten"
_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def fields_of(value: relax.Expr) -> list[relax.Expr]:
    if not isinstance(value, relax.Tuple):
        raise Untranslatable("its operands come as one variable")
    return list(value.fields)


def transposed(writer: OnnxWriter, value: str | relax.Expr, order: list[int]) -> str:
    if order == sorted(order):
        return writer.read(value)
    return writer.node("Transpose", value, perm=order)


def repeated(writer: OnnxWriter, x: str, shape: list[RelaxSize], axis: int, count: int) -> str:
    """Each element along the axis comes that many times."""
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    x = writer.node("Unsqueeze", x, writer.constant([axis + 1]))
    x = writer.node("Expand", x, writer.constant([count, *[1] * len(after)]))
    return writer.reshaped(x, [*before, size * count, *after])


@form(*RESHAPES)
def _reshaped(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.reshaped(call.args[0], shape_of(call))


@form("permute_dims")
def _permuted(writer: OnnxWriter, call: relax.Call) -> str:
    rank = len(shape_of(call))
    axes = numbers(call.attrs.axes or reversed(range(rank)))
    return transposed(writer, call.args[0], [axis % rank for axis in axes])


@form("broadcast_to")
def _broadcast(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node("Expand", writer.read(call.args[0]), writer.sizes(shape_of(call)))


@form("concat", "stack")
def _joined(writer: OnnxWriter, call: relax.Call) -> str:
    parts, axis = fields_of(call.args[0]), int(call.attrs.axis or 0)
    if op_name(call) == "stack":
        parts = [writer.node("Unsqueeze", part, writer.constant([axis])) for part in parts]
    elif call.attrs.axis is None and len(shape_of(parts[0])) != 1:
        raise Untranslatable("it has no axis")
    return writer.node("Concat", *parts, axis=axis)


@form("strided_slice")
def _sliced(writer: OnnxWriter, call: relax.Call) -> str:
    x = writer.read(call.args[0])
    axes, starts, ends, *steps = (writer.sizes(fields_of(each)) for each in call.args[1:])
    return writer.node("Slice", x, starts, ends, axes, *steps)


@form("take")
def _taken(writer: OnnxWriter, call: relax.Call) -> str:
    (x, given), axis, mode = call.args, int(call.attrs.axis or 0), str(call.attrs.mode)
    data, size = writer.read(x), shape_of(x)[axis]
    if isinstance(given.ty, relax.TensorType):
        element_of(given, INTEGERS)
        places = writer.cast(given, "int64")
    else:
        places = writer.scalar(given, "int64")
    if mode == "wrap":
        places = writer.node("Mod", places, writer.reshaped(writer.sizes([size]), []))
    elif mode == "clip":
        last = writer.reshaped(writer.sizes([size - 1]), [])
        places = writer.node("Clip", places, writer.constant(0), last)
    elif mode != "fast":
        raise Untranslatable(f"its mode is {mode}")
    return writer.node("Gather", data, places, axis=axis)


@form("index_tensor")
def _indexed(writer: OnnxWriter, call: relax.Call) -> str:
    """As NumPy's `x[a, b]`."""
    (x, given), shape = call.args, shape_of(call)
    data, indices = writer.read(x), fields_of(given)
    common = shape[: len(shape) - len(shape_of(x)) + len(indices)]
    columns = (
        writer.node("Expand", writer.cast(each, "int64"), writer.sizes(common)) for each in indices
    )
    places = (writer.reshaped(column, [*common, 1]) for column in columns)
    return writer.node("GatherND", data, writer.node("Concat", *places, axis=-1))


@form("repeat")
def _repeated(writer: OnnxWriter, call: relax.Call) -> str:
    if call.attrs.axis is None:
        raise Untranslatable("it has no axis")
    x, shape = writer.read(call.args[0]), shape_of(call.args[0])
    return repeated(writer, x, shape, int(call.attrs.axis) % len(shape), int(call.attrs.repeats))


@form("tile")
def _tiled(writer: OnnxWriter, call: relax.Call) -> str:
    ones = [1] * (rank := len(shape_of(call)))
    x = writer.reshaped(call.args[0], (ones + shape_of(call.args[0]))[-rank:])
    return writer.node("Tile", x, writer.constant((ones + numbers(call.attrs.repeats))[-rank:]))


@form("nn.pad")
def _padded(writer: OnnxWriter, call: relax.Call) -> str:
    attrs, widths = call.attrs, numbers(call.attrs.pad_width)
    amounts = writer.constant(widths[::2] + widths[1::2])
    fill = writer.constant(attrs.pad_value, element_of(call))
    return writer.node("Pad", call.args[0], amounts, fill, mode=_PADDINGS[str(attrs.pad_mode)])


@form("nn.pixel_shuffle")
def _shuffled(writer: OnnxWriter, call: relax.Call) -> str:
    if len(shape_of(call)) != 4:
        raise Untranslatable("its rank is not 4")
    factor = int(call.attrs.upscale_factor)
    return writer.node("DepthToSpace", call.args[0], blocksize=factor, mode="CRD")


@form("tril", "triu")
def _triangle(writer: OnnxWriter, call: relax.Call) -> str:
    x, offset = writer.read(call.args[0]), writer.scalar(call.args[1], "int64")
    return writer.node("Trilu", x, offset, upper=int(op_name(call) == "triu"))


@form("full", "zeros", "ones", "full_like", "zeros_like", "ones_like")
def _filled(writer: OnnxWriter, call: relax.Call) -> str:
    name, element = op_name(call), element_of(call)
    fill = call.args[1] if "full" in name else writer.constant("ones" in name)
    return writer.node("Expand", writer.cast(fill, element), writer.sizes(shape_of(call)))


@form("arange")
def _counted(writer: OnnxWriter, call: relax.Call) -> str:
    """As the start plus multiples of the step, so that it has the length that Relax says."""
    element, (start, _, step) = element_of(call, NUMBERS), call.args
    count = writer.reshaped(writer.sizes(shape_of(call)), [])
    places = writer.node("Range", writer.constant(0), count, writer.constant(1))
    wide = "int64" if np.dtype(element).kind in "iu" else "float64"
    steps = writer.node("Mul", writer.cast(places, wide), writer.scalar(step, wide))
    return writer.cast(writer.node("Add", steps, writer.scalar(start, wide)), element)


@form("shape_to_tensor")
def _sizes(writer: OnnxWriter, call: relax.Call) -> str:
    if (sizes := call.args[0].ty.values) is None:
        raise Untranslatable("Relax does not know its sizes, even as symbols")
    return writer.sizes(list(sizes))
