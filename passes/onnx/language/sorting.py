"""Orders elements of any type by integer keys, with a heap or a radix sort."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial

import numpy as np

from tilestep.passes.onnx.language.elements import I32, I64, DType, extremes, is_float
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    ceil_divide,
    equal,
    flat_position,
    lift,
    maximum,
    minimum,
    where,
)
from tilestep.passes.onnx.language.statements import (
    Buffer,
    Variable,
    as_long_as,
    binary_digits,
    each,
    each_position,
    when,
)

HeapEntry = tuple[Scalar, Scalar]  # a key, and a label that settles ties
Key = Callable[[Scalar], Scalar]  # of a position
Note = Callable[[Scalar, Scalar], None]  # takes a rank, and the position that has it

BLOCK = 32  # elements that vector instructions test at once, before any is looked at alone
_MARKS = np.dtype("u4")  # a bit for each of them
_STRETCHES, _SCATTER, _SHORTEST_STRETCH = 16, 7, 32
_SPARSE = 2048  # elements for each one that is wanted, from which few blocks hold any
# From this count and this share of a row on, sorting all of it is quicker than a heap.
_MANY, _SHARE = 64, 16


def _key_type(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def key_of(value: Scalar) -> Scalar:
    """An integer that orders as the value does. All NaNs are equal, and the largest."""
    dtype = _key_type(value.dtype)
    least, most = extremes(dtype)
    if not is_float(value.dtype):
        return apply("xor", cast(value, dtype), least * (value.dtype.kind == "u"))
    bits = Scalar("bitcast", dtype, [value])
    magnitude, infinity = bits & most, int(np.array(np.inf, value.dtype).view(dtype))
    return where(magnitude > infinity, most, where(bits < 0, -magnitude, magnitude))


def _is_less(a: HeapEntry, b: HeapEntry) -> Scalar:
    return (a[0] < b[0]) | (equal(a[0], b[0]) & (a[1] < b[1]))


class Heap:
    """The greatest entry is the first. Its user keeps count of the entries."""

    def __init__(self, shape: Sequence[Size], dtype: DType) -> None:
        """For the keys of elements of this type. With two sizes, it is several heaps."""
        self._keys, self._labels = Buffer(shape, _key_type(dtype)), Buffer(shape, I64)

    def of(self, number: Size) -> "Heap":
        one = copy(self)
        one._keys, one._labels = self._keys.row(number), self._labels.row(number)
        return one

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
            child = first + cast(_is_less(self[first], self[second]), I64)
            left.set(count)
            with when(_is_less(entry, greater := self[child])):
                self[hole.value] = greater
                hole.set(child)
                left.set(2 * child + 1)
        self[hole.value] = entry


def rank_least(
    parts: Sequence[Size],
    rows: Size,
    length: Size,
    count: Size,
    dtype: DType,
    key: Callable[[Scalar, Scalar], Scalar],
    note: Callable[[Sequence[Scalar], Scalar, Scalar], None],
) -> None:
    """Finds the positions of the least keys of each row. Equal keys keep their order.

    The elements have this type. The rows come in `parts`: so many, of so many rows. Each has
    buffers of its own, so threads can share them. `key` first takes a row, and `note` its place.
    """
    is_many = (lift(count) >= _MANY) & (count * _SHARE >= length)
    heaps = Heap([parts[0], where(is_many, 0, count)], dtype)
    sorter = _Sorter(where(is_many, parts[0], 0), length, dtype)
    # Threads can share even one row to find the least key of each block. Most are then skipped.
    is_long = lift(count) * _SPARSE <= length
    listed = [rows, where(is_long, ceil_divide(length - count, BLOCK), 0)]
    floors = Buffer(listed, kind := _key_type(dtype))
    with each_position(listed) as (row, block):
        first, floor = count + block * BLOCK, Variable(lift(extremes(kind)[1], kind))
        with each(minimum(length - first, BLOCK)) as i:
            floor.set(minimum(floor.value, key(row, first + i)))
        floors[row, block] = floor.value

    @contextmanager
    def each_row(applies: Scalar) -> Iterator[tuple[list[Scalar], Scalar]]:
        with when(applies), each_position(parts) as at, when(lift(flat_position(at, parts)) < rows):
            yield at, lift(flat_position(at, parts))

    with each_row(is_many) as (place, row):
        sorter.rank(place[0], count, length, partial(key, row), partial(note, place))
    with each_row(~is_many & (count > 0)) as (place, row):
        heap = heaps.of(place[0])
        with each(count) as i:
            heap[i] = key(row, i), i
        heap.arrange(count)
        with _each_scattered(ceil_divide(length - count, BLOCK)) as block:
            first, may_hold = count + block * BLOCK, Variable(True)
            with when(is_long):
                may_hold.set(_is_less((floors[row, block], first), heap[0]))
            with when(may_hold.value):
                _offer(heap, count, first, minimum(length - first, BLOCK), partial(key, row))
        with each(count) as taken:
            note(place, count - 1 - taken, heap.pop(count - taken)[1])


def _offer(heap: Heap, count: Size, first: Scalar, size: Scalar, key: Key) -> None:
    """Each position of a block takes the place of the heap's worst, if it is better."""
    worst, hopefuls = heap[0], Variable(lift(0, _MARKS))
    with each(size) as i:
        hopefuls.set(hopefuls.value | _mark(_is_less((key(first + i), first), worst), i))
    with as_long_as(lambda: hopefuls.value > 0):
        i = binary_digits(cast(hopefuls.value, I64)) - 1
        hopefuls.set(hopefuls.value & ~_mark(lift(True), i))
        with when(_is_less(entry := (key(first + i), first + i), heap[0])):
            heap.sink(entry, count)


