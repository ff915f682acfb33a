"""Convolutions, matrix products, pools and resizing."""

from collections.abc import Callable

import tvm
from tvm import relax

from tilestep.passes.tvm.expressions import (
    CONVOLUTIONS,
    FLOATS,
    NUMBERS,
    RelaxSize,
    Untranslatable,
    element_of,
    is_same,
    numbers,
    op_name,
    shape_of,
)
from tilestep.passes.tvm.forms.shapes import fields_of, transposed
from tilestep.passes.tvm.to_onnx import OnnxWriter, form

_BYTES = "int8", "uint8"
_RANKS = 1, 2, 3
_LARGEST_ZOOM = 32
# Under a whole zoom these repeat each pixel. Other ways to round meet ties.
_REPEATING = {("asymmetric", "floor")} | {
    (f"{maker}half_pixel", f"round{tie}")
    for maker in ("", "pytorch_")
    for tie in ("", "_prefer_floor", "_prefer_ceil")
}
_LINEAR = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"


@form(*CONVOLUTIONS, *(f"{name}_transpose" for name in CONVOLUTIONS), has_kernel=True)
def _convolution(writer: OnnxWriter, call: relax.Call) -> str:
    attrs, kind, order = call.attrs, "Conv", "OI"
    window: dict[str, object] = {**_window(attrs), "group": int(attrs.groups)}
    if op_name(call).endswith("transpose"):
        kind, order = "ConvTranspose", "IO"
        window["output_padding"] = numbers(attrs.output_padding)
    if kind == "Conv" and (operands := _as_bytes(writer, call)):
        kind = "ConvInteger"
    else:
        operands = [writer.cast(x, element_of(call, FLOATS)) for x in call.args]
    image, weights, *zeros = operands
    weights = _arranged(writer, weights, attrs.kernel_layout, order + _spatial(call))

    def convolved(x: str) -> str:
        return writer.node(kind, x, weights, *zeros, **window)

    return _channels_first(writer, call, image, attrs.data_layout, convolved)


@form("matmul", elements=NUMBERS, has_kernel=True)
def _product(writer: OnnxWriter, call: relax.Call) -> str:
    if operands := _as_bytes(writer, call):
        return writer.node("MatMulInteger", *operands)
    element = element_of(call, (*FLOATS, "int32", "int64"))
    return writer.node("MatMul", *(writer.cast(x, element) for x in call.args))


@form("einsum", has_kernel=True)
def _einsum(writer: OnnxWriter, call: relax.Call) -> str:
    element_of(call, FLOATS)
    return writer.node("Einsum", *fields_of(call.args[0]), equation=str(call.attrs.subscripts))


def _as_bytes(writer: OnnxWriter, call: relax.Call) -> list[str]:
    """Both operands and their zero points, if it sums `astype(bytes) - zero` in 32 bits."""

    def narrow(x: relax.Expr) -> relax.Expr:
        value = writer.value_of(x)
        is_widened = op_name(value) == "astype" and element_of(x) in ("int16", "int32")
        return value.args[0] if is_widened else x

    operands, zeros = [], []
    for position, x in enumerate(call.args):
        zero = ""
        if op_name(value := writer.value_of(x)) == "subtract" and element_of(x) not in _BYTES:
            x, offset = value.args
            while op_name(made := writer.value_of(offset)) == "expand_dims":
                offset = made.args[0]
            *rows, columns = [1, *shape_of(value.args[1])]
            is_by_column = op_name(call) == "matmul" and position == 1 and len(shape_of(x)) == 2
            is_alike = element_of(narrow(offset)) == element_of(narrow(x))
            fits = len(shape_of(x)) == len(shape_of(value)) and all(size == 1 for size in rows)
            if columns != 1:
                fits = fits and is_by_column and is_same(columns, shape_of(x)[1])
            if not (is_alike and fits):
                return []
            zero = writer.reshaped(narrow(offset), [columns] if columns != 1 else [])
        if element_of(call) != "int32" or element_of(narrow(x)) not in _BYTES:
            return []
        operands.append(writer.read(narrow(x)))
        zeros.append(zero)
    return operands + zeros


