"""Placeholders for external weights, and for what a module computes from those alone.

A placeholder is an op that no pass can see through, so nothing can rest on the weights' values.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
from mlir import ir

from tilestep.passes.graph.access import Access, Unsupported
from tilestep.passes.graph.late import OPERATIONS, ExternalWeights, Joined, Late, mapped
from tilestep.passes.mlir.reader.access import (
    RESHAPES,
    element_of,
    is_ranked,
    is_structured,
    operations_in,
    producer,
)
from tilestep.passes.mlir.reader.constants import Constants
from tilestep.passes.mlir.reader.dimensions import has_dynamic_shape
from tilestep.passes.mlir.reader.placeholders import LATE, PLACEHOLDER, is_late, number_of
from tilestep.passes.mlir.reader.structured import Body, Structured
from tilestep.passes.mlir.source import Source
from tilestep.schedules.elements import Array, dtype_of

_CASTS = "arith.extf", "arith.truncf"


def fold_at_load(source: Source, external: ExternalWeights) -> None:
    """Each op that a loader can do becomes a placeholder too. Any other is left to each call."""
    folder, values = _Folder(Constants(source.module, source.resources), external), external.values
    folded = []  # erased last, since values are remembered by their addresses
    for op in filter(folder.may_fold, list(operations_in(source.module))):
        with suppress(Unsupported, LookupError):  # an index may ask for sizes, which come later
            late = folder.fold(op)
            if element_of(op.result) != "f32":
                folder.narrow[op.result] = late
                continue
            mark = {LATE: ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(values))}
            place = {"loc": op.location, "ip": ir.InsertionPoint(op)}
            new = ir.Operation.create(PLACEHOLDER, [op.result.type], attributes=mark, **place)
            op.result.replace_all_uses_with(new.result)
            values.append(late)
            folded.append(op)
    for op in folded:
        op.erase()
    for op in reversed(list(operations_in(source.module))):
        if op.name in (PLACEHOLDER, "tensor.empty") and not list(op.result.uses):
            op.erase()


class _Folder:
    def __init__(self, constants: Constants, external: ExternalWeights) -> None:
        self._constants, self._external = constants, external
        # Weights are f32 once loaded. These are some in the 16 bits that the file has them in.
        self.narrow: dict[ir.Value, Late] = {}

    def may_fold(self, op: ir.Operation) -> bool:
        inner = op.regions[0].blocks[0].operations if is_structured(op) else ()
        read = [value for each in (op, *inner) for value in each.operands]
        if len(op.results) != 1 or not any(is_late(x) or x in self.narrow for x in read):
            return False
        is_static = not any(map(has_dynamic_shape, (*read, op.result)))
        return is_static and is_ranked(op.result) and 0 not in op.result.type.shape

    def _known(self, value: ir.Value) -> Array | None:
        """The importer has folded what it could, and sizes are not worked out yet."""
        op = producer(value)
        return self._constants(value) if op is not None and op.name == "arith.constant" else None

    def fold(self, op: ir.Operation) -> Late:
        shape = tuple(op.result.type.shape)
        if op.name in (*RESHAPES, "tensor.cast"):
            return self._late(op.operands[0]).reshaped(shape)
        if op.name == "tensor.extract_slice" and len(op.operands) == 1:
            whole = self._late(op.operands[0])
            starts, sizes, steps = (
                tuple(op.attributes[f"static_{name}"]) for name in ("offsets", "sizes", "strides")
            )
            strides = tuple(np.multiply(whole.strides, steps).tolist())
            offset = whole.offset + int(np.dot(whole.strides, starts))
            return Late(whole.memory, sizes, strides, offset).reshaped(shape)
        if op.name == "tensor.concat":
            parts = tuple(map(self._late, op.operands))
            return Late.whole(Joined(parts, op.attributes["dim"].value), shape)
        if is_structured(op):
            return self._elementwise(Structured(op), shape)
        raise Unsupported(op.name)

    def _late(self, value: ir.Value) -> Late:
        if (number := number_of(value)) is not None:
            return self._external.values[number]
        if value in self.narrow:
            return self.narrow[value]
        if element_of(value) != "f32" or (known := self._known(value)) is None:
            raise Unsupported("it is computed in a call")
        return Late.known(known)

    def _elementwise(self, structured: Structured, shape: tuple[int, ...]) -> Late:
        if not structured.is_elementwise:
            raise Unsupported("it reduces")
        body, results = Body(structured, self._known), list[Late]()
        extents = {dim.axis or f"unit{i}": shape[i] for i, dim in enumerate(structured.maps[-1])}
        for step in body.formula:
            if step.op == "input":
                results.append(self._read(body.sources[int(step.literal)], extents))
            elif step.op in _CASTS and self._holds(step.type, results[step.args[0]]):
                results.append(results[step.args[0]])
            elif step.type != "f32" or step.op not in ("const", *OPERATIONS):
                raise Unsupported(step.op)
            elif step.op == "const":
                results.append(Late.known(step.number))
            else:
                results.append(mapped(step.op, *(results[arg] for arg in step.args)))
        if results[-1].shape != shape:
            raise Unsupported("it broadcasts, which kernels do as they read")
        return results[-1]

    def _holds(self, element: str, late: Late) -> bool:
        """Whether this type has all of its values exactly."""
        if element == "f32" or not isinstance(late.memory, str):
            return element == "f32"
        return bool(self._external.tensors[late.memory].dtype == dtype_of(element))

    def _read(self, access: Access, extents: Mapping[str, int]) -> Late:
        """A table with equal steps, as of a mirrored filter, is a stride too."""
        if access.is_constant and access.type == "f32":
            return Late.known(access.along(extents))
        if access.is_constant:
            raise Unsupported(f"it reads constants of {access.type}")
        late, dims = self._late(access.value), list(access.dims)
        for dim, (axis, table) in access.tables.items():
            if isinstance(table, Access) or len(steps := np.unique(np.diff(table))) != 1:
                raise Unsupported("it gathers")
            dims[dim] = replace(dims[dim], terms={axis: int(steps[0])}, offset=int(table[0]))
        return late.along(replace(access, dims=tuple(dims)), extents)
