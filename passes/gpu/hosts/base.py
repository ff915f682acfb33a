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

    def __init__(
        self, handle: Any, release: Callable[[], object] | None = None, *needs: object
    ) -> None:
        self.handle, self._needs = handle, needs
        if release:
            weakref.finalize(self, release).atexit = False


@dataclass(frozen=True)
class Dispatch:
    kernel: Held
    threads: int
    workgroups: int
    buffers: Sequence[Held]

    @property
    def grid(self) -> tuple[int, int]:
        return min(self.workgroups, GRID_WIDTH), -(-self.workgroups // GRID_WIDTH)


class GpuHost(Protocol):
    """Any thread may call it. Arrays are contiguous, and lie at the start of their buffer."""

    gpu: Gpu

    def allocate(self, size: int) -> Held: ...

    def write(self, buffer: Held, array: Array) -> None: ...

    def read(self, buffer: Held, array: Array) -> None: ...

    def load(self, code: Code) -> Held: ...

    def record(self, dispatches: Sequence[Dispatch]) -> Replayer:
        """Each dispatch sees what those before it wrote."""
