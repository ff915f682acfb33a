"""Chooses the cores that a worker is pinned to."""

import fcntl
import os
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_claimed: list[int] = []


def usable_cores() -> list[int]:
    """One hardware thread of each core first, then their siblings. Core 0 serves interrupts."""
    return sorted(os.sched_getaffinity(0), key=lambda cpu: (_core_of(cpu) != cpu, -cpu))


def claim_cores(count: int) -> list[int]:
    """Prefer cores that no other worker holds. The claim ends with this process."""
    usable = usable_cores()
    _claimed.extend(islice((cpu for cpu in usable if _lock(cpu, fcntl.LOCK_EX) is not None), count))
    return (_claimed + [cpu for cpu in usable if cpu not in _claimed])[:count]


def claimed_count() -> int:
    """The whole cores that this process holds alone."""
    return sum(_core_of(cpu) == cpu for cpu in _claimed)


def idle_cores() -> list[int]:
    """Those on which no worker measures, not even on a sibling hardware thread."""
    usable, busy = usable_cores(), set()
    for cpu in usable:
        if (lock := _lock(cpu, fcntl.LOCK_SH)) is None:
            busy.add(_core_of(cpu))
        else:
            os.close(lock)
    return [cpu for cpu in usable if _core_of(cpu) not in busy]


def _core_of(cpu: int) -> int:
    """The first hardware thread of its core."""
    topology = list(_CPUS.glob(f"cpu{cpu}/topology/thread_siblings_list"))
    return int(topology[0].read_text().replace("-", ",").split(",")[0]) if topology else cpu


def _lock(cpu: int, mode: int) -> int | None:
    with suppress(OSError), ExitStack() as on_failure:
        descriptor = os.open(_CPUS / f"cpu{cpu}", os.O_RDONLY)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        on_failure.pop_all()
        return descriptor
    return None
