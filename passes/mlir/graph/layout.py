"""Chooses where each kernel's result lies, and from that the problem of each convolution.

Between kernels, channels lie last and nothing is ever converted. Only a result that another op
or the caller sees keeps the order of the source, and the kernel that makes it writes it so.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from mlir import ir

from tilestep.passes.mlir.graph.access import (
    DYNAMIC,
    Access,
    Linear,
    constant_access,
    row_major,
    whole,
)
from tilestep.passes.mlir.graph.graph import Graph
from tilestep.passes.mlir.graph.memrefs import strides_of
from tilestep.passes.mlir.graph.nodes import Concat, Convolution, Node, Pointwise
from tilestep.schedules.conv.problem import OUTPUT_AXES, WEIGHT_AXES, Operand, Problem

# With fewer channels than this, vectors are better spent on pixels.
_FEWEST_CHANNELS = 4


@dataclass(frozen=True)
class Placement:
    """A value lies in the buffer of `home`: itself, or the concatenation that it is part of."""

    home: Any
    strides: tuple[int, ...]
    offset: int = 0


class Layout:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.placements: dict[Any, Placement] = {}
        for node in graph.nodes:
            if node.ops[-1].results and node.result.value not in self.placements:
                self.placements[node.result.value] = self._place(node)
            self._arrange_constants(node)
            if isinstance(node, Convolution):
                node.problem = self._problem(node)

    def address(self, access: Access) -> Linear:
        """The offset in its buffer, in elements."""
        offset = 0
        if not access.is_constant and access.value in self.placements:
            offset = self.placements[access.value].offset
        return access.flattened(self.strides(access)) + offset

    def strides(self, access: Access) -> tuple[int, ...]:
        if not access.is_constant:
            if access.value in self.placements:
                return self.placements[access.value].strides
            if isinstance(access.value.type, ir.MemRefType):
                return tuple(strides_of(access.value)[0])
        return row_major(access.shape)

    def is_in_place(self, part: Pointwise) -> bool:
        source = part.sources[0]
        placement = None if source.is_constant else self.placements.get(source.value)
        is_home = placement is not None and placement.home == part.result.value
        return is_home and self.address(source) == self.address(part.result)

    def _place(self, node: Node) -> Placement:
        value, shape = node.result.value, node.result.shape
        if self._graph.escapes(value):
            return Placement(value, row_major(shape))
        order = self._preferred_order(node)
        for concat in self._graph.flow.successors(node):
            part = _part_for(concat, node)
            if part is None or self._graph.escapes(concat.result.value):
                continue
            home = concat.result.value
            self.placements.setdefault(home, Placement(home, _strides(concat.result.shape, order)))
            strides = self.placements[home].strides
            return Placement(home, strides, part.result.flattened(strides).offset)
        return Placement(value, _strides(shape, order))

    def _preferred_order(self, node: Node) -> list[int]:
        """The result's dimensions from outermost to innermost."""
        weights: Mapping[str, int] = {}
        if isinstance(node, Convolution):
            if node.extents["g"] * node.extents["k"] >= _FEWEST_CHANNELS:
                weights = {axis: rank for rank, axis in enumerate("kgwhdn")}
        else:
            # Follow the largest input, so that the loop over both is one stream.
            placed = [a for a in node.reads if not a.is_constant and a.value in self.placements]
            if placed:
                leader = max(placed, key=lambda access: len(access.axes) + len(access.tables))
                strides = self.strides(leader)
                weights = {axis: strides[dim] for dim, (axis, _) in leader.tables.items()}
                weights |= self.address(leader).terms
        shape, dims = node.result.shape, node.result.dims

        def depth(position: int) -> float:
            known = [weights[axis] for axis in dims[position].terms if axis in weights]
            return min(known) if known and shape[position] != DYNAMIC else float("inf")

        return sorted(range(len(dims)), key=depth, reverse=True)

    def _arrange_constants(self, node: Node) -> None:
        """Lay each constant out as the result is, and keep only the part that is read."""
        written = self.address(node.result).terms

        def arranged(access: Access, extents: Mapping[str, int]) -> Access:
            if not access.is_constant:
                return access
            axes = sorted(extents, key=lambda axis: written.get(axis, 0), reverse=True)
            values = access.along({axis: extents[axis] for axis in axes})
            return constant_access(
                np.ascontiguousarray(values).reshape(values.shape), access.type, axes
            )

        if isinstance(node, Convolution):
            extents = node.static_extents
            node.extras = [arranged(x, {a: extents[a] for a in OUTPUT_AXES}) for x in node.extras]
            node.image = arranged(node.image, node.problem.image_extents)
            if node.weights is not None and not node.problem.constant_weights:
                node.weights = arranged(node.weights, node.problem.weight_extents)
        for copy in node.parts if isinstance(node, Concat) else [node]:
            if isinstance(copy, Pointwise):
                copy.sources = [arranged(source, copy.static_extents) for source in copy.sources]

    def _problem(self, node: Convolution) -> Problem:
        problem = node.problem

        def operand(access: Access, extents: Mapping[str, int]) -> Operand:
            return Operand.of(access.type, extents, self.address(access).terms)

        weights = None if node.weights is None else operand(node.weights, problem.weight_extents)
        if problem.constant_weights:
            weights = Operand.dense(problem.compute, problem.weight_extents, WEIGHT_AXES)
        return replace(
            problem,
            image=operand(node.image, problem.image_extents),
            weights=weights,
            output=operand(node.result, problem.output_extents),
            extras=tuple(operand(extra, problem.output_extents) for extra in node.extras),
        )


def _strides(shape: tuple[int, ...], order: list[int]) -> tuple[int, ...]:
    live = [dim for dim in order if shape[dim] != 1]
    return tuple(
        prod(shape[inner] for inner in live[live.index(dim) + 1 :]) if dim in live else 0
        for dim in range(len(shape))
    )


def _part_for(concat: Node, node: Node) -> Pointwise | None:
    """The stretch of a concatenation that `node` can write straight into."""
    if not isinstance(concat, Concat) or isinstance(node, Concat) or concat.dynamic_axis:
        return None
    if concat.ops[0].block != node.ops[-1].block:
        return None
    entire, extents = whole(node.result.value)
    for part in concat.parts:
        source = part.sources[0]
        is_own = not source.is_constant and source.value == entire.value
        if is_own and (source.dims, part.extents) == (entire.dims, extents):
            return part
    return None
