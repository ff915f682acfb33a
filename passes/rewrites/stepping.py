"""Lets dense layers of f32 multiply in steps of 16 or 8 bits, with scales found at run time."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from tilestep.passes.graph.access import constant_access
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution
from tilestep.schedules.conv.problem import WEIGHT_AXES, Problem
from tilestep.schedules.conv.steps import BLOCK_UNIT, SteppedProblem, Steps, may_be_stepped, real
from tilestep.schedules.precisions import STEPPED_PRECISIONS

_FEW_PIXELS = 8  # with which a layer waits for its weights
_FEW_FOR_WINOGRAD = 64  # with which it waits for its larger, transformed weights


def precisions_for(node: Convolution) -> list[str]:
    """Those that may be faster. Narrow weights alone help only a layer that waits for them."""
    problem, extents = node.problem, node.typical_extents
    is_dense = problem.kind == Problem.kind and extents["c"] >= BLOCK_UNIT
    if not (is_dense and may_be_stepped(problem)):
        return []
    pixels = prod(extents[axis] for axis in "ndhw")
    # Winograd saves such a layer more products in f32 than 16 bits would.
    has_winograd = all(w.kernel > 2 and w.stride == 1 for w in problem.windows[1:])
    has_winograd &= pixels > _FEW_FOR_WINOGRAD
    return [
        name
        for name, (_, image_bits) in STEPPED_PRECISIONS.items()
        if {8: True, 16: not has_winograd, 32: pixels <= _FEW_PIXELS}[image_bits]
    ]


def weights_key(node: Convolution) -> str:
    """A layer's name wherever it occurs, and for as long as it keeps its weights."""
    assert node.weights is not None
    values = np.ascontiguousarray(node.weights.value)
    return hashlib.sha256(values.reshape(-1).view(np.uint8).data).hexdigest()[:16]


def in_steps(graph: Graph, choose: Callable[[Convolution], str]) -> Graph:
    """A layer stays as it is unless it is given one of its `precisions_for`."""

    def stepped(node: Convolution) -> Convolution:
        if not (offered := precisions_for(node)) or (name := choose(node)) not in offered:
            return node
        steps = Steps.for_channels(node.problem.channels, *STEPPED_PRECISIONS[name])
        return replace(node, problem=SteppedProblem.of(node.problem, steps))

    return graph.with_layers(stepped)


def with_real_weights(graph: Graph) -> Graph:
    """For a device that has no kernel for packed weights."""

    def widened(node: Convolution) -> Convolution:
        if not isinstance(problem := node.problem, SteppedProblem) or node.weights is None:
            return node
        values = real(node.weights.value, problem.channels)
        return replace(
            node, problem=problem.plain, weights=constant_access(values, "f32", WEIGHT_AXES)
        )

    return graph.with_layers(widened)
