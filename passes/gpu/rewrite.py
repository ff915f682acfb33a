"""Replaces a graph's nodes by upstream's `gpu` ops, in the module that it was read from.

A tensor goes to the device when a kernel first reads it, and comes back only for an op that stays.
"""

import hashlib

from mlir import ir
from mlir.dialects import gpu, memref

from tilestep.passes.gpu.exits import declared
from tilestep.passes.gpu.kernels.calls import KernelCall, Storage, function_in
from tilestep.passes.gpu.launches import GpuLaunches
from tilestep.passes.gpu.program import GRID_WIDTH, KERNEL_NAME
from tilestep.passes.launch.plan import LaunchGroup, LaunchPlan
from tilestep.passes.mlir.kernels.builder import Value, type_of, value_of
from tilestep.passes.mlir.kernels.pipelines import UPSTREAM
from tilestep.passes.mlir.kernels.view import View, buffer_type
from tilestep.passes.mlir.partial import name_schedule
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.passes.mlir.reader.rewrite import MANUAL, Rewriter, allocate
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.gpu.target import Gpu


class GpuRewriter(Rewriter):
    def __init__(self, plan: LaunchPlan, reading: Reading, target: Gpu) -> None:
        super().__init__(plan, reading, target, 1, UPSTREAM)
        self._gpu, self._kernels = target, GpuLaunches(plan, target)
        self._resident: dict[tuple[Storage, ir.Block], Value] = {}

    def _emit(self, ops: list[ir.Operation], group: LaunchGroup) -> None:
        calls, block = self._kernels.calls_of(group), ops[-1].block
        result, self._launches = self._kernels.storage_of(group.result), group.launches
        self._module.attributes["gpu.container_module"] = ir.UnitAttr.get()
        if not ops[-1].results:
            self._guarded(ops[0], group.launches[0], lambda: self._run_on_memrefs(calls, result))
            return
        storages = dict.fromkeys([result, *(s for call in calls for s in call.storages)])
        temporaries = [s for s in storages if s.tensor is None and s.data is None]
        buffers = {
            s: self._bring(s) if s in temporaries else self._kept(s, block) for s in storages
        }
        for call in calls:
            self._launch_grid(call, buffers)
        for storage in temporaries:
            gpu.DeallocOp(None, [], buffers[storage])
        if group.result.is_seen:
            host = allocate("f32", result.count)
            flat = self._flat(host, "f32", result.count).buffer
            gpu.MemcpyOp(None, [], flat, _flat(buffers[result], result))
            self._hand_over(ops, group, host, is_read=False)

    def _run_on_memrefs(self, calls: list[KernelCall], result: Storage) -> None:
        """Other ops may change a memref at any time, so nothing stays on the device."""
        storages = dict.fromkeys(storage for call in calls for storage in call.storages)
        buffers = {storage: self._bring(storage) for storage in storages}
        for call in calls:
            self._launch_grid(call, buffers)
        self._copy(result, buffers[result], is_upload=False)
        for buffer in buffers.values():
            gpu.DeallocOp(None, [], buffer)

    def _kept(self, storage: Storage, block: ir.Block) -> Value:
        """Until its block ends. A node's result is read in the blocks inside that one too."""
        key = storage, None if self._is_result(storage) else block
        if key not in self._resident:
            self._resident[key] = self._bring(storage)
            with ir.InsertionPoint.at_block_terminator(block):
                gpu.DeallocOp(None, [], self._resident[key])
        return self._resident[key]

    def _is_result(self, storage: Storage) -> bool:
        return storage.tensor in self._plan.rooms

    def _bring(self, storage: Storage) -> Value:
        kind = ir.MemRefType.get([4 * storage.count], type_of("i8"))
        buffer = gpu.AllocOp(kind, None, [], [], []).memref
        if storage.data is not None or not (storage.tensor is None or self._is_result(storage)):
            self._copy(storage, buffer, is_upload=True)
        return buffer

    def _copy(self, storage: Storage, buffer: Value, *, is_upload: bool) -> None:
        memory = storage.tensor or storage.data
        assert memory is not None
        host = self._start(memory, storage.element)
        device = _flat(buffer, storage)
        if host.offset == 0:
            gpu.MemcpyOp(None, [], *(device, host.buffer)[:: 1 if is_upload else -1])
        else:
            self._copy_view(host, storage, device, is_upload=is_upload)

    def _copy_view(self, host: View, storage: Storage, device: Value, *, is_upload: bool) -> None:
        """Upstream copies to a device only between plain layouts."""
        view = memref.subview(host.buffer, [value_of(host.offset)], [storage.count], [1])
        plain = allocate(storage.element, storage.count)
        flat = self._flat(plain, storage.element, storage.count).buffer
        if is_upload:
            memref.CopyOp(view, plain)
            gpu.MemcpyOp(None, [], device, flat)
        else:
            gpu.MemcpyOp(None, [], flat, device)
            memref.CopyOp(plain, view)
        for op in (plain.owner, memref.DeallocOp(plain)):
            op.attributes[MANUAL] = ir.UnitAttr.get()

    def _launch_grid(self, call: KernelCall, buffers: dict[Storage, Value]) -> None:
        name = f"tilestep_{hashlib.sha256(call.text.encode()).hexdigest()[:16]}"
        module = declared(call.text, self._gpu)
        kinds = function_in(module).attributes["function_type"].value.inputs
        if name not in self._symbol_table():
            kernels = module.body.operations[0].clone(
                ir.InsertionPoint(self._module.regions[0].blocks[0])
            )
            kernels.attributes["sym_name"] = ir.StringAttr.get(name)
            self._symbol_table().insert(kernels)
        pairs = zip(kinds, call.storages, strict=True)
        operands = [memref.ViewOp(kind, buffers[s], value_of(0), []).result for kind, s in pairs]
        grid = min(call.workgroups, GRID_WIDTH), ceil_div(call.workgroups, GRID_WIDTH), 1
        sizes = (tuple(map(value_of, each)) for each in (grid, (call.threads, 1, 1)))
        gpu.launch_func([name, KERNEL_NAME], *sizes, kernel_operands=operands)
        name_schedule(self._launches[-1])


def _flat(buffer: Value, storage: Storage) -> Value:
    kind = buffer_type(storage.element, UPSTREAM)
    return memref.ViewOp(kind, buffer, value_of(0), [value_of(storage.count)]).result
