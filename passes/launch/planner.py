"""The one walk from a graph's nodes to launches."""

from collections.abc import Mapping
from math import prod

from tilestep.passes.graph.access import Access, GraphTensor
from tilestep.passes.graph.graph import Assembled, Box, Copy, Ends
from tilestep.passes.graph.nodes import Convolution, Fused, Node, Pointwise
from tilestep.passes.launch.plan import (
    Argument,
    FusedKernel,
    Launch,
    LaunchGroup,
    LaunchPlan,
    LayerKernel,
    MapKernel,
    Room,
)
from tilestep.passes.loader.signature import Op
from tilestep.passes.rewrites.layout import Layout
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import identity
from tilestep.schedules.schedule import Schedule


def launch_plan(layout: Layout, layers: Mapping[int, tuple[Task, Schedule]]) -> LaunchPlan:
    """`layers` holds the task and the schedule of each convolution, by its node's number."""
    planner = _Planner(layout)
    for number, node in enumerate(layout.nodes):
        planner.add(number, node, layers.get(number))
    functions = tuple(
        Ends(each.block, each.inputs, tuple(planner.memory(x, each.block) for x in each.results))
        for each in layout.graph.functions
    )
    return LaunchPlan(tuple(planner.groups), planner.rooms, functions)


class _Planner:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._block = layout, 0
        self.groups: list[LaunchGroup] = []
        self.rooms: dict[GraphTensor, Room] = {}

    def add(self, number: int, node: Node, layer: tuple[Task, Schedule] | None) -> None:
        self._block = node.origin.block
        if placement := self._layout.placements.get(node.result.value):
            self.rooms.setdefault(placement.home, Room(node.result.type, prod(placement.room)))
        launches = list(map(self._map, self._layout.maps_of(node)))
        if isinstance(node, Convolution):
            assert layer is not None
            accesses = node.image, node.weights or node.image, node.result, *node.extras
            launches.append(Launch(LayerKernel(node.problem, *layer), self._arguments(*accesses)))
        if isinstance(node, Fused):
            kernel = FusedKernel(tuple(node.extents.items()), node.kernel)
            launches.append(Launch(kernel, self._arguments(node.result, *node.sources)))
        op = Op(node.origin.locations[0], str(node))
        home = placement.home if placement else node.result.value
        written = home, bool(self._layout.graph.readers[number])
        self.groups.append(LaunchGroup(number, self._block, op, tuple(launches), *written))

    def memory(self, value: GraphTensor | Array, block: int) -> GraphTensor | Array:
        """What really holds it. The copies that make it are launched when it is first needed."""
        if not isinstance(value, GraphTensor):
            return value
        if placement := self._layout.placements.get(value):
            return placement.home
        source = self._layout.graph.derived.get(value)
        if source is not None and not isinstance(source, Assembled):
            return self.memory(source, block)
        if source is not None and value not in self.rooms:
            self.rooms[value] = Room(value.element, prod(value.shape))
            launches = tuple(self._copy(each, block) for each in source.copies)
            op = Op(source.location, source.op)
            self.groups.append(LaunchGroup(None, block, op, launches, value, True))
        return value

    def _map(self, node: Pointwise) -> Launch:
        tables = list(map(self._layout.tables, node.sources))
        reads = ((x, *(t for t, _, _ in own)) for x, own in zip(node.sources, tables, strict=True))
        scales = tuple(tuple((axis, scale) for _, axis, scale in own) for own in tables)
        kernel = MapKernel(tuple(node.extents.items()), node.formula, scales)
        return Launch(kernel, self._arguments(node.result, *(x for each in reads for x in each)))

    def _copy(self, copy: Copy, block: int) -> Launch:
        def argument(box: Box) -> Argument:
            strides = {str(i): n for i, n in enumerate(box.strides) if copy.sizes[i] > 1}
            return Argument(self.memory(box.tensor, block), box.tensor.element, box.offset, strides)

        extents = tuple((str(i), size) for i, size in enumerate(copy.sizes))
        kernel = MapKernel(extents, identity(copy.target.tensor.element), ((),))
        return Launch(kernel, (argument(copy.target), argument(copy.source)))

    def _arguments(self, *accesses: Access) -> tuple[Argument, ...]:
        return tuple(
            Argument(self.memory(access.value, self._block), access.type, at.offset, at.terms)
            for access, at in zip(accesses, map(self._layout.address, accesses), strict=True)
        )
