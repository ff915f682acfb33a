"""A size that we only guessed must not make the peer take the machine's memory."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ROOM = 4 << 30  # bytes, beyond what the process has with its model
_DATA_FIELD = 5  # of /proc/self/statm


@contextmanager
def limited_memory() -> Iterator[None]:
    """An allocation then fails, so that other sizes can be tried, where Linux would kill."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    held = int(Path("/proc/self/statm").read_text().split()[_DATA_FIELD]) * resource.getpagesize()
    least = min(x for x in (held + _ROOM, *limits) if x != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_DATA, (least, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
