"""What a host does. Its buffers, kernels and recordings free themselves when they are dropped."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilestep.passes.gpu.program import GRID_WIDTH, Code
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.gpu.target import Gpu

# Runs that many times, waits, and returns the seconds of all of them by the device's own clock.
Replayer = Callable[[int], float]


class Unavailable(TilestepError):
    """An API or a device cannot be used here."""


class DeviceError(TilestepError):
    """A device failed a call. It may be lost to this process."""


class Held:
    """An object of the driver, and how to give it back."""

    def __init__(self, handle: Any, release: Callable[[], object], *needs: object) -> None:
        self.handle, self._needs = handle, needs
        weakref.finalize(self, release).atexit = False


@dataclass(frozen=True)
class Dispatch:
    kernel: Any
    threads: int
    workgroups: int
    buffers: Sequence[Any]

    @property
    def grid(self) -> tuple[int, int]:
        return min(self.workgroups, GRID_WIDTH), -(-self.workgroups // GRID_WIDTH)


class Host(Protocol):
    """Any thread may call it. Arrays are contiguous, and lie at the start of their buffer."""

    gpu: Gpu

    def allocate(self, size: int) -> Any: ...

    def write(self, buffer: Any, array: Array) -> None: ...

    def read(self, buffer: Any, array: Array) -> None: ...

    def load(self, code: Code) -> Any: ...

    def record(self, dispatches: Sequence[Dispatch]) -> Replayer:
        """Each dispatch sees what those before it wrote."""
