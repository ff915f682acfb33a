"""Counts cache misses in hardware, where the system allows it. Most virtual machines do not."""

import ctypes
import os
import struct
from collections.abc import Callable
from functools import cache

from tilestep.schedules.measurement import Misses

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_HARDWARE, _HARDWARE_CACHE = 0, 3
_L1_READ_MISSES = _HARDWARE_CACHE, 1 << 16
# What reaches the last level has missed L2. AMD lacks that event, and calls L2's the cache misses.
_L2_MISSES = (_HARDWARE_CACHE, 2), (_HARDWARE, 3)
_USER_CODE_ONLY = 1 << 5 | 1 << 6
_CLOSE_ON_EXEC = 8


def open_counter(kind: int, event: int) -> int | None:
    """A descriptor that counts for this thread from now on."""
    attributes = struct.pack("IIQ24xQ16x", kind, 64, event, _USER_CODE_ONLY)
    number = _PERF_EVENT_OPEN[os.uname().machine]
    descriptor: int = ctypes.CDLL(None).syscall(number, attributes, 0, -1, -1, _CLOSE_ON_EXEC)
    return descriptor if descriptor >= 0 else None


def count(descriptors: list[int], run: Callable[[], object]) -> list[int]:
    def readings() -> list[int]:
        return [struct.unpack("Q", os.read(descriptor, 8))[0] for descriptor in descriptors]

    before = readings()
    run()
    return [after - first for after, first in zip(readings(), before, strict=True)]


@cache
def _miss_counters() -> list[int]:
    first = open_counter(*_L1_READ_MISSES)
    second = next(filter(None, (open_counter(*event) for event in _L2_MISSES)), None)
    return [first, second] if first and second else []


def count_misses(timer: Callable[[int], float]) -> Misses | None:
    """Of one call, on the calling thread."""
    if not _miss_counters():
        return None
    timer(1)
    l1, l2 = count(_miss_counters(), lambda: timer(1))
    return Misses(l1, l2, "counters") if l1 else None
