"""Divides work among copies of this process as they go, since its parts differ widely in cost."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Whether this process is the first to ask for the part of this name, which is one word.
IsFirstToAsk = Callable[[str], bool]


@contextmanager
def first_come() -> Iterator[IsFirstToAsk]:
    """Each claim is appended to one file, whose order decides. So no copy waits for another."""
    with tempfile.TemporaryFile() as file:
        log = file.fileno()
        fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)

        def claim(name: str) -> bool:
            part, mark = f"\n{name} ".encode(), f"{os.getpid()} ".encode()
            os.write(log, part + mark)
            return os.pread(log, os.fstat(log).st_size, 0).partition(part)[2].startswith(mark)

        yield claim
