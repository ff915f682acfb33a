"""The launch plan: a graph under one arrangement, as kernels on flat memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TypeVar

from tilestep.passes.graph.access import GraphTensor
from tilestep.passes.graph.graph import Ends
from tilestep.passes.graph.nodes import Fusion
from tilestep.passes.loader.signature import Op
from tilestep.schedules.arrangement import BY_RULE, Walk
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import Formula, instructions_of
from tilestep.schedules.protocols import FamilyPlan
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

AxisNumbers = tuple[tuple[str, int], ...]  # a number for each axis
_Own = TypeVar("_Own")


@dataclass(frozen=True, eq=False)
class Argument:
    """Element `position` lies at `offset` plus each `position[axis] × strides[axis]`."""

    memory: GraphTensor | Array
    element: str
    offset: int
    strides: Mapping[str, int]


@dataclass(frozen=True)
class _Kernel:
    # Then it has a last argument of two zeros, which it raises to how far its result reaches.
    notes_range: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class LayerKernel(_Kernel):
    """Its arguments are the image, the weights, the output and the extras.

    A pooling has the image in place of weights. Constant weights lie on their six logical axes,
    for each device to pack as its plan needs them.
    """

    problem: Problem  # whose sizes may be open, where the task's are typical
    task: Task
    schedule: Schedule
    # If it must first make its image by this, the inputs follow the extras. The first lies as the
    # image does, and the others are single numbers.
    rounding: Formula = ()

    @property
    def plan(self) -> FamilyPlan:
        return resolve(self.task, self.schedule)


@dataclass(frozen=True)
class MapKernel(_Kernel):
    """Its arguments are the result, and then each source followed by its tables."""

    extents: AxisNumbers
    formula: Formula
    tables: tuple[
        AxisNumbers, ...
    ]  # for each source: the axis of each table, and its entries' scale
    walk: Walk = BY_RULE

    def operations(self, extents: Mapping[str, int]) -> float:
        """About how many instructions it takes, were each for one element."""
        return prod(extents.values()) * (1 + instructions_of(self.formula))

    def sources(self, arguments: Sequence[_Own]) -> list[tuple[_Own, list[tuple[_Own, str, int]]]]:
        """From a device's own forms of the arguments: each source with its tables."""
        rest = iter(arguments[1:])
        return [(next(rest), [(next(rest), *pair) for pair in own]) for own in self.tables]


@dataclass(frozen=True)
class FusedKernel(_Kernel):
    """Its arguments are the result and the sources."""

    extents: AxisNumbers
    fusion: Fusion

    def operations(self, extents: Mapping[str, int]) -> float:
        return self.fusion.operations(extents)


@dataclass(frozen=True)
class Launch:
    kernel: LayerKernel | MapKernel | FusedKernel
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class LaunchGroup:
    """The launches of one node, or of copies that one needs. There may be none."""

    node: int | None
    block: int
    op: Op
    launches: tuple[Launch, ...]
    result: GraphTensor  # that they write, or write a part of
    is_read: bool  # by later launches


@dataclass(frozen=True)
class Room:
    element: str
    count: int


@dataclass(frozen=True)
class LaunchPlan:
    groups: tuple[LaunchGroup, ...]
    rooms: Mapping[GraphTensor, Room]  # of the tensors that it makes. It is given all others
    functions: tuple[Ends, ...] = ()  # if its graph is closed
