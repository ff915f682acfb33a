"""Folds what a function computes from constants alone, in NumPy and only on demand."""

import re

import numpy as np
from mlir import ir

from tilestep.passes.graph.access import Unsupported
from tilestep.passes.mlir.reader.access import element_of, is_structured, operations_in, producer
from tilestep.passes.mlir.reader.dimensions import current_dimensions, shape_of
from tilestep.passes.mlir.reader.structured import Body, Structured
from tilestep.schedules.elements import Array, dtype_of
from tilestep.schedules.sizes import is_open

_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast", "tensor.reshape")
_RESOURCE_NAME = re.compile(r"dense_resource<(.*)> :")
_HEX = '"0x'


class Constants:
    def __init__(self, module: ir.Operation, resources: dict[str, Array]) -> None:
        """`resources` caches the bytes of `dense_resource` blobs by name."""
        self._resources = resources
        self._values: dict[ir.Value, Array | None] = {}
        # One pass forward spares a deep recursion from every activation back to the model's input.
        self._variable: set[ir.Value] = set()
        for op in operations_in(module):
            inputs = list(op.operands)[: -1 if op.name.startswith("linalg.") else None]
            if any(producer(value) is None or value in self._variable for value in inputs):
                self._variable.update(op.results)

    def __call__(self, value: ir.Value) -> Array | None:
        if value in self._variable or producer(value) is None:
            return None
        if value not in self._values:
            try:
                self._values[value] = self._fold(producer(value), value)
            except Unsupported:
                self._values[value] = None
        return self._values[value]

    def _fold(self, op: ir.Operation, value: ir.Value) -> Array | None:
        shape = shape_of(value)
        if is_open(*shape):
            return None
        if op.name == "arith.constant":
            return self.read_attribute(op, "value", element_of(value), shape)
        if op.name == "memref.get_global":
            return self._global(op, element_of(value), shape)
        if op.name in _RESHAPES:
            source = self(op.operands[0])
            return None if source is None else source.reshape(shape)
        if op.name == "tensor.extract_slice" and len(op.operands) == 1:
            source = self(op.operands[0])
            cuts = (
                slice(at, at + size * step, step)
                for at, size, step in current_dimensions.get().slice(op)
            )
            return None if source is None else source[tuple(cuts)].reshape(shape)
        if op.name == "tensor.concat":
            parts = [part for part in map(self, op.operands) if part is not None]
            is_known = len(parts) == len(op.operands)
            return np.concatenate(parts, op.attributes["dim"].value) if is_known else None
        if is_structured(op) and (structured := Structured(op)).is_elementwise:
            result = Body(structured, self).constant
            if result is None:
                return None
            order = [int(dim.axis) for dim in structured.maps[-1] if dim.axis]
            result = result.transpose(order + [i for i in range(result.ndim) if i not in order])
            kept = iter(result.shape)
            sizes = [next(kept) if dim.axis else 1 for dim in structured.maps[-1]]
            return np.broadcast_to(result.reshape(sizes), shape)
        return None

    def _global(self, op: ir.Operation, element: str, shape: tuple[int, ...]) -> Array | None:
        definition = ir.SymbolTable(enclosing_module(op))[op.attributes["name"].value].operation
        attributes = definition.attributes
        if "constant" in attributes and "initial_value" in attributes:
            return self.read_attribute(definition, "initial_value", element, shape)
        return None

    def read_attribute(
        self, op: ir.Operation, name: str, element: str, shape: tuple[int, ...]
    ) -> Array | None:
        attribute, dtype = op.attributes[name], dtype_of(element)
        if (key := resource_name(attribute)) is not None:
            if key not in self._resources:
                # The bindings show a blob only as text, after its four bytes of alignment.
                self._resources[key] = _printed_bytes(op)[4:]
            data = self._resources[key].reshape(-1).view(np.uint8)
            is_whole = data.size == dtype.itemsize * np.prod(shape)
            return data.view(dtype).reshape(shape) if is_whole else None
        if isinstance(attribute, ir.DenseElementsAttr):
            if attribute.is_splat:
                return np.broadcast_to(
                    np.array(attribute.get_splat_value().value).astype(dtype), shape
                )
            if element == "bf16":  # the one type that Python's buffers cannot describe
                data = _printed_bytes(op)
                return data.view(dtype).reshape(shape) if data.size else None
            return np.asarray(attribute).astype(dtype, copy=False).reshape(shape)
        if isinstance(attribute, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr):
            return np.array(attribute.value).astype(dtype)
        return None


def resource_name(attribute: ir.Attribute) -> str | None:
    """The bindings give a `dense_resource` no class of its own, so it is known by its text."""
    found = type(attribute) is ir.Attribute and _RESOURCE_NAME.match(str(attribute))
    return found[1] if found else None


def _printed_bytes(op: ir.Operation) -> Array:
    """Empty if there are none: the blob was elided, or the values are few and in decimal."""
    alone = op.clone(False)
    text = alone.operation.get_asm(assume_verified=True)
    alone.operation.erase()
    start = text.find(_HEX) + len(_HEX)
    digits = text[start : text.index('"', start)] if start >= len(_HEX) else ""
    return np.frombuffer(bytes.fromhex(digits), np.uint8)


def enclosing_module(op: ir.Operation) -> ir.Operation:
    while op.name != "builtin.module":
        op = op.parent
    return op
