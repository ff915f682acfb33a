"""Brings a program's constants onto huge pages, in which equal ones lie once."""

from collections.abc import Callable, Iterable
from itertools import accumulate

import numpy as np

from tilestep.passes.loader.aligned import frozen_copy, is_aligned
from tilestep.passes.mlir.library.pages import on_huge_pages
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array

LINE = 64
_SAMPLED, _PIECE, HUGE = 4096, 1 << 20, 64 << 20  # bytes


def distinct(
    named: Iterable[tuple[str, Array]], keep: Callable[[Array], Array] = lambda array: array
) -> tuple[list[Array], dict[str, int]]:
    """Of flat arrays, those that differ, and for each name the position of its own among them."""
    arrays: list[Array] = []
    positions: dict[str, int] = {}
    by_sample: dict[object, list[int]] = {}  # which spares reading most arrays at all
    for name, array in named:
        raw = array.view(np.uint8)
        sample = array.dtype, array.size, raw[:: raw.size // _SAMPLED | 1].tobytes()
        alike = by_sample.setdefault(sample, [])
        equal = (i for i in alike if _are_equal(raw, arrays[i].view(np.uint8)))
        positions[name] = next(equal, len(arrays))
        if positions[name] == len(arrays):
            alike.append(len(arrays))
            arrays.append(keep(array))
    return arrays, positions


def starts_of(arrays: Iterable[Array]) -> list[int]:
    """Their offsets if each starts on a cache line, and then the size of them all."""
    return list(accumulate((round_up(array.nbytes, LINE) for array in arrays), initial=0))


def gathered(named: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    """Each array is copied as it comes, so that the next one can reuse its memory.

    A huge one lies apart, and is copied only if it must be.
    """
    room = np.empty(0, np.uint8)

    def settled(array: Array) -> Array:
        nonlocal room
        if array.nbytes >= HUGE:
            return array if is_aligned(array) and not array.flags.writeable else frozen_copy(array)
        if room.size <= array.nbytes:
            room = on_huge_pages(HUGE)  # of which only what is written takes memory
        home, room = room[: array.nbytes].view(array.dtype), room[round_up(array.nbytes, LINE) :]
        home[:] = array
        return home

    arrays, positions = distinct(named, settled)
    return {name: arrays[i] for name, i in positions.items()}


def _are_equal(a: Array, b: Array) -> bool:
    pieces = (slice(start, start + _PIECE) for start in range(0, a.size, _PIECE))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)
