"""Arrays that start on a cache line."""

import ctypes
import sys
from math import prod
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array

LINE, _BYTE = 64, np.dtype(np.uint8)
WORDS = (ctypes.c_int64 * (1 << 56)).from_address(object.__basicsize__)  # after an object's head


def _told_address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _peeked_address(array: Array) -> int:
    """It is the first field of NumPy's object, which its C interface fixes. Asking takes 1 µs."""
    return WORDS[id(array) >> 3]


_SAMPLE = np.empty(1)
_can_peek = sys.implementation.name == "cpython" and _peeked_address(_SAMPLE) == _SAMPLE.ctypes.data
address_of = _peeked_address if _can_peek else _told_address
PEEKED_ADDRESS = "WORDS[id({}) >> 3]" * _can_peek  # as text


def is_aligned(array: Array) -> bool:
    return not address_of(array) % LINE


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
    """An array that starts on a cache line, and its address."""
    raw = np.empty(prod(shape) * dtype.itemsize + LINE, _BYTE)
    address = address_of(raw)
    skip = -address % LINE
    return np.ndarray(shape, dtype, raw, skip), address + skip


def frozen_copy(array: Array) -> Array:
    """Nothing can change it, so a program may read it in place as a constant."""
    copy, _ = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    copy.flags.writeable = False
    return copy
