"""A binary heap, and the integer keys by which it orders elements of any type."""

import numpy as np

from tilestep.passes.onnx.language.elements import I32, I64, DType, extremes, is_float
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    equal,
    minimum,
    where,
)
from tilestep.passes.onnx.language.statements import Buffer, Variable, as_long_as, each, when

HeapEntry = tuple[Scalar, Scalar]  # a key, and a label that settles ties


def key_type(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def key_of(value: Scalar) -> Scalar:
    """An integer that orders as the value does. All NaNs are equal, and the largest."""
    dtype = key_type(value.dtype)
    least, most = extremes(dtype)
    if not is_float(value.dtype):
        return apply("xor", cast(value, dtype), least * (value.dtype.kind == "u"))
    bits = Scalar("bitcast", dtype, [value])
    magnitude, infinity = bits & most, int(np.array(np.inf, value.dtype).view(dtype))
    return where(magnitude > infinity, most, where(bits < 0, -magnitude, magnitude))


def is_less(a: HeapEntry, b: HeapEntry) -> Scalar:
    return (a[0] < b[0]) | (equal(a[0], b[0]) & (a[1] < b[1]))


class Heap:
    """The greatest entry is the first. Its user keeps count of the entries."""

    def __init__(self, room: Size, dtype: DType) -> None:
        """For the keys of elements of this type."""
        self._keys, self._labels = Buffer([room], key_type(dtype)), Buffer([room], I64)

    def __getitem__(self, place: Size) -> HeapEntry:
        return self._keys[place], self._labels[place]

    def __setitem__(self, place: Size, entry: HeapEntry) -> None:
        self._keys[place], self._labels[place] = entry

    def arrange(self, count: Size) -> None:
        """Makes a heap of entries that were written in any order."""
        parents = apply("shift_right", count, 1)
        with each(parents) as i:
            self.sink(self[parents - 1 - i], count, parents - 1 - i)

    def pop(self, count: Size) -> HeapEntry:
        """It then has one entry fewer."""
        first = self[0]
        self.sink(self[count - 1], count - 1)
        return first

    def sink(self, entry: HeapEntry, count: Size, place: Size = 0) -> None:
        """Replaces the entry at a place."""
        hole, left = Variable(place), Variable(2 * place + 1)
        with as_long_as(lambda: left.value < count):
            first = left.value
            second = minimum(first + 1, count - 1)
            child = first + cast(is_less(self[first], self[second]), I64)
            left.set(count)
            with when(is_less(entry, greater := self[child])):
                self[hole.value] = greater
                hole.set(child)
                left.set(2 * child + 1)
        self[hole.value] = entry
