"""Tensors that are known only once a library has loaded its weights. All are then in f32."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from tilestep.passes.graph.access import Access, GraphTensor, row_major
from tilestep.schedules.elements import Array

# What a loader can compute. `library/c/packing.c` knows them by their positions.
OPERATIONS = (
    "copy",
    *(f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg")),
    *(f"math.{name}" for name in ("absf", "sqrt", "rsqrt", "exp", "log", "tanh")),
)


@dataclass(frozen=True, eq=False)
class Mapped:
    operation: str
    operands: tuple["Late", ...]  # each of the result's shape


@dataclass(frozen=True, eq=False)
class Joined:
    parts: tuple["Late", ...]
    axis: int


@dataclass(frozen=True, eq=False)
class Late:
    """A strided view of flat memory: a tensor of the file by its name, constants, or a result."""

    memory: str | Array | Mapped | Joined
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def whole(memory: str | Array | Mapped | Joined, shape: tuple[int, ...]) -> "Late":
        return Late(memory, shape, row_major(shape))

    @staticmethod
    def known(values: Array | float) -> "Late":
        array = np.asarray(values, np.float32)
        return Late.whole(array.ravel(), array.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def along(self, access: Access, extents: Mapping[str, int]) -> "Late":
        """As `Access.along`, for an access to this tensor."""
        flat = access.flattened(self.strides)
        strides = tuple(flat.terms.get(axis, 0) for axis in extents)
        shape = tuple(n if step else 1 for n, step in zip(extents.values(), strides, strict=True))
        return Late(self.memory, shape, strides, self.offset + flat.offset)

    def broadcast(self, shape: tuple[int, ...]) -> "Late":
        kept = (step * (size > 1) for size, step in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *kept))

    def reshaped(self, shape: tuple[int, ...]) -> "Late":
        if [n for n in shape if n > 1] == [n for n in self.shape if n > 1]:
            steps = (step for n, step in zip(self.shape, self.strides, strict=True) if n > 1)
            return replace(self, shape=shape, strides=tuple(n - 1 and next(steps) for n in shape))
        dense = self if self.is_dense else mapped("copy", self)
        return replace(dense, shape=shape, strides=row_major(shape))


def mapped(operation: str, *operands: Late) -> Late:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return Late.whole(Mapped(operation, tuple(each.broadcast(shape) for each in operands)), shape)


@dataclass(frozen=True)
class LateTensor(GraphTensor):
    """One that a rewrite made. As a layer's weights, it has `scales` for the groups and filters."""

    late: Late
    scales: Late


@dataclass(frozen=True)
class ExternalWeights:
    tensors: Mapping[str, Array]  # all that its file holds
    replaceable: frozenset[str]  # the others are built in as well, and must not change
    structure: str  # a digest of the rest of the model
    values: list[Late] = field(default_factory=list)  # that the module's placeholders stand for
