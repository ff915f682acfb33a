"""What the worker needs of a compiled candidate, whichever compiler made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilestep.passes.measure.timing import Timer
from tilestep.schedules.conv.problem import AnyTask
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed
from tilestep.schedules.protocols import Part
from tilestep.schedules.schedule import Schedule


@dataclass(frozen=True)
class Kernel:
    # Takes a count of calls, and the addresses of image, weights, output, extras and scratch.
    run: Callable[[int, Sequence[int]], None]
    scratch: int  # elements of the compute type
    # For constant weights: from the six logical axes to the flat array that `run` reads.
    prepack: Callable[[Array], Array]
    packed_size: int
    # If a device times it by its own clock and in its own memory: a timer of this share of it.
    device_timer: Callable[[float], Timer] | None = None


class Bench(Protocol):
    """The buffers of one task. Each kind of workload has its own."""

    def timer(self, kernel: Kernel, part: Part | None = None) -> Timer: ...

    def check(self, kernel: Kernel) -> float | Failed:
        """Its error against an independent reference."""


Builder = Callable[[AnyTask, Schedule], Kernel]
# Makes a kernel of code that another process has compiled.
Loader = Callable[[AnyTask, Schedule, Any], Kernel]
