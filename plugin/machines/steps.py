"""From a model's ops and their costs to the steps that a placement deals out."""

from collections.abc import Sequence
from itertools import pairwise
from math import inf

import networkx as nx

from tilestep.plugin.machines.file import MachineFile
from tilestep.plugin.machines.timings import DeviceCosts, KernelCost
from tilestep.schedules.flow import Flow, FlowOp
from tilestep.search.placement import Division, OpGroup, PlacedValue


def grouped(flow: Flow, costs: Sequence[DeviceCosts]) -> list[list[FlowOp]]:
    """In an order in which they can run. No cut parts a kernel, or a value of unknown size."""
    numbers = {op.location: i for i, op in enumerate(flow.ops)}
    makers = {name: i for i, op in enumerate(flow.ops) for name in op.makes}
    graph = nx.DiGraph()
    graph.add_nodes_from(numbers.values())
    for i, op in enumerate(flow.ops):
        for name in filter(makers.__contains__, op.reads):
            graph.add_edge(makers[name], i)
            if name not in flow.sizes:
                graph.add_edge(i, makers[name])
    timed = set()
    for kernel in (kernel for device in costs for kernel in device.kernels):
        timed.update(own := [numbers[x] for x in kernel.work.locations if x in numbers])
        graph.add_edges_from(edge for a, b in pairwise(own) for edge in ((a, b), (b, a)))
    # An op that takes no time is a view, which the kernel that reads it looks through.
    for view in sorted(graph.nodes - timed):
        if len(readers := list(graph.successors(view)) or list(graph.predecessors(view))[:1]) == 1:
            graph.add_edges_from([(view, readers[0]), (readers[0], view)])
    steps = nx.condensation(graph)
    members = {step: sorted(own) for step, own in steps.nodes("members")}
    order = nx.lexicographical_topological_sort(steps, lambda step: members[step][-1])
    return [[flow.ops[i] for i in members[step]] for step in order]


def kernels_of(groups: Sequence[Sequence[FlowOp]], device: DeviceCosts) -> list[list[KernelCost]]:
    steps = {op.location: i for i, group in enumerate(groups) for op in group}
    found: list[list[KernelCost]] = [[] for _ in groups]
    for kernel in device.kernels:
        # One that belongs to no op copies a result, or runs in a function that is called.
        found[next((steps[x] for x in kernel.work.locations if x in steps), -1)].append(kernel)
    return found


def refusal_of(group: Sequence[FlowOp], device: DeviceCosts) -> str | None:
    places = "", *(op.location for op in group)
    return next((device.refusals[place] for place in places if place in device.refusals), None)


def division_of(
    flow: Flow, groups: Sequence[Sequence[FlowOp]], costs: Sequence[DeviceCosts], file: MachineFile
) -> Division:
    makers = {name: i for i, group in enumerate(groups) for op in group for name in op.makes}
    readers: dict[str, dict[int, None]] = {name: {} for name in (*flow.inputs, *makers)}
    for i, group in enumerate(groups):
        for name in (name for op in group for name in op.reads if makers.get(name) != i):
            readers[name][i] = None
    values = [
        PlacedValue(flow.sizes.get(name, 0), makers.get(name), [*own], name in flow.outputs)
        for name, own in readers.items()
        if own or name in flow.outputs
    ]
    steps, by_device = [], [kernels_of(groups, device) for device in costs]
    for i, group in enumerate(groups):
        alive = sum(
            x.size for x in values if (x.maker or 0) <= i and (x.is_output or i <= max(x.readers))
        )
        stored = sum({name: size for op in group for name, size in op.constants.items()}.values())
        own = [kernels[i] for kernels in by_device]
        seconds = [
            inf if refusal_of(group, device) else sum(kernel.seconds for kernel in kernels)
            for device, kernels in zip(costs, own, strict=True)
        ]
        weights = [stored + sum(kernel.grown for kernel in kernels) for kernels in own]
        working = [alive + max((x.scratch for x in kernels), default=0) for kernels in own]
        steps.append(OpGroup(seconds, weights, working))
    return Division(steps, values, [device.memory for device in file.devices], file.links)
