"""A network as plain data: what each of its kernels has to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from mlir import ir

from tilestep.passes.graph.access import Access, whole
from tilestep.passes.launch.plan import Launch, LayerKernel
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.reader.access import is_ranked, operations_in
from tilestep.passes.mlir.reader.marks import runs_as_loops
from tilestep.passes.mlir.reader.shapes import FURTHER_COPY
from tilestep.passes.mlir.reader.structured import enclosing_function
from tilestep.passes.simulated.terms import Chore
from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.elements import size_of
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import typical


@dataclass(frozen=True)
class CountedWork:
    locations: tuple[str, ...]  # of the ops that it stands for
    kernel: str
    what: Problem | Chore
    count: int = 1


def work_of(network: Network) -> list[CountedWork]:
    """For a dynamic model, at its typical sizes."""
    nodes, reader = network.graph.nodes, network.reading.reader
    sites = {site.node: site for site in network.sites}
    kernels = {ops[-1] for ops in network.reading.ops}
    found = []
    for group in network.launch_plan(lambda _: Schedule()).groups:
        if group.node is not None and not (node := nodes[group.node]).origin.is_repeated:
            site = sites.get(group.node)
            what = site.task.problem if site else _chore_of(group.launches)
            count = site.count if site else 1
            found.append(CountedWork(node.origin.locations, group.op.kernel, what, count))
    with reader.reading():
        for op in operations_in(reader.module):
            if op not in kernels and runs_as_loops(op, network.reading) and _is_counted(op):
                chore = Chore(_elements_of_loops(op), 0, is_scalar=True)
                found.append(CountedWork((reader.location_of(op),), f"loops: {op.name}", chore))
    return found


def _is_counted(op: ir.Operation) -> bool:
    return FURTHER_COPY not in enclosing_function(op).attributes


def _elements(access: Access) -> int:
    return prod(map(typical, access.shape))


def _elements_of_loops(op: ir.Operation) -> int:
    """Of its largest tensor. A loop that carries none walks those that it reads and writes."""
    own = [x for x in (*op.operands, *op.results) if is_ranked(x)]
    inside = (x for each in operations_in(op) for x in each.operands if is_ranked(x))
    return max((_elements(whole(x)[0]) for x in own or inside), default=1)


def _chore_of(launches: Sequence[Launch]) -> Chore:
    operations = moved = 0.0
    for launch in launches:
        kernel = launch.kernel
        assert not isinstance(kernel, LayerKernel)
        extents = {axis: typical(extent) for axis, extent in kernel.extents}
        operations += kernel.operations(extents)
        for each in launch.arguments:
            # A gather reads little of its table.
            held = prod(map(typical, each.memory.shape))
            moved += min(prod(extents.values()), held) * size_of(each.element)
    return Chore(operations, moved)
