"""The `NetworkRunner` of this CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.rehearsal import timing
from tilestep.passes.mlir.rehearsal.calls import Script, script_of
from tilestep.schedules.arrangement import Arrangement
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule

# A race hangs if it takes this long, this long for each node, and the time of passes at a crawl.
_PATIENCE, _PATIENCE_A_NODE, _CRAWL = 30.0, 2.0, 1e9


@dataclass(frozen=True)
class Rehearsal:
    """A move compiles only its new routines, and packs no weights."""

    network: Network
    backend: LocalBackend

    def race(
        self, arrangements: Sequence[Arrangement], rounds: int, seconds: float
    ) -> Array | Failed:
        tasks = self.network.outline.tasks
        flops = sum(task.problem.flops for task in tasks if task) * len(arrangements) * rounds
        limit = seconds + _PATIENCE + _PATIENCE_A_NODE * len(tasks) + flops / _CRAWL
        scripts = list(map(self.script, arrangements))
        return self.backend.worker.call(limit, timing.race, scripts, rounds, seconds)

    def verify(self, task: Task, schedule: Schedule) -> float | Failed:
        return self.backend.verify(task, schedule)

    def script(self, arrangement: Arrangement) -> Script:
        network, schedules = self.network, arrangement.schedules
        plan = network.banded_plan(
            lambda site: schedules[site.node] or Schedule(), arrangement.ways
        )
        return script_of(
            plan, network.target, network.threads, arrangement.arena or network.arenas[0]
        )
