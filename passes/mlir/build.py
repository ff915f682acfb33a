"""Builds one convolution for the worker, from the objects that a library would hold."""

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from tilestep.passes.mlir import objects
from tilestep.passes.mlir.kernels import arithmetic, packing
from tilestep.passes.mlir.kernels.builder import Index, Ix, constant, fold, loop
from tilestep.passes.mlir.kernels.convolution import (
    GENERATOR_VERSION,
    buffer_types,
    convolution,
    scratch_parts,
)
from tilestep.passes.mlir.kernels.routine import Routine, describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.runtime.backend import Compiler
from tilestep.passes.runtime.kernel import Kernel
from tilestep.passes.runtime.timing import timer_of
from tilestep.schedules.defaults import resolve
from tilestep.schedules.elements import dtype_of
from tilestep.schedules.plan import Plan
from tilestep.schedules.problem import Task
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.target import Target

_PEAK_SUMS, _PEAK_STEPS, _PEAK_CALLS = 12, 1000, 200
_VECTOR_ARITHMETIC = re.compile(
    r"^\s*(v?fn?m(add|sub)\d*p[sd]|v?(add|mul|max|min)p[sd]|v?padd[dq]|vpdp\w+)\s"
    r"|^\s*(fmla|fadd|fmul|mla|add|fcmgt)\s+v\d+\.",
    re.MULTILINE,
)


def build_kernel(task: Task, schedule: Schedule) -> Kernel:
    plan = resolve(task, schedule)
    return Kernel(
        _load(_entry(plan), task.target),
        sum(scratch_parts(plan).values()),
        partial(packing.prepack_weights, plan),
        packing.packed_weight_count(plan) if task.problem.constant_weights else 0,
    )


def tile_assemblies(task: Task, schedule: Schedule) -> Iterator[str]:
    """The machine code of each register tile. The target need not be this machine."""
    for routine in objects.compile_routines([_entry(resolve(task, schedule))], task.target):
        if routine.body.__name__ == "register_tile":
            yield objects.assembly_of(routine, task.target)


def is_vectorised(task: Task, schedule: Schedule) -> bool:
    return any(map(_VECTOR_ARITHMETIC.search, tile_assemblies(task, schedule)))


def measure_peak(target: Target, element: str) -> float:
    """Operations a second of one core that runs nothing but independent FMAs."""
    lanes = target.lanes(element)
    run = _load(describe(_multiply_in_place, (Index(None), View(None, element), lanes), []), target)
    sums = np.ones(_PEAK_SUMS * lanes, dtype_of(element))
    timer = timer_of(lambda: run(_PEAK_CALLS, [sums.ctypes.data]))
    return 2 * sums.size * _PEAK_STEPS * _PEAK_CALLS / min(timer(1) for _ in range(40))


def _multiply_in_place(calls: Ix, buffer: View, lanes: int) -> None:
    rows = [buffer.laid_out({"x": 1}).at(x=i * lanes) for i in range(_PEAK_SUMS)]
    half = constant(0.5, buffer.type, lanes)
    sums = fold(
        0,
        calls * _PEAK_STEPS,
        1,
        [row.load("x", lanes, lanes) for row in rows],
        lambda _, sums: [arithmetic.fma(total, half, half) for total in sums],
    )
    for row, total in zip(rows, sums, strict=True):
        row.store(total, "x", lanes)


def _entry(plan: Plan) -> Routine:
    buffers = [View(None, element) for element in buffer_types(plan)]
    return describe(_repeat, (Index(None), plan, buffers), [])


def _repeat(calls: Ix, plan: Plan, buffers: list[View]) -> None:
    for _ in loop(0, calls):
        convolution(plan, buffers)


def _load(entry: Routine, target: Target) -> Callable[[int, Sequence[int]], None]:
    loaded = objects.load_objects(list(objects.compile_routines([entry], target).values()), {})
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(entry.parameters))
    function = signature(loaded.address(entry.name))

    def run(calls: int, addresses: Sequence[int], keep_alive: object = loaded) -> None:
        function(calls, *(word for address in addresses for word in (address, 0)))

    return run


MLIR = Compiler("mlir", GENERATOR_VERSION, build_kernel, is_vectorised, measure_peak)
