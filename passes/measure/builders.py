"""Processes that compile the next candidates on cores that are not measuring."""

import os
from collections.abc import Callable
from typing import Any

from tilestep.passes.measure.cores import idle_cores, usable_count
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.measurement import Failed

_MOST_KEPT = 64  # a search may change its mind about what it had compiled


class Builders:
    def __init__(self, most: int, measuring: int, preload: str) -> None:
        """The `measuring` threads keep their part of a CPU quota."""
        self._most, self._measuring, self._preload = most, measuring, preload
        self._workers: list[Worker] | None = None
        self._jobs: dict[Worker, object] = {}
        self._done: dict[object, Any] = {}
        self._waiting: tuple[Any, ...] | None = None

    def idle(self) -> int:
        """The first call starts them. They count once they have imported their compiler."""
        if self._workers is None:
            count = min(self._most, len(idle_cores()), usable_count() - self._measuring)
            self._workers = [Worker(0, self._preload) for _ in range(count)]
            for worker in self._workers:
                worker.send(os.getpid)
                self._jobs[worker] = None
        for worker in [worker for worker in self._jobs if worker.has_answered]:
            self._done[self._jobs.pop(worker)] = worker.receive(0)
        for unclaimed in list(self._done)[:-_MOST_KEPT]:
            del self._done[unclaimed]
        self._begin_waiting()
        return len(self._workers) - len(self._jobs)

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """If all are busy it waits for one, until a later job takes its place."""
        self._waiting = function, *arguments
        self.idle()

    def take(self, limit: float, *job: object) -> Any:
        """Of a function and its arguments. None if that failed, or was not begun."""
        if self._waiting == job:
            self._waiting = None
        for worker in [worker for worker, own in self._jobs.items() if own == job]:
            self._done[self._jobs.pop(worker)] = worker.receive(limit)
        code = self._done.pop(job, None)
        self._begin_waiting()
        return None if isinstance(code, Failed) else code

    def _begin_waiting(self) -> None:
        for worker in self._workers or ():
            if self._waiting and worker not in self._jobs:
                worker.send(*self._waiting)
                self._jobs[worker], self._waiting = self._waiting, None

    def close(self) -> None:
        for worker in self._workers or ():
            worker.close()
        self._workers, self._jobs, self._done = None, {}, {}
