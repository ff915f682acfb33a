"""The Backend protocol on top of a worker, for any compiler that can build a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilestep.passes.measure import busy, network_race, trials
from tilestep.passes.measure.builders import Builders, Job
from tilestep.passes.measure.kernel import Builder, Kernel, Loader, Steerer
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.backend import InnerLoop, Rival, Rules
from tilestep.schedules.conv.problem import AnyTask, Problem
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import IllegalDecision, InputError, TilestepError
from tilestep.schedules.measurement import Failed, Measurement, Timed
from tilestep.schedules.protocols import Depth, Part, Piece
from tilestep.schedules.rules import decided_depth, resolve
from tilestep.schedules.schedule import Schedule

_Result = TypeVar("_Result")
# A candidate hangs if it takes this long, plus the time of many calls at a crawl.
_PATIENCE, _CRAWL = 30.0, 1e8
# A part that is compiled by itself must be at most this share of the op to be worth that.
_LARGEST_PART = 1 / 3


@dataclass(frozen=True)
class Compiler:
    """Makes kernels for this CPU. Its functions run in the worker, so they must be importable."""

    name: str
    version: int
    build: Builder
    is_vectorised: Callable[[AnyTask, Schedule], bool]
    measure_peak: Callable[[Target, str], float]
    resolve: Rules = resolve
    inner_loop: Callable[[AnyTask, Schedule], InnerLoop] | None = None
    measure_bandwidths: Callable[[Target], tuple[float, float, float]] | None = None
    # `build` in two halves, if the first can run in another process than the second.
    halves: tuple[Callable[[AnyTask, Schedule], Any], Loader] | None = None
    # The same two halves for a kernel that takes its loops at run time, and so can run a band.
    steering: tuple[Callable[[AnyTask, Schedule], Any], Steerer] | None = None
    build_piece: Callable[[Piece], Kernel] | None = None


class LocalBackend:
    def __init__(self, compiler: Compiler, threads: int, builders: int = 0) -> None:
        """Up to `builders` more processes compile ahead, where cores are idle."""
        self.name, self.version = compiler.name, compiler.version
        self.resolve = compiler.resolve
        self.worker = Worker(threads, compiler.build.__module__)
        self._compiler = compiler
        self._builders = Builders(
            builders if compiler.halves else 0, threads, compiler.build.__module__
        )
        self._facts: dict[object, Any] = {}

    def peak(self, task: AnyTask) -> float:
        element = "f64" if task.problem.compute.endswith("64") else "f32"
        return self._fact(self._compiler.measure_peak, task.target, element)

    def bandwidths(self, task: AnyTask) -> tuple[float, float, float]:
        return self._fact(self._compiler.measure_bandwidths, task.target)

    def inner_loop(self, task: AnyTask, schedule: Schedule) -> InnerLoop:
        """That of the register tile alone, so that all its outer tilings share one."""
        plan = resolve(task, schedule)
        part = plan.family.part(plan, "tile")
        return self._fact(self._compiler.inner_loop, part.task, part.schedule)

    def room_to_prepare(self) -> int:
        return self._builders.room()

    def prepare(self, task: AnyTask, schedule: Schedule, depth: Depth | None = None) -> None:
        self._builders.submit(self._job(task, schedule, depth))

    def is_preparing(self, task: AnyTask, schedule: Schedule, depth: Depth | None) -> bool:
        return self._builders.is_pending(self._job(task, schedule, depth))

    def probe(self, task: AnyTask, schedule: Schedule) -> Measurement:
        return self.run_parts(task, [schedule], decided_depth(schedule))[0]

    def has_part(self, task: AnyTask, schedule: Schedule, depth: Depth) -> bool:
        is_steered = depth == "band" and self._steering(task) is not None
        return is_steered or self._part(task, schedule, depth).scale * _LARGEST_PART >= 1

    def run_parts(
        self, task: AnyTask, schedules: Sequence[Schedule], depth: Depth, rival: Rival | None = None
    ) -> list[Measurement]:
        times = None
        if depth == "band":
            times = self._race_bands(task, [*([rival.schedule] if rival else []), *schedules])
        if times is None:
            return [self._run_part(task, schedule, depth, rival) for schedule in schedules]
        if isinstance(times, Failed):
            return [times] * len(schedules)
        scale = rival.seconds / times.pop(0) if rival else 1
        return [Timed(scale * seconds) for seconds in times]

    def time_pieces(self, pieces: Sequence[Piece]) -> list[float] | Failed:
        build = self._compiler.build_piece
        return self.worker.call(_PATIENCE, trials.time_pieces, build, pieces) if build else []

    def measure(self, task: AnyTask, schedule: Schedule, rival: Rival | None = None) -> Measurement:
        self._adopt(task, schedule)
        return self._call(trials.measure, task, schedule, rival)

    def verify(self, task: AnyTask, schedule: Schedule) -> float | Failed:
        return self._call(trials.verify, task, schedule)

    def race(
        self,
        network: Sequence[AnyTask],
        finalists: Mapping[AnyTask, Sequence[Schedule]],
        seconds: float,
    ) -> dict[AnyTask, list[float]] | Failed:
        limit = (
            _PATIENCE * len(finalists) + seconds + sum(t.problem.flops for t in network) / _CRAWL
        )
        race = trials.race if len(network) == 1 else network_race.race
        return self.worker.call(limit, race, self._compiler.build, network, finalists, seconds)

    def is_vectorised(self, task: AnyTask, schedule: Schedule) -> bool:
        return self.worker.call(_PATIENCE, self._compiler.is_vectorised, task, schedule) is True

    def time_beside(
        self, pairs: Sequence[tuple[AnyTask, Schedule]], seconds: float
    ) -> list[float] | Failed:
        limit = seconds + sum(_PATIENCE + task.problem.flops / _CRAWL for task, _ in pairs)
        return self.worker.call(limit, trials.time_beside, self._compiler.build, pairs, seconds)

    def waited_share(self) -> float:
        share = self.worker.call(_PATIENCE, busy.waited_share)
        return 0.0 if isinstance(share, Failed) else share

    def close(self) -> None:
        self.worker.close()
        self._builders.close()

    def _steering(self, task: AnyTask) -> tuple[Callable[..., Any], Steerer] | None:
        return self._compiler.steering if task.problem.kind == Problem.kind else None

    def _job(self, task: AnyTask, schedule: Schedule, depth: Depth | None) -> Job:
        if depth == "band" and (steering := self._steering(task)):
            return steering[0], task, schedule
        halves = self._compiler.halves
        part = self._part(task, schedule, depth) if depth else Part(task, schedule, 1)
        return halves and halves[0], part.task, part.schedule

    def _part(self, task: AnyTask, schedule: Schedule, depth: Depth) -> Part:
        """The whole op, where the compiler cannot express the part."""
        plan = self.resolve(task, schedule)
        part: Part = plan.family.part(plan, depth)
        try:
            self.resolve(part.task, part.schedule)
        except IllegalDecision:
            return Part(task, schedule, 1)
        return part

    def _race_bands(self, task: AnyTask, schedules: list[Schedule]) -> list[float] | Failed | None:
        if (steering := self._steering(task)) is None:
            return None
        codes = [self._builders.take(_PATIENCE, self._job(task, own, "band")) for own in schedules]
        limit = 2 * _PATIENCE + task.problem.flops / _CRAWL
        return self.worker.call(limit, trials.race_bands, steering[1], task, schedules, codes)

    def _run_part(
        self, task: AnyTask, schedule: Schedule, depth: Depth, rival: Rival | None
    ) -> Measurement:
        part = self._part(task, schedule, depth)
        self._adopt(part.task, part.schedule)
        if rival is None:
            return self._call(trials.probe, task, part)
        theirs = self._part(task, rival.schedule, depth)
        ratio = self._call(trials.compare_parts, task, part, theirs)
        return ratio if isinstance(ratio, Failed) else Timed(ratio * rival.seconds)

    def _adopt(self, task: AnyTask, schedule: Schedule) -> None:
        """Hand the worker what a builder has compiled, if one has."""
        halves = self._compiler.halves
        if halves and (code := self._builders.take(_PATIENCE, self._job(task, schedule, None))):
            self.worker.call(_PATIENCE, trials.adopt, halves[1], task, schedule, code)

    def _fact(self, function: Callable[..., _Result] | None, *args: object) -> _Result:
        """Asked of the worker once."""
        if function is None:
            raise InputError(f"the backend {self.name} cannot analyse its code")
        if (function, args) not in self._facts:
            if isinstance(found := self.worker.call(_PATIENCE, function, *args), Failed):
                raise TilestepError(f"the worker cannot run generated code: {found.detail}")
            self._facts[function, args] = found
        fact: _Result = self._facts[function, args]
        return fact

    def _call(
        self, function: Callable[..., _Result], task: AnyTask, *args: object
    ) -> _Result | Failed:
        limit = _PATIENCE + task.problem.flops / _CRAWL
        return self.worker.call(limit, function, self._compiler.build, task, *args)
