"""Memory for kernels under test: aligned, and fenced so that a stray access faults."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from tilestep.schedules.conv.problem import Extents, Operand, round_up
from tilestep.schedules.elements import Array, dtype_of, is_float

_LINE = 64
_FENCE = 16 * mmap.PAGESIZE
_HUGE_PAGE = 2 << 20
# As a float of any width this is a NaN, so reading it shows in the result.
_POISON = 0xFF
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Fenced:
    """`count` elements of poison that end within a cache line of an unreadable page."""

    def __init__(self, count: int, element: str) -> None:
        size = count * dtype_of(element).itemsize
        inside = round_up(max(size, 1), _HUGE_PAGE if size > _HUGE_PAGE // 8 else mmap.PAGESIZE)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        region = mmap.mmap(-1, inside + 2 * _FENCE + _HUGE_PAGE, flags)
        # Huge pages, as the memory of a running network has, and for timings that repeat.
        if inside >= _HUGE_PAGE:
            with suppress(OSError):  # a kernel may be built without them
                region.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(region, np.uint8)
        first = round_up(memory.ctypes.data + _FENCE, _HUGE_PAGE) - memory.ctypes.data
        for fence in (first - _FENCE, first + inside):
            _protect(memory.ctypes.data + fence, _FENCE, 0)
        start = inside - round_up(size, _LINE)
        self._bytes = memory[first + max(0, start - _FENCE) : first + inside]
        self._bytes[:] = _POISON
        self._start = min(start, _FENCE)
        self.array: Array = self._bytes[self._start : self._start + size].view(dtype_of(element))
        self.address: int = self._bytes.ctypes.data + self._start

    def poison(self) -> None:
        self._bytes[:] = _POISON

    def is_untouched_outside(self, written: Array | None = None) -> bool:
        """Whether only the array, or only this view of it, was written. The view is poisoned."""
        if written is not None and written.size < self.array.size:
            written.view(f"u{written.itemsize}")[...] = (1 << 8 * written.itemsize) - 1
            return bool((self._bytes == _POISON).all())
        margins = self._bytes[: self._start], self._bytes[self._start + self.array.nbytes :]
        return all((margin == _POISON).all() for margin in margins)


def logical_view(flat: Array, operand: Operand, extents: Extents) -> Array:
    """`flat` under the operand's layout. An axis along which it is constant has length 1.

    No array has a blocked axis, so such an operand lies in plain order but during `in_blocks`.
    """
    if operand.block:
        live = {axis: extent if operand.stride(axis) else 1 for axis, extent in extents.items()}
        operand = Operand.dense(operand.type, live, "".join(extents))
    shape = [extent if operand.stride(axis) else 1 for axis, extent in extents.items()]
    strides = [operand.stride(axis) * flat.itemsize for axis in extents]
    return np.ndarray(shape, flat.dtype, flat, 0, strides)


@contextmanager
def in_blocks(buffers: Iterable[tuple[Array, Operand, Extents]]) -> Iterator[None]:
    """Meanwhile the blocked operands lie as their layouts say, for a kernel to run on them."""
    views = []
    for flat, operand, extents in buffers:
        if block := operand.block:
            plain, at = logical_view(flat, operand, extents), list(extents).index(block.axis)
            plain = plain.reshape(*plain.shape[:at], -1, block.size, *plain.shape[at + 1 :])
            strides = [operand.stride(axis) * flat.itemsize for axis in extents]
            strides.insert(at, block.stride * flat.itemsize)
            views.append((plain, np.ndarray(plain.shape, flat.dtype, flat, 0, strides)))
    for plain, blocked in views:
        blocked[...] = plain.copy()
    yield
    for plain, blocked in views:
        plain[...] = blocked.copy()


def random_values(rng: np.random.Generator, shape: tuple[int, ...], element: str) -> Array:
    """Floats from -1 to 1, or integers over their whole range."""
    dtype = dtype_of(element)
    if is_float(element):
        values = rng.random(shape, np.float64 if element == "f64" else np.float32)
        values *= 2
        values -= 1
        return values.astype(dtype, copy=False)
    if element == "i1":
        return np.asarray(rng.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
