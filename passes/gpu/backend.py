"""A GPU behind the tuner: the same worker, trials and checks as a CPU has."""

from collections.abc import Mapping, Sequence

from tilestep.passes.gpu import measuring
from tilestep.passes.measure.backend import Compiler, LocalBackend
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule

GENERATOR_VERSION = 1


def _is_vectorised(task: Task, schedule: Schedule) -> bool:
    return True  # as threads are a GPU's lanes


GPU = Compiler(
    "gpu",
    GENERATOR_VERSION,
    measuring.build_kernel,
    _is_vectorised,
    measuring.measure_peak,
    halves=(measuring.compile_kernel, measuring.load_kernel),
)


class GpuBackend(LocalBackend):
    def __init__(self, builders: int = 0) -> None:
        super().__init__(GPU, 1, builders)
        # It holds no core, as a software device needs them all.
        self.worker = Worker(0, measuring.__name__)

    def race(
        self, network: Sequence[Task], finalists: Mapping[Task, Sequence[Schedule]], seconds: float
    ) -> dict[Task, list[float]] | Failed:
        """Each layer by itself."""
        times = {}
        for task, schedules in finalists.items():
            own = self.time_beside([(task, each) for each in schedules], seconds / len(finalists))
            if isinstance(own, Failed):
                return own
            times[task] = own
        return times

    def waited_share(self) -> float:
        """The worker is meant to wait, for the device."""
        return 0.0
