"""Writes a run of Relax bindings as an ONNX model, the form in which whole graphs come in."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import tvm
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, helper, numpy_helper
from tvm import relax

CONVOLUTIONS = {f"nn.conv{rank}d" for rank in (1, 2, 3)}
_PLAIN = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "tanh": "Tanh",
    "erf": "Erf",
    "sigmoid": "Sigmoid",
    "nn.relu": "Relu",
    "matmul": "MatMul",
}
_RESHAPES = ("reshape", "flatten", "expand_dims", "squeeze")


class Untranslatable(Exception):
    """The binding stays with TVM."""


def op_name(value: relax.Expr) -> str:
    is_op = isinstance(value, relax.Call) and hasattr(value.op, "name")
    return str(value.op.name).removeprefix("relax.") if is_op else ""


def static_shape(expression: relax.Expr) -> list[int]:
    kind = expression.ty
    if not isinstance(kind, relax.TensorType) or str(kind.dtype) != "float32":
        raise Untranslatable("it is no float32 tensor")
    sizes = getattr(kind.shape, "values", None)
    if sizes is None or not all(hasattr(size, "value") for size in sizes):
        raise Untranslatable("its shape is dynamic")
    return [int(size.value) for size in sizes]


class OnnxWriter:
    """Collects bindings. What they read from outside becomes the model's inputs."""

    def __init__(self) -> None:
        self.inputs: list[relax.Expr] = []
        self._names: dict[relax.Expr, str] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def add(self, binding: relax.VarBinding) -> None:
        """Raises Untranslatable, after which the writer is as it was."""
        marks = len(self.inputs), len(self._nodes), len(self._constants)
        try:
            if not isinstance(binding, relax.VarBinding):
                raise Untranslatable("it is no plain binding")
            self._names[binding.var] = self._translate(binding.value, static_shape(binding.var))
            self._nodes[-1].name = f"{binding.var.name}_{len(self._nodes)}"
        except Untranslatable:
            for variable in self.inputs[marks[0] :]:
                del self._names[variable]
            del self.inputs[marks[0] :], self._nodes[marks[1] :], self._constants[marks[2] :]
            raise

    def model(self, outputs: Sequence[relax.Var]) -> ModelProto:
        ends = [
            [
                helper.make_tensor_value_info(self._names[v], TensorProto.FLOAT, static_shape(v))
                for v in side
            ]
            for side in (self.inputs, outputs)
        ]
        graph = helper.make_graph(self._nodes, "relax", ends[0], ends[1], self._constants)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])

    def _translate(self, call: relax.Call, shape: list[int]) -> str:
        name = op_name(call)
        if name in _PLAIN:
            return self._node(_PLAIN[name], *map(self._read, call.args))
        if name in _RESHAPES:
            return self._node(
                "Reshape", self._read(call.args[0]), self._constant(np.array(shape, np.int64))
            )
        if name in CONVOLUTIONS:
            return self._convolution(call)
        if name in ("nn.max_pool2d", "nn.avg_pool2d"):
            return self._pooling(call, "MaxPool" if "max" in name else "AveragePool")
        if name == "nn.adaptive_avg_pool2d" and _numbers(call.attrs.output_size or ()) == [1, 1]:
            return self._channels_first(
                call, call.attrs.layout, lambda x: self._node("GlobalAveragePool", x)
            )
        if name == "mean":
            axes = _numbers(call.attrs.axis or range(len(static_shape(call.args[0]))))
            operands = self._read(call.args[0]), self._constant(np.array(axes, np.int64))
            return self._node("ReduceMean", *operands, keepdims=int(bool(call.attrs.keepdims)))
        if name == "permute_dims":
            axes = _numbers(call.attrs.axes or reversed(range(len(shape))))
            return self._node(
                "Transpose", self._read(call.args[0]), perm=[a % len(shape) for a in axes]
            )
        if name == "concat" and isinstance(call.args[0], relax.Tuple):
            return self._node(
                "Concat", *map(self._read, call.args[0].fields), axis=int(call.attrs.axis or 0)
            )
        if name == "clip" and all(hasattr(bound, "value") for bound in call.args[1:]):
            bounds = (self._constant(np.float32(bound.value)) for bound in call.args[1:])
            return self._node("Clip", self._read(call.args[0]), *bounds)
        if name == "nn.silu":
            return self._node(
                "Mul", self._read(call.args[0]), self._node("Sigmoid", self._read(call.args[0]))
            )
        raise Untranslatable(f"{name or 'it'} has no ONNX form here")

    def _convolution(self, call: relax.Call) -> str:
        attrs = call.attrs
        spatial = "DHW"[2 - len(static_shape(call.args[0])) :]
        weights = self._arranged(self._read(call.args[1]), str(attrs.kernel_layout), "OI" + spatial)
        window = _window(attrs) | {"group": int(attrs.groups)}
        return self._channels_first(
            call, attrs.data_layout, lambda x: self._node("Conv", x, weights, **window)
        )

    def _pooling(self, call: relax.Call, kind: str) -> str:
        attrs = call.attrs
        window: dict[str, Any] = _window(attrs) | {"kernel_shape": _numbers(attrs.pool_size)}
        if kind == "AveragePool":
            window["count_include_pad"] = int(bool(attrs.count_include_pad))
        if attrs.ceil_mode and (kind == "AveragePool" or any(window["pads"])):
            raise Untranslatable("TVM and ONNX may round its last window differently")
        window["ceil_mode"] = int(bool(attrs.ceil_mode))
        return self._channels_first(call, attrs.layout, lambda x: self._node(kind, x, **window))

    def _channels_first(self, call: relax.Call, layout: str, emit: Callable[[str], str]) -> str:
        """The transposes cost nothing: kernels read and write through them."""
        usual = "NC" + "DHW"[2 - len(static_shape(call.args[0])) :]
        result = emit(self._arranged(self._read(call.args[0]), str(layout), usual))
        return self._arranged(result, usual, str(call.attrs.out_layout or layout))

    def _arranged(self, value: str, have: str, wanted: str) -> str:
        if sorted(have) != sorted(wanted):
            raise Untranslatable(f"its layout {have} is blocked")
        return (
            value
            if have == wanted
            else self._node("Transpose", value, perm=list(map(have.index, wanted)))
        )

    def _read(self, operand: relax.Expr) -> str:
        static_shape(operand)
        if not isinstance(operand, relax.Var):
            if not hasattr(getattr(operand, "value", None), "numpy"):
                raise Untranslatable("an operand is neither a variable nor a constant")
            return self._constant(operand.value.numpy())
        if operand not in self._names:
            self._names[operand] = f"input{len(self.inputs)}"
            self.inputs.append(operand)
        return self._names[operand]

    def _constant(self, values: ArrayLike) -> str:
        self._constants.append(
            numpy_helper.from_array(np.asarray(values), f"constant{len(self._constants)}")
        )
        return str(self._constants[-1].name)

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output


def _numbers(values: Iterable[int]) -> list[int]:
    return [int(value) for value in values]


def _window(attrs: tvm.ir.Attrs) -> dict[str, list[int]]:
    return {
        "strides": _numbers(attrs.strides),
        "pads": _numbers(attrs.padding),
        "dilations": _numbers(attrs.dilation),
    }
