"""Lets dense layers and attention multiply in 16 or 8 bits, with scales found at run time."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Protocol, runtime_checkable

import numpy as np

from tilestep.passes.graph.access import constant_access
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution, Fused, Fusion, Node
from tilestep.schedules.conv.problem import WEIGHT_AXES, Problem
from tilestep.schedules.conv.steps import (
    BLOCK_UNIT,
    WINOGRAD_TILE,
    SteppedProblem,
    Steps,
    may_be_stepped,
    may_be_tiled,
    real,
)
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.precisions import INT16_WINOGRAD, STEPPED_PRECISIONS

_FEW_PIXELS = 8  # with which a layer waits for its weights
_FEW_FOR_WINOGRAD = 64  # with which it waits for its larger, transformed weights


@runtime_checkable
class Narrowable(Protocol):
    """A fused kernel that multiplies."""

    def gains_by_int16(self, extents: Mapping[str, int]) -> bool: ...

    def in_int16(self, extents: Mapping[str, int], target: Target, bits: int) -> Fusion: ...


def precisions_for(node: Node) -> list[str]:
    """Those that may be faster. Narrow weights alone help only a layer that waits for them."""
    if isinstance(node, Fused) and isinstance(node.kernel, Narrowable):
        return ["int16", "int16-paired"] * node.kernel.gains_by_int16(node.extents)
    if not isinstance(node, Convolution):
        return []
    problem, extents = node.problem, node.typical_extents
    is_dense = problem.kind == Problem.kind and extents["c"] >= BLOCK_UNIT
    if not (is_dense and may_be_stepped(problem)):
        return []
    pixels = prod(extents[axis] for axis in "ndhw")
    # Winograd saves such a layer more products in f32 than 16 bits would.
    has_winograd = all(w.kernel > 2 and w.stride == 1 for w in problem.windows[1:])
    has_winograd &= pixels > _FEW_FOR_WINOGRAD
    by_image = {8: True, 14: not has_winograd, 16: not has_winograd, 32: pixels <= _FEW_PIXELS}
    offers = {name: by_image[image_bits] for name, (_, image_bits) in STEPPED_PRECISIONS.items()}
    offers[INT16_WINOGRAD] = may_be_tiled(problem) and pixels > _FEW_PIXELS
    return [name for name, is_offered in offers.items() if is_offered]


def weights_key(node: Node) -> str:
    """A layer's name wherever it occurs, and for as long as it keeps its weights."""
    if not isinstance(node, Convolution) or node.weights is None:
        return hashlib.sha256(node.origin.locations[0].encode()).hexdigest()[:16]
    values = np.ascontiguousarray(node.weights.value)
    return hashlib.sha256(values.reshape(-1).view(np.uint8).data).hexdigest()[:16]


def in_steps(graph: Graph, target: Target, choose: Callable[[Node], str]) -> Graph:
    """A layer stays as it is unless it is given one of its `precisions_for`."""

    def stepped(node: Node) -> Node:
        if not (offered := precisions_for(node)) or (name := choose(node)) not in offered:
            return node
        bits = STEPPED_PRECISIONS[name]
        if isinstance(node, Fused) and isinstance(node.kernel, Narrowable):
            return replace(node, kernel=node.kernel.in_int16(node.extents, target, bits[1]))
        assert isinstance(node, Convolution)
        steps = Steps.for_channels(node.problem.channels, *bits)
        tile = WINOGRAD_TILE * (name == INT16_WINOGRAD)
        return replace(node, problem=SteppedProblem.of(node.problem, steps, tile))

    return replace(graph, nodes=tuple(map(stepped, graph.nodes)))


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
