"""Loads and stores of pieces: a few neighbours along one axis, as a list of scalars.

A GPU computes on scalars. Vectors only make its accesses wider.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlir import ir

from tilestep.passes.gpu.kernels.calls import Storage, element_type, parameter
from tilestep.passes.mlir.kernels.arithmetic import select
from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Value,
    Values,
    choose,
    integer,
    op,
    type_of,
    value_of,
)

_UNSIGNED_LESS = 6
Position = Mapping[str, Ix]


@dataclass(frozen=True)
class GpuTensor:
    storage: Storage
    strides: Mapping[str, int]
    offset: int = 0

    def laid_out(self, strides: Mapping[str, int]) -> "GpuTensor":
        return replace(self, strides=strides)

    def along(self, axis: str, count: int) -> "Pieces":
        return Pieces(self, axis, count)

    def load(self, position: Position, axis: str = "", count: int = 1) -> Values:
        pieces = self.along(axis, count)
        return pieces.load(pieces.distance(position))

    def store(self, position: Position, axis: str, values: Values) -> None:
        pieces = self.along(axis, len(values))
        pieces.store(pieces.distance(position), values)


@dataclass(frozen=True)
class Pieces:
    """A tensor in which a position along `axis` counts pieces of `count` elements."""

    tensor: GpuTensor
    axis: str
    count: int

    @property
    def width(self) -> int:
        """Of its accesses: a whole piece if that is contiguous and aligned."""
        tensor = self.tensor
        others = (n for axis, n in tensor.strides.items() if axis != self.axis)
        is_aligned = all(n % self.count == 0 for n in (tensor.offset, *others))
        return self.count if is_aligned and tensor.strides.get(self.axis) == 1 else 1

    def distance(self, position: Position) -> Ix:
        """How far it lies from the first piece. Distances along different axes add up."""
        total: Ix = 0
        for axis, at in position.items():
            stride = self.tensor.strides.get(axis, 0) * (self.count if axis == self.axis else 1)
            total = total + at * (stride // self.width)
        return total

    def load(
        self, distance: Ix, is_inside: Condition = True, otherwise: Value | None = None
    ) -> Values:
        """Outside, it reads the first piece and drops it, which needs no branch."""
        if is_inside is False:
            return [otherwise] * self.count
        buffer = parameter(self.tensor.storage, self.width)
        places = self._places(choose(is_inside, distance, 0))
        values = [value for place in places for value in load_vector(buffer, place)]
        values = [select(is_inside, value, otherwise) for value in values]
        return values * (self.count // len(values))

    def store(self, distance: Ix, values: Values) -> None:
        buffer = parameter(self.tensor.storage, self.width, is_written=True)
        for lane, place in enumerate(self._places(distance)):
            store_vector(buffer, place, values[lane : lane + self.width])

    def _places(self, distance: Ix) -> list[Ix]:
        start = distance + self.tensor.offset // self.width
        stride = self.tensor.strides.get(self.axis, 0)
        lanes = self.count if self.width == 1 and stride else 1
        return [start + lane * stride for lane in range(lanes)]


def load_vector(buffer: Value, place: Ix) -> Values:
    kind = buffer.type.element_type
    loaded = op("memref.load", kind, buffer, value_of(place))
    if not isinstance(kind, ir.VectorType):
        return [loaded]
    lanes = (ir.DenseI64ArrayAttr.get([lane]) for lane in range(kind.shape[0]))
    return [op("vector.extract", kind.element_type, loaded, static_position=at) for at in lanes]


def store_vector(buffer: Value, place: Ix, values: Values) -> None:
    stored = values[0]
    if len(values) > 1:
        stored = op("vector.from_elements", element_type("f32", len(values)), *values)
    op("memref.store", None, stored, buffer, value_of(place))


def is_within(at: Ix, extent: int) -> Condition:
    """Whether `0 <= at < extent`, in one comparison."""
    if isinstance(at, int):
        return 0 <= at < extent
    operands = value_of(at), value_of(extent)
    return op("arith.cmpi", type_of("i1"), *operands, predicate=integer(_UNSIGNED_LESS))
