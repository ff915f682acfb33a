"""A network: its nodes in the order in which they run, and what lies around them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilestep.passes.graph.access import GraphTensor, Unsupported
from tilestep.passes.graph.nodes import Convolution, Node
from tilestep.passes.graph.ops import Dataflow
from tilestep.schedules.elements import Array


@dataclass(frozen=True)
class Box:
    """Some elements of a tensor that lies row by row."""

    tensor: GraphTensor
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Copy:
    sizes: tuple[int, ...]
    source: Box
    target: Box


@dataclass(frozen=True)
class Assembled:
    """A tensor that an op makes by copies alone, as a slice or a padding does."""

    location: str
    op: str
    copies: tuple[Copy, ...]


@dataclass(frozen=True)
class Ends:
    """Of one public function."""

    block: int
    inputs: tuple[GraphTensor, ...]
    results: tuple[GraphTensor | Array, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """It is closed if it has `functions`: then nothing but its nodes and copies needs to run."""

    nodes: tuple[Node, ...]
    early: frozenset[str] = frozenset()  # the unknown sizes that are settled before any node runs
    functions: tuple[Ends, ...] = ()
    # What each other tensor is: another one reshaped, a constant, or the result of copies.
    derived: Mapping[GraphTensor, GraphTensor | Array | Assembled] = field(default_factory=dict)
    flow: Dataflow = field(default_factory=Dataflow)  # the plain ops, some of which nodes stand for
    gone: frozenset[int] = frozenset()  # the numbers of the ops that no longer run
    refused: Mapping[int, Unsupported] = field(default_factory=dict)  # products that are no layer

    @cached_property
    def readers(self) -> tuple[tuple[int, ...], ...]:
        """For each node, the numbers of those that read its result."""
        found: dict[GraphTensor, dict[int, None]] = {}
        for number, node in enumerate(self.nodes):
            for access in node.reads:
                if not access.is_constant:
                    found.setdefault(access.value, {})[number] = None
        return tuple(
            () if node.origin.updates_memory else tuple(found.get(node.result.value, ()))
            for node in self.nodes
        )

    def readers_of(self, number: int) -> list[Node]:
        return [self.nodes[reader] for reader in self.readers[number]]

    def with_layers(self, change: Callable[[Convolution], Convolution]) -> "Graph":
        nodes = (change(node) if isinstance(node, Convolution) else node for node in self.nodes)
        return replace(self, nodes=tuple(nodes))


Rewrite = Callable[[Graph], Graph]


def rewritten(graph: Graph, steps: Iterable[tuple[bool, Rewrite]]) -> Graph:
    """Each step comes with whether it applies."""
    for applies, rewrite in steps:
        graph = rewrite(graph) if applies else graph
    return graph
