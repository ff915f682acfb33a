"""Arrays that start on a cache line."""

import ctypes
from math import prod
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array

_LINE = 64


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def is_aligned(array: Array) -> bool:
    return not address_of(array) % _LINE


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
    """An array that starts on a cache line, and its address."""
    raw = np.empty(prod(shape) * dtype.itemsize + _LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    skip = -address % _LINE
    return np.ndarray(shape, dtype, raw, skip), address + skip
