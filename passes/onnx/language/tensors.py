"""Tensors, whose sizes may be symbolic and whose elements may be known."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

import numpy as np
from numpy.typing import ArrayLike

from tilestep.passes.onnx.language.elements import F64, I64, DType, Refusal, arithmetic_type
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    cast,
    clamp,
    equal,
    lift,
    maximum,
    product,
    settled,
)
from tilestep.passes.onnx.language.writer import current_writer, tensor_type
from tilestep.schedules.elements import Array
from tilestep.schedules.limits import MOST_TENSOR_BYTES

Place = Size | Sequence[Size]  # of an element: one index, or one for each axis
MOST_LISTED = 32  # elements that are followed one by one, as those of a shape are
_LARGEST_SIZE = 1 << 40


class Tensor:
    """A value of the function, or `known`: an array of constants, or of scalar expressions."""

    def __init__(
        self, shape: Sequence[Size], dtype: DType, name: str = "", known: Array | None = None
    ) -> None:
        self.shape = tuple(map(settled, shape))
        self.dtype, self.known, self._name = dtype, known, name
        self.origin: object = None  # see `origins.py`
        self.doubtful: tuple[int, ...] = ()  # axes that may be absent: see `squeezed.py`
        self.number = next(current_writer().numbers)
        if any(isinstance(size, int) and size < 0 for size in self.shape):
            raise Refusal(f"it would make a tensor of shape {self}")

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) or "()"

    def __getitem__(self, position: Place) -> Scalar:
        """The element, widened if it is a 16-bit float. The position must be in bounds."""
        indices = list(map(lift, position if isinstance(position, Sequence) else [position]))
        if len(indices) != self.rank:
            raise Refusal(f"it takes a tensor of rank {len(indices)}, not one of shape {self}")
        element: Operand | None = None
        if self.known is not None and self.known.size:
            if self.known.size == 1 or not any(self.known.strides):
                element = self.known.flat[0]
            elif all(index.op == "constant" for index in indices):
                element = self.known[tuple(index.literal for index in indices)]
        if element is None:
            element = Scalar("load", self.dtype, indices, tensor=self)
        return cast(lift(element, self.dtype), arithmetic_type(self.dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def array(self) -> Array | None:
        """Its elements, if all are constants."""
        return None if self.known is None or self.known.dtype == object else self.known

    @property
    def holds_sizes(self) -> bool:
        """Whether it may be part of shape arithmetic, which is followed element by element."""
        is_short = isinstance(self.size, int) and self.size <= MOST_LISTED and self.rank <= 1
        return self.known is not None or (self.dtype == I64 and is_short)

    @property
    def type(self) -> str:
        return tensor_type(self.shape, self.dtype)

    @property
    def value(self) -> str:
        """Its name in the function. A known tensor is emitted on first use."""
        writer = current_writer()
        if name := self._name or writer.recall(self):
            return name
        if self.array is not None:
            return writer.remember(self, writer.constant(self.array))
        elements = ", ".join(writer.stored(cast(each, self.dtype)) for each in self.elements())
        return writer.remember(self, writer.emit(f"tensor.from_elements {elements} : {self.type}"))

    def elements(self) -> list[Scalar]:
        if (shape := static_shape(self.shape)) is None:
            raise Refusal("the length of one of its parameters is known only at run time")
        return [self[position] for position in np.ndindex(shape)]

    def only(self) -> Scalar:
        """The element of a tensor that has one."""
        require(equal(self.size, 1), f"it takes a single value, not a tensor of shape {self}")
        return self[[0] * self.rank]


def static_shape(shape: Sequence[Size]) -> tuple[int, ...] | None:
    sizes = tuple(size for size in map(settled, shape) if isinstance(size, int))
    return sizes if len(sizes) == len(shape) else None


def constant(values: ArrayLike, dtype: DType | None = None) -> Tensor:
    array = np.asarray(values, dtype)
    return Tensor(array.shape, array.dtype, known=array)


def listed(elements: Sequence[Operand], dtype: DType, shape: Sequence[int] | None = None) -> Tensor:
    scalars = [cast(each, dtype) for each in elements]
    known = np.empty(len(scalars), object)
    known[:] = scalars
    return from_known(known if shape is None else known.reshape(shape), dtype)


def from_known(known: Array, dtype: DType) -> Tensor:
    if known.dtype == object and all(each.op == "constant" for each in known.flat):
        known = np.array([each.literal for each in known.flat], dtype).reshape(known.shape)
    return Tensor(known.shape, dtype, known=known)


def opaque(
    name: str, shape: Sequence[Size | None], dtype: DType, labels: Sequence[str] = ()
) -> Tensor:
    """A value whose sizes are new symbols where they are None. `labels` are the model's names."""
    tensor = Tensor((), dtype, name)
    tensor.shape = tuple(
        Scalar("dim", I64, (), (i, *labels[i : i + 1]), bounds=(0, _LARGEST_SIZE), tensor=tensor)
        if size is None
        else settled(size)
        for i, size in enumerate(shape)
    )
    return tensor


def require(condition: Operand, complaint: str) -> None:
    """Refuse the model now, or else a call, unless the condition holds."""
    test = lift(condition)
    if test.op != "constant":
        current_writer().check(test, complaint)
    elif not test:
        raise Refusal(complaint)


def conform(x: Tensor, shape: Sequence[Size], complaint: str) -> Tensor:
    """`x` under a shape that must equal its own."""
    writer = current_writer()
    if len(shape) != x.rank:
        raise Refusal(complaint)
    if x.shape == tuple(shape):
        return x
    for own, wanted in zip(x.shape, map(settled, shape), strict=True):
        require(equal(own, wanted), complaint)
        for symbol, number in ((own, wanted), (wanted, own)):
            if isinstance(symbol, Scalar) and isinstance(number, int) and not writer.is_nested:
                writer.fixed_sizes[symbol] = number
    return relabel(x, shape)


def relabel(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` under a shape that is known to equal its own."""
    if x.shape == tuple(shape):
        return x
    return Tensor(shape, x.dtype, value_as(x, tensor_type(shape, x.dtype)))


def value_as(x: Tensor, kind: str) -> str:
    if kind == x.type:
        return x.value
    return current_writer().emit(f"tensor.cast {x.value} : {x.type} to {kind}")


def bounded(count: Scalar) -> Scalar:
    """A count that comes from data as a size, whose arithmetic then cannot overflow."""
    require(count <= MOST_TENSOR_BYTES, "its sizes are too large")
    return clamp(count, 0, MOST_TENSOR_BYTES)


def require_sizes(shape: Sequence[Size]) -> None:
    """Sizes that come from data may be anything. No allocation refuses those of a fused tensor."""
    sizes = list(map(lift, shape))
    for size in sizes:
        require(size >= 0, "a size is negative")
    if any(size.bounds[1] > 2**62 for size in sizes):
        count = reduce(mul, (cast(maximum(size, 1), F64) for size in sizes))
        require(count <= float(MOST_TENSOR_BYTES), "its sizes are too large")


def empty(shape: Sequence[Size], dtype: DType) -> Tensor:
    writer = current_writer()
    sizes = [size for size in map(settled, shape) if isinstance(size, Scalar)]
    require_sizes(shape)
    text = f"tensor.empty({', '.join(map(writer.index, sizes))}) : {tensor_type(shape, dtype)}"
    return Tensor(shape, dtype, writer.emit(text))
