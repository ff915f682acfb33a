"""Processes that compile the next candidates on cores that are not measuring."""

import os
from collections.abc import Callable
from typing import Any

from tilestep.passes.measure.cores import idle_cores, usable_count
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.measurement import Failed

_MOST_KEPT = 16  # a search may change its mind about what it had compiled


class Builders:
    def __init__(self, most: int, measuring: int, preload: str) -> None:
        """The `measuring` threads keep their part of a CPU quota."""
        self._most, self._measuring, self._preload = most, measuring, preload
        self._workers: list[Worker] | None = None
        self._jobs: dict[Worker, object] = {}
        self._done: dict[object, Any] = {}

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
        return len(self._workers) - len(self._jobs)

    def submit(self, function: Callable[..., object], *job: object) -> None:
        for worker in [worker for worker in self._workers or () if worker not in self._jobs][:1]:
            worker.send(function, *job)
            self._jobs[worker] = job

    def take(self, limit: float, *job: object) -> Any:
        """None if it was not submitted, or failed: the measuring worker then builds it itself."""
        for worker in [worker for worker, own in self._jobs.items() if own == job]:
            self._done[self._jobs.pop(worker)] = worker.receive(limit)
        code = self._done.pop(job, None)
        return None if isinstance(code, Failed) else code

    def close(self) -> None:
        for worker in self._workers or ():
            worker.close()
        self._workers, self._jobs, self._done = None, {}, {}
