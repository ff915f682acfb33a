"""Puts the kernels of whole functions together into a program, and plans their memory."""

from collections.abc import Sequence
from functools import partial

from mlir import ir

from tilestep.passes.gpu.built import BuiltForGpu
from tilestep.passes.gpu.candidates import code_of
from tilestep.passes.gpu.kernels.calls import KernelCall, Storage
from tilestep.passes.gpu.launches import GpuLaunches
from tilestep.passes.gpu.program import Code, Crossing, FunctionLaunches, GpuBuffer, GridLaunch
from tilestep.passes.launch.packers import Stay, in_slots
from tilestep.passes.launch.plan import LaunchPlan
from tilestep.passes.loader.signature import Function
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.mlir import objects
from tilestep.schedules.elements import size_of
from tilestep.schedules.gpu.target import Gpu

_MOST_COMPILERS = 8


def assemble(
    plan: LaunchPlan, signatures: list[Function], gpu: Gpu, module: ir.Operation
) -> BuiltForGpu:
    kernels, memory = GpuLaunches(plan, gpu), _Memory()
    distinct: dict[str, tuple[int, KernelCall]] = {}
    bodies = []
    for function in plan.functions:
        groups = (group for group in plan.groups if group.block == function.block)
        steps = [(call, group.op) for group in groups for call in kernels.calls_of(group)]
        inputs = dict(enumerate(map(kernels.storage_of, function.inputs)))
        results = dict(enumerate(map(kernels.storage_of, function.results), len(inputs)))
        used = {*results.values(), *(storage for call, _ in steps for storage in call.storages)}
        written = {storage for call, _ in steps for storage in call.written}
        uploads = {i: storage for i, storage in inputs.items() if storage in used}
        downloads = {i: storage for i, storage in inputs.items() if storage in written} | results
        running = (call.storages for call, _ in steps)
        numbers = memory.place([[*uploads.values()], *running, [*downloads.values()]])
        launches = [
            GridLaunch(
                distinct.setdefault(call.text, (len(distinct), call))[0],
                call.workgroups,
                tuple(numbers[storage] for storage in call.storages),
                op,
            )
            for call, op in steps
        ]
        there, back = (
            [Crossing(i, numbers[s], _size(s)) for i, s in each.items() if s.count]
            for each in (uploads, downloads)
        )
        bodies.append(FunctionLaunches(there, launches, back))
    codes = _compile_all(module, [call for _, call in distinct.values()], gpu)
    return BuiltForGpu(gpu.key, signatures, bodies, codes, memory.buffers, gpu.number)


class _Memory:
    """Storages that are never needed at the same time share a buffer. So do all functions."""

    def __init__(self) -> None:
        self.buffers: list[GpuBuffer] = []
        self._constants: dict[Storage, int] = {}

    def place(self, moments: Sequence[Sequence[Storage]]) -> dict[Storage, int]:
        """Each moment lists the storages that are used in it."""
        stays: dict[Storage, Stay] = {}
        for moment, used in enumerate(moments):
            for storage in used:
                stays.setdefault(storage, Stay(_size(storage), moment, moment)).last = moment
        numbers = {storage: self._keep(storage) for storage in stays if storage.data is not None}
        owners = {id(stay): storage for storage, stay in stays.items() if storage not in numbers}
        free = (number for number, buffer in enumerate([*self.buffers]) if buffer.data is None)
        for slot in in_slots(stays[storage] for storage in owners.values()):
            if (number := next(free, len(self.buffers))) == len(self.buffers):
                self.buffers.append(GpuBuffer(0))
            self.buffers[number] = GpuBuffer(max(slot[0].size, self.buffers[number].size))
            numbers |= {owners[id(stay)]: number for stay in slot}
        return numbers

    def _keep(self, storage: Storage) -> int:
        assert storage.data is not None
        if storage not in self._constants:
            self._constants[storage] = len(self.buffers)
            self.buffers.append(GpuBuffer(_size(storage), storage.data.tobytes()))
        return self._constants[storage]


def _size(storage: Storage) -> int:
    return storage.count * size_of(storage.element)


def _compile_all(module: ir.Operation, calls: list[KernelCall], gpu: Gpu) -> list[Code]:
    def compile_share(share: list[KernelCall]) -> list[Code]:
        return [code_of(call, gpu) for call in share]

    shares = min(usable_count(), _MOST_COMPILERS, len(calls))
    jobs = [partial(compile_share, calls[i::shares]) for i in range(shares)]
    done = objects.apart(module, jobs, "the GPU compiler")
    return [done[i % shares][i // shares] for i in range(len(calls))]
