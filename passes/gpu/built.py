"""A GPU program that was just built, as the checks and `compile()` use it."""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from tilestep.passes.gpu.hosts import holds_a_device
from tilestep.passes.gpu.program import GpuProgram
from tilestep.passes.gpu.session import model_of
from tilestep.passes.loader.model import Model
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.measurement import Failed

_Result = TypeVar("_Result")


class BuiltForGpu(GpuProgram, frozen=True):
    def load(self) -> Model:
        return model_of(self)

    def apart(self, job: Callable[[], _Result], subject: str, limit: float) -> _Result:
        """In a new process: a driver survives no fork, and may not tolerate MLIR's own LLVM.

        But a CUDA device may admit one process alone, and this one may hold it already.
        """
        if self.target.api == "cuda" and holds_a_device("cuda"):
            return job()
        with closing(Worker(0)) as worker:
            if isinstance(result := worker.call(limit, job), Failed):
                raise TilestepError(f"{subject} failed: {result.detail}")
            return result
