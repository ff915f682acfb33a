"""Replaces a graph's nodes by calls to kernels, in the module that it was read from."""

import hashlib
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import bufferization, func, memref, scf, tensor

from tilestep.passes.mlir.graph import memrefs
from tilestep.passes.mlir.graph.access import DYNAMIC, Access, element_of, row_major, shape_of
from tilestep.passes.mlir.graph.constants import enclosing_module
from tilestep.passes.mlir.graph.graph import Graph
from tilestep.passes.mlir.graph.layout import Layout
from tilestep.passes.mlir.graph.nodes import Convolution, Node, Pointwise
from tilestep.passes.mlir.kernels import packing
from tilestep.passes.mlir.kernels.builder import Frame, Index, Ix, emitting, loop, type_of, value_of
from tilestep.passes.mlir.kernels.convolution import convolution, scratch_parts
from tilestep.passes.mlir.kernels.elementwise import Lookup, elementwise
from tilestep.passes.mlir.kernels.routine import Routine, routine
from tilestep.passes.mlir.kernels.view import View, buffer_type
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import Array

MANUAL = "bufferization.manual_deallocation"


def reinterpret(buffer: Any, result_type: Any, sizes: list[Ix]) -> Any:
    """The same memory from its start, as a row-major memref of the given type."""
    shape = list(result_type.shape)
    dynamic = [
        value_of(size) for size, static in zip(sizes, shape, strict=True) if static == DYNAMIC
    ]
    return memref.ReinterpretCastOp(
        result_type, buffer, [], dynamic, [], [0], shape, list(row_major(shape))
    ).result


def allocate(element: str, count: Ix) -> Any:
    shape, sizes = ([count], []) if isinstance(count, int) else ([DYNAMIC], [value_of(count)])
    return memref.AllocOp(
        ir.MemRefType.get(shape, type_of(element)), sizes, [], alignment=64
    ).result


