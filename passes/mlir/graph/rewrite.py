"""Replaces a graph's nodes by calls to kernels, in the module that it was read from."""

import hashlib
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import bufferization, func, memref, scf

from tilestep.passes.mlir.graph import memrefs
from tilestep.passes.mlir.graph.access import DYNAMIC, Access, element_of, row_major
from tilestep.passes.mlir.graph.constants import enclosing_module
from tilestep.passes.mlir.graph.graph import Graph
from tilestep.passes.mlir.graph.layout import Layout
from tilestep.passes.mlir.graph.nodes import Convolution, Fused, Node, Pointwise
from tilestep.passes.mlir.graph.sizing import assert_that
from tilestep.passes.mlir.kernels import packing
from tilestep.passes.mlir.kernels.builder import (
    Frame,
    Ix,
    are_positive,
    both,
    emitting,
    most,
    negated,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.convolution import convolution, scratch_parts
from tilestep.passes.mlir.kernels.elementwise import Lookup, Table, elementwise
from tilestep.passes.mlir.kernels.routine import Routine, routine
from tilestep.passes.mlir.kernels.view import View, buffer_type
from tilestep.schedules.conv.opening import opened
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import is_open, unknown, unknowns_in

MANUAL = "bufferization.manual_deallocation"
_THREAD_COUNT = "tilestep_threads"  # a library's function, and the unknown that holds its answer


def reinterpret(buffer: Any, result_type: Any, sizes: list[Ix]) -> Any:
    """The same memory from its start, as a row-major memref of the given type."""
    shape = list(result_type.shape)
    strides = [DYNAMIC if DYNAMIC in shape[i + 1 :] else n for i, n in enumerate(row_major(shape))]

    def dynamic(values: Sequence[Ix], statics: list[int]) -> list[Any]:
        return [value_of(v) for v, static in zip(values, statics, strict=True) if static == DYNAMIC]

    steps = dynamic(row_major(sizes), strides)  # type: ignore[arg-type]
    return memref.ReinterpretCastOp(
        result_type, buffer, [], dynamic(sizes, shape), steps, [0], shape, strides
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
        self._target, self._native = target, native
        self._threads = unknown(_THREAD_COUNT, threads) if native else threads
        self._buffers: dict[Any, tuple[Any, Ix]] = {}  # by home: the memref and its length
        self._symbols: dict[Any, Any] = {}
        self._cells: list[Any] = []  # that hold the current node's scalars
        self._replacements: list[tuple[Any, Any]] = []

    def rewrite(self, plan_of: Callable[[Convolution], Plan]) -> None:
        for original, node in zip(self._graph.nodes, self._layout.nodes, strict=True):
            root = node.ops[-1]
            self._module = enclosing_module(root)
            frame = Frame(root.block, self._target.isa, self._native, self._graph.dimensions.emit)
            with node.ops[0].location, emitting(frame, before=root):
                if self._native:
                    frame.named[_THREAD_COUNT] = self._read_threads()
                self._emit(node, plan_of, is_read=self._graph.flow.out_degree(original) > 0)
                self._link(list(frame.callees.values()))
        for value, replacement in self._replacements:
            value.replace_all_uses_with(replacement)
        for op in self._graph.obsolete:
            op.erase()

    def _emit(self, node: Node, plan_of: Callable[[Convolution], Plan], *, is_read: bool) -> None:
        value, on_tensors = node.result.value, bool(node.ops[-1].results)
        self._cells.clear()
        if on_tensors and (placement := self._layout.placements[value]).home not in self._buffers:
            count = prod(placement.room)
            self._buffers[placement.home] = allocate(node.result.type, count), count

        if isinstance(node, Convolution):
            self._guarded(node, lambda: self._convolve(node, plan_of(node)))
        if isinstance(node, Fused):
            self._fused(node)
        for part in self._layout.maps_of(node):
            self._map(part)

        if on_tensors and self._graph.escapes(value):
            self._hand_over(node, self._buffers[value][0], is_read=is_read)

    def _hand_over(self, node: Node, buffer: Any, *, is_read: bool) -> None:
        """The ops that stay get the node's result as an ordinary tensor."""
        value = node.result.value
        kind = ir.MemRefType.get(value.type.shape, value.type.element_type)
        shaped = reinterpret(buffer, kind, list(node.result.shape))
        # Bufferisation cannot see that later kernels read this buffer too.
        result = bufferization.ToTensorOp(value.type, shaped, restrict=True, writable=not is_read)
        if node.destination is not None:
            result = bufferization.MaterializeInDestinationOp(value.type, result, node.destination)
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

    def _convolve(self, node: Convolution, plan: Plan) -> None:
        problem = node.problem
        if unknowns_in((problem, self._threads)):
            plan = opened(plan, problem, self._threads)
        if sides := [w.size for w in problem.windows if w.is_padded and is_open(w.size)]:
            has_outputs = are_positive(*problem.output_extents.values())
            is_blind = both(has_outputs, negated(are_positive(*sides)))
            assert_that(negated(is_blind), "a padded window slides over an empty image")
        image = self._view(node.image)
        if node.weights is None:
            weights = image
        elif problem.constant_weights:
            weights = self._constant(
                packing.prepack_weights(plan, node.weights.value), plan.nest.weight_type
            )
        else:
            weights = self._view(node.weights)
        views = [image, weights, self._view(node.result), *map(self._view, node.extras)]
        size = most(1, sum(scratch_parts(plan).values()))
        scratch = allocate(problem.compute, size)
        flat = self._flat(scratch, problem.compute, size)
        routine(convolution)(plan, [*(view.laid_out({}) for view in views), flat])
        if not self._native:
            # Freed here, so that code on memrefs does not depend on a deallocation pipeline.
            for buffer in (scratch, *self._cells):
                for op in (buffer.owner, memref.DeallocOp(buffer)):
                    op.attributes[MANUAL] = ir.UnitAttr.get()

    def _fused(self, node: Fused) -> None:
        result, *sources = views = list(map(self._view, [node.result, *node.sources]))
        size = most(1, node.kernel.scratch(node.extents, views, self._target.isa, self._threads))
        scratch = self._flat(allocate("f32", size), "f32", size)
        node.kernel.emit(node.extents, result, sources, scratch, self._threads)

    def _map(self, node: Pointwise) -> None:
        sources = [Lookup(self._view(source), self._tables(source)) for source in node.sources]
        elementwise(node.extents, self._view(node.result), node.formula, sources, self._threads)

    def _tables(self, access: Access) -> tuple[Table, ...]:
        tables = self._layout.tables(access)
        return tuple(Table(self._view(table), axis, scale) for table, axis, scale in tables)

    def _read_threads(self) -> Any:
        """Once for each node, whose workspace must fit the count that it then runs with."""
        if _THREAD_COUNT not in self._symbol_table():
            with ir.InsertionPoint(self._module.regions[0].blocks[0]):
                signature = ir.FunctionType.get([], [type_of("index")])
                self._symbol_table().insert(
                    func.FuncOp(_THREAD_COUNT, signature, visibility="private")
                )
        return func.CallOp([type_of("index")], _THREAD_COUNT, []).result

    def _view(self, access: Access) -> View:
        start, address = self._start(access), self._layout.address(access)
        return (start + address.offset).laid_out(address.terms)

    def _start(self, access: Access) -> View:
        """Of the value that it reaches."""
        value, element = access.value, access.type
        if access.is_constant:
            return self._constant(value, element)
        if value in self._layout.placements:
            buffer, count = self._buffers[self._layout.placements[value].home]
            return self._flat(buffer, element, count)
        if isinstance(value.type, ir.MemRefType):
            base, offset, end = memrefs.base_and_offset(value)
            return self._flat(base, element, end) + offset
        if isinstance(value.type, ir.RankedTensorType):
            return self._flat(self._to_buffer(value), element, prod(access.shape))
        self._cells.append(cell := allocate(element, 1))
        memref.StoreOp(value, cell, [value_of(0)])
        return self._flat(cell, element, 1)

    def _to_buffer(self, value: Any) -> Any:
        kind = ir.MemRefType.get(value.type.shape, type_of(element_of(value)))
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
