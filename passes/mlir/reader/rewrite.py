"""Writes a launch plan into the module that its graph was read from, in place of the nodes' ops."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np
from mlir import ir
from mlir.dialects import bufferization, func, memref

from tilestep.passes.graph.access import GraphTensor, row_major
from tilestep.passes.graph.late import ExternalWeights, Late, LateTensor
from tilestep.passes.launch.bands import BandLaunch
from tilestep.passes.launch.plan import Launch, LaunchGroup, LaunchPlan, LayerKernel
from tilestep.passes.mlir import generics, launches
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
from tilestep.passes.mlir.kernels.late_packing import pack_late
from tilestep.passes.mlir.kernels.pipelines import OURS, UPSTREAM, Pipeline
from tilestep.passes.mlir.kernels.recipe import RECIPE, Job, Recipe
from tilestep.passes.mlir.kernels.routine import Routine
from tilestep.passes.mlir.kernels.view import View, buffer_type
from tilestep.passes.mlir.library.gathering import HUGE
from tilestep.passes.mlir.partial import name_schedule
from tilestep.passes.mlir.reader import memrefs
from tilestep.passes.mlir.reader.access import DYNAMIC, element_of, operations_in
from tilestep.passes.mlir.reader.constants import enclosing_module
from tilestep.passes.mlir.reader.placeholders import PLACEHOLDER, number_of
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.passes.mlir.reader.sizing import assert_that
from tilestep.passes.mlir.reader.structured import is_in_loop
from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import Array, size_of
from tilestep.schedules.sizes import is_open, unknown

MANUAL = generics.MANUAL
_THREAD_COUNT = "tilestep_threads"  # a library's function, and the unknown that holds its answer


def reinterpret(buffer: ir.Value, result_type: ir.Type, sizes: list[Ix]) -> ir.Value:
    """The same memory from its start, as a row-major memref of the given type."""
    shape = list(result_type.shape)
    strides = [DYNAMIC if DYNAMIC in shape[i + 1 :] else n for i, n in enumerate(row_major(shape))]

    def dynamic(values: Sequence[Ix], statics: list[int]) -> list[ir.Value]:
        return [value_of(v) for v, static in zip(values, statics, strict=True) if static == DYNAMIC]

    steps = dynamic(row_major(sizes), strides)  # type: ignore[arg-type]
    return memref.ReinterpretCastOp(
        result_type, buffer, [], dynamic(sizes, shape), steps, [0], shape, strides
    ).result


def allocate(element: str, count: Ix) -> ir.Value:
    shape, sizes = ([count], []) if isinstance(count, int) else ([DYNAMIC], [value_of(count)])
    return memref.AllocOp(
        ir.MemRefType.get(shape, type_of(element)), sizes, [], alignment=64
    ).result


class Rewriter:
    """Our own pipeline leaves kernels and constants outside the module, for our linker to supply.

    Otherwise the module gets all of them, in upstream dialects.
    """

    def __init__(
        self, plan: LaunchPlan, reading: Reading, target: Target, threads: int, pipeline: Pipeline
    ) -> None:
        self.routines: dict[str, Routine] = {}
        self.data: dict[str, Callable[[], Array]] = {}
        self._plan, self._reading, self._reader = plan, reading, reading.reader
        self._target, self._pipeline = target, pipeline
        self._threads = unknown(_THREAD_COUNT, threads) if pipeline.has_pool else threads
        self._buffers: dict[GraphTensor, ir.Value] = {}
        self._places: dict[ir.Value, memrefs.Place] = {}
        self._symbols: dict[ir.Operation, ir.SymbolTable] = {}
        self._cells: list[
            ir.Value
        ] = []  # the current node's scratch, and those that hold its scalars
        self._band_starts: dict[tuple[object, ...], View] = {}
        self._replacements: list[tuple[ir.Value, ir.Value]] = []
        self._external = self._reader.source.external
        self._recipe = Recipe(self._external or ExternalWeights({}, frozenset(), ""))

    def rewrite(self) -> None:
        with self._reader.reading():
            for ops, group in zip(self._reading.ops, self._plan.groups, strict=True):
                self._module, unknowns = enclosing_module(ops[-1]), self._reader.dimensions.emit
                frame = Frame(ops[-1].block, self._target.isa, self._pipeline, unknowns)
                with ops[0].location, emitting(frame, before=ops[-1]):
                    if self._pipeline.links_apart:
                        frame.named[_THREAD_COUNT] = self._read_threads()
                    self._emit(ops, group)
                    self._link(list(frame.callees.values()))
            for value, replacement in self._replacements:
                value.replace_all_uses_with(replacement)
            for op in self._reading.obsolete:
                op.erase()
            if self._external:
                self._replace_placeholders(self._external.values)
                self.data[RECIPE] = self._recipe.table
        self._reader.module.verify()

    def _replace_placeholders(self, values: Sequence[Late]) -> None:
        for op in [op for op in operations_in(self._reader.module) if op.name == PLACEHOLDER]:
            number, self._module = number_of(op.result), enclosing_module(op)
            if number is not None and list(op.result.uses):
                with ir.InsertionPoint(op):
                    kind = ir.MemRefType.get(values[number].shape, type_of("f32"))
                    buffer = reinterpret(self._as_it_is(values[number]), kind, kind.shape)
                    tensor = bufferization.ToTensorOp(op.result.type, buffer, restrict=True)
                op.result.replace_all_uses_with(tensor.result)
            op.erase()

    def _as_it_is(self, late: Late) -> ir.Value:
        return self._stretch(late.size, lambda job: job.deliver(late))

    def _stretch(self, count: int, fill: Callable[[Job], None]) -> ir.Value:
        return self._global(self._recipe.stretch(count, fill), "f32", count)

    def _emit(self, ops: list[ir.Operation], group: LaunchGroup) -> None:
        self._cells.clear()
        if (room := self._plan.rooms.get(group.result)) and group.result not in self._buffers:
            self._buffers[group.result] = allocate(room.element, room.count)
        for launch in group.launches:
            self._guarded(ops[0], launch, partial(self._launch, launch))
        if room and group.result.is_seen:
            self._hand_over(ops, group, self._buffers[group.result], is_read=group.is_read)

    def _hand_over(
        self, ops: list[ir.Operation], group: LaunchGroup, buffer: ir.Value, *, is_read: bool
    ) -> None:
        """The ops that stay get the node's result as an ordinary tensor."""
        value = self._reader.values[group.result.number]
        kind = ir.MemRefType.get(value.type.shape, value.type.element_type)
        shaped = reinterpret(buffer, kind, list(group.result.shape))
        # Bufferisation cannot see that later kernels read this buffer too.
        result = bufferization.ToTensorOp(value.type, shaped, restrict=True, writable=not is_read)
        if is_in_loop(ops[0]) and not self._reader.source.is_onnx:  # it yields what it got
            destination = ops[0].operands[len(ops[0].operands) - 1]
            result = bufferization.MaterializeInDestinationOp(value.type, result, destination)
        self._replacements.append((value, result.result))

    def _guarded(self, op: ir.Operation, launch: Launch, emit: Callable[[], None]) -> None:
        """Memrefs that overlap at run time get the source's own loops, in the source's order."""
        memories = () if op.results else (each.memory for each in launch.arguments[:3])
        values = [self._reader.values[x.number] for x in memories if isinstance(x, GraphTensor)]
        if op.results:
            emit()
            return
        with (
            memrefs.unless_overlapping(op, values, self._symbol_table()),
            memrefs.with_expected_strides(
                values, op.operands[len(op.operands) - 1]
            ) as self._places,
        ):
            emit()

    def _launch(self, launch: Launch) -> None:
        kernel = launch.kernel
        if isinstance(kernel, LayerKernel):
            _require_an_image(kernel.problem)
        views = [self._view(launch, position) for position in range(len(launch.arguments))]
        if room := launches.scratch_of(kernel, views, self._target.isa, self._threads):
            scratch = allocate(room.element, size := most(1, room.count))
            views.append(self._flat(scratch, room.element, size))
            self._cells.insert(0, scratch)
        launches.emit(kernel, views, self._threads)
        if not self._pipeline.links_apart:
            name_schedule(launch)
        # Freed here, so that code on memrefs does not depend on a deallocation pipeline.
        for buffer in () if self._pipeline.links_apart else self._cells:
            for op in (buffer.owner, memref.DeallocOp(buffer)):
                op.attributes[MANUAL] = ir.UnitAttr.get()

    def _view(self, launch: Launch, position: int) -> View:
        """Like bands of a layer share their constants."""
        if not isinstance(launch, BandLaunch):
            return self._new_view(launch, position)
        key, offset = (launch.node, launch.kernel, position), launch.arguments[position].offset
        if key not in self._band_starts:
            self._band_starts[key] = self._new_view(launch, position) + -offset
        return self._band_starts[key] + offset

    def _new_view(self, launch: Launch, position: int) -> View:
        kernel, x = launch.kernel, launch.arguments[position]
        if isinstance(kernel, LayerKernel) and kernel.problem.constant_weights and position == 1:
            plan = launches.plan_of(kernel, self._threads)
            count = packing.packed_weight_count(plan)
            if isinstance(x.memory, LateTensor):
                fill = partial(pack_late, plan, x.memory.late, x.memory.scales)
                return self._flat(self._stretch(count, fill), "f32", count)
            pack = partial(packing.prepack_weights, plan, np.asarray(x.memory))
            return self._constant(pack, plan.nest.weight_type, count)
        return (self._start(x.memory, x.element) + x.offset).laid_out(x.strides)

    def _read_threads(self) -> ir.Value:
        """Once for each node, whose workspace must fit the count that it then runs with."""
        if _THREAD_COUNT not in self._symbol_table():
            with ir.InsertionPoint(self._module.regions[0].blocks[0]):
                signature = ir.FunctionType.get([], [type_of("index")])
                self._symbol_table().insert(
                    func.FuncOp(_THREAD_COUNT, signature, visibility="private")
                )
        return func.CallOp([type_of("index")], _THREAD_COUNT, []).result

    def _start(self, memory: GraphTensor | Array, element: str) -> View:
        if not isinstance(memory, GraphTensor):
            return self._constant(partial(np.ravel, memory), element, memory.size)
        if isinstance(memory, LateTensor):
            return self._flat(self._as_it_is(memory.late), element, memory.late.size)
        if room := self._plan.rooms.get(memory):
            if memory not in self._buffers:  # no node's result
                self._buffers[memory] = allocate(room.element, room.count)
            return self._flat(self._buffers[memory], element, room.count)
        value = self._reader.values[memory.number]
        if isinstance(value.type, ir.MemRefType):
            base, offset, end = self._places.get(value) or memrefs.place_of(value)
            return self._flat(base, element, end) + offset
        if isinstance(value.type, ir.RankedTensorType):
            return self._flat(self._to_buffer(value), element, prod(memory.shape))
        self._cells.append(cell := allocate(element, 1))
        memref.StoreOp(value, cell, [value_of(0)])
        return self._flat(cell, element, 1)

    def _to_buffer(self, value: ir.Value) -> ir.Value:
        kind = ir.MemRefType.get(value.type.shape, type_of(element_of(value)))
        users = (use.owner.operation for use in value.uses)
        if any(
            user not in self._reading.obsolete and _may_overwrite(user, value) for user in users
        ):
            # CSE may move this read above that op, which would then be free to write in place.
            value = bufferization.AllocTensorOp(value.type, [], copy=value).result
        return bufferization.ToBufferOp(kind, value, read_only=True).result

    def _flat(self, buffer: ir.Value, element: str, count: Ix) -> View:
        return View(reinterpret(buffer, buffer_type(element, self._pipeline), [count]), element)

    def _constant(self, make: Callable[[], Array], element: str, count: int) -> View:
        """`make` gives that many flat elements. A library calls it later, beside the compiler."""
        name, initial = f"tilestep_data_{len(self.data)}", None
        if self._pipeline.links_apart:
            # A huge one is made first, while memory has most room for its temporaries.
            is_huge = count * size_of(element) >= HUGE
            self.data = ({name: make} | self.data) if is_huge else (self.data | {name: make})
        else:
            flat = make()
            digest = hashlib.sha256(flat.view(np.uint8).data).hexdigest()[:16]
            name, count = f"tilestep_{element}_{digest}", flat.size
            shaped = ir.RankedTensorType.get([count], type_of(element))
            initial = ir.DenseElementsAttr.get(flat.view(f"u{flat.itemsize}"), type=shaped)
        return self._flat(self._global(name, element, count, initial), element, count)

    def _global(
        self, name: str, element: str, count: int, initial: ir.Attribute | None = None
    ) -> ir.Value:
        kind = ir.MemRefType.get([count], type_of(element))
        if name not in self._symbol_table():
            self._symbol_table().insert(
                memref.GlobalOp(
                    name,
                    ir.TypeAttr.get(kind),
                    sym_visibility="public" if self._pipeline.links_apart else "private",
                    initial_value=initial,
                    constant=True,
                    alignment=64,
                    ip=ir.InsertionPoint(self._module.regions[0].blocks[0]),
                )
            )
        return memref.GetGlobalOp(kind, name).result

    def _link(self, callees: list[Routine]) -> None:
        table = self._symbol_table()
        body = self._module.regions[0].blocks[0]
        while callees:
            callee = callees.pop()
            if callee.name not in table:
                with ir.InsertionPoint(body):
                    if self._pipeline.links_apart:
                        self.routines[callee.name] = callee
                        callee.declare(OURS)
                    else:
                        callees += callee.define(self._target.isa, UPSTREAM)
                table.insert(body.operations[len(body.operations) - 1])

    def _symbol_table(self) -> ir.SymbolTable:
        if self._module not in self._symbols:
            self._symbols[self._module] = ir.SymbolTable(self._module)
        return self._symbols[self._module]


def _require_an_image(problem: Problem) -> None:
    if sides := [w.size for w in problem.windows if w.is_padded and is_open(w.size)]:
        has_outputs = are_positive(*problem.output_extents.values())
        is_blind = both(has_outputs, negated(are_positive(*sides)))
        assert_that(negated(is_blind), "a padded window slides over an empty image")


def _may_overwrite(user: ir.Operation, value: ir.Value) -> bool:
    if user.name.startswith("linalg."):
        return bool(value in list(user.operands)[-len(user.results) :])
    return user.name in (
        "tensor.insert",
        "tensor.insert_slice",
        "scf.for",
        "scf.forall",
        "func.call",
    )
