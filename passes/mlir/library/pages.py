"""Memory for weights, which one core streams much faster from huge pages than from small ones."""

import mmap
from contextlib import suppress

import numpy as np

from tilestep.passes.loader.aligned import aligned_empty
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array

_HUGE_PAGE = 2 << 20


def on_huge_pages(size: int) -> Array:
    """So many bytes. NumPy asks for huge pages too, but may be handed small ones that were used."""
    if size < _HUGE_PAGE:
        return aligned_empty((size,), np.dtype(np.uint8))[0]
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    region = mmap.mmap(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE, flags)
    with suppress(OSError):  # a kernel may be built without them
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
