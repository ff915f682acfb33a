"""Processes that compile the next candidates on cores that are not measuring."""

import os
from collections import deque
from typing import Any

from tilestep.passes.measure.cores import idle_cores, usable_count
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.measurement import Failed

Job = tuple[Any, ...]  # a function and its arguments
_JOBS_EACH = 2  # so that a builder goes on while the search waits for a run
_MOST_KEPT = 64  # a search may change its mind about what it had compiled


class Builders:
    def __init__(self, most: int, measuring: int, preload: str) -> None:
        """The `measuring` threads keep their part of a CPU quota."""
        self._most, self._measuring, self._preload = most, measuring, preload
        self._queues: dict[Worker, deque[Job]] | None = None
        self._done: dict[Job, Any] = {}

    def room(self) -> int:
        """How many more jobs they would take."""
        return sum(_JOBS_EACH - len(queue) for queue in self._unfinished().values())

    def is_pending(self, job: Job) -> bool:
        return any(job in queue for queue in self._unfinished().values())

    def submit(self, job: Job) -> None:
        """It is dropped if they have no room."""
        if self.room() and job not in self._done and not self.is_pending(job):
            worker, queue = min(self._unfinished().items(), key=lambda pair: len(pair[1]))
            worker.send(*job)
            queue.append(job)

    def take(self, limit: float, job: Job) -> Any:
        """Waits for it if it was begun. None if it was not, or failed."""
        for worker, queue in self._unfinished().items() if self._queues else ():
            if queue and queue[0] == job:
                self._collect(worker, queue, limit)
        return self._done.pop(job, None)

    def close(self) -> None:
        for worker in self._queues or ():
            worker.close()
        self._queues, self._done = None, {}

    def _unfinished(self) -> dict[Worker, deque[Job]]:
        """The first call starts them. Their first job ends once they have their compiler."""
        if self._queues is None:
            count = min(self._most, len(idle_cores()), usable_count() - self._measuring)
            self._queues = {Worker(0, self._preload): deque([(os.getpid,)]) for _ in range(count)}
            for worker in self._queues:
                worker.send(os.getpid)
        for worker, queue in self._queues.items():
            while queue and worker.has_answered:
                self._collect(worker, queue, 0)
        return self._queues

    def _collect(self, worker: Worker, queue: deque[Job], limit: float) -> None:
        job, code = queue.popleft(), worker.receive(limit)
        if not isinstance(code, Failed):
            self._done[job] = code
        elif worker.pid is None:  # it has died, and its other jobs with it
            queue.clear()
        for unclaimed in list(self._done)[:-_MOST_KEPT]:
            del self._done[unclaimed]
