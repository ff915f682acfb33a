"""Chooses the cores that a worker is pinned to."""

import fcntl
import os
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from tilestep.passes.measure.quota import cpu_quota

_DEVICES = Path("/sys/devices")
_FAST_SHARE = 0.8  # of the highest capacity: fast cores differ a little in their clocks
_BINDING_SETTINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_ALLOWED_AT_FIRST = os.sched_getaffinity(0)
_held_alone: list[int] = []
_pinned: list[int] = []


def allowed_cpus() -> set[int]:
    """With these settings, OpenMP pins the thread that loads it, as scikit-learn's import does."""
    may_be_pinned = any(name in os.environ for name in _BINDING_SETTINGS)
    return os.sched_getaffinity(0) | (_ALLOWED_AT_FIRST if may_be_pinned else set())


def usable_count() -> int:
    """How many threads can run at once without being throttled."""
    return max(1, int(min(len(allowed_cpus()), cpu_quota())))


def whole_count() -> int:
    """How many of those threads can have a core to themselves."""
    return min(usable_count(), len(_one_of_each_core(allowed_cpus())))


def usable_cores() -> list[int]:
    """One hardware thread of each fast core, then of each slow one, then their siblings.

    The highest come first, as core 0 serves interrupts.
    """
    allowed = allowed_cpus()
    leading, slow = _one_of_each_core(allowed), _slow(allowed)
    return sorted(allowed, key=lambda cpu: (cpu not in leading, cpu in slow, -cpu))


def claim_cores(count: int) -> list[int]:
    """Prefer cores that no other worker holds. The claim ends with this process."""
    usable = usable_cores()
    claimed = list(islice((cpu for cpu in usable if _lock(cpu, fcntl.LOCK_EX) is not None), count))
    whole = _one_of_each_core(set(usable))
    # A slow core gives other times, so it counts only where the fast ones are too few.
    fast = whole - _slow(set(usable))
    _held_alone[:] = (fast if len(fast) >= count else whole).intersection(claimed)
    return (claimed + [cpu for cpu in usable if cpu not in claimed])[:count]


def pin_to(cores: list[int]) -> None:
    """Keep this process on these cores. The threads of its kernels then take one each."""
    os.sched_setaffinity(0, cores)
    _pinned[:] = cores


def pinned_cores() -> list[int]:
    """Those given to `pin_to`. Only a worker has any."""
    return list(_pinned)


def claimed_count() -> int:
    """The whole cores that this process holds alone."""
    return len(_held_alone)


def idle_cores() -> list[int]:
    """Those on which no worker measures, not even on a sibling hardware thread."""
    return [cpu for cpu in usable_cores() if all(map(_is_free, _siblings(cpu)))]


def _one_of_each_core(allowed: set[int]) -> set[int]:
    return {min(_siblings(cpu) & allowed) for cpu in allowed}


def _slow(allowed: set[int]) -> set[int]:
    """The efficiency cores. Intel lists them, and Arm gives each core a capacity."""
    fast = allowed - _cpu_list(_DEVICES / "cpu_atom" / "cpus") or allowed
    capacities = {cpu: int(_read(_folder(cpu) / "cpu_capacity") or 0) for cpu in fast}
    least = _FAST_SHARE * max(capacities.values())
    return allowed - {cpu for cpu in fast if capacities[cpu] >= least}


def _siblings(cpu: int) -> set[int]:
    """The hardware threads of its core, itself among them."""
    return {cpu} | _cpu_list(_folder(cpu) / "topology" / "thread_siblings_list")


def _cpu_list(path: Path) -> set[int]:
    spans = (part.split("-") for part in _read(path).split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _folder(cpu: int) -> Path:
    return _DEVICES / "system" / "cpu" / f"cpu{cpu}"


def _is_free(cpu: int) -> bool:
    if (lock := _lock(cpu, fcntl.LOCK_SH)) is not None:
        os.close(lock)
    return lock is not None


def _lock(cpu: int, mode: int) -> int | None:
    with suppress(OSError), ExitStack() as on_failure:
        descriptor = os.open(_folder(cpu), os.O_RDONLY)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        on_failure.pop_all()
        return descriptor
    return None
