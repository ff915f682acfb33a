"""Puts the kernels of whole functions together into a program, and plans their memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

from tilestep.passes.gpu.candidates import code_of
from tilestep.passes.gpu.kernels.calls import Call, Calls, Storage
from tilestep.passes.gpu.kernels.maps import Lookup, elementwise
from tilestep.passes.gpu.kernels.tensors import Tensor
from tilestep.passes.gpu.leftovers import RESHAPES, Box, moves_of
from tilestep.passes.gpu.nodes import NodeKernels
from tilestep.passes.gpu.program import Body, Buffer, Code, Crossing, GpuProgram, Launch
from tilestep.passes.loader.signature import Function, Op
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.mlir import objects
from tilestep.passes.mlir.graph.access import element_of, producer
from tilestep.passes.mlir.graph.graph import Graph
from tilestep.passes.mlir.graph.layout import Layout
from tilestep.passes.mlir.graph.nodes import Node
from tilestep.passes.mlir.graph.shapes import public_functions
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import identity
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.target import Gpu

_MOST_COMPILERS = 8


def assemble(
    graph: Graph,
    layout: Layout,
    plans: Mapping[Node, GpuPlan],
    signatures: list[Function],
    gpu: Gpu,
) -> GpuProgram:
    kernels, memory = NodeKernels(layout, gpu), _Memory()
    distinct: dict[str, tuple[int, Call]] = {}
    bodies = []
    for function in public_functions(graph.module):
        own = _Sequence(graph, layout, kernels, gpu)
        for node in layout.nodes:
            if node.ops[-1].block == function.entry_block:
                op = Op(graph.location_of(node.ops[0]), str(node))
                own.add(kernels.calls_of(node, plans.get(node)), op)
        inputs = dict(enumerate(map(kernels.storage_of, function.arguments)))
        ops = function.entry_block.operations
        returned = (own.source_of(kernels.storage_of(x)) for x in ops[len(ops) - 1].operands)
        results = dict(enumerate(returned, len(inputs)))
        used = {*results.values(), *(s for _, storages, _ in own.steps for s in storages)}
        uploads = {i: storage for i, storage in inputs.items() if storage in used}
        downloads = {
            i: storage for i, storage in inputs.items() if storage in own.written
        } | results
        moments = [list(uploads.values()), *(s for _, s, _ in own.steps), list(downloads.values())]
        numbers = memory.place(moments)
        launches = [
            Launch(
                distinct.setdefault(call.text, (len(distinct), call))[0],
                call.workgroups,
                tuple(numbers[storage] for storage in storages),
                op,
            )
            for call, storages, op in own.steps
        ]
        there, back = (
            [Crossing(i, numbers[s], _size(s)) for i, s in each.items() if s.count]
            for each in (uploads, downloads)
        )
        bodies.append(Body(there, launches, back))
    codes = _compile_all(graph.module, [call for _, call in distinct.values()], gpu)
    return GpuProgram(gpu.key, signatures, bodies, codes, memory.buffers, gpu.number)


class _Sequence:
    """The calls of one function. What a call needs of the leftover ops comes just before it."""

    def __init__(self, graph: Graph, layout: Layout, kernels: NodeKernels, gpu: Gpu) -> None:
        self._graph, self._layout, self._kernels, self._gpu = graph, layout, kernels, gpu
        self.steps: list[tuple[Call, list[Storage], Op]] = []
        self.written: set[Storage] = set()
        self._made: set[Storage] = set()

    def add(self, calls: Sequence[Call], op: Op) -> None:
        for call in calls:
            storages = list(map(self.source_of, call.storages))
            self.steps.append((call, storages, op))
            self.written |= call.written

    def source_of(self, storage: Storage) -> Storage:
        """The storage that really holds its value."""
        value = storage.value
        if value is None or value in self._layout.placements or (op := producer(value)) is None:
            return storage
        if (constant := self._graph.constants(value)) is not None:
            return self._kernels.constant(constant, element_of(value))
        if op.name in RESHAPES:
            return self.source_of(self._kernels.storage_of(op.operands[0]))
        if storage not in self._made:
            self._made.add(storage)
            calls = Calls(self._gpu)
            for move in moves_of(op, self._graph):
                extents = {str(i): size for i, size in enumerate(move.sizes)}
                source, target = (
                    self._tensor(box, move.sizes) for box in (move.source, move.target)
                )
                if prod(move.sizes):
                    elementwise(calls, extents, target, identity("f32"), [Lookup(source)])
            self.add(calls, Op(self._graph.location_of(op), op.name))
        return storage

    def _tensor(self, box: Box, sizes: Sequence[int]) -> Tensor:
        strides = {str(i): stride for i, stride in enumerate(box.strides) if sizes[i] > 1}
        return Tensor(self._kernels.storage_of(box.value), strides, box.offset)


class _Memory:
    """Storages that are never needed at the same time share a buffer. So do all functions."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._constants: dict[Storage, int] = {}

    def place(self, moments: Sequence[Sequence[Storage]]) -> dict[Storage, int]:
        """Each moment lists the storages that are used in it."""
        last = {storage: moment for moment, used in enumerate(moments) for storage in used}
        free = {number for number, buffer in enumerate(self.buffers) if buffer.data is None}
        numbers: dict[Storage, int] = {}
        for moment, used in enumerate(moments):
            for storage in used:
                if storage not in numbers:
                    is_constant = storage.data is not None
                    numbers[storage] = (
                        self._keep(storage) if is_constant else self._take(storage, free)
                    )
            free |= {numbers[s] for s in used if last[s] == moment and s.data is None}
        return numbers

    def _keep(self, storage: Storage) -> int:
        assert storage.data is not None
        if storage not in self._constants:
            self._constants[storage] = len(self.buffers)
            self.buffers.append(Buffer(_size(storage), storage.data.tobytes()))
        return self._constants[storage]

    def _take(self, storage: Storage, free: set[int]) -> int:
        """The smallest that is large enough, or else the largest, which then grows."""
        size = _size(storage)
        if not free:
            self.buffers.append(Buffer(size))
            return len(self.buffers) - 1
        gaps = {number: self.buffers[number].size - size for number in sorted(free)}
        free.remove(number := min(gaps, key=lambda number: (gaps[number] < 0, abs(gaps[number]))))
        self.buffers[number] = Buffer(max(size, self.buffers[number].size))
        return number


def _size(storage: Storage) -> int:
    return storage.count * size_of(storage.element)


def _compile_all(module: Any, calls: list[Call], gpu: Gpu) -> list[Code]:
    def compile_share(share: list[Call]) -> list[Code]:
        return [code_of(call, gpu) for call in share]

    shares = min(usable_count(), _MOST_COMPILERS, len(calls))
    jobs = [partial(compile_share, calls[i::shares]) for i in range(shares)]
    done = objects.apart(module, jobs, "the GPU compiler")
    return [done[i % shares][i // shares] for i in range(len(calls))]
