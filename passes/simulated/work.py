"""A network as plain data: what each of its kernels has to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from tilestep.passes.mlir.graph.access import Access, is_ranked, whole
from tilestep.passes.mlir.graph.marks import runs_as_loops
from tilestep.passes.mlir.graph.nodes import Concat, Node
from tilestep.passes.mlir.graph.shapes import FURTHER_COPY
from tilestep.passes.mlir.graph.structured import enclosing_function, operations_in
from tilestep.passes.mlir.network import Network
from tilestep.passes.simulated.terms import Chore
from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import typical


@dataclass(frozen=True)
class Work:
    locations: tuple[str, ...]  # of the ops that it stands for
    kernel: str
    what: Problem | Chore
    count: int = 1


def work_of(network: Network) -> list[Work]:
    """For a dynamic model, at its typical sizes."""
    layout = network.layout(())
    graph, nodes = network.graph, layout.nodes
    sites, kernels = {site.node: site for site in network.sites}, {n.ops[-1] for n in nodes}
    found = []
    with graph.reading():
        for number, node in enumerate(nodes):
            if _is_counted(node.ops[0]):
                site, places = sites.get(number), tuple(map(graph.location_of, node.ops))
                running = layout.maps_of(node) if isinstance(node, Concat) else [node]
                what = site.task.problem if site else _chore_of(running)
                found.append(Work(places, str(node), what, site.count if site else 1))
        for op in operations_in(graph.module):
            if op not in kernels and runs_as_loops(op, graph) and _is_counted(op):
                chore = Chore(_elements_of_loops(op), 0, is_scalar=True)
                found.append(Work((graph.location_of(op),), f"loops: {op.name}", chore))
    return found


def _is_counted(op: Any) -> bool:
    return FURTHER_COPY not in enclosing_function(op).attributes


def _elements(access: Access) -> int:
    return prod(map(typical, access.shape))


def _elements_of_loops(op: Any) -> int:
    """Of its largest tensor. A loop that carries none walks those that it reads and writes."""
    own = [x for x in (*op.operands, *op.results) if is_ranked(x)]
    inside = (x for each in operations_in(op) for x in each.operands if is_ranked(x))
    return max((_elements(whole(x)[0]) for x in own or inside), default=1)


def _chore_of(nodes: Sequence[Node]) -> Chore:
    moved = sum(
        # A gather reads little of its table.
        min(prod(node.typical_extents.values()), _elements(x)) * size_of(x.type)
        for node in nodes
        for x in (node.result, *node.reads)
    )
    return Chore(sum(node.operations for node in nodes), moved)
