"""A long-lived, pinned process that compiles and runs code, so that a fault costs one call."""

import fcntl
import os
import resource
import signal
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

from tilestep.passes.runtime.cores import claim_cores, idle_cores, usable_cores
from tilestep.schedules.measurement import Failed

_Result = TypeVar("_Result")


class Worker:
    """Starts on first use, and again after a crash or a hang."""

    def __init__(self, threads: int, preload: str = __name__) -> None:
        """`preload` names a module to import while the tuner is still busy with its input.

        With no threads it measures nothing, and keeps off the cores of those that do.
        """
        self._arguments = str(threads), preload
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._connection, theirs = Pipe()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
            environment = os.environ | {
                "OPENBLAS_NUM_THREADS": "1",
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            }
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *self._arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the tuner
            )
            theirs.close()
            self._stop = weakref.finalize(self, _kill, self._process, self._connection, self._log)
        return self._process

    def call(self, limit: float, function: Callable[..., _Result], *args: Any) -> _Result | Failed:
        """Run a module-level function in the worker, for `limit` seconds at most."""
        self.send(function, *args)
        result: _Result | Failed = self.receive(limit)
        return result

    def send(self, function: Callable[..., object], *args: Any) -> None:
        self.start()
        try:
            with suppress(ConnectionError):  # `receive` tells how it died
                self._connection.send((function, args))
        except BaseException:
            self.close()
            raise

    @property
    def has_answered(self) -> bool:
        return self._connection.poll()

    def receive(self, limit: float) -> Any:
        process = self.start()
        try:
            if self._connection.poll(limit):
                return self._connection.recv()
            failure = Failed("hang", f"no answer in {limit:.0f} s")
        except (EOFError, ConnectionError):
            code = process.wait()
            self._log.seek(0)
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            failure = Failed("crash", ": ".join([cause, *last_words]))
        except BaseException:
            self.close()  # its late answer must not be taken for the next call's
            raise
        self.close()
        return failure

    def close(self) -> None:
        if self._process is not None:
            self._stop()
            self._process = None


def _kill(process: subprocess.Popen[bytes], *files: Any) -> None:
    process.kill()
    process.communicate()
    for file in files:
        file.close()


def _serve(connection: Connection, threads: int, preload: str) -> None:
    # Standard input is a pipe that closes when the tuner dies. The signal ends even a hung kernel.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    cores = claim_cores(threads) if threads else idle_cores() or usable_cores()
    os.nice(0 if threads else 5)
    os.sched_setaffinity(0, cores)
    os.environ["GOMP_CPU_AFFINITY"] = " ".join(map(str, cores))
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
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
