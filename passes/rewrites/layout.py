"""Chooses where each kernel's result lies, and from that the problem of each convolution.

Between kernels, channels lie last unless an arrangement names another layout, and nothing is ever
converted. A result that another op or the caller sees keeps the order of the source, and the
kernel that makes it writes it so.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeVar

import numpy as np

from tilestep.passes.graph.access import (
    Access,
    GraphTensor,
    Linear,
    constant_access,
    row_major,
    whole,
)
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Concat, Convolution, Node, Pointwise
from tilestep.schedules.arrangement import BLOCKED, Layouts
from tilestep.schedules.conv.blocks import Block
from tilestep.schedules.conv.problem import OUTPUT_AXES, WEIGHT_AXES, Operand, Problem
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import is_open, typical, unknowns_in

# With fewer channels than this, vectors are better spent on pixels.
_FEWEST_CHANNELS = 4
# Pixels that lie a multiple of this many bytes apart crowd into a few sets of the L1 cache.
_CROWDED_BYTES = 512
_WithSources = TypeVar("_WithSources", bound=Node)


@dataclass(frozen=True)
class _Form:
    axes: str  # from innermost to outermost
    gap: int  # bytes after each run of the innermost dimension
    suits: Callable[[int, int], bool]  # the channels, and the bytes of one of them
    is_blocked: bool = False  # one vector of channels lies innermost, and the others outside `d`


# Stored arrangements hold these names.
FORMS = {
    "channels last": _Form("kgwhdn", 0, lambda channels, _: 1 < channels < _FEWEST_CHANNELS),
    "channels first": _Form("whdkgn", 0, lambda channels, _: _FEWEST_CHANNELS <= channels < 16),
    "channels last, padded": _Form(
        "kgwhdn", CACHE_LINE, lambda channels, size: channels * size % _CROWDED_BYTES == 0
    ),
    BLOCKED: _Form("kgwhdn", 0, lambda _, size: size == size_of("f32"), is_blocked=True),
}


@dataclass(frozen=True)
class Placement:
    """A value lies in the buffer of `home`: itself, or the concatenation that it is part of."""

    home: GraphTensor
    room: tuple[int, ...]  # the shape of that buffer, gaps included
    strides: tuple[int, ...]
    offset: int = 0
    block: tuple[int, int] | None = None  # a dimension that lies in blocks, and their stride


class Layout:
    """`nodes` are the graph's, with their problems, and their constants laid out to suit."""

    def __init__(self, graph: Graph, layouts: Layouts = (), lanes: int = 16) -> None:
        """A block of channels has `lanes` of them."""
        self.graph, self._lanes = graph, lanes
        self.placements: dict[GraphTensor, Placement] = {}
        for number, node in enumerate(graph.nodes):
            if not node.origin.updates_memory and node.result.value not in self.placements:
                name = layouts[number] if layouts else None
                self.placements[node.result.value] = self._place(number, name)
        self.nodes = tuple(map(self._laid_out, graph.nodes))

    def address(self, access: Access) -> Linear:
        """The offset in its buffer, in elements."""
        address = access.flattened(self.strides(access))
        if access.is_constant or (placement := self.placements.get(access.value)) is None:
            return address
        if placement.block:
            dim, stride = placement.block
            block = Block(str(access.dims[dim].axis), self._lanes, stride)
            address += Linear({block.key: stride})
        return address + placement.offset

    def strides(self, access: Access) -> tuple[int, ...]:
        if access.is_constant:
            return row_major(access.shape)
        strides: tuple[int, ...] = self.placements.get(access.value, access.value).strides
        return strides

    def tables(self, access: Access) -> list[tuple[Access, str, int]]:
        """For each axis that is read through one: the table, the axis and the entries' scale."""
        tables: list[tuple[Access, str, int]] = []
        offsets: dict[tuple[str, int], Any] = {}
        for dim, (axis, table) in access.tables.items():
            stride = self.strides(access)[dim]
            if isinstance(table, Access):
                tables.append((table, axis, stride))
            else:
                scale, factor = (stride, 1) if is_open(stride) else (1, stride)
                offsets[axis, scale] = offsets.get((axis, scale), 0) + table * factor
        return tables + [
            (Access(table.astype(np.int32), "i32", (Linear.of(axis),)), axis, scale)
            for (axis, scale), table in offsets.items()
        ]

    def maps_of(self, node: Node) -> list[Pointwise]:
        """The node if it is pointwise, or its parts that no earlier kernel wrote in place."""
        if isinstance(node, Concat):
            return [part for part in node.parts if not self._is_in_place(part)]
        return [node] if isinstance(node, Pointwise) else []

    def alternatives(self, number: int) -> tuple[str, ...]:
        """The other layouts worth trying for a result that has a buffer to itself."""
        node = self.graph.nodes[number]
        value = node.result.value
        is_own = value in self.placements and self.placements[value].home == value
        if not isinstance(node, Convolution) or not is_own or value.is_seen:
            return ()
        channels, size = typical(node.extents["g"] * node.extents["k"]), size_of(node.result.type)
        has_pixels = prod(node.typical_extents[axis] for axis in "ndhw") > 1
        return tuple(
            name
            for name, form in FORMS.items()
            if has_pixels and form.suits(channels, size)
            if not form.is_blocked or self._dim_for_blocks(number) is not None
        )

    def _dim_for_blocks(self, number: int) -> int | None:
        """That of the channels, if they fill whole blocks and all readers can follow those."""
        result = (node := self.graph.nodes[number]).result
        channels = [dim for dim, index in enumerate(result.dims) if index.terms.keys() & {*"gk"}]
        if len(channels) != 1:
            return None
        (dim,), count = channels, result.shape[channels[0]]
        if is_open(count) or count % self._lanes or count == self._lanes:
            return None
        uses = [
            (user, access)
            for user in (node, *self.graph.readers_of(number))
            for access in (user.result, *user.reads)
            if access.reaches(result.value)
        ]
        return dim if all(_walks_whole(user, access, dim) for user, access in uses) else None

    def _is_in_place(self, part: Pointwise) -> bool:
        source = part.sources[0]
        placement = None if source.is_constant else self.placements.get(source.value)
        is_home = (
            placement is not None and placement.home == self.placements[part.result.value].home
        )
        return is_home and self.address(source) == self.address(part.result)

    def _place(self, number: int, name: str | None) -> Placement:
        node = self.graph.nodes[number]
        value, shape = node.result.value, node.result.shape
        if value.is_seen:
            return Placement(value, shape, row_major(shape))
        form = FORMS[name] if name else None
        order = self._preferred_order(node, form)
        if placement := self._inside_concat(number, order):
            return placement
        if form and form.is_blocked and (dim := self._dim_for_blocks(number)) is not None:
            samples = [d for d in order if "n" in node.result.dims[d].terms]
            order = [*samples, len(shape), *(d for d in order if d not in samples)]
            split = (*shape[:dim], self._lanes, *shape[dim + 1 :], shape[dim] // self._lanes)
            *inner, between = _strides(split, order)
            return Placement(value, shape, tuple(inner), block=(dim, between))
        if form and (live := [dim for dim in order if shape[dim] > 1]):
            gap = form.gap // size_of(node.result.type)
            shape = tuple(size + gap * (dim == live[-1]) for dim, size in enumerate(shape))
        return Placement(value, shape, _strides(shape, order))

    def _inside_concat(self, number: int, order: list[int]) -> Placement | None:
        """Its stretch of a concatenation, which may in turn lie in one that only pads it."""
        node, readers = self.graph.nodes[number], self.graph.readers[number]
        for reader, concat in ((i, self.graph.nodes[i]) for i in readers):
            if not isinstance(concat, Concat) or (home := concat.result.value).is_seen:
                continue
            part, room = _part_for(concat, node), concat.result.shape
            if part is not None and self._has_room_yet(concat, part):
                if home not in self.placements:
                    own = Placement(home, room, _strides(room, order))
                    self.placements[home] = self._inside_concat(reader, order) or own
                return replace(self.placements[home], offset=self.address(part.result).offset)
        return None

    def _has_room_yet(self, concat: Concat, part: Pointwise) -> bool:
        """Whether, when the part is computed, the whole's sizes are known and known to fit it."""
        shapes = [concat.result.shape, *(each.extents for each in concat.parts)]
        differing = sum(a != b for a, b in zip(shapes[0], part.extents.values(), strict=True))
        are_its_own = set(unknowns_in(shapes)) <= set(unknowns_in(part.extents)) and differing <= 1
        return are_its_own or self.graph.early.issuperset(unknowns_in(shapes))

    def _preferred_order(self, node: Node, form: _Form | None) -> list[int]:
        """The result's dimensions from outermost to innermost."""
        weights: Mapping[str, int] = {}
        dims = node.result.dims
        if isinstance(node, Convolution):
            if form or typical(node.extents["g"] * node.extents["k"]) >= _FEWEST_CHANNELS:
                axes = (form or FORMS["channels last"]).axes
                weights = {axis: rank for rank, axis in enumerate(axes)}
        else:
            # Follow the largest input, so that the loop over both is one stream.
            placed = [a for a in node.reads if not a.is_constant and a.value in self.placements]
            # One number for each sample would put the batch innermost.
            samples = [{*dim.terms} for dim in dims[:1]]
            placed = [a for a in placed if a.tables or a.axes not in samples]
            # The operands of a product say nothing of the axes that they lack.
            if placed and node.result.axes.issuperset(a for each in placed for a in each.axes):
                leader = max(placed, key=lambda access: len(access.axes) + len(access.tables))
                strides = self.strides(leader)
                weights = {axis: strides[dim] for dim, (axis, _) in leader.tables.items()}
                weights |= self.address(leader).terms
                weights = {axis: typical(n) for axis, n in weights.items() if typical(n)}

        def depth(position: int) -> float:
            known = [weights[axis] for axis in dims[position].terms if axis in weights]
            return min(known) if known else float("inf")

        # A repeated axis stays inside those before it, unless that would make it the innermost.
        depths = list(map(depth, range(len(dims))))
        for position in (i for i, own in enumerate(depths) if own == float("inf")):
            outer = (each for each in depths[:position] if each > min(depths))
            depths[position] = min(outer, default=depths[position])
        return sorted(range(len(dims)), key=depths.__getitem__, reverse=True)

    def _laid_out(self, node: Node) -> Node:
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

        def with_sources(part: _WithSources) -> _WithSources:
            return part.with_reads(lambda source: arranged(source, part.extents))

        if isinstance(node, Concat):
            return replace(node, parts=list(map(with_sources, node.parts)))
        if not isinstance(node, Convolution):
            return with_sources(node)
        problem, weights = node.problem, node.weights
        if weights and not problem.constant_weights:
            weights = arranged(weights, problem.weight_extents)
        extras = [arranged(x, {a: node.extents[a] for a in OUTPUT_AXES}) for x in node.extras]
        image = arranged(node.image, problem.image_extents)
        node = replace(node, image=image, weights=weights, extras=extras)
        return replace(node, problem=self._problem(node))

    def _problem(self, node: Convolution) -> Problem:
        problem = node.problem

        def operand(access: Access, extents: Mapping[str, int]) -> Operand:
            return Operand.of(access.type, extents, self.address(access).terms)

        weights = None if node.weights is None else operand(node.weights, problem.weight_extents)
        if node.weights and problem.constant_weights:
            weights = Operand.dense(node.weights.type, problem.weight_extents, WEIGHT_AXES)
        return replace(
            problem,
            image=operand(node.image, problem.image_extents),
            weights=weights,
            output=operand(node.result, problem.output_extents),
            extras=tuple(operand(extra, problem.output_extents) for extra in node.extras),
        )


def _walks_whole(node: Node, access: Access, dim: int) -> bool:
    """Whether one axis of the node runs over all of that dimension, and indexes nothing else."""
    axis = access.dims[dim].axis
    indexed = [a for index in access.dims for a in index.terms]
    indexed += [a for a, _ in access.tables.values()]
    if axis is None or dim in access.tables or indexed.count(axis) > 1:
        return False
    if isinstance(node, Convolution):
        is_whole = axis in "gck" and node.extents[axis] == access.shape[dim]
        return is_whole and access is not node.weights
    parts = node.parts if isinstance(node, Concat) else [node]
    return any(
        isinstance(part, Pointwise)
        and any(source is access for source in part.sources)
        and part.extents[axis] == access.shape[dim]
        and all(a != axis for source in part.sources for a, _ in source.tables.values())
        for part in parts
    )


def _strides(shape: tuple[int, ...], order: list[int]) -> tuple[int, ...]:
    live = [dim for dim in order if shape[dim] != 1]
    return tuple(
        prod(shape[inner] for inner in live[live.index(dim) + 1 :]) if dim in live else 0
        for dim in range(len(shape))
    )


def _part_for(concat: Concat, node: Node) -> Pointwise | None:
    """The stretch of a concatenation that `node` can write straight into."""
    only_pads = sum(bool(part.sources[0].axes) for part in concat.parts) == 1
    if concat.origin.block != node.origin.block or (isinstance(node, Concat) and not only_pads):
        return None
    entire, extents = whole(node.result.value)
    for part in concat.parts:
        source = part.sources[0]
        if source.reaches(entire.value) and (source.dims, part.extents) == (entire.dims, extents):
            return part
    return None
