"""The ways in which a norm or an elementwise kernel may go over its tensor.

A rule picks one, and the search of a network tries the others where the kernel stands.
"""

from dataclasses import replace
from math import prod
from typing import Protocol, Self, runtime_checkable

from tilestep.passes.launch.plan import FusedKernel, Launch, LaunchGroup, LaunchPlan, MapKernel
from tilestep.schedules.arrangement import ALONE, BACKWARDS, ROWS_TOGETHER, WALKS, Layouts, Walk
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import typical

_LEAST_BYTES = 32 << 10  # under which no race could tell two walks apart


@runtime_checkable
class ByRows(Protocol):
    def walked(self, walk: Walk) -> Self: ...


def other_walks(group: LaunchGroup, target: Target, threads: int) -> tuple[str, ...]:
    kernels = [launch.kernel for launch in group.launches]
    maps = [kernel for kernel in kernels if isinstance(kernel, MapKernel)]
    rows = [x for x in kernels if isinstance(x, FusedKernel) and isinstance(x.fusion, ByRows)]
    if not kernels or len(maps) + len(rows) < len(kernels):
        return ()
    extents = [kernel.extents for kernel in maps] + [kernel.extents for kernel in rows]
    elements = max(prod(typical(n) for _, n in own) for own in extents)
    size = elements * size_of(group.result.element)
    wanted = {BACKWARDS: size > threads * target.l2 // 4, ALONE: threads > 1 and size < target.l2}
    wanted |= dict.fromkeys(ROWS_TOGETHER, bool(rows))
    return tuple(name for name, is_wanted in wanted.items() if is_wanted and size >= _LEAST_BYTES)


def with_walks(plan: LaunchPlan, layouts: Layouts) -> LaunchPlan:
    def walked(group: LaunchGroup) -> LaunchGroup:
        if not layouts or group.node is None or not (walk := WALKS.get(layouts[group.node] or "")):
            return group
        return replace(group, launches=tuple(_walked(launch, walk) for launch in group.launches))

    return replace(plan, groups=tuple(map(walked, plan.groups)))


def _walked(launch: Launch, walk: Walk) -> Launch:
    kernel = launch.kernel
    if isinstance(kernel, MapKernel):
        kernel = replace(kernel, walk=walk)
    elif isinstance(kernel, FusedKernel) and isinstance(kernel.fusion, ByRows):
        kernel = replace(kernel, fusion=kernel.fusion.walked(walk))
    return replace(launch, kernel=kernel)
