"""What a source computes, one op at a time, before anything is fused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tilestep.passes.graph.access import Access, GraphTensor, Linear, Unsupported, access_to
from tilestep.passes.graph.late import Late
from tilestep.passes.graph.nodes import Origin
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import Formula


@dataclass(frozen=True, eq=False)
class Op:
    """Unless it is of a kind below, nothing is known of it but what it reads and makes."""

    number: int  # its place in program order
    name: str
    origin: Origin
    operands: tuple[GraphTensor, ...]
    captured: tuple[GraphTensor, ...]  # what its scalar body reads besides, once for each use
    results: tuple[GraphTensor, ...]
    is_pure: bool
    is_free: bool  # to become any kind of kernel, as few ops in loops are

    @property
    def result(self) -> GraphTensor:
        return self.results[0]


@dataclass(frozen=True, eq=False)
class Cast(Op):
    """Its result is its operand, with more or fewer of the sizes declared."""


@dataclass(frozen=True, eq=False)
class Reshape(Op):
    groups: tuple[tuple[int, ...], ...] | None  # of dimensions, each merged or split by itself
    has_known_sizes: bool


@dataclass(frozen=True, eq=False)
class Slice(Op):
    dims: tuple[Linear, ...] | None  # its operand's, if they are linear in the result's "0", "1" …


@dataclass(frozen=True, eq=False)
class Padding(Op):
    layout: tuple[tuple[int, int], ...]  # where each dimension of its operand starts, and its step
    fill: Array | None  # without one, it writes over its second operand


@dataclass(frozen=True, eq=False)
class Joining(Op):
    dim: int


@dataclass(frozen=True, eq=False)
class Unpacking(Op):
    """`(steps - zeros) × scales`, of constants. It holds them with their blocks along the rows."""

    steps: Array
    zeros: Array
    scales: Array
    block: int
    axis: int  # of the result, along which the blocks lie
    may_round: bool  # whether a product may round each block of its other operand to bytes


class Indexing:
    """Loop axes are named "0", "1" and so on. The last operand is the one result."""

    operands: Sequence[Any]
    maps: Sequence[tuple[Linear, ...]]
    axes: Sequence[str]
    used: Sequence[int]  # the inputs that its body reads
    extents: dict[str, int]

    def axes_of(self, operand: int) -> set[str]:
        return {axis for dim in self.maps[operand] for axis in dim.terms}

    @cached_property
    def is_elementwise(self) -> bool:
        axes = [dim.axis for dim in self.maps[-1] if dim != Linear()]
        reduced = (axis for axis in self.axes if axis not in axes)
        is_permutation = None not in axes and len(set(axes)) == len(axes)
        return is_permutation and all(self.extents[axis] == 1 for axis in reduced)

    @property
    def reduces(self) -> bool:
        return self.axes_of(-1) != set(self.axes)

    @property
    def is_product(self) -> bool:
        """Whether it reduces over two indexed operands, as every convolution does."""
        return sum(bool(self.axes_of(i)) for i in self.used) >= 2 and self.reduces

    @property
    def factors(self) -> list[int]:
        """The inputs that its body reads, short of scalars."""
        return [i for i in self.used if self.maps[i]]

    def access(self, operand: int) -> Access:
        """Axes of extent 1 are left out."""
        live = {axis: Linear.of(axis) for axis, extent in self.extents.items() if extent != 1}
        return access_to(self.operands[operand], [x.substitute(live) for x in self.maps[operand]])


class Term(NamedTuple):
    formula: Formula
    sources: list[Access]  # by input


@dataclass(frozen=True, eq=False)
class Loops(Op, Indexing):
    """Any linalg op with linear maps. In place of a term, it may hold why it has none."""

    maps: Sequence[tuple[Linear, ...]]
    axes: Sequence[str]
    used: Sequence[int]
    extents: dict[str, int]
    copied: Access | None  # what it only moves, as a transpose, a broadcast or a fill does
    mapping: Term | str  # of one element, with all that is constant folded
    reduction: Term | str  # whose first inputs are the total so far and the `factors`
    is_relayout: bool  # a copy that becomes a kernel even where only layers do
    # If it appends to a cache, whether zeros follow the new rows or they are written over the past.
    # It then captures the starts, the past and the new rows.
    append: Literal["before zeros", "over"] | None

    def loops_at(self, result: Access) -> dict[str, Linear]:
        """The loops that compute the element of its result at this access."""
        pairs = zip(self.maps[-1], result.dims, strict=True)
        return {own.axis: dim for own, dim in pairs if own.axis}


def known(term: Term | str) -> Term:
    if isinstance(term, str):
        raise Unsupported(term)
    return term


@dataclass(frozen=True, eq=False)
class Dataflow:
    ops: tuple[Op, ...] = ()
    constants: Mapping[GraphTensor, Array] = field(default_factory=dict)
    late: Mapping[GraphTensor, Late] = field(default_factory=dict)
    measured: frozenset[GraphTensor] = frozenset()  # whose sizes are asked of them at run time

    def producer(self, value: GraphTensor | Array) -> Op | None:
        return self._producers.get(value) if isinstance(value, GraphTensor) else None

    def users(self, value: GraphTensor) -> list[Op]:
        """Once for each use."""
        return self._users.get(value, [])

    @cached_property
    def captured(self) -> set[GraphTensor]:
        return {value for op in self.ops for value in op.captured}

    @cached_property
    def _producers(self) -> dict[GraphTensor, Op]:
        return {result: op for op in self.ops for result in op.results}

    @cached_property
    def _users(self) -> dict[GraphTensor, list[Op]]:
        users: dict[GraphTensor, list[Op]] = {}
        for op in self.ops:
            for value in (*op.operands, *op.captured):
                users.setdefault(value, []).append(op)
        return users
