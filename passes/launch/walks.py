"""The ways in which a norm or an elementwise kernel may go over its tensor.

A rule picks one, and the search of a network tries the others where the kernel stands.
"""

from dataclasses import replace
from math import prod
from typing import Protocol, Self, runtime_checkable

from tilestep.passes.launch.plan import FusedKernel, Launch, LaunchGroup, LaunchPlan, MapKernel
from tilestep.schedules.arrangement import Walk, WalkName, Ways
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import typical

_LEAST_BYTES = 32 << 10  # under which no race could tell two walks apart
WALKS: dict[WalkName, Walk] = {
    "backwards": Walk(is_backwards=True),
    "on one thread": Walk(is_alone=True),
    "rows in groups of 1": Walk(together=1),
    "rows in groups of 2": Walk(together=2),
    "rows in groups of 8": Walk(together=8),
}


@runtime_checkable
class ByRows(Protocol):
    def walked(self, walk: Walk) -> Self: ...


def other_walks(group: LaunchGroup, target: Target, threads: int) -> tuple[WalkName, ...]:
    kernels = [launch.kernel for launch in group.launches]
    maps = [kernel for kernel in kernels if isinstance(kernel, MapKernel)]
    rows = [x for x in kernels if isinstance(x, FusedKernel) and isinstance(x.fusion, ByRows)]
    if not kernels or len(maps) + len(rows) < len(kernels):
        return ()
    extents = [kernel.extents for kernel in maps] + [kernel.extents for kernel in rows]
    elements = max(prod(typical(n) for _, n in own) for own in extents)
    size = elements * size_of(group.result.element)
    return tuple(
        name
        for name, walk in WALKS.items()
        if size >= _LEAST_BYTES and (rows or not walk.together)
        if size > threads * target.l2 // 4 or not walk.is_backwards
        if (threads > 1 and size < target.l2) or not walk.is_alone
    )


def with_walks(plan: LaunchPlan, ways: Ways) -> LaunchPlan:
    def walked(group: LaunchGroup) -> LaunchGroup:
        if not ways or group.node is None or not (name := ways[group.node].walk):
            return group
        return replace(group, launches=tuple(_walked(x, WALKS[name]) for x in group.launches))

    return replace(plan, groups=tuple(map(walked, plan.groups)))


def _walked(launch: Launch, walk: Walk) -> Launch:
    kernel = launch.kernel
    if isinstance(kernel, MapKernel):
        kernel = replace(kernel, walk=walk)
    elif isinstance(kernel, FusedKernel) and isinstance(kernel.fusion, ByRows):
        kernel = replace(kernel, fusion=kernel.fusion.walked(walk))
    return replace(launch, kernel=kernel)
