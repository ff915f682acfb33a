"""Follows an access through ops that only re-index: reshapes, slices, transposes and padding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from tilestep.passes.graph.access import (
    Access,
    GraphTensor,
    Linear,
    literal_of,
    merge_dims,
    split_dim,
)
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Fusion, Node
from tilestep.passes.graph.ops import Cast, Loops, Op, Padding, Reshape, Slice
from tilestep.schedules.conv.problem import Extents, InnerWindow, Window
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import Formula
from tilestep.schedules.sizes import is_at_most, is_open


def reshaped(
    op: Reshape | Cast, access: Access, to: GraphTensor, extents: Mapping[str, int]
) -> Access | None:
    """The same elements in `to`, which is on the other side of a reshape."""
    if isinstance(op, Cast):
        return replace(access, value=to)
    shape, dims = to.shape, []
    if not op.has_known_sizes:
        return None
    if op.groups is None:
        parts = split_dim(merge_dims(access.dims, access.shape), shape, extents)
        return None if parts is None else Access(to, access.type, tuple(parts))
    if not op.groups:
        return Access(to, access.type, (Linear(),) * len(shape))
    for position, group in enumerate(op.groups):
        if len(shape) > len(access.dims):
            parts = split_dim(access.dims[position], [shape[i] for i in group], extents)
        else:
            parts = [merge_dims([access.dims[i] for i in group], [access.shape[i] for i in group])]
        if parts is None:
            return None
        dims += parts
    return Access(to, access.type, tuple(dims))


def loops_of(op: Loops, operand: int, access: Access) -> dict[str, Linear] | None:
    """The op's loop axes in terms of `access`, if the operand's map is a permutation."""
    pairs = list(zip(op.access(operand).dims, access.dims, strict=True))
    loops = {own.axis: dim for own, dim in pairs if own.axis}
    is_permutation = len(loops) == sum(own != Linear() for own, _ in pairs)
    return loops if is_permutation and all(o.axis or d == Linear() for o, d in pairs) else None


class Claim(NamedTuple):
    """Its node will run in place of the last of its ops."""

    ops: Sequence[Op]  # in program order
    node: Node


class FusedKernels(Protocol):
    """The kernels that stand for several ops. Their code belongs to a device."""

    def rows(self, formula: Formula, reduced: tuple[str, ...]) -> Fusion: ...

    def totals(self, kind: str, term: Formula, reduced: tuple[str, ...]) -> Fusion: ...

    def reach(self, side: str) -> Fusion: ...

    def append(self, keeps_rest: bool) -> Fusion: ...

    def attention(
        self, formulas: list[Formula], zeroes_nan: bool, sources: list[Access], extents: Extents
    ) -> Fusion:
        """The formulas are those of the query, the key, the value, the score and the epilogue."""


class Tracer:
    """A graph while one rewrite adds nodes to it."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.flow, self._nodes = graph, graph.flow, list[Node]()
        self.owned: set[Op] = set()  # ops that a kernel has taken over: their results are final
        self.read: set[GraphTensor | None] = set()  # what kernels read, which must therefore exist
        for node in graph.nodes:
            self._note(node)

    def take(self, claim: Claim | None) -> None:
        if claim is not None:
            locations = tuple(op.origin.locations[0] for op in claim.ops)
            numbers = tuple(op.number for op in claim.ops)
            origin = replace(claim.ops[0].origin, locations=locations, ops=numbers)
            self._note(replace(claim.node, origin=origin))

    def graph(self) -> Graph:
        nodes = sorted(self._nodes, key=lambda node: node.origin.ops[-1])
        return replace(self._graph, nodes=tuple(nodes))

    def _note(self, node: Node) -> None:
        self._nodes.append(node)
        self.owned.update(ops := [self.flow.ops[number] for number in node.origin.ops])
        self.read.update(access.value for access in node.reads if not access.is_constant)
        self.read.add(destination_of(ops[0]))

    def maker(self, value: GraphTensor | Array) -> Op | None:
        """Its producer, unless a kernel has taken that."""
        return None if (op := self.flow.producer(value)) in self.owned else op

    def node_of(self, value: GraphTensor) -> Node | None:
        return next((node for node in self._nodes if node.result.reaches(value)), None)

    def trace(self, access: Access, extents: Mapping[str, int]) -> Access:
        """Back to the value that really holds the data, or to constants."""
        while not access.is_constant and not access.tables:
            if (array := self.flow.constants.get(access.value)) is not None:
                return access if access.is_open(extents) else replace(access, value=array)
            if (before := _before(self.maker(access.value), access, extents)) is None:
                break
            access = before
        return access

    def scalar(self, value: GraphTensor) -> Array | None:
        """The one constant that a value is filled with."""
        extents = {str(i): size for i, size in enumerate(value.shape)}
        traced = self.trace(Access(value, "", tuple(map(Linear.of, extents))), extents)
        values = traced.along(extents) if traced.is_constant else None
        return values if values is not None and values.size == 1 else None

    def unpad(
        self,
        image: Access,
        windows: dict[str, Window],
        extents: Mapping[str, int],
        may_spread: bool,
    ) -> tuple[Access, dict[str, Window], str]:
        """The image before its padding, the windows over that, and the padding's value."""
        sizes = {axis: window.size for axis, window in windows.items()}
        image = self.trace(image, {**extents, **sizes})
        if not isinstance(op := self.maker(image.value), Padding):
            return image, windows, "0"
        fill = self.scalar(op.operands[1]) if op.fill is None else op.fill
        is_spread = any(step > 1 for _, step in op.layout)
        if fill is None or (is_spread and (not may_spread or fill.any())):
            return image, windows, "0"
        source, dims, inner = op.operands[0], list(image.dims), dict(windows)
        for position, (size, (before, spread)) in enumerate(
            zip(source.shape, op.layout, strict=True)
        ):
            dim = dims[position]
            if (before, spread, size) == (0, 1, image.shape[position]):
                continue
            axis = Linear(dim.terms).axis
            starts_inside = dim.offset != 0 and not is_at_most(dim.offset, before)
            if axis not in windows or starts_inside or size < 1:
                return image, windows, "0"
            old, pad = windows[axis], before - dim.offset
            if spread > 1 and is_open(pad, old.kernel):
                return image, windows, "0"
            window = Window(size, old.out, old.kernel, old.stride, old.dilation, pad, spread)
            has_no_more = before + (size - 1) * spread + 1 == image.shape[position]
            inner[axis] = inside(window) if has_no_more else window
            dims[position] = Linear.of(axis)
        sizes = {axis: window.size for axis, window in inner.items()}
        unpadded = Access(source, image.type, tuple(dims))
        return self.trace(unpadded, {**extents, **sizes}), inner, literal_of(fill, image.type)


def destination_of(op: Op) -> GraphTensor | None:
    """The tensor that its result must end up in, if any: a loop yields the buffers that it got."""
    return op.operands[-1] if op.results and op.origin.is_in_loop else None


def inside(window: Window) -> Window:
    """For a window that is known to end inside its input."""
    return window if window.ends_inside else InnerWindow(*vars(window).values())


def _before(op: Op | None, access: Access, extents: Mapping[str, int]) -> Access | None:
    if isinstance(op, Reshape | Cast):
        return reshaped(op, access, op.operands[0], extents)
    if isinstance(op, Slice) and op.dims is not None:
        source = Access(op.operands[0], access.type, op.dims)
        return source.substitute({str(i): dim for i, dim in enumerate(access.dims)})
    if isinstance(op, Loops) and op.copied:
        return op.copied.substitute(op.loops_at(access))
    return None
