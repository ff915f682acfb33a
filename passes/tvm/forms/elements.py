"""Ops that work on each element by itself."""

from functools import partial

import numpy as np
from tvm import relax

from tilestep.passes.tvm.expressions import (
    ELEMENTS,
    FLOATS,
    NUMBERS,
    Untranslatable,
    array_of,
    element_of,
    op_name,
    shape_of,
)
from tilestep.passes.tvm.to_onnx import OnnxWriter, form

_PLAIN = {
    FLOATS: "exp=Exp log=Log sqrt=Sqrt erf=Erf tanh=Tanh sin=Sin cos=Cos sigmoid=Sigmoid power=Pow "
    "floor=Floor ceil=Ceil round=Round isnan=IsNaN isinf=IsInf nn.gelu=Gelu nn.selu=Selu",
    tuple(each for each in NUMBERS if each[0] != "u"): "negative=Neg nn.relu=Relu",
    NUMBERS: "add=Add subtract=Sub multiply=Mul divide=Div abs=Abs "
    "less=Less less_equal=LessOrEqual greater=Greater greater_equal=GreaterOrEqual",
    ELEMENTS: "equal=Equal where=Where",
    ("bool",): "logical_and=And logical_or=Or logical_xor=Xor logical_not=Not bitwise_and=And "
    "bitwise_or=Or bitwise_xor=Xor bitwise_not=Not",
}
_STEPS = "int8", "uint8", "int16", "uint16"


def _plain(kind: str, writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node(kind, *call.args)


for _elements, _pairs in _PLAIN.items():
    for _name, _kind in (pair.split("=") for pair in _pairs.split()):
        form(_name, elements=_elements)(partial(_plain, _kind))


@form("astype")
def _converted(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.cast(call.args[0], element_of(call))


@form("not_equal")
def _differs(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node("Not", writer.node("Equal", *call.args))


@form("isfinite", elements=FLOATS)
def _is_finite(writer: OnnxWriter, call: relax.Call) -> str:
    infinity = writer.constant(np.inf, element_of(call.args[0]))
    return writer.node("Less", writer.node("Abs", call.args[0]), infinity)


@form("square", elements=NUMBERS)
def _squared(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node("Mul", call.args[0], call.args[0])


@form("rsqrt", elements=FLOATS)
def _inverse_root(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node("Reciprocal", writer.node("Sqrt", call.args[0]))


@form("clip", elements=FLOATS)
def _clipped(writer: OnnxWriter, call: relax.Call) -> str:
    x, *bounds = call.args
    return writer.node("Clip", x, *(writer.scalar(bound, element_of(x)) for bound in bounds))


@form("maximum", "minimum", elements=NUMBERS)
def _extreme(writer: OnnxWriter, call: relax.Call) -> str:
    """TVM's importer makes these of a clip, whose layer then shares the ONNX model's records."""
    (x, other), is_maximum = call.args, op_name(call) == "maximum"
    if writer.is_constant(other) and not shape_of(other) and element_of(x) in FLOATS:
        return writer.node("Clip", x, *[""] * (not is_maximum), other)
    return writer.node("Max" if is_maximum else "Min", x, other)


@form("nn.silu", elements=FLOATS)
def _silu(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node("Mul", call.args[0], writer.node("Sigmoid", call.args[0]))


@form("nn.gelu_tanh", elements=FLOATS)
def _gelu_by_tanh(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node("Gelu", call.args[0], approximate="tanh")


@form("nn.leakyrelu", elements=FLOATS)
def _leaky_relu(writer: OnnxWriter, call: relax.Call) -> str:
    return writer.node("LeakyRelu", call.args[0], alpha=float(call.attrs.alpha))


@form("nn.prelu", elements=FLOATS)
def _prelu(writer: OnnxWriter, call: relax.Call) -> str:
    x, slopes = call.args
    later = len(shape_of(x)[call.attrs.axis :]) - 1
    return writer.node("PRelu", x, writer.reshaped(slopes, [*shape_of(slopes), *[1] * later]))


@form("quantize", "dequantize")
def _quantisation(writer: OnnxWriter, call: relax.Call) -> str:
    """Relax lets the scale and the zero point have any types, and shapes that differ."""
    (x, scale, zero), is_dequantised = call.args, op_name(call) == "dequantize"
    steps = element_of(x, (*_STEPS, "int32")) if is_dequantised else element_of(call, _STEPS)
    real = element_of(call if is_dequantised else x, FLOATS[:3])
    shape = next((shape_of(p) for p in (scale, zero) if any(n != 1 for n in shape_of(p))), [])
    if (offsets := array_of(zero)) is not None and (offsets == offsets.astype(steps)).all():
        offset = writer.constant(offsets, steps)
    elif element_of(zero) == steps:
        offset = writer.read(zero)
    else:
        raise Untranslatable(f"its zero point is no {steps}")

    def spread(name: str, like: relax.Expr) -> str:
        if all(size == 1 for size in shape_of(like)):
            return writer.node("Expand", writer.reshaped(name, []), writer.sizes(shape))
        return name

    parameters = spread(writer.cast(scale, "float32"), scale), spread(offset, zero)
    axis = int(call.attrs.axis) if shape else 0
    if is_dequantised:
        return writer.cast(writer.node("DequantizeLinear", x, *parameters, axis=axis), real)
    return writer.node("QuantizeLinear", writer.cast(x, "float32"), *parameters, axis=axis)
