"""Arrays that start on a cache line."""

import ctypes
from math import prod
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array

_LINE = 64


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
    """An array that starts on a cache line, and its address."""
    raw = np.empty(prod(shape) * dtype.itemsize + _LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    skip = -address % _LINE
    return np.ndarray(shape, dtype, raw, skip), address + skip


def aligned_copy(arrays: list[Array]) -> list[Array]:
    """Flat arrays, one after another in one block, which NumPy backs with huge pages."""
    block, _ = aligned_empty(
        (sum(a.nbytes + -a.nbytes % _LINE for a in arrays),), np.dtype(np.uint8)
    )
    copies, offset = [], 0
    for array in arrays:
        copies.append(block[offset : offset + array.nbytes].view(array.dtype))
        copies[-1][:] = array
        offset += array.nbytes + -array.nbytes % _LINE
    return copies
