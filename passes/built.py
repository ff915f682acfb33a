"""A whole compiled module, for a CPU or for a GPU."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from tilestep.passes.loader.model import Model
from tilestep.passes.loader.signature import Function
from tilestep.schedules.cpu.target import Target

_Result = TypeVar("_Result")


class Built(Protocol):
    @property
    def functions(self) -> Sequence[Function]: ...

    @property
    def target(self) -> Target: ...

    def load(self) -> Model: ...

    def apart(self, job: Callable[[], _Result], subject: str, limit: float) -> _Result:
        """Does a job that runs it in another process, which alone a fault then ends."""
