"""Writes a run of Relax bindings as an ONNX model, the form in which whole graphs come in."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import starmap
from math import prod
from typing import TypeVar

import numpy as np
import onnx
import tvm
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from tvm import relax, tirx

from tilestep.passes.onnx.file import needed_in_order
from tilestep.passes.tvm.expressions import (
    ELEMENTS,
    RelaxSize,
    Untranslatable,
    element_of,
    is_same,
    numbers,
    op_name,
    settled,
    shape_of,
)
from tilestep.schedules.elements import Array

_OPSET, _IR_VERSION = 23, 11
_ON_SIZES = {tirx.Add: "Add", tirx.Sub: "Sub", tirx.Mul: "Mul", tirx.Min: "Min", tirx.Max: "Max"}
_ON_SIZES |= {tirx.FloorMod: "Mod"}
_MOST_WEIGHT_BYTES = 2_000_000_000  # a protobuf message holds 2 GiB

_Write = Callable[["OnnxWriter", relax.Call], str]
_Writes = TypeVar("_Writes", bound=_Write)


@dataclass(frozen=True)
class Form:
    write: _Write  # returns the name of the result
    elements: Sequence[str]  # that the first operand may have
    has_kernel: bool  # which makes a region worth its call


FORMS: dict[str, Form] = {}


def form(
    *names: str, elements: Sequence[str] = ELEMENTS, has_kernel: bool = False
) -> Callable[[_Writes], _Writes]:
    def register(write: _Writes) -> _Writes:
        FORMS.update(dict.fromkeys(names, Form(write, elements, has_kernel)))
        return write

    return register


def _onnx_type(element: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(element)))


def _bytes_of(values: Array | tvm.ir.GenericConst) -> int:
    if isinstance(values, np.ndarray):
        return values.nbytes
    return prod(numbers(shape_of(values))) * np.dtype(element_of(values)).itemsize


class OnnxWriter:
    """Collects bindings. What they read from outside becomes the model's inputs.

    The `constants` follow from weights and sizes alone, and each writer works them out for itself.
    The `symbols` are those that some tensor of the function has as a size.
    """

    def __init__(self, constants: Mapping[relax.Var, relax.Expr], symbols: Set[tirx.Var]) -> None:
        self._constants, self._symbols = constants, symbols
        self.origins: dict[str, relax.Var] = {}  # of each node, by its name
        self._values: dict[relax.Var, relax.Expr] = {}
        self._names: dict[relax.Expr, str] = {}
        self._inputs: dict[str, relax.Expr] = {}
        self._initialisers: dict[str, Array | tvm.ir.GenericConst] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._dimensions: list[
            tuple[RelaxSize, str, int]
        ] = []  # with the tensor and axis that have it
        self._location = relax.Var("result")

    def add(self, variable: relax.Var, value: relax.Expr) -> None:
        """Raises Untranslatable."""
        if (own := FORMS.get(op_name(value))) is None:
            raise Untranslatable("tilestep has no such op")
        shape_of(variable)
        if isinstance(value.args[0].ty, relax.TensorType):
            element_of(value.args[0], own.elements)
        outer, self._location = self._location, variable
        self._name(variable, own.write(self, value))
        self._values[variable], self._location = value, outer

    def finish(self, outputs: Sequence[relax.Var]) -> tuple[onnx.ModelProto, list[relax.Expr]]:
        """With what its inputs stand for. Raises Untranslatable."""
        results = {self.node("Identity", variable): variable for variable in outputs}
        nodes = [node for _, node in needed_in_order(self._nodes, results)]
        read = {name for node in nodes for name in node.input}
        inputs = {name: value for name, value in self._inputs.items() if name in read}
        weights = {name: x for name, x in self._initialisers.items() if name in read}
        if sum(map(_bytes_of, weights.values())) > _MOST_WEIGHT_BYTES:
            raise Untranslatable("the weights of these ops together pass 2 GB")
        labels: list[RelaxSize] = []

        def label(size: RelaxSize) -> int | str:
            if isinstance(size, int):
                return size
            labels.append(size)
            return f"size{[is_same(size, each) for each in labels].index(True)}"

        def declared(name: str, value: relax.Expr) -> onnx.ValueInfoProto:
            shape = list(map(label, shape_of(value)))
            return helper.make_tensor_value_info(name, _onnx_type(element_of(value)), shape)

        starts, ends = (list(starmap(declared, side.items())) for side in (inputs, results))
        model = helper.make_model(
            helper.make_graph(nodes, "relax", starts, ends),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
        model.graph.initializer.extend(
            numpy_helper.from_array(x if isinstance(x, np.ndarray) else x.value.numpy(), name)
            for name, x in weights.items()
        )
        return model, list(inputs.values())

    def value_of(self, operand: relax.Expr) -> relax.Expr:
        """What a variable is bound to, if that is known here. Anything else stands for itself."""
        return self._values.get(operand, self._constants.get(operand, operand))

    def is_constant(self, operand: relax.Expr) -> bool:
        return isinstance(operand, tvm.ir.GenericConst) or operand in self._constants

    def node(self, kind: str, *inputs: str | relax.Expr, **attributes: object) -> str:
        names, number = list(map(self.read, inputs)), len(self._nodes)
        output, name = f"value{number}", f"{self._location.name}_{number}"
        self.origins[name] = self._location
        self._nodes.append(helper.make_node(kind, names, [output], name, **attributes))  # type: ignore[arg-type]
        return output

    def read(self, operand: str | relax.Expr) -> str:
        if isinstance(operand, str):
            return operand
        if operand not in self._names:
            shape_of(operand)
            if operand in self._constants:
                self.add(operand, self._constants[operand])
            elif isinstance(operand, tvm.ir.GenericConst):
                self._names[operand] = self._initialiser(operand)
            else:
                self._inputs[name := f"input{len(self._inputs)}"] = operand
                self._name(operand, name)
        return self._names[operand]

    def constant(self, values: ArrayLike, element: str = "int64") -> str:
        return self._initialiser(np.asarray(values).astype(element))

    def cast(self, value: str | relax.Expr, element: str) -> str:
        return self.node("Cast", value, to=_onnx_type(element))

    def reshaped(self, value: str | relax.Expr, shape: Sequence[RelaxSize]) -> str:
        return self.node("Reshape", self.read(value), self.sizes(shape), allowzero=1)

    def scalar(self, value: tirx.Expr, element: str) -> str:
        if isinstance(value, tirx.IntImm | tirx.FloatImm):
            return self.constant(value.value, element)
        return self.cast(self.reshaped(self.sizes([value]), []), element)

    def sizes(self, sizes: Sequence[RelaxSize]) -> str:
        """As a vector."""
        sizes = list(map(settled, sizes))
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.node("Concat", *map(self._size, sizes), axis=0)

    def _size(self, size: RelaxSize) -> str:
        if isinstance(size, int | tirx.IntImm):
            return self.constant([int(size)])
        for known, tensor, axis in self._dimensions:
            if is_same(size, known):
                return self.node("Shape", tensor, start=axis, end=axis + 1)
        if type(size) in _ON_SIZES:
            return self.node(_ON_SIZES[type(size)], self._size(size.a), self._size(size.b))
        if isinstance(size, tirx.FloorDiv):  # ONNX rounds towards zero
            a, b = self._size(size.a), self._size(size.b)
            return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
        if size not in self._symbols:
            raise Untranslatable(f"it depends on the number {size}")
        # No tensor here is of that size, so the caller passes one.
        carrier = relax.BlockBuilder().normalize(relax.op.zeros([size], "uint8"))
        return self.node("Shape", carrier)

    def _name(self, value: relax.Expr, name: str) -> None:
        self._names[value] = name
        for axis, size in enumerate(shape_of(value)):
            if not isinstance(size, int) and not any(is_same(size, d[0]) for d in self._dimensions):
                self._dimensions.append((size, name, axis))

    def _initialiser(self, values: Array | tvm.ir.GenericConst) -> str:
        self._initialisers[name := f"constant{len(self._initialisers)}"] = values
        return name
