"""The share of the machine's time that control groups allow this process, as in a container."""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

_PROCESS = Path("/proc/self")
# The files that hold the time allowed and its period, by the type of the filesystem.
_LIMITS = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def cpu_quota() -> float:
    """In cores. It is the least that this process's group and those above it set."""
    with suppress(OSError):
        return min((_quota_in(files) for files in _limit_files()), default=inf)
    return inf


def _quota_in(files: list[Path]) -> float:
    with suppress(OSError, ValueError):  # no limit reads as "max", or -1, or has no file
        allowed, period = (int(word) for file in files for word in file.read_text().split())
        return allowed / period if allowed > 0 else inf
    return inf


def _limit_files() -> Iterator[list[Path]]:
    groups = {}
    for line in _lines("cgroup"):
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(name)
    for line in _lines("mountinfo"):
        kind = line.partition(" - ")[2].partition(" ")[0]
        if kind in groups:
            # In a container the mount starts at the container's own group.
            root, mount = (Path(_unescaped(field)) for field in line.split()[3:5])
            own = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            for group in (own, *own.parents):
                yield [mount / group / name for name in _LIMITS[kind]]


def _lines(name: str) -> list[str]:
    return (_PROCESS / name).read_text(errors="surrogateescape").splitlines()


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
