"""A long-lived, pinned process that compiles and runs code, so that a fault costs one call."""

import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tilestep.passes.measure.children import Child
from tilestep.passes.measure.cores import (
    allowed_cpus,
    claim_cores,
    idle_cores,
    pin_to,
    usable_cores,
)
from tilestep.schedules.measurement import Failed

_Result = TypeVar("_Result")
_STALL_SECONDS = 60.0  # for which a message may stand still, on its way there or back
_EXIT_SECONDS = 10.0
# With these, a peer that uses OpenMP would move the measuring thread when it is loaded.
_OPENMP_SETTINGS = ("OMP_", "GOMP_", "KMP_")


class Worker:
    """Starts on first use, and again after a crash or a hang."""

    def __init__(self, threads: int, preload: str = __name__) -> None:
        """`preload` names a module to import while the tuner is still busy with its input.

        With no threads it measures nothing, and keeps off the cores of those that do.
        """
        self._arguments = str(threads), preload
        self.environment = {"OPENBLAS_NUM_THREADS": "1"}  # beyond what it inherits
        self._process: Child | None = None
        self._stall: Failed | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._connection, theirs = Pipe()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
            inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OPENMP_SETTINGS)}
            environment = inherited | self.environment
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
            arguments = str(theirs.fileno()), *self._arguments, *map(str, allowed_cpus())
            self._process = Child(
                [sys.executable, "-P", "-m", __name__, *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
            )
            theirs.close()
            self._stop = weakref.finalize(self, _kill, self._process, self._connection, self._log)
        return self._process

    def call(
        self, limit: float, function: Callable[..., _Result], *args: object
    ) -> _Result | Failed:
        """Run a module-level function in the worker, for `limit` seconds at most."""
        self._send(limit, function, args)
        result: _Result | Failed = self.receive(limit)
        return result

    def send(self, function: Callable[..., object], *args: object) -> None:
        self._send(_STALL_SECONDS, function, args)

    @property
    def has_answered(self) -> bool:
        return self._connection.poll()

    def receive(self, limit: float) -> Any:
        process = self.start()
        try:
            if self._connection.poll(limit):
                return self._connection.recv()
            failure = Failed("hang", f"no answer in {limit:.0f} s")
        except BlockingIOError:
            failure = Failed("hang", "its answer broke off")
        except (EOFError, OSError):
            failure = self._stall or self._crash(process)
        except BaseException:
            self.close()  # its late answer must not be taken for the next call's
            raise
        self.close()
        return failure

    def close(self) -> None:
        if self._process is not None:
            self._stop()
            self._process = self._stall = None

    def _send(
        self, limit: float, function: Callable[..., object], args: tuple[object, ...]
    ) -> None:
        """If it fails, `receive` tells why."""
        self.start()
        try:
            _limit_stalls(self._connection, max(limit, 1))
            with suppress(ConnectionError):
                self._connection.send((function, args))
        except BlockingIOError:
            self._stall = Failed("hang", f"it took no call in {limit:.0f} s")
            assert self._process is not None
            self._process.stop()
        except BaseException:
            self.close()
            raise

    def _crash(self, process: subprocess.Popen[bytes]) -> Failed:
        try:
            code = process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return Failed("hang", "it hung up, but did not end")
        self._log.seek(0)
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return Failed("crash", ": ".join([cause, *last_words]))


def _limit_stalls(connection: Connection, seconds: float) -> None:
    """A read or write that waits for longer raises BlockingIOError."""
    timeval = struct.pack("ll", int(min(seconds, 2**31 - 1)), 0)
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.setblocking(True)  # whatever default timeout the caller's program has set
        for direction in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            same.setsockopt(socket.SOL_SOCKET, direction, timeval)


def _kill(process: Child, *files: Any) -> None:
    process.stop()
    for file in files:
        file.close()


def _serve(connection: Connection, threads: int, preload: str) -> None:
    cores = claim_cores(threads) if threads else idle_cores() or usable_cores()
    os.nice(0 if threads else 5)
    pin_to(cores)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    import_module(preload)
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        try:
            result = function(*args)
        except Exception as error:
            result = Failed("compile", f"{type(error).__name__}: {error}")
        connection.send(result)


if __name__ == "__main__":
    os.sched_setaffinity(0, map(int, sys.argv[4:]))
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
