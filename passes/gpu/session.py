"""A program on a device. Its weights go there once, and only inputs and results cross later."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from math import ceil

import numpy as np

from tilestep.passes.gpu.hosts import devices_of, host_of
from tilestep.passes.gpu.hosts.base import Dispatch, GpuHost, Held, Replayer, Unavailable
from tilestep.passes.gpu.program import Crossing, FunctionLaunches, GpuProgram, GridLaunch
from tilestep.passes.loader.entries import Entries, EntryPoint
from tilestep.passes.loader.model import Model
from tilestep.passes.loader.profile import OpTime
from tilestep.passes.loader.signature import Function
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.limits import in_words

_WIDEST_VECTOR = 16  # bytes


def model_of(program: GpuProgram) -> Model:
    """Without a number, on a device like that which it was built for, or else on the first."""
    built, number = program.target, program.number
    try:
        if number is None:
            alike = (gpu.number for gpu, _ in devices_of(built.api) if gpu == built)
            number = next(alike, None) or 0
        host = host_of(built.api, number)
    except Unavailable as error:
        raise Unavailable(f"the model is for {built.api}, but {error}") from None
    if misfit := misfit_of(program, host.gpu):
        raise TilestepError(f"{host.gpu.model} cannot run the model: {misfit}; build it again here")
    return Model(program.functions, _DeviceEntries(host, program))


def misfit_of(program: GpuProgram, gpu: Gpu) -> str | None:
    if not gpu.runs_code_of(program.target):
        return f"it is for {program.target.cpu}, and this chip is {gpu.cpu}"
    if (threads := max((k.threads for k in program.kernels), default=0)) > gpu.most_threads:
        return f"a kernel has {threads} threads, of {gpu.most_threads}"
    if (shared := max((k.shared_bytes for k in program.kernels), default=0)) > gpu.l1:
        return f"a kernel needs {shared} bytes of workgroup memory, of {gpu.l1}"
    if (size := max((b.size for b in program.buffers), default=0)) > gpu.most_buffer_bytes:
        return f"a buffer takes {in_words(size)}, of {in_words(gpu.most_buffer_bytes)}"
    return None


def room_for(size: int) -> int:
    return round_up(max(size, 1), _WIDEST_VECTOR)


def memory_at(address: int, size: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Loaded:
    """A program's kernels, ready for any buffers."""

    def __init__(self, host: GpuHost, program: GpuProgram) -> None:
        self.host, self.program = host, program
        self._kernels = list(map(host.load, program.kernels))

    def record(
        self, launches: Sequence[GridLaunch], buffers: Sequence[Held], share: float = 1
    ) -> Replayer:
        """With a share, each launch has only so many of its first workgroups."""
        dispatches = [
            Dispatch(
                self._kernels[launch.kernel],
                self.program.kernels[launch.kernel].threads,
                ceil(launch.workgroups * share - 1e-6) or 1,
                [buffers[number] for number in launch.buffers],
            )
            for launch in launches
        ]
        return self.host.record(dispatches) if dispatches else lambda calls: 0.0


def _overlap(a: Crossing, b: Crossing, addresses: Sequence[int]) -> bool:
    distance = addresses[b.parameter] - addresses[a.parameter]
    return a.parameter != b.parameter and -b.size < distance < a.size


class _DeviceEntries(Entries):
    def __init__(self, host: GpuHost, program: GpuProgram) -> None:
        super().__init__((), None, lambda: None, None, self)
        self._host, self._lock, self._bodies = host, threading.Lock(), program.bodies
        self._buffers = [host.allocate(room_for(buffer.size)) for buffer in program.buffers]
        for buffer, own in zip(program.buffers, self._buffers, strict=True):
            if buffer.data:
                host.write(own, np.frombuffer(buffer.data, np.uint8))
        # Without the constants, which would otherwise stay in the host's memory too.
        self._loaded = Loaded(host, GpuProgram(program.device, [], [], program.kernels, []))
        self._latest: FunctionLaunches | None = None

    def run(self, number: int, function: Function) -> EntryPoint:
        body = self._bodies[number]
        recording = self._loaded.record(body.launches, self._buffers)

        def run(addresses: list[int], _: int) -> int:
            if any(_overlap(a, b, addresses) for a in body.uploads for b in body.downloads):
                raise InputError(
                    f"{function.name}: on a GPU, an updated memref may overlap no other"
                )
            with self._lock:
                for each in body.uploads:
                    memory = memory_at(addresses[each.parameter], each.size)
                    self._host.write(self._buffers[each.buffer], memory)
                recording(1)
                for each in body.downloads:
                    memory = memory_at(addresses[each.parameter], each.size)
                    self._host.read(self._buffers[each.buffer], memory)
                self._latest = body
            return 0

        return run

    def shapes(self, number: int) -> EntryPoint:
        """Never called, as all its sizes are static."""
        return lambda words, threads: 0

    def time(self, call: Callable[[], object], seconds: float) -> list[OpTime]:
        """Each op by the device's clock, in the program's order."""
        call()
        assert self._latest is not None
        groups = groupby(self._latest.launches, lambda launch: launch.op)
        ops = [(op, self._loaded.record(list(own), self._buffers)) for op, own in groups if op]
        runs: list[list[float]] = []
        deadline = time.perf_counter() + seconds
        with self._lock:
            while len(runs) < 3 or time.perf_counter() < deadline:
                runs.append([recording(1) for _, recording in ops])
        times = np.median(runs, axis=0).tolist()
        timed = zip(ops, times, strict=True)
        return [OpTime(op.name, op.kernel, own, own / sum(times)) for (op, _), own in timed]