@form(*(f"nn.max_pool{rank}d" for rank in _RANKS), elements=(*FLOATS, *_BYTES))
@form(*(f"nn.avg_pool{rank}d" for rank in _RANKS), elements=FLOATS)
def _pool(writer: OnnxWriter, call: relax.Call) -> str:
    attrs, kind = call.attrs, "MaxPool" if "max" in op_name(call) else "AveragePool"
    window: dict[str, object] = {**_window(attrs), "kernel_shape": numbers(attrs.pool_size)}
    if kind == "AveragePool":
        window["count_include_pad"] = int(bool(attrs.count_include_pad))
    gaps = any(map(int.__gt__, numbers(attrs.strides), numbers(attrs.pool_size)))
    if attrs.ceil_mode and (kind == "AveragePool" or gaps or any(numbers(attrs.padding))):
        raise Untranslatable("TVM and ONNX may round its last window differently")
    window["ceil_mode"] = int(bool(attrs.ceil_mode))
    return _channels_first(
        writer, call, call.args[0], attrs.layout, lambda x: writer.node(kind, x, **window)
    )


@form(*(f"nn.adaptive_avg_pool{rank}d" for rank in _RANKS), elements=FLOATS)
def _adaptive_pool(writer: OnnxWriter, call: relax.Call) -> str:
    def pooled(x: str) -> str:
        before, after = _sides(call, call.attrs.layout)
        if all(size == 1 for size in after):
            return writer.node("GlobalAveragePool", x)
        window = _zooms(after, before)
        return writer.node("AveragePool", x, kernel_shape=window, strides=window)

    return _channels_first(writer, call, call.args[0], call.attrs.layout, pooled)


@form("image.resize2d", elements=FLOATS)
def _resize(writer: OnnxWriter, call: relax.Call) -> str:
    attrs, places = call.attrs, str(call.attrs.coordinate_transformation_mode)

    def resized(x: str) -> str:
        before, after = _sides(call, attrs.layout)
        if attrs.method == "nearest_neighbor" and (places, attrs.rounding_method) in _REPEATING:
            zooms = writer.constant([1, 1, *_zooms(before, after)], "float32")
            way = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return writer.node("Resize", x, "", zooms, **way)
        if attrs.method != "linear" or places not in _LINEAR:
            raise Untranslatable("TVM and ONNX may weigh its pixels differently")
        way = {"coordinate_transformation_mode": places, "mode": "linear"}
        return writer.node("Resize", x, "", "", writer.sizes(after), axes=[2, 3], **way)

    result = _channels_first(writer, call, call.args[0], attrs.layout, resized)
    return writer.cast(result, element_of(call))


def _sides(call: relax.Call, layout: str) -> list[list[RelaxSize]]:
    """Of its image and of its result."""
    layouts = layout, _layout_of_result(call, layout)
    return [
        [shape_of(x)[own.index(axis)] for axis in _spatial(call)]
        for x, own in zip((call.args[0], call), layouts, strict=True)
    ]


def _zooms(small: list[RelaxSize], large: list[RelaxSize]) -> list[int]:
    zooms = [
        next((zoom for zoom in range(1, _LARGEST_ZOOM + 1) if is_same(a * zoom, b)), 0)
        for a, b in zip(small, large, strict=True)
    ]
    if not all(zooms):
        raise Untranslatable("its sizes do not change by a small whole factor")
    return zooms


def _spatial(call: relax.Call) -> str:
    return "DHW"[2 - len(shape_of(call)) :]


def _layout_of_result(call: relax.Call, layout: str) -> str:
    return str(getattr(call.attrs, "out_layout", None) or layout)


def _channels_first(
    writer: OnnxWriter,
    call: relax.Call,
    image: str | relax.Expr,
    layout: str,
    write: Callable[[str], str],
) -> str:
    """The transposes cost nothing: kernels read and write through them."""
    usual, final = "NC" + _spatial(call), _layout_of_result(call, layout)
    return _arranged(writer, write(_arranged(writer, image, layout, usual)), usual, final)


def _arranged(writer: OnnxWriter, value: str | relax.Expr, have: str, wanted: str) -> str:
    if sorted(have) != sorted(wanted):
        raise Untranslatable("its layout is blocked")
    return transposed(writer, value, list(map(str(have).index, wanted)))


def _window(attrs: tvm.ir.Attrs) -> dict[str, list[int]]:
    return {
        "strides": numbers(attrs.strides),
        "pads": numbers(attrs.padding),
        "dilations": numbers(attrs.dilation),
    }
