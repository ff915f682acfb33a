"""How a loop nest indexes a value: each dimension as a linear function of the loop axes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from math import prod
from typing import Any

import numpy as np

from tilestep.schedules.elements import ELEMENTS, Array, is_float
from tilestep.schedules.sizes import exact_quotient, is_at_most, is_open


class Unsupported(Exception):
    """An op stays as it is, for this reason."""


@dataclass(frozen=True)
class GraphTensor:
    """A value that is known only at run time. A scalar has no dimensions."""

    number: int
    shape: tuple[int, ...] = field(compare=False)
    element: str = field(compare=False)  # or its whole type, if no kernel can take that
    strides: tuple[int, ...] = field(compare=False)  # in the source
    is_seen: bool = field(compare=False)  # by the caller, or by an op that is no node

    @property
    def span(self) -> int:
        """Elements from the first to the last, as it lies in the source."""
        sides = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in sides) if all(self.shape) else 0


@singledispatch
def sizes_of(value: GraphTensor | Array) -> tuple[int, ...]:
    """A reader registers its own kind of value."""
    return tuple(value.shape)


@singledispatch
def element_in(value: GraphTensor) -> str:
    if value.element not in ELEMENTS:
        raise Unsupported(f"it works on {value.element}")
    return value.element


@dataclass(frozen=True)
class Linear:
    terms: Mapping[str, int] = field(default_factory=dict)
    offset: int = 0

    @staticmethod
    def of(axis: str) -> "Linear":
        return Linear({axis: 1})

    def __add__(self, other: "Linear | int") -> "Linear":
        if not isinstance(other, Linear):
            return Linear(self.terms, self.offset + other)
        axes = {**self.terms, **other.terms}
        terms = {a: self.terms.get(a, 0) + other.terms.get(a, 0) for a in axes}
        return Linear({a: n for a, n in terms.items() if n}, self.offset + other.offset)

    def __mul__(self, factor: int) -> "Linear":
        return Linear(
            {a: n * factor for a, n in self.terms.items() if factor}, self.offset * factor
        )

    def substitute(self, axes: Mapping[str, "Linear"]) -> "Linear":
        """Axes that are not named become 0."""
        return sum(
            (axes[a] * n for a, n in self.terms.items() if a in axes), Linear({}, self.offset)
        )

    @property
    def axis(self) -> str | None:
        """The axis, if this is nothing but one."""
        is_plain = list(self.terms.values()) == [1] and not self.offset
        return next(iter(self.terms)) if is_plain else None


@dataclass(frozen=True, eq=False)
class Access:
    value: Any  # an array of constants, or a `GraphTensor`, or a value of what is being read
    type: str
    dims: tuple[Linear, ...]
    # For a dimension that is read through a table: the axis that indexes the table, and the table.
    tables: Mapping[int, tuple[str, "Array | Access"]] = field(default_factory=dict)
    shape: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", sizes_of(self.value))

    @property
    def is_constant(self) -> bool:
        return isinstance(self.value, np.ndarray)

    def reaches(self, value: object) -> bool:
        return not self.is_constant and bool(self.value == value)

    def is_open(self, extents: Mapping[str, int]) -> bool:
        """Whether it is known only at run time which elements it reaches."""
        numbers = (n for dim in self.dims for n in (dim.offset, *dim.terms.values()))
        return is_open(*numbers, *(extents[axis] for axis in self.axes))

    @property
    def axes(self) -> set[str]:
        return {axis for dim in self.dims for axis in dim.terms}

    def substitute(self, axes: Mapping[str, Linear]) -> "Access":
        return replace(self, dims=tuple(dim.substitute(axes) for dim in self.dims))

    def with_values(self, change: Callable[[Any], GraphTensor]) -> "Access":
        """Its tables' too. Constants stay."""
        tables = {
            dim: (axis, table.with_values(change) if isinstance(table, Access) else table)
            for dim, (axis, table) in self.tables.items()
        }
        value = self.value if self.is_constant else change(self.value)
        return Access(value, self.type, self.dims, tables)

    def flattened(self, strides: Sequence[int]) -> Linear:
        return sum((dim * stride for dim, stride in zip(self.dims, strides, strict=True)), Linear())

    def along(self, extents: Mapping[str, int]) -> Array:
        """The constants, with one dimension an axis. Where they do not vary, its length is 1."""
        array: Array = self.value
        flat = self.flattened(array.strides)
        shape = [extent if flat.terms.get(axis) else 1 for axis, extent in extents.items()]
        cuts: Any = (*(slice(dim.offset, None) for dim in self.dims), ...)
        strides = [flat.terms.get(axis, 0) for axis in extents]
        raw = array[cuts].view(f"u{array.itemsize}")  # NumPy's striding does not know bf16
        return np.lib.stride_tricks.as_strided(raw, shape, strides, writeable=False).view(
            array.dtype
        )


def constant_access(array: Array, element: str, axes: Sequence[str]) -> Access:
    """Of an array with one dimension an axis, as `along` gives it."""
    dims = (Linear.of(a) if n > 1 else Linear() for a, n in zip(axes, array.shape, strict=True))
    return Access(array, element, tuple(dims))


def access_to(value: Any, dims: Sequence[Linear]) -> Access:
    return Access(value, element_in(value), tuple(dims))


def literal_of(array: Array, element: str) -> str:
    return str((float if is_float(element) else int)(array.flat[0]))


def whole(value: Any) -> tuple[Access, dict[str, int]]:
    """The access with one axis a dimension, and the extents of those axes."""
    extents = {str(i): size for i, size in enumerate(sizes_of(value))}
    dims = (Linear() if size == 1 else Linear.of(axis) for axis, size in extents.items())
    return access_to(value, list(dims)), extents


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[i + 1 :]) for i in range(len(shape)))


def merge_dims(dims: Sequence[Linear], sizes: Sequence[int]) -> Linear:
    """The index into the one dimension that these are collapsed to."""
    return sum((d * stride for d, stride in zip(dims, row_major(sizes), strict=True)), Linear())


def split_dim(
    index: Linear, sizes: Sequence[int], extents: Mapping[str, int]
) -> list[Linear] | None:
    """The indices into the dimensions that one is expanded to, if no axis straddles two."""
    if 0 in sizes:
        return None
    terms, offset = dict(index.terms), index.offset
    dims: list[Linear] = []
    for size, stride in zip(sizes, row_major(sizes), strict=True):
        steps = {a: exact_quotient(n, stride) for a, n in terms.items() if size != 1}
        own = {a: n for a, n in steps.items() if n is not None}
        terms = {a: n for a, n in terms.items() if a not in own}
        start = (
            (exact_quotient(offset, stride) or 0) if is_open(offset, stride) else offset // stride
        )
        offset -= start * stride
        last = start + sum(n * (extents[axis] - 1) for axis, n in own.items())
        # Where the inner indices are in their ranges, so is the outermost.
        is_outermost = is_open(size, last) and all(n == 1 for n in sizes[: len(dims)])
        is_forward = not is_open(start, *own.values())
        if not is_outermost and not (is_forward and is_at_most(last + 1, size)):
            return None
        dims.append(Linear(own, start))
    return None if terms else dims
