"""Brings weights back into a byte where their zero point had made them nine bits wide.

    Σ x·w    →    Σ x·(w − m) + m·Σ x

A layer of one filter gives each Σ x. Dot products of bytes are twice as fast as those of halves.
"""

from dataclasses import replace

import numpy as np

from tilestep.passes.graph.access import Access, GraphTensor, Linear, constant_access, row_major
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution, Node
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.formula import FormulaBuilder, identity

_FEWEST_FILTERS = 48  # with fewer, the further layer costs what the bytes save


def with_byte_weights(graph: Graph) -> Graph:
    nodes = (own for number, node in enumerate(graph.nodes) for own in _split(node, number))
    return replace(graph, nodes=tuple(nodes))


def _split(node: Node, number: int) -> list[Node]:
    if not (isinstance(node, Convolution) and node.weights and _is_worth_splitting(node)):
        return [node]
    weights = node.weights.value.astype(np.int32)
    low, high = (extreme(weights, (2, 3, 4, 5), keepdims=True) for extreme in (np.min, np.max))
    if (high - low).max() > 255:
        return [node]
    middle, extents = low + 128, node.extents | {"k": 1}
    shape = tuple(extents[axis] for axis in "ngdhw")
    dims = tuple(Linear() if extents[axis] == 1 else Linear.of(axis) for axis in "ngdhw")
    # The source's tensors count from 0, and late ones have -1.
    sums = Access(GraphTensor(-2 - number, shape, "i32", row_major(shape), False), "i32", dims)
    ones = constant_access(np.ones_like(weights[:, :1], np.int8), "i8", WEIGHT_AXES)
    problem = replace(node.problem, filters=1)
    summing = replace(node, extents=extents, result=sums, problem=problem, weights=ones)

    steps, extras = FormulaBuilder(), [*node.extras, sums]
    extras.append(constant_access(middle[:, :, 0, 0, 0, 0], "i32", "gk"))
    inputs = [steps.input(x.type, i) for i, x in enumerate([sums, *extras])]
    inputs[0] = steps.add(
        "arith.addi", "i32", inputs[0], steps.add("arith.muli", "i32", *inputs[-2:])
    )
    epilogue = steps.finish(steps.inline(node.problem.epilogue, inputs))
    narrow = constant_access((weights - middle).astype(np.int8), "i8", WEIGHT_AXES)
    return [
        summing.with_epilogue(identity("i32"), node.extras),
        replace(node, weights=narrow).with_epilogue(epilogue, extras),
    ]


def _is_worth_splitting(node: Convolution) -> bool:
    """Only under a zero point that the model computes: other layers keep their records."""
    problem, weights, origin = node.problem, node.weights, node.origin
    is_dynamic = any(x.type == "i8" and not (x.is_constant or x.axes) for x in node.extras)
    is_wide = weights is not None and problem.constant_weights and weights.type == "i16"
    has_bytes = node.image.type == "i8" and len(problem.widen_image) == 2
    is_free = not (origin.decided or origin.updates_memory)
    return is_dynamic and is_wide and has_bytes and is_free and problem.filters >= _FEWEST_FILTERS