class Rewriter:
    """`native` leaves kernels and constants outside the module, for our own linker to supply.

    Otherwise the module gets all of them, in upstream dialects.
    """

    def __init__(self, graph: Graph, layout: Layout, target: Target, threads: int, native: bool):
        self.routines: dict[str, Routine] = {}
        self.data: dict[str, Array] = {}
        self._graph, self._layout = graph, layout
        self._target, self._threads, self._native = target, threads, native
        self._buffers: dict[Any, tuple[Any, Ix]] = {}  # by home: the memref and its length
        self._batches: dict[Any, Ix] = {}
        self._symbols: dict[Any, Any] = {}
        self._cells: list[Any] = []  # that hold the current node's scalars
        self._replacements: list[tuple[Any, Any]] = []

    def rewrite(self, plan_of: Callable[[Convolution], Plan]) -> None:
        for original, node in zip(self._graph.nodes, self._layout.nodes, strict=True):
            root = node.ops[-1]
            self._module = enclosing_module(root)
            frame = Frame(root.block, self._target.isa, self._native)
            with node.ops[0].location, emitting(frame, before=root):
                self._emit(node, plan_of, is_read=self._graph.flow.out_degree(original) > 0)
                self._link(list(frame.callees.values()))
        for value, replacement in self._replacements:
            value.replace_all_uses_with(replacement)
        for op in self._graph.obsolete:
            op.erase()

    def _emit(self, node: Node, plan_of: Callable[[Convolution], Plan], *, is_read: bool) -> None:
        value, batch = node.result.value, self._batch(node)
        self._cells.clear()
        on_tensors = bool(node.ops[-1].results)
        leading = batch
        if node.dynamic_axis is None and node.result.dims:
            # The result's type may call dynamic what the operands have settled.
            terms = node.result.dims[0].terms.items()
            leading = 1 + sum(step * (node.extents[axis] - 1) for axis, step in terms)
        if on_tensors:
            placement = self._layout.placements[value]
            home = placement.home
            count = prod(leading if size == DYNAMIC else size for size in placement.room)
            if home not in self._buffers:
                self._buffers[home] = allocate(node.result.type, count), count
            self._batches[value] = leading

        if isinstance(node, Convolution):
            self._guarded(node, lambda: self._convolve(node, plan_of(node), batch))
        for part in self._layout.maps_of(node):
            self._map(part, batch)

        if on_tensors and self._graph.escapes(value):
            sizes = [leading if size == DYNAMIC else size for size in shape_of(value)]
            kind = ir.MemRefType.get(list(shape_of(value)), value.type.element_type)
            shaped = reinterpret(self._buffers[value][0], kind, sizes)
            # Bufferisation cannot see that later kernels read this buffer too.
            result = bufferization.ToTensorOp(
                value.type, shaped, restrict=True, writable=not is_read
            )
            if node.destination is not None:
                result = bufferization.MaterializeInDestinationOp(
                    value.type, result, node.destination
                )
            self._replacements.append((value, result.result))

    def _guarded(self, node: Convolution, emit: Callable[[], None]) -> None:
        """Memrefs that overlap at run time get the source's own loops, in the source's order."""
        output = node.result.value
        operands = [a.value for a in (node.image, node.weights) if a and not a.is_constant]
        risky = (
            [] if node.ops[0].results else [v for v in operands if memrefs.may_overlap(output, v)]
        )
        if not risky:
            emit()
            return
        loops, arguments = memrefs.as_loops(node.ops[0], self._module)
        self._symbol_table().insert(loops)  # which makes its name unique
        branch = scf.IfOp(memrefs.overlaps(output, risky), has_else=True)
        with ir.InsertionPoint(branch.then_block):
            func.CallOp(loops, arguments)
            scf.YieldOp([])
        with ir.InsertionPoint(branch.else_block):
            emit()
            scf.YieldOp([])

    def _convolve(self, node: Convolution, plan: Plan, batch: Ix) -> None:
        problem = plan.problem
        image = self._view(node.image)
        if node.weights is None:
            weights = image
        elif problem.constant_weights:
            weights = self._constant(
                packing.prepack_weights(plan, node.weights.value), problem.compute
            )
        else:
            weights = self._view(node.weights)
        views = [image, weights, self._view(node.result), *map(self._view, node.extras)]
        size = max(1, sum(scratch_parts(plan).values()))
        scratch = allocate(problem.compute, size)
        flat = self._flat(scratch, problem.compute, size)
        for n in loop(0, batch):
            moved = [view.at(n=n).laid_out({}) for view in views]
            routine(convolution)(plan, [*moved, flat])
        if not self._native:
            # Freed here, so that code on memrefs does not depend on a deallocation pipeline.
            for buffer in (scratch, *self._cells):
                for op in (buffer.owner, memref.DeallocOp(buffer)):
                    op.attributes[MANUAL] = ir.UnitAttr.get()

    def _map(self, node: Pointwise, batch: Ix) -> None:
        result = self._view(node.result)
        sources = [Lookup(self._view(source), self._tables(source)) for source in node.sources]
        for n in loop(0, batch):
            at = {node.dynamic_axis or "": n}
            moved = [Lookup(source.view.at(at), source.tables) for source in sources]
            elementwise(node.static_extents, result.at(at), node.formula, moved, self._threads)

    def _tables(self, access: Access) -> dict[str, View]:
        tables = self._layout.tables(access)
        return {axis: self._constant(table, "i32") for axis, table in tables.items()}

    def _batch(self, node: Node) -> Ix:
        axis = node.dynamic_axis
        if axis is None:
            return 1
        value = next(a.value for a in node.reads if a.dims and a.dims[0].axis == axis)
        return self._leading_size(value)

    def _leading_size(self, value: Any) -> Ix:
        if shape_of(value)[0] != DYNAMIC:
            return shape_of(value)[0]
        if value in self._batches:
            return self._batches[value]
        dialect = memref if isinstance(value.type, ir.MemRefType) else tensor
        return Index(dialect.DimOp(value, value_of(0)).result)

    def _view(self, access: Access) -> View:
        value, element = access.value, access.type
        if access.is_constant:
            start = self._constant(value, element)
        elif value in self._layout.placements:
            buffer, count = self._buffers[self._layout.placements[value].home]
            start = self._flat(buffer, element, count)
        elif isinstance(value.type, ir.MemRefType):
            base, offset, end = memrefs.base_and_offset(value)
            start = self._flat(base, element, end) + offset
        elif isinstance(value.type, ir.RankedTensorType):
            shape = shape_of(value)
            count = prod(shape[1:]) * (self._leading_size(value) if shape else 1)
            start = self._flat(self._to_buffer(value), element, count)
        else:
            self._cells.append(cell := allocate(element, 1))
            memref.StoreOp(value, cell, [value_of(0)])
            start = self._flat(cell, element, 1)
        address = self._layout.address(access)
        return (start + address.offset).laid_out(address.terms)

    def _to_buffer(self, value: Any) -> Any:
        kind = ir.MemRefType.get(list(shape_of(value)), type_of(element_of(value)))
        users = (use.owner.operation for use in value.uses)
        if any(user not in self._graph.obsolete and _may_overwrite(user, value) for user in users):
            # CSE may move this read above that op, which would then be free to write in place.
            value = bufferization.AllocTensorOp(value.type, [], copy=value).result
        return bufferization.ToBufferOp(kind, value, read_only=True).result

    def _flat(self, buffer: Any, element: str, count: Ix) -> View:
        return View(reinterpret(buffer, buffer_type(element, self._native), [count]), element)

    def _constant(self, values: Array, element: str) -> View:
        flat = np.ascontiguousarray(values).reshape(-1)
        digest = hashlib.sha256(flat.view(np.uint8).data).hexdigest()[:16]
        name, kind = (
            f"tilestep_{element}_{digest}",
            ir.MemRefType.get([flat.size], type_of(element)),
        )
        if name not in self._symbol_table():
            initial = None
            if self._native:
                self.data[name] = flat
            else:
                shaped = ir.RankedTensorType.get([flat.size], type_of(element))
                initial = ir.DenseElementsAttr.get(flat.view(f"u{flat.itemsize}"), type=shaped)
            self._symbol_table().insert(
                memref.GlobalOp(
                    name,
                    ir.TypeAttr.get(kind),
                    sym_visibility="public" if self._native else "private",
                    initial_value=initial,
                    constant=True,
                    alignment=64,
                    ip=ir.InsertionPoint(self._module.regions[0].blocks[0]),
                )
            )
        return self._flat(memref.GetGlobalOp(kind, name).result, element, flat.size)

    def _link(self, callees: list[Routine]) -> None:
        table = self._symbol_table()
        body = self._module.regions[0].blocks[0]
        while callees:
            callee = callees.pop()
            if callee.name not in table:
                with ir.InsertionPoint(body):
                    if self._native:
                        self.routines[callee.name] = callee
                        callee.declare(native=True)
                    else:
                        callees += callee.define(self._target.isa, native=False)
                table.insert(body.operations[len(body.operations) - 1])

    def _symbol_table(self) -> Any:
        if self._module not in self._symbols:
            self._symbols[self._module] = ir.SymbolTable(self._module)
        return self._symbols[self._module]


def _may_overwrite(user: Any, value: Any) -> bool:
    if user.name.startswith("linalg."):
        return bool(value in list(user.operands)[-len(user.results) :])
    return user.name in (
        "tensor.insert",
        "tensor.insert_slice",
        "scf.for",
        "scf.forall",
        "func.call",
    )
