"""Compiles one layer, or the peak's kernel, into a program of its own."""

from collections.abc import Sequence

from tilestep.passes.gpu.exits import compiled
from tilestep.passes.gpu.kernels.calls import KernelCall, KernelCalls, Storage
from tilestep.passes.gpu.kernels.convolution import convolution
from tilestep.passes.gpu.kernels.peak import peak_kernel
from tilestep.passes.gpu.kernels.tensors import GpuTensor
from tilestep.passes.gpu.program import (
    Code,
    Crossing,
    FunctionLaunches,
    GpuBuffer,
    GpuProgram,
    GridLaunch,
)
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

_OUTPUT = 2  # among the image, the weights, the output and the extras


def code_of(call: KernelCall, gpu: Gpu) -> Code:
    return Code(compiled(call.text, gpu), call.threads, call.shared_bytes, len(call.storages))


def layer_calls(plan: GpuPlan) -> tuple[KernelCalls, list[Storage]]:
    """With the storages of the image, the weights, the output and the extras."""
    problem, calls = plan.nest.task.problem, KernelCalls(plan.nest.gpu)
    counts = [operand.span(extents) for operand, extents in problem.operands]
    if problem.weights is None:
        counts.insert(1, 0)
    elif problem.constant_weights:
        counts[1] = plan.nest.packed_count(plan)
    storages = list(map(Storage, counts))
    convolution(calls, plan, [GpuTensor(storage, {}) for storage in storages])
    return calls, storages


def compile_layer(task: Task, schedule: Schedule) -> GpuProgram:
    return _program(*layer_calls(resolve(task, schedule)))


def compile_peak(gpu: Gpu) -> tuple[GpuProgram, int]:
    """With its operations."""
    operations = peak_kernel(calls := KernelCalls(gpu))
    return _program(calls, []), operations


def _program(calls: KernelCalls, operands: Sequence[Storage]) -> GpuProgram:
    storages = list(dict.fromkeys([*operands, *(s for call in calls for s in call.storages)]))
    launches = [
        GridLaunch(number, call.workgroups, tuple(map(storages.index, call.storages)))
        for number, call in enumerate(calls)
    ]
    crossings = [Crossing(i, i, 4 * storage.count) for i, storage in enumerate(operands)]
    uploads = [each for each in crossings if each.size]
    body = FunctionLaunches(uploads, launches, crossings[_OUTPUT:][:1])
    kernels = [code_of(call, calls.gpu) for call in calls]
    buffers = [GpuBuffer(4 * storage.count) for storage in storages]
    return GpuProgram(calls.gpu.key, [], [body], kernels, buffers)
