"""Each kind of launch as kernels for a GPU, and the buffers that those work on."""

import hashlib
from math import prod

import numpy as np

from tilestep.passes.gpu.kernels.calls import KernelCalls, Storage
from tilestep.passes.gpu.kernels.convolution import convolution
from tilestep.passes.gpu.kernels.maps import OffsetTable, TensorLookup, elementwise
from tilestep.passes.gpu.kernels.rows import rows
from tilestep.passes.gpu.kernels.tensors import GpuTensor
from tilestep.passes.graph.access import GraphTensor
from tilestep.passes.launch.plan import (
    Argument,
    FusedKernel,
    Launch,
    LaunchGroup,
    LaunchPlan,
    LayerKernel,
)
from tilestep.passes.mlir.kernels.rows import Rows
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.target import Gpu


class GpuLaunches:
    def __init__(self, plan: LaunchPlan, gpu: Gpu) -> None:
        self._rooms, self._gpu = plan.rooms, gpu
        self._storages: dict[GraphTensor | tuple[str, bytes], Storage] = {}

    def calls_of(self, group: LaunchGroup) -> KernelCalls:
        calls = KernelCalls(self._gpu)
        for launch in group.launches:
            self._add(calls, launch)
        return calls

    def storage_of(self, memory: GraphTensor | Array, element: str = "f32") -> Storage:
        if isinstance(memory, GraphTensor):
            count = self._rooms[memory].count if memory in self._rooms else memory.span
            return self._storages.setdefault(memory, Storage(count, memory.element, tensor=memory))
        flat = np.ascontiguousarray(memory).reshape(-1)
        digest = element, hashlib.sha256(flat.view(np.uint8).data).digest()
        return self._storages.setdefault(digest, Storage(flat.size, element, data=flat))

    def _add(self, calls: KernelCalls, launch: Launch) -> None:
        kernel, arguments = launch.kernel, list(launch.arguments)
        if isinstance(kernel, LayerKernel):
            plan = kernel.plan
            if kernel.problem.constant_weights:
                shape = tuple(kernel.problem.weight_extents.values())
                weights = np.broadcast_to(np.asarray(arguments[1].memory), shape)
                arguments[1] = Argument(plan.nest.prepack(plan, weights), "f32", 0, {})
            convolution(calls, plan, list(map(self._tensor, arguments)))
            return
        extents, tensors = dict(kernel.extents), list(map(self._tensor, arguments))
        if isinstance(kernel, FusedKernel):
            assert isinstance(kernel.fusion, Rows)
            rows(calls, kernel.fusion, extents, tensors[0], tensors[1:])
        elif prod(extents.values()):
            lookups = [
                TensorLookup(source, [OffsetTable(*each) for each in tables])
                for source, tables in kernel.sources(tensors)
            ]
            elementwise(calls, extents, tensors[0], kernel.formula, lookups)

    def _tensor(self, argument: Argument) -> GpuTensor:
        storage = self.storage_of(argument.memory, argument.element)
        return GpuTensor(storage, argument.strides, argument.offset)
