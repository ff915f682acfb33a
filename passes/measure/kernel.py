"""What the worker needs of a compiled candidate, whichever compiler made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilestep.passes.measure.timing import Timer
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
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


Builder = Callable[[Task, Schedule], Kernel]
# Makes a kernel of code that another process has compiled.
Loader = Callable[[Task, Schedule, Any], Kernel]
