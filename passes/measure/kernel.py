"""What the worker needs of a compiled candidate, whichever compiler made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilestep.passes.measure.timing import Timer
from tilestep.schedules.conv.problem import AnyTask
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule

# Takes the addresses of image, weights, output, extras and scratch, and gives a call on them.
Binder = Callable[[Sequence[int]], Callable[[], None]]


@dataclass(frozen=True)
class Kernel:
    run: Callable[[int, Sequence[int]], None]  # takes a count of calls, and those addresses
    scratch: int  # elements of the compute type
    # For constant weights: from the six logical axes to the flat array that `run` reads.
    prepack: Callable[[Array], Array]
    packed_size: int
    # If a device times it by its own clock and in its own memory: a timer of this share of it.
    device_timer: Callable[[float], Timer] | None = None


@dataclass(frozen=True)
class Band:
    """Two stretches of an op's outer loops. The first also pays for what the op fetches once."""

    first: Binder
    second: Binder
    repeats: float  # the rest of the op is so many times the second
    end: float  # as a share of the op


@dataclass(frozen=True)
class SteeredKernel:
    """One schedule, on code that it shares with those that differ only in their loops."""

    code: str
    whole: Kernel
    copies: Binder  # what it does to whole operands, before and after its loops
    nothing: Binder  # the cost of a call itself
    band_from: Callable[[float, bool], Band]  # that share of the op, and a long one if told to


class Bench(Protocol):
    """The buffers of one task. Each kind of workload has its own."""

    def timer(self, kernel: Kernel) -> Timer: ...

    def check(self, kernel: Kernel) -> float | Failed:
        """Its error against an independent reference."""


Builder = Callable[[AnyTask, Schedule], Kernel]
# Makes a kernel of code that another process has compiled.
Loader = Callable[[AnyTask, Schedule, Any], Kernel]
# With such code or without. None if the schedule's algorithm cannot be steered.
Steerer = Callable[[AnyTask, Schedule, Any], SteeredKernel | None]
