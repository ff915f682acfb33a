"""Drops the nodes and the ops whose results nothing needs any more."""

from dataclasses import replace

from tilestep.passes.graph.access import Access, GraphTensor
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution, Node
from tilestep.passes.rewrites.fusion.tracing import destination_of


def without_dead_ops(graph: Graph) -> Graph:
    """From the back. It also marks the tensors that the remaining ops see."""
    flow, gone, needed, live = graph.flow, set[int](), set[GraphTensor](), list[Node]()
    owners = {number: node for node in graph.nodes for number in node.origin.ops}
    kept = {*flow.measured, *(destination_of(flow.ops[x.origin.ops[0]]) for x in graph.nodes)}

    def is_seen(value: GraphTensor) -> bool:
        return value in kept or any(user.number not in gone for user in flow.users(value))

    for op in reversed(flow.ops):
        is_live = any(value in needed or is_seen(value) for value in op.results)
        if (node := owners.get(op.number)) is not None:
            gone.add(op.number)
            is_live |= isinstance(node, Convolution) or not op.results
            if op.number == node.origin.ops[-1] and is_live:
                live.append(node)
                needed.update(access.value for access in node.reads if not access.is_constant)
        elif op.is_pure and not is_live and any(map(flow.users, op.results)):
            gone.add(op.number)

    def marked(access: Access) -> Access:
        return access.with_values(lambda value: replace(value, is_seen=is_seen(value)))

    nodes = (replace(x.with_reads(marked), result=marked(x.result)) for x in reversed(live))
    return replace(graph, nodes=tuple(nodes), gone=frozenset(gone))
