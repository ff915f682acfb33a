"""Placeholders for external weights, and for what a module computes from those alone.

A placeholder is an op that no pass can see through, so nothing can rest on the weights' values.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
from mlir import ir

from tilestep.passes.graph.access import Access, GraphTensor
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.late import OPERATIONS, Joined, Late, mapped
from tilestep.passes.mlir.reader.access import DYNAMIC, Unsupported, is_structured, operations_in
from tilestep.passes.mlir.reader.constants import Constants
from tilestep.passes.mlir.reader.placeholders import LATE, PLACEHOLDER, number_of
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.passes.mlir.reader.structured import Body, Structured
from tilestep.passes.mlir.reader.views import RESHAPES
from tilestep.passes.mlir.source import Source
from tilestep.passes.rewrites.late_weights import pack_at_load


def with_late_weights(graph: Graph, reading: Reading) -> Graph:
    def late_of(tensor: GraphTensor) -> Late | None:
        number = number_of(reading.values[tensor.number])
        return None if number is None or external is None else external.values[number]

    external = reading.reader.source.external
    return pack_at_load(graph, late_of) if external else graph


def fold_at_load(source: Source, values: list[Late]) -> None:
    """Each op that a loader can do becomes a placeholder too. Any other is left to each call."""
    folder = _Folder(Constants(source.module, source.resources), values)
    folded = []  # erased last, since constants are remembered by their ops' addresses
    for op in list(operations_in(source.module)):
        if len(op.results) == 1 and _is_static_f32(op.result) and _reads_late(op):
            with suppress(Unsupported):
                values.append(folder.fold(op))
                mark = {LATE: ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(values) - 1)}
                place = {"loc": op.location, "ip": ir.InsertionPoint(op)}
                new = ir.Operation.create(PLACEHOLDER, [op.result.type], attributes=mark, **place)
                op.result.replace_all_uses_with(new.result)
                folded.append(op)
    for op in folded:
        op.erase()
    for op in reversed(list(operations_in(source.module))):
        if op.name in (PLACEHOLDER, "tensor.empty") and not list(op.result.uses):
            op.erase()


def _is_static_f32(value: ir.Value) -> bool:
    kind = value.type
    is_f32 = isinstance(kind, ir.RankedTensorType) and str(kind.element_type) == "f32"
    return is_f32 and not {DYNAMIC, 0} & set(kind.shape)


def _reads_late(op: ir.Operation) -> bool:
    inner = op.regions[0].blocks[0].operations if is_structured(op) else ()
    return any(number_of(x) is not None for each in (op, *inner) for x in each.operands)


class _Folder:
    def __init__(self, constants: Constants, values: list[Late]) -> None:
        self._constants, self._values = constants, values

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
        if is_structured(op) and all(
            DYNAMIC not in getattr(x.type, "shape", ()) for x in op.operands
        ):
            return self._elementwise(Structured(op), shape)
        raise Unsupported(op.name)

    def _late(self, value: ir.Value) -> Late:
        if (number := number_of(value)) is not None:
            return self._values[number]
        if not _is_static_f32(value) or (known := self._constants(value)) is None:
            raise Unsupported("it is computed in a call")
        return Late.known(known)

    def _elementwise(self, structured: Structured, shape: tuple[int, ...]) -> Late:
        if not structured.is_elementwise:
            raise Unsupported("it reduces")
        body, results = Body(structured, self._constants), list[Late]()
        extents = {dim.axis or f"unit{i}": shape[i] for i, dim in enumerate(structured.maps[-1])}
        for step in body.formula:
            if step.type != "f32" or step.op not in ("input", "const", *OPERATIONS):
                raise Unsupported(step.op)
            if step.op == "input":
                results.append(self._read(body.sources[int(step.literal)], extents))
            elif step.op == "const":
                results.append(Late.known(step.number))
            else:
                results.append(mapped(step.op, *(results[arg] for arg in step.args)))
        if results[-1].shape != shape:
            raise Unsupported("it broadcasts, which kernels do as they read")
        return results[-1]

    def _read(self, access: Access, extents: Mapping[str, int]) -> Late:
        """A table with equal steps, as of a mirrored filter, is a stride too."""
        if access.is_constant:
            return Late.known(access.along(extents))
        late, dims = self._late(access.value), list(access.dims)
        for dim, (axis, table) in access.tables.items():
            if isinstance(table, Access) or len(steps := np.unique(np.diff(table))) != 1:
                raise Unsupported("it gathers")
            dims[dim] = replace(dims[dim], terms={axis: int(steps[0])}, offset=int(table[0]))
        return late.along(replace(access, dims=tuple(dims)), extents)