def _mark(is_set: Scalar, place: Scalar) -> Scalar:
    return apply("shift_left", cast(is_set, _MARKS), cast(place, _MARKS))


@contextmanager
def _each_scattered(count: Size) -> Iterator[Scalar]:
    """By scattered stretches, since data may be sorted. Short ones would defeat prefetching."""
    length = maximum(ceil_divide(count, _STRETCHES), _SHORTEST_STRETCH)
    with each(_STRETCHES) as number:
        first = (number * _SCATTER & _STRETCHES - 1) * length
        with each(minimum(count - first, length)) as i:
            yield first + i


class _Sorter:
    """A radix sort by bytes, from the lowest. Each pass moves the entries to the other side."""

    def __init__(self, parts: Size, room: Size, dtype: DType) -> None:
        sides = [Buffer([parts, 2, room], kind) for kind in (_key_type(dtype), I64)]
        self._buffers = *sides, Buffer([parts, 256], I64)

    def rank(self, part: Size, count: Size, length: Size, key: Key, note: Note) -> None:
        keys, positions, _ = (buffer.row(part) for buffer in self._buffers)
        kind = keys.dtype
        with each(length) as i:
            keys[0, i], positions[0, i] = apply("xor", key(i), np.iinfo(kind).min), i
        with each(kind.itemsize) as byte:
            self._distribute(part, length, byte)
        with each(count) as i:
            note(i, positions[0, i])

    def _distribute(self, part: Size, length: Size, byte: Scalar) -> None:
        (keys, positions, starts), side = (x.row(part) for x in self._buffers), byte & 1

        def digit_of(key: Scalar) -> Scalar:
            return apply("shift_right", cast(key, I64), 8 * byte) & 255

        with each(256) as digit:
            starts[digit] = 0
        with each(length) as i:
            digit = digit_of(keys[side, i])
            starts[digit] = starts[digit] + 1
        before = Variable(0)
        with each(256) as digit:
            size, starts[digit] = starts[digit], before.value
            before.set(before.value + size)
        with each(length) as i:
            key, position = keys[side, i], positions[side, i]
            place = starts[digit := digit_of(key)]
            starts[digit] = place + 1
            keys[1 - side, place], positions[1 - side, place] = key, position
