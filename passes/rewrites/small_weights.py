"""Marks the layers whose weights have 7 bits, as a quantiser's `reduce_range` leaves them.

A CPU without VNNI can then multiply bytes too.
"""

from dataclasses import replace

from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution
from tilestep.schedules.conv.problem import SMALL_WEIGHT


def with_small_weights_marked(graph: Graph) -> Graph:
    return graph.with_layers(_marked)


def _marked(node: Convolution) -> Convolution:
    problem, weights = node.problem, node.weights
    if not (weights and problem.constant_weights and node.image.type == weights.type == "i8"):
        return node
    is_small = -SMALL_WEIGHT <= weights.value.min() <= weights.value.max() <= SMALL_WEIGHT
    return replace(node, problem=replace(problem, has_small_weights=bool(is_small)))
