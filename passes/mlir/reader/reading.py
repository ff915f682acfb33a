"""The way back from a fused graph to the ops of the module that it was read from."""

from mlir import ir

from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.graph.ops import Loops
from tilestep.passes.mlir.reader.dimensions import Dimensions
from tilestep.passes.mlir.reader.reader import Reader, Skipped
from tilestep.passes.mlir.reader.sizing import Sizing
from tilestep.passes.mlir.source import Source
from tilestep.passes.rewrites.fusion.layers import recognise
from tilestep.passes.rewrites.fusion.tracing import Tracer


class Reading:
    """Node `i` of the graph stands for `ops[i]`."""

    def __init__(self, reader: Reader, graph: Graph) -> None:
        self.reader = reader
        self.ops = [[reader.ops[i] for i in node.origin.ops] for node in graph.nodes]
        # To be erased, users before their producers.
        self.obsolete = dict.fromkeys(reader.ops[i] for i in sorted(graph.gone, reverse=True))
        layers = {x.origin.ops[0]: x for x in graph.nodes if isinstance(x, Convolution)}
        self.layers: list[tuple[ir.Operation, Convolution]] = [
            (reader.ops[i], layers[i]) for i in sorted(layers)
        ]
        self.skipped = [
            Skipped(op.name, op.origin.locations[0], str(graph.refused[op.number]))
            for op in graph.flow.ops
            if op.number in graph.refused and not op.origin.is_repeated
        ]


def lone_layer(module: ir.Operation) -> tuple[Convolution, int]:
    """Its last op, with the position of the image among the operands. Raises Unsupported."""
    graph = Reader(module, Source("", module), Sizing(Dimensions(module, {}), set(), [])).graph
    if not isinstance(op := graph.flow.ops[-1], Loops):
        raise graph.refused[op.number]
    node = recognise(op, Tracer(graph))
    return node, op.operands.index(node.image.value)
