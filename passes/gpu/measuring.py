"""A candidate on its device, in the worker. The compiler runs in a child, apart from the driver."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tilestep.passes.gpu.hosts import host_of
from tilestep.passes.gpu.hosts.base import DeviceError, GpuHost, Held
from tilestep.passes.gpu.program import GpuProgram
from tilestep.passes.gpu.session import Loaded, memory_at, room_for
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.measure.timing import Timer, alternate
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.measurement import Failed
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

COMPILER = "tilestep.passes.gpu.candidates"
_COMPILE_SECONDS = 25.0
_MARGIN, _POISON = 4096, 0xFF  # bytes after each buffer, of what is a NaN
_TICK = 1e-7  # no run is shorter, whatever a coarse clock says

_compiler = Worker(0, COMPILER)
# All candidates are timed on the same buffers, since their time does not depend on the values.
_stand_ins: dict[tuple[GpuHost, int], tuple[int, Held]] = {}


def build_kernel(task: Task, schedule: Schedule) -> Kernel:
    return load_kernel(task, schedule, _in_the_child("compile_layer", task, schedule))


def compile_kernel(task: Task, schedule: Schedule) -> GpuProgram:
    program: GpuProgram = _in_the_compiler("compile_layer", task, schedule)
    return program


def load_kernel(task: Task, schedule: Schedule, program: GpuProgram) -> Kernel:
    plan: GpuPlan = resolve(task, schedule)
    with _fatal_if_lost():
        loaded = Loaded(_host_for(plan.nest.gpu), program)
    packed = plan.nest.packed_count(plan) if task.problem.constant_weights else 0
    run, prepack = partial(_run_once, loaded), partial(plan.nest.prepack, plan)
    return Kernel(run, 0, prepack, packed, partial(_timer, loaded))


def measure_peak(gpu: Target, element: str) -> float:
    assert isinstance(gpu, Gpu)
    program, operations = _in_the_child("compile_peak", gpu)
    timer = _timer(Loaded(_host_for(gpu), program), 1)
    return float(operations / min(alternate([timer], 0.05)[0] for _ in range(3)))


def _host_for(gpu: Gpu) -> GpuHost:
    return host_of(gpu.api, gpu.number or 0)


def _in_the_child(name: str, *arguments: object) -> Any:
    result = _compiler.call(_COMPILE_SECONDS, _in_the_compiler, name, *arguments)
    if isinstance(result, Failed):
        raise TilestepError(result.detail)
    return result


def _in_the_compiler(name: str, *arguments: object) -> Any:
    return getattr(import_module(COMPILER), name)(*arguments)


@contextmanager
def _fatal_if_lost() -> Iterator[None]:
    """A device may stay lost to this process. The next trial gets a new worker."""
    try:
        yield
    except DeviceError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)


@_fatal_if_lost()
def _timer(loaded: Loaded, share: float) -> Timer:
    program = loaded.program
    buffers = [_stand_in(loaded.host, i, each.size) for i, each in enumerate(program.buffers)]
    launches = program.bodies[0].launches
    loaded.record(launches, buffers, 0)(1)  # some drivers compile at the first launch
    recording = loaded.record(launches, buffers, share)
    return _fatal_if_lost()(lambda calls: max(recording(calls) / calls, _TICK))


def _stand_in(host: GpuHost, number: int, size: int) -> Held:
    if _stand_ins.get((host, number), (-1,))[0] < size:
        room = max(room_for(size), min(1 << size.bit_length(), host.gpu.most_buffer_bytes))
        _stand_ins[host, number] = room, (buffer := host.allocate(room))
        pattern = (np.random.default_rng(0).random(4096, np.float32) - 0.5) / 8
        host.write(buffer, np.resize(pattern, room // 4))
    return _stand_ins[host, number][1]


@_fatal_if_lost()
def _run_once(loaded: Loaded, calls: int, addresses: Sequence[int]) -> None:
    """On buffers of its own, in which whatever it should not read is poison."""
    host, (body,) = loaded.host, loaded.program.bodies
    sizes = [buffer.size for buffer in loaded.program.buffers]
    copies = [np.full(room_for(size) + _MARGIN, _POISON, np.uint8) for size in sizes]
    for each in body.uploads:
        copies[each.buffer][: each.size] = memory_at(addresses[each.parameter], each.size)
    buffers = [host.allocate(copy.size) for copy in copies]
    for buffer, copy in zip(buffers, copies, strict=True):
        host.write(buffer, copy)
    loaded.record(body.launches, buffers)(calls)
    for buffer, copy in zip(buffers, copies, strict=True):
        host.read(buffer, copy)
    is_tidy = all((copy[size:] == _POISON).all() for copy, size in zip(copies, sizes, strict=True))
    for each in body.downloads:
        # A stray write spoils the result, so that the check fails.
        result = copies[each.buffer][: each.size] if is_tidy else _POISON
        memory_at(addresses[each.parameter], each.size)[:] = result
