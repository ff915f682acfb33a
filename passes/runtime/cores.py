"""Chooses the cores that a worker is pinned to."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> list[int]:
    """One hardware thread of each core first, then their siblings. Core 0 serves interrupts."""

    def sibling_rank(cpu: int) -> int:
        topology = list(_CPUS.glob(f"cpu{cpu}/topology/thread_siblings_list"))
        first = topology[0].read_text().replace("-", ",").split(",")[0] if topology else cpu
        return int(int(first) != cpu)

    return sorted(os.sched_getaffinity(0), key=lambda cpu: (sibling_rank(cpu), -cpu))


def claim_cores(count: int) -> list[int]:
    """Prefer cores that no other worker holds. The claim ends with this process."""
    usable = usable_cores()
    claimed: list[int] = []
    for cpu in usable:
        if len(claimed) < count:
            with suppress(OSError):
                lock = os.open(_CPUS / f"cpu{cpu}", os.O_RDONLY)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                claimed.append(cpu)
    return (claimed + [cpu for cpu in usable if cpu not in claimed])[:count]
