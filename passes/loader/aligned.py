"""Arrays that start on a cache line."""

import ctypes
from itertools import accumulate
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


def gather(arrays: dict[str, Array]) -> None:
    """Moves flat arrays into one block, which NumPy backs with huge pages.

    Each is let go as soon as it is copied, so that memory never holds all of them twice.
    """
    rooms = {name: array.nbytes + -array.nbytes % _LINE for name, array in arrays.items()}
    block, _ = aligned_empty((sum(rooms.values()),), np.dtype(np.uint8))
    starts = dict(zip(rooms, accumulate(rooms.values(), initial=0), strict=False))
    for name in sorted(rooms, key=rooms.__getitem__, reverse=True):
        home = block[starts[name] :][: arrays[name].nbytes].view(arrays[name].dtype)
        home[:] = arrays[name]
        arrays[name] = home
