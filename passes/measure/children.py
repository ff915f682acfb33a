"""Child processes that keep to a time limit, and die with their parent however that ends."""

import ctypes
import fcntl
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tilestep.schedules.errors import TilestepError

_PR_SET_PDEATHSIG = 1


class Child(subprocess.Popen[bytes]):
    """It and all that it starts are killed when its `with` block ends, or this process does."""

    def __init__(
        self, command: Sequence[str], *, pass_fds: Sequence[int] = (), **options: Any
    ) -> None:
        reading, writing = os.pipe()
        self._lifeline = os.fdopen(writing, "wb")
        with os.fdopen(reading, "rb"), ExitStack() as on_failure:
            on_failure.enter_context(self._lifeline)
            # When the writing end closes, the kernel itself sends the signal. So it ends even a
            # program that is hung, or has not run its first line.
            fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
            # A session makes one group of its descendants, and keeps Ctrl-C for the parent.
            super().__init__(
                command,
                pass_fds=[reading, *pass_fds],
                start_new_session=True,
                # The child names itself, since this process may die before it could do so.
                preexec_fn=lambda: fcntl.fcntl(reading, fcntl.F_SETOWN, -os.getpid()),
                **options,
            )
            on_failure.pop_all()

    def stop(self) -> None:
        if not self._lifeline.closed:
            with self._lifeline, suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def __exit__(self, *details: Any) -> None:
        self.stop()
        super().__exit__(*details)


def run_child(
    command: Sequence[str],
    limit: float,
    *,
    text: str = "",
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a tool on `text`, for `limit` seconds at most. Its exit status is the caller's matter."""
    name, pipe = Path(command[0]).name, subprocess.PIPE
    env = variables and {**os.environ, **variables}
    try:
        with Child(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=folder, env=env) as child:
            streams = child.communicate(text.encode(), limit)
    except subprocess.TimeoutExpired:
        raise TilestepError(f"{name} did not finish in {limit:g} s, and was stopped") from None
    except OSError as error:
        raise TilestepError(f"{name} cannot be run: {error.strerror}") from None
    output, errors = (stream.decode(errors="replace") for stream in streams)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def die_with(parent: int) -> None:
    """For a process that another's code started, and that is thus no `Child`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it died before that call
        os.kill(os.getpid(), signal.SIGKILL)
