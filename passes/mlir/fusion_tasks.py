"""The fused kernels of a graph that are tuned. They are no part of a network's arrangement."""

from collections.abc import Mapping
from dataclasses import replace

from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution, Fused
from tilestep.passes.launch.plan import FusedKernel, Launch, LaunchPlan
from tilestep.passes.mlir.kernels.fused import TunedFusion
from tilestep.schedules.conv.opening import at_typical_sizes
from tilestep.schedules.conv.problem import AnyTask, Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.protocols import FamilyPlan


def fusion_tasks(graph: Graph, target: Target, threads: int) -> dict[int, AnyTask]:
    """By their nodes' numbers. One is cold if the network's weights flush the cache."""
    layers = (node for node in graph.nodes if isinstance(node, Convolution))
    weights = sum(at_typical_sizes(node.problem).weight_bytes for node in layers)
    return {
        i: Task(node.kernel.workload(node.typical_extents), target, threads, weights > target.l3)
        for i, node in enumerate(graph.nodes)
        if isinstance(node, Fused) and isinstance(node.kernel, TunedFusion)
        if min(node.typical_extents.values()) > 0
    }


def with_plans(whole: LaunchPlan, plans: Mapping[int, FamilyPlan]) -> LaunchPlan:
    def planned(launch: Launch, node: int) -> Launch:
        kernel = launch.kernel
        assert isinstance(kernel, FusedKernel) and isinstance(kernel.fusion, TunedFusion)
        return replace(launch, kernel=replace(kernel, fusion=kernel.fusion.planned(plans[node])))

    groups = (
        replace(group, launches=tuple(planned(each, group.node) for each in group.launches))
        if group.node is not None and group.node in plans
        else group
        for group in whole.groups
    )
    return replace(whole, groups=tuple(groups))
