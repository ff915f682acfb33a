"""Arrays that start on a cache line."""

import ctypes
import sys
from math import prod
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array

_LINE, _BYTE = 64, np.dtype(np.uint8)
_OBJECT_HEAD, _word_at = object.__basicsize__, ctypes.c_int64.from_address


def _told_address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _peeked_address(array: Array) -> int:
    """It is the first field of NumPy's object, which its C interface fixes. Asking takes 1 µs."""
    return _word_at(id(array) + _OBJECT_HEAD).value


_SAMPLE = np.empty(1)
_can_peek = sys.implementation.name == "cpython" and _peeked_address(_SAMPLE) == _SAMPLE.ctypes.data
address_of = _peeked_address if _can_peek else _told_address


def is_aligned(array: Array) -> bool:
    return not address_of(array) % _LINE


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
    """An array that starts on a cache line, and its address."""
    raw = np.empty(prod(shape) * dtype.itemsize + _LINE, _BYTE)
    address = address_of(raw)
    skip = -address % _LINE
    return np.ndarray(shape, dtype, raw, skip), address + skip
