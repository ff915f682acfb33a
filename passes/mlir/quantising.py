"""Moves the two passes of a dynamic quantisation into the kernels before and after them.

    make(x); range(x); round(x); multiply(bytes)    →    make(x) and note; round(x) and multiply

Tasks, records and arrangements are those of the separate kernels, and so are the results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilestep.passes.graph.access import GraphTensor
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
from tilestep.passes.mlir.kernels.append import Append
from tilestep.passes.mlir.kernels.attention import Attention
from tilestep.passes.mlir.kernels.dot import gains_by_rounding
from tilestep.passes.mlir.kernels.elementwise import merge_axes
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.reach import Reach
from tilestep.passes.mlir.kernels.rows import Rows
from tilestep.passes.mlir.kernels.stepped_attention import SteppedAttention
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.launches import plan_of
from tilestep.schedules.formula import constant

_CLEARING = MapKernel((("side", 2),), constant("i32", 0), ())


def with_fused_quantising(plan: LaunchPlan) -> LaunchPlan:
    groups, rooms = list(plan.groups), dict(plan.rooms)
    for number, group in enumerate(plan.groups):
        if len(group.launches) == 1 and group.result in rooms:
            _round_in_reader(groups, number)
    for number, group in enumerate(groups):
        if len(group.launches) == 1:
            _note_in_maker(groups, rooms, number)
    return replace(plan, groups=tuple(groups), rooms=rooms)


def _note_in_maker(groups: list[LaunchGroup], rooms: dict[GraphTensor, Room], number: int) -> None:
    group = groups[number]
    kernel, (result, *sources) = group.launches[0].kernel, group.launches[0].arguments
    if not (isinstance(kernel, FusedKernel) and isinstance(reach := kernel.fusion, Reach)):
        return
    searched = _elements(sources[0], dict(kernel.extents))
    makers = (
        at
        for at, each in enumerate(groups[:number])
        if each.block == group.block and each.result in rooms and _is_in(sources[0], each.result)
        if each.launches and _watchable(each.launches[-1]) == searched
    )
    if (at := next(makers, None)) is None:
        return
    *before, making = groups[at].launches
    if not making.kernel.notes_range:
        # Below the numbers of the tensors that rewrites of the graph make.
        tensor = GraphTensor(-2 - len(groups) - number, (2,), "i32", (1,), False)
        rooms[tensor], ends = Room("i32", 2), Argument(tensor, "i32", 0, {"side": 1})
        making = Launch(replace(making.kernel, notes_range=True), (*making.arguments, ends))
        groups[at] = replace(groups[at], launches=(*before, Launch(_CLEARING, (ends,)), making))
    noted, ends = replace(reach, is_noted=True), making.arguments[-1]
    reading = Launch(
        replace(kernel, fusion=noted), (result, replace(ends, strides={reach.side: 1}))
    )
    groups[number] = _doing(group, noted.describe({}), reading)


def _watchable(launch: Launch) -> object:
    """The elements that it writes, if it is sure to store each through the view of its result."""
    kernel = launch.kernel
    if isinstance(kernel, LayerKernel):
        is_ours = emitter_of(kernel.plan).__module__.startswith(f"{__package__}.kernels.")
        return is_ours and _elements(launch.arguments[2], kernel.problem.output_extents)
    writes_all = isinstance(kernel, MapKernel) or isinstance(
        kernel.fusion, Rows | Attention | SteppedAttention
    )
    return writes_all and _elements(launch.arguments[0], dict(kernel.extents))


def _round_in_reader(groups: list[LaunchGroup], number: int) -> None:
    """In the first, which leaves the bytes for any others."""
    group = groups[number]
    kernel, (result, *sources) = group.launches[0].kernel, group.launches[0].arguments
    if not (isinstance(kernel, MapKernel) and _is_rounding(kernel, result, sources)):
        return
    readers = [
        (at, launch, position)
        for at, later in enumerate(groups)
        for launch in later.launches
        for position, argument in enumerate(launch.arguments)
        if at != number and _is_in(argument, group.result)
    ]
    if group.result.is_seen or not readers:
        return
    (at, launch, position), *others = readers
    layer, reader = launch.kernel, groups[at]
    if not isinstance(layer, LayerKernel) or position or any(x[0] == at for x in others):
        return
    rounded = _elements(result, dict(kernel.extents))
    is_whole = _elements(launch.arguments[0], layer.problem.image_extents) == rounded
    is_near = at > number and reader.block == group.block and len(reader.launches) == 1
    # A cache may be the floats, and may be appended to where it lies.
    between = (each.kernel for other in groups[number:at] for each in other.launches)
    is_near &= not any(isinstance(x, FusedKernel) and isinstance(x.fusion, Append) for x in between)
    plan = plan_of(layer, layer.task.threads)
    if is_whole and is_near and gains_by_rounding(layer.plan, plan, is_only_reader=not others):
        fused = Launch(replace(layer, rounding=kernel.formula), (*launch.arguments, *sources))
        groups[at] = _doing(reader, f"{reader.op.kernel}, rounding", fused)
        groups[number] = _doing(group, "left to a layer")


def _doing(group: LaunchGroup, name: str, *launches: Launch) -> LaunchGroup:
    return replace(group, launches=launches, op=replace(group.op, kernel=name))


def _is_rounding(kernel: MapKernel, result: Argument, sources: Sequence[Argument]) -> bool:
    """Of floats that lie as their bytes do, under numbers that come at run time."""
    if result.element != "i8" or len(sources) < 2 or any(kernel.tables):
        return False
    floats, *numbers = sources
    lies_alike = (floats.element, floats.strides) == ("f32", result.strides)
    return lies_alike and not any(each.strides for each in numbers)


def _is_in(argument: Argument, tensor: GraphTensor) -> bool:
    return isinstance(argument.memory, GraphTensor) and argument.memory == tensor


def _elements(argument: Argument, extents: Mapping[str, int]) -> object:
    """Equal for two arguments only if they reach the same ones."""
    view = View(None, argument.element, 0, argument.strides)
    merged = merge_axes({axis: n for axis, n in extents.items() if view.stride(axis)}, view, [])
    memory = argument.memory if isinstance(argument.memory, GraphTensor) else object()
    steps = [(n, view.stride(axis)) for axis, n in merged.items()]
    return memory, argument.offset, steps, {*argument.strides} - {*extents}
