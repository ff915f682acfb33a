"""Builds, times and checks a whole module under a user's script, in the worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
from mlir import ir

from tilestep.passes.check.calls import CheckedCall, outputs_of
from tilestep.passes.check.rule import judge
from tilestep.passes.loader.model import Model
from tilestep.passes.measure.backend import Compiler
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.measure.timing import Timer, timer_of
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.microbenchmarks import measure_peak
from tilestep.passes.mlir.network import stock_program
from tilestep.passes.mlir.objects import new_context
from tilestep.passes.mlir.source import Source
from tilestep.passes.transform.knobs import OpenScript
from tilestep.passes.transform.network import scripted_program
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Failed
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.script import ScriptedModule


@dataclass(frozen=True)
class Job:
    script: OpenScript
    name: str
    module: bytes
    calls: Sequence[CheckedCall]  # one of each function

    def source(self) -> Source:
        return Source(self.name, ir.Module.parse(self.module, new_context()).operation)


@dataclass(frozen=True, kw_only=True)
class _Whole(Kernel):
    model: Model


def compile_whole(task: Task[ScriptedModule], schedule: Schedule) -> Program:
    job = cast(Job, task.problem.job)
    return scripted_program(job.source(), job.script.selected(resolve(task, schedule)), task.target)


def load_whole(task: Task[ScriptedModule], schedule: Schedule, program: Program) -> Kernel:
    model, job = program.load(), cast(Job, task.problem.job)
    # Copies, since a function may write to its memrefs.
    calls = [(model[x.function], [array.copy() for array in x.inputs.values()]) for x in job.calls]

    def run(count: int, addresses: Sequence[int]) -> None:
        for function, inputs in calls * count:
            function(*inputs)

    return _Whole(run, 0, np.asarray, 0, model=model)


def build_whole(task: Task[ScriptedModule], schedule: Schedule) -> Kernel:
    return load_whole(task, schedule, compile_whole(task, schedule))


def is_vectorised(task: Task[ScriptedModule], schedule: Schedule) -> bool:
    """That is the script's own affair."""
    return True


class ModuleBench:
    def __init__(self, task: Task[ScriptedModule]) -> None:
        self._job, self._target = cast(Job, task.problem.job), task.target

    @cached_property
    def _expected(self) -> list[list[Array]]:
        """What the module gives without the script."""
        model = stock_program(self._job.source(), self._target).load()
        return [outputs_of(model, call) for call in self._job.calls]

    def timer(self, kernel: Kernel) -> Timer:
        return timer_of(lambda: kernel.run(1, ()))

    def check(self, kernel: Kernel) -> float | Failed:
        errors = [0.0]
        for call, expected in zip(self._job.calls, self._expected, strict=True):
            outputs = outputs_of(cast(_Whole, kernel).model, call)
            for verdict in judge(outputs, expected, iter([expected])):
                if verdict.fault:
                    return Failed("wrong", f"a result of @{call.function} {verdict.fault}")
                errors.append(verdict.error)
        return max(errors)


SCRIPT = Compiler(
    "script", 1, build_whole, is_vectorised, measure_peak, halves=(compile_whole, load_whole)
)
