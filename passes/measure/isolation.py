"""Runs compilers and compiled code in a copy of this process, which alone a fault ends."""

import faulthandler
import gc
import os
import pickle
import resource
import signal
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import wait
from time import monotonic
from typing import IO, Generic, NoReturn, Self, TypeVar, cast

from tilestep.passes.measure.children import die_with
from tilestep.schedules.errors import TilestepError

_Result = TypeVar("_Result")


def isolated(jobs: Sequence[Callable[[], _Result]], subject: str, limit: float) -> list[_Result]:
    """The jobs' results, computed side by side."""
    with ExitStack() as stack:
        copies = [stack.enter_context(Isolated(job, subject, limit)) for job in jobs]
        return [copy.result() for copy in copies]


class Isolated(Generic[_Result]):
    """Starts the job at once. It sees this process's objects, but its changes to them are lost."""

    def __init__(self, job: Callable[[], _Result], subject: str, limit: float) -> None:
        self._subject, self._limit, self._deadline = subject, limit, monotonic() + limit
        self._files = ExitStack()
        self._answer, self._log = (
            self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for _ in range(2)
        )
        self._alive, held = os.pipe()
        self._files.callback(os.close, self._alive)
        self._status: int | None = None
        parent = os.getpid()
        self._pid = _fork()
        if not self._pid:
            _serve(job, parent, self._answer, self._log)
        os.close(held)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            if self._status is None:
                os.kill(self._pid, signal.SIGKILL)
                self._reap(0)

    def result(self) -> _Result:
        """Raises the job's exception, or TilestepError if it crashes or passes its time limit."""
        subject = self._subject
        # The pipe only wakes us early: a copy made by another thread may hold it open too.
        while not self._reap(0 if wait([self._alive], 0.1) else os.WNOHANG):
            if monotonic() > self._deadline:
                raise TilestepError(f"{subject} took more than {self._limit:g} s, and was stopped")
        for file in (self._answer, self._log):
            file.seek(0)
        try:
            error, value = pickle.load(self._answer)
        except (EOFError, pickle.UnpicklingError):
            code = self._status or 0
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            words = next((line for line in lines if "Assertion" in line), "".join(lines[-1:]))
            raise TilestepError(
                f"{subject} failed ({cause}): {words[-300:]}".rstrip(": ")
            ) from None
        if error is not None:
            raise error
        return cast(_Result, value)

    def _reap(self, flags: int) -> bool:
        try:
            pid, status = os.waitpid(self._pid, flags)
        except ChildProcessError:  # the caller's program ignores SIGCHLD
            pid, status = self._pid, 0
        if pid:
            self._status = os.waitstatus_to_exitcode(status)
        return bool(pid)


def _fork() -> int:
    """The copy never collects our garbage, whose finalisers may join threads that it lacks."""
    if was_collecting := gc.isenabled():
        gc.disable()
    try:
        with warnings.catch_warnings():
            # Python warns of forking beside other threads. The jobs use none of their locks.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if not pid:
            gc.freeze()
        return pid
    finally:
        if was_collecting:
            gc.enable()


def _serve(job: Callable[[], object], parent: int, answer: IO[bytes], log: IO[bytes]) -> NoReturn:
    try:
        die_with(parent)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        os.dup2(log.fileno(), 2)
        try:
            # A new thread has no OpenMP team (XGBoost's), whose other members were not copied.
            outcome: tuple[Exception | None, object] = (
                None,
                ThreadPoolExecutor(1).submit(job).result(),
            )
        except Exception as error:
            outcome = _sendable(error), None
        pickle.dump(outcome, answer, pickle.HIGHEST_PROTOCOL)
        answer.flush()
    finally:
        os._exit(0)  # without the caller's exit handlers and buffered output


def _sendable(error: Exception) -> Exception:
    """Another library's exception may not survive pickling."""
    is_ours = isinstance(error, TilestepError) or type(error).__module__ == "builtins"
    return error if is_ours else TilestepError(f"{type(error).__name__}: {error}")
