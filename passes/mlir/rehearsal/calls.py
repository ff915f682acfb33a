"""A launch plan at its typical sizes and without its weights, as a worker gets it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Protocol

import numpy as np

from tilestep.passes.graph.access import GraphTensor
from tilestep.passes.launch.bands import BandLaunch
from tilestep.passes.launch.plan import (
    Argument,
    AxisNumbers,
    FusedKernel,
    Launch,
    LaunchPlan,
    LayerKernel,
    MapKernel,
)
from tilestep.passes.mlir import launches, objects
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.mlir.kernels import packing
from tilestep.passes.mlir.kernels.builder import Index, Ix, loop
from tilestep.passes.mlir.kernels.routine import describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import Array, size_of
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import typical

Repeater = Callable[[int, Sequence[int]], None]
# What a buffer is for, and numbers that tell it from the others. Every arrangement uses the same.
BufferName = tuple[Hashable, ...]
_Place = tuple[BufferName, int]  # with an offset in bytes


class Loadable(Hashable, Protocol):
    def load(self) -> Repeater: ...


@dataclass(frozen=True)
class RehearsedCall:
    kernel: Loadable
    operands: list[_Place]
    node: int | None = None  # whose time it takes, if not that of the node where it stands


@dataclass
class Script:
    arena: str  # the name of its packer
    calls: list[list[RehearsedCall]] = field(default_factory=list)  # for each node
    transient: dict[BufferName, int] = field(default_factory=dict)  # bytes, in the arena
    lasting: dict[BufferName, int] = field(default_factory=dict)  # bytes of weights and inputs
    tables: dict[BufferName, Array] = field(default_factory=dict)  # whose values matter


@dataclass(frozen=True)
class _Tuned:
    """The very routine that the layer's trials have compiled."""

    task: Task
    schedule: Schedule

    def load(self) -> Repeater:
        return build_kernel(self.task, self.schedule).run


@dataclass(frozen=True)
class _Unscheduled:
    kernel: MapKernel | FusedKernel
    operands: tuple[tuple[str, AxisNumbers], ...]  # the type and strides of each
    target: Target
    threads: int

    def load(self) -> Repeater:
        views = [View(None, element, 0, dict(strides)) for element, strides in self.operands]
        entry = describe(_repeat_launch, (Index(None), self.kernel, views, self.threads), [])
        return objects.load_repeated(entry, self.target)


def _repeat_launch(
    calls: Ix, kernel: MapKernel | FusedKernel, views: list[View], threads: int
) -> None:
    for _ in loop(0, calls):
        launches.emit(kernel, views, threads)


def script_of(plan: LaunchPlan, target: Target, threads: int, arena: str) -> Script:
    writer = _Writer(plan, target, threads, Script(arena))
    for group in plan.groups:
        writer.script.calls.append(list(map(writer.call, group.launches)))
    return writer.script


@dataclass(frozen=True)
class _Writer:
    plan: LaunchPlan
    target: Target
    threads: int
    script: Script
    bands: dict[tuple[int, object], list[_Place]] = field(default_factory=dict)

    def call(self, launch: Launch) -> RehearsedCall:
        kernel, arguments = _at_typical_sizes(launch.kernel), launch.arguments
        special = self._special_places(kernel, arguments)
        places = [special.get(i) or self._place(each) for i, each in enumerate(arguments)]
        operands = [(each.element, _typical(tuple(each.strides.items()))) for each in arguments]
        views = [View(None, element, 0, dict(strides)) for element, strides in operands]
        if scratch := launches.scratch_of(kernel, views, self.target.isa, self.threads):
            name, size = ("scratch", len(self.script.calls)), size_of(scratch.element)
            self.script.transient[name] = max(
                scratch.count * size, self.script.transient.get(name, 0)
            )
            places.append((name, 0))
            operands.append((scratch.element, ()))
        if isinstance(kernel, LayerKernel) and isinstance(launch, BandLaunch):
            first = self.bands.setdefault((launch.node, kernel), places)  # and its constants
            places = [(name, at) for (name, _), (_, at) in zip(first, places, strict=True)]
            return RehearsedCall(_Tuned(kernel.task, kernel.schedule), places, launch.node)
        if isinstance(kernel, LayerKernel):
            return RehearsedCall(_Tuned(kernel.task, kernel.schedule), places)
        return RehearsedCall(
            _Unscheduled(kernel, tuple(operands), self.target, self.threads), places
        )

    def _special_places(
        self, kernel: LayerKernel | MapKernel | FusedKernel, arguments: Sequence[Argument]
    ) -> dict[int, _Place]:
        """Of packed weights and of tables, by their positions."""
        if isinstance(kernel, LayerKernel) and kernel.problem.constant_weights:
            size = packing.packed_size(kernel.plan) * size_of(kernel.problem.compute)
            return {1: (self._constant(size), 0)}
        places: dict[int, _Place] = {}
        if isinstance(kernel, MapKernel):
            for _, tables in kernel.sources(range(len(arguments))):
                for position, axis, _ in tables:
                    places[position] = self._table(arguments[position], axis, kernel.extents), 0
        return places

    def _table(self, table: Argument, axis: str, extents: AxisNumbers) -> BufferName:
        """One that the model computes is rehearsed as if it always named the first element."""
        blank = np.zeros(dict(extents)[axis] * typical(table.strides.get(axis, 1)), np.int64)
        values = blank if isinstance(table.memory, GraphTensor) else table.memory
        self.script.tables[name := ("table", len(self.script.tables))] = np.ascontiguousarray(
            values
        )
        return name

    def _place(self, argument: Argument) -> _Place:
        memory, size = argument.memory, size_of(argument.element)
        if not isinstance(memory, GraphTensor):
            return self._constant(memory.nbytes), size * typical(argument.offset)
        if room := self.plan.rooms.get(memory):
            self.script.transient["value", memory.number] = size * typical(room.count)
        else:
            self.script.lasting["value", memory.number] = size * typical(prod(memory.shape))
        return ("value", memory.number), size * typical(argument.offset)

    def _constant(self, size: int) -> BufferName:
        self.script.lasting[name := ("constant", len(self.script.lasting))] = size
        return name


def _typical(pairs: AxisNumbers) -> AxisNumbers:
    return tuple((axis, typical(number)) for axis, number in pairs)


def _at_typical_sizes(
    kernel: LayerKernel | MapKernel | FusedKernel,
) -> LayerKernel | MapKernel | FusedKernel:
    if isinstance(kernel, LayerKernel):
        return replace(kernel, problem=kernel.task.problem)
    if isinstance(kernel, MapKernel):
        kernel = replace(kernel, tables=tuple(map(_typical, kernel.tables)))
    return replace(kernel, extents=_typical(kernel.extents))
