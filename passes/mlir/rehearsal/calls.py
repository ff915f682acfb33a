"""A network as plain data: the kernels that each node calls, and the buffers that they share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Protocol

import numpy as np

from tilestep.passes.mlir import objects
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.mlir.graph.access import Access
from tilestep.passes.mlir.graph.layout import Layout
from tilestep.passes.mlir.graph.nodes import Convolution, Fused, Pointwise
from tilestep.passes.mlir.kernels import packing
from tilestep.passes.mlir.kernels.builder import Index, Ix, loop
from tilestep.passes.mlir.kernels.convolution import scratch_parts
from tilestep.passes.mlir.kernels.elementwise import Lookup, Table, elementwise
from tilestep.passes.mlir.kernels.fused import FusedKernel
from tilestep.passes.mlir.kernels.routine import describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import Array, size_of
from tilestep.schedules.formula import Formula
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import typical

Run = Callable[[int, Sequence[int]], None]
# What a buffer is for, and numbers that tell it from the others. Every arrangement uses the same.
BufferName = tuple[Hashable, ...]
_Pairs = tuple[tuple[str, int], ...]


class Loadable(Hashable, Protocol):
    def load(self) -> Run: ...


@dataclass(frozen=True)
class Call:
    kernel: Loadable
    operands: list[tuple[BufferName, int]]  # each with an offset in bytes


@dataclass
class Script:
    arena: str  # the name of its packer
    calls: list[list[Call]] = field(default_factory=list)  # for each node
    transient: dict[BufferName, int] = field(default_factory=dict)  # bytes, in the arena
    lasting: dict[BufferName, int] = field(default_factory=dict)  # bytes of weights and inputs
    tables: dict[BufferName, Array] = field(default_factory=dict)  # whose values matter


@dataclass(frozen=True)
class _Convolving:
    task: Task
    schedule: Schedule

    def load(self) -> Run:
        return build_kernel(self.task, self.schedule).run


@dataclass(frozen=True)
class _Mapping:
    extents: _Pairs
    formula: Formula
    operands: tuple[
        tuple[str, _Pairs, _Pairs], ...
    ]  # type, strides, and each table's axis and scale
    target: Target
    threads: int

    def load(self) -> Run:
        result, *sources = (
            Lookup(
                View(None, kind, 0, dict(strides)),
                tuple(Table(View(None, "i32", 0, {a: 1}), a, scale) for a, scale in tables),
            )
            for kind, strides, tables in self.operands
        )
        arguments = dict(self.extents), result.view, self.formula, sources, self.threads
        return objects.load_repeated(describe(_map, (Index(None), *arguments), []), self.target)


def _map(calls: Ix, *arguments: Any) -> None:
    for _ in loop(0, calls):
        elementwise(*arguments)


@dataclass(frozen=True)
class _Fusing:
    kernel: FusedKernel
    extents: _Pairs
    operands: tuple[tuple[str, _Pairs], ...]  # type and strides; the last is the scratch
    target: Target
    threads: int

    def load(self) -> Run:
        result, *sources, scratch = (View(None, t, 0, dict(s)) for t, s in self.operands)
        arguments = self.kernel, dict(self.extents), result, sources, scratch, self.threads
        return objects.load_repeated(describe(_fuse, (Index(None), *arguments), []), self.target)


def _fuse(calls: Ix, kernel: FusedKernel, *arguments: Any) -> None:
    for _ in loop(0, calls):
        kernel.emit(*arguments)


class ScriptWriter:
    """The counterpart of `Rewriter`: the same kernels on the same buffers, with no IR."""

    def __init__(self, layout: Layout, target: Target, threads: int, arena: str) -> None:
        self._layout, self._target, self._threads = layout, target, threads
        self._script = Script(arena)
        self._numbers: dict[Any, int] = {}

    def write(self, tasks: Sequence[Task | None], schedules: Sequence[Schedule | None]) -> Script:
        for node, task, schedule in zip(self._layout.nodes, tasks, schedules, strict=True):
            self._script.calls.append(calls := [])
            if isinstance(node, Convolution):
                assert task is not None and schedule is not None
                calls.append(self._convolve(node, task, schedule))
            if isinstance(node, Fused):
                calls.append(self._fuse(node))
            calls += map(self._map, self._layout.maps_of(node))
        return self._script

    def _convolve(self, node: Convolution, task: Task, schedule: Schedule) -> Call:
        plan, element = resolve(task, schedule), size_of(task.problem.compute)
        image = weights = self._operand(node.image)
        if task.problem.constant_weights:
            weights = self._constant(element * packing.packed_size(plan))
        elif node.weights is not None:
            weights = self._operand(node.weights)
        scratch = "scratch", len(self._script.calls)
        self._script.transient[scratch] = element * sum(scratch_parts(plan).values())
        others = map(self._operand, [node.result, *node.extras])
        return Call(_Convolving(task, schedule), [image, weights, *others, (scratch, 0)])

    def _fuse(self, node: Fused) -> Call:
        accesses, extents = (node.result, *node.sources), node.typical_extents
        scratch = "scratch", len(self._script.calls)
        views = [View(None, each.type, 0, dict(self._strides(each))) for each in accesses]
        count = node.kernel.scratch(extents, views, self._target.isa, self._threads)
        self._script.transient[scratch] = size_of("f32") * count
        described = (*((each.type, self._strides(each)) for each in accesses), ("f32", ()))
        kernel = _Fusing(
            node.kernel, tuple(extents.items()), described, self._target, self._threads
        )
        return Call(kernel, [*map(self._operand, accesses), (scratch, 0)])

    def _strides(self, access: Access) -> _Pairs:
        return tuple((a, typical(n)) for a, n in self._layout.address(access).terms.items())

    def _map(self, node: Pointwise) -> Call:
        described, operands = [], []
        for access in (node.result, *node.sources):
            tables = self._layout.tables(access)
            strides = self._strides(access)
            described.append((access.type, strides, tuple((a, typical(n)) for _, a, n in tables)))
            operands.append(self._operand(access))
            for table, axis, _ in tables:
                # One that the model computes is rehearsed as if it always named the first element.
                blank = np.zeros(node.typical_extents[axis], np.int32)
                operands.append(self._table(table.value if table.is_constant else blank))
        extents = tuple(node.typical_extents.items())
        return Call(
            _Mapping(extents, node.formula, tuple(described), self._target, self._threads), operands
        )

    def _operand(self, access: Access) -> tuple[BufferName, int]:
        layout, element = self._layout, size_of(access.type)
        offset = element * typical(layout.address(access).offset)
        if access.is_constant:
            return self._constant(access.value.nbytes)[0], offset
        placement = layout.placements.get(access.value)
        home, shape = (
            (placement.home, placement.room) if placement else (access.value, access.shape)
        )
        name = "value", self._numbers.setdefault(home, len(self._numbers))
        sizes = self._script.transient if placement else self._script.lasting
        sizes[name] = element * prod(map(typical, shape))
        return name, offset

    def _constant(self, size: int) -> tuple[BufferName, int]:
        name = "constant", len(self._script.lasting)
        self._script.lasting[name] = size
        return name, 0

    def _table(self, offsets: Array) -> tuple[BufferName, int]:
        name = "table", len(self._script.tables)
        self._script.tables[name] = np.ascontiguousarray(offsets)
        return name, 0
