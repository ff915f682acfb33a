"""Vulkan 1.1's compute queues, through the `vulkan` package."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeAlias

from tilestep.passes.gpu.hosts.base import DeviceError, Dispatch, Held, Replayer, Unavailable
from tilestep.passes.gpu.program import KERNEL_NAME, Code
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.target import HARDWARE, SOFTWARE, Gpu

_DRIVER = "install your GPU's driver, or mesa-vulkan-drivers for a device that runs on the CPU"
try:
    import vulkan as vk
except OSError:
    raise Unavailable(f"libvulkan.so.1 is missing; install libvulkan1, and {_DRIVER}") from None

_VERSION = vk.VK_MAKE_VERSION(1, 1, 0)
_STORAGE, _COMPUTE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_PIPELINE_BIND_POINT_COMPUTE
_ALL_STAGES = vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT
_LAST_STAGE = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
_ON_HOST = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
# Vulkan does not tell a device's units, so these are typical counts.
_UNITS = {vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: 48, vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: 8}
_STAGING_BYTES = 16 << 20
_Handle: TypeAlias = vk.ffi.CData


def discover() -> list[tuple[Gpu, _Handle]]:
    application = vk.VkApplicationInfo(apiVersion=_VERSION)
    try:
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        devices = list(vk.vkEnumeratePhysicalDevices(instance))
    except vk.VkError:
        devices = []
    usable = [(_gpu_of(d), d) for d in devices if _queue_family(d) is not None]
    if not usable:
        raise Unavailable(f"no driver offers a Vulkan 1.1 device with timestamps; {_DRIVER}")
    return sorted(usable, key=lambda pair: -pair[0].units)


def _queue_family(device: _Handle) -> tuple[int, int] | None:
    """The number of one that computes and has a clock, and the bits of that clock."""
    if vk.vkGetPhysicalDeviceProperties(device).apiVersion < _VERSION:
        return None
    families = enumerate(vk.vkGetPhysicalDeviceQueueFamilyProperties(device))
    computing = (
        (i, f.timestampValidBits) for i, f in families if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
    )
    return next((pair for pair in computing if pair[1]), None)


def _gpu_of(device: _Handle) -> Gpu:
    facts = vk.vkGetPhysicalDeviceProperties(device)
    limits, is_cpu = facts.limits, facts.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    chip = SOFTWARE if is_cpu else HARDWARE
    units = (os.cpu_count() or 1) if is_cpu else _UNITS.get(facts.deviceType, 16)
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    gpu = Gpu.of(
        "vulkan", facts.deviceName, chip, units, threads, limits.maxComputeSharedMemorySize
    )
    return replace(gpu, most_buffer_bytes=limits.maxStorageBufferRange)


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except (vk.VkError, vk.VkException) as error:
        raise DeviceError(f"Vulkan: {type(error).__name__}") from None


class _Vulkan:
    @_checked()
    def __init__(self, gpu: Gpu, physical: _Handle) -> None:
        self.gpu, self._lock = gpu, threading.RLock()
        self._family, self._clock_bits = _queue_family(physical) or (0, 0)
        facts = vk.vkGetPhysicalDeviceProperties(physical)
        self._tick = 1e-9 * facts.limits.timestampPeriod
        self._most_buffers = facts.limits.maxPerStageDescriptorStorageBuffers
        memory = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        self._memory_types = [
            memory.memoryTypes[i].propertyFlags for i in range(memory.memoryTypeCount)
        ]
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self._family, pQueuePriorities=[1.0])
        self._device = vk.vkCreateDevice(
            physical, vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue]), None
        )
        self._queue = vk.vkGetDeviceQueue(self._device, self._family, 0)
        self._stamps = self._create("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        self._staging, mapped = self._buffer(
            _STAGING_BYTES, _ON_HOST, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
        )
        self._window = vk.vkMapMemory(self._device, mapped, 0, _STAGING_BYTES, 0)

    @_checked()
    def allocate(self, size: int) -> Held:
        return self._buffer(size, 0, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)[0]

    @_checked()
    def write(self, buffer: Held, array: Array) -> None:
        for start, part in _parts_of(array):
            with self._lock:
                self._window[: len(part)] = part
                self._copy(self._staging, buffer, vk.VkBufferCopy(0, start, len(part)))

    @_checked()
    def read(self, buffer: Held, array: Array) -> None:
        for start, part in _parts_of(array):
            with self._lock:
                self._copy(buffer, self._staging, vk.VkBufferCopy(start, 0, len(part)))
                part[:] = memoryview(self._window)[: len(part)]

    @_checked()
    def load(self, code: Code) -> Held:
        if code.parameters > self._most_buffers:
            raise DeviceError(f"Vulkan: a kernel has more than {self._most_buffers} buffers")
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = [
            vk.VkDescriptorSetLayoutBinding(i, _STORAGE, 1, stage) for i in range(code.parameters)
        ]
        table = self._create("DescriptorSetLayout", pBindings=bindings)
        layout = self._create("PipelineLayout", pSetLayouts=[table.handle])
        shader = self._create("ShaderModule", codeSize=len(code.binary), pCode=code.binary)
        entry = vk.VkPipelineShaderStageCreateInfo(
            stage=stage, module=shader.handle, pName=KERNEL_NAME
        )
        wanted = vk.VkComputePipelineCreateInfo(stage=entry, layout=layout.handle)
        made = vk.vkCreateComputePipelines(self._device, vk.VK_NULL_HANDLE, 1, [wanted], None)
        release = partial(vk.vkDestroyPipeline, self._device, made[0], None)
        return Held((made[0], layout.handle, table.handle), release, table, layout, shader)

    @_checked()
    def record(self, dispatches: Sequence[Dispatch]) -> Replayer:
        sizes = [vk.VkDescriptorPoolSize(_STORAGE, sum(len(each.buffers) for each in dispatches))]
        pool = self._create("DescriptorPool", maxSets=len(dispatches), pPoolSizes=sizes)
        tables = [self._bind(pool, each) for each in dispatches]

        def fill(calls: int, commands: _Handle, held: object = pool) -> None:
            vk.vkCmdResetQueryPool(commands, self._stamps.handle, 0, 2)
            vk.vkCmdWriteTimestamp(commands, _LAST_STAGE, self._stamps.handle, 0)
            for each, table in [*zip(dispatches, tables, strict=True)] * calls:
                pipeline, layout, _ = each.kernel.handle
                vk.vkCmdBindPipeline(commands, _COMPUTE, pipeline)
                vk.vkCmdBindDescriptorSets(commands, _COMPUTE, layout, 0, 1, [table], 0, None)
                vk.vkCmdDispatch(commands, *each.grid, 1)
                _barrier(commands)
            vk.vkCmdWriteTimestamp(commands, _LAST_STAGE, self._stamps.handle, 1)

        recorded = lru_cache(maxsize=4)(lambda calls: self._commands(partial(fill, calls)))

        @_checked()
        def run(calls: int) -> float:
            stamps, queries = vk.ffi.new("uint64_t[2]"), self._stamps.handle
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            with self._lock:
                self._submit(recorded(calls))
                vk.vkGetQueryPoolResults(self._device, queries, 0, 2, 16, stamps, 8, flags)
            return float((stamps[1] - stamps[0]) % (1 << self._clock_bits) * self._tick)

        return run

    def _bind(self, pool: Held, dispatch: Dispatch) -> _Handle:
        wanted = vk.VkDescriptorSetAllocateInfo(
            descriptorPool=pool.handle, pSetLayouts=[dispatch.kernel.handle[2]]
        )
        table = vk.vkAllocateDescriptorSets(self._device, wanted)[0]
        writes = [
            vk.VkWriteDescriptorSet(
                dstSet=table,
                dstBinding=binding,
                descriptorCount=1,
                descriptorType=_STORAGE,
                pBufferInfo=[vk.VkDescriptorBufferInfo(buffer.handle, 0, (1 << 64) - 1)],
            )
            for binding, buffer in enumerate(dispatch.buffers)
        ]
        vk.vkUpdateDescriptorSets(self._device, len(writes), writes, 0, None)
        return table

    def _create(self, kind: str, **fields: object) -> Held:
        device, wanted = self._device, getattr(vk, f"Vk{kind}CreateInfo")(**fields)
        handle = getattr(vk, f"vkCreate{kind}")(device, wanted, None)
        return Held(handle, lambda: getattr(vk, f"vkDestroy{kind}")(device, handle, None))

    def _buffer(self, size: int, needed: int, wished: int) -> tuple[Held, _Handle]:
        """With its memory, which has the `needed` properties, and the `wished` ones if it can."""
        usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        usage |= vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
        buffer = self._create("Buffer", size=size, usage=usage)
        needs = vk.vkGetBufferMemoryRequirements(self._device, buffer.handle)
        kinds = enumerate(self._memory_types)
        _, kind = min(
            (flags & wished != wished, i)
            for i, flags in kinds
            if needs.memoryTypeBits >> i & 1 and flags & needed == needed
        )
        wanted = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
        memory = vk.vkAllocateMemory(self._device, wanted, None)
        held = Held(buffer.handle, lambda: vk.vkFreeMemory(self._device, memory, None), buffer)
        vk.vkBindBufferMemory(self._device, buffer.handle, memory, 0)
        return held, memory

    def _commands(self, fill: Callable[[_Handle], None]) -> Held:
        """In a pool of their own, so that a finaliser in any thread may free them."""
        pool = self._create("CommandPool", queueFamilyIndex=self._family)
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=pool.handle, commandBufferCount=1)
        commands = vk.vkAllocateCommandBuffers(self._device, wanted)[0]
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
        fill(commands)
        vk.vkEndCommandBuffer(commands)
        return Held(commands, None, pool)

    def _copy(self, source: Held, target: Held, region: _Handle) -> None:
        def fill(commands: _Handle) -> None:
            vk.vkCmdCopyBuffer(commands, source.handle, target.handle, 1, [region])
            _barrier(commands, vk.VK_PIPELINE_STAGE_HOST_BIT)

        self._submit(self._commands(fill))

    def _submit(self, commands: Held) -> None:
        submission = vk.VkSubmitInfo(pCommandBuffers=[commands.handle])
        vk.vkQueueSubmit(self._queue, 1, [submission], vk.VK_NULL_HANDLE)
        vk.vkQueueWaitIdle(self._queue)


def _barrier(commands: _Handle, further_stages: int = 0) -> None:
    """All later commands, in this submission and the next, see what the earlier ones wrote."""
    written, read = vk.VK_ACCESS_MEMORY_WRITE_BIT, vk.VK_ACCESS_MEMORY_READ_BIT
    barrier = vk.VkMemoryBarrier(srcAccessMask=written, dstAccessMask=written | read)
    stages = _ALL_STAGES, _ALL_STAGES | further_stages
    vk.vkCmdPipelineBarrier(commands, *stages, 0, 1, [barrier], 0, None, 0, None)


def _parts_of(array: Array) -> Iterator[tuple[int, memoryview]]:
    data = array.reshape(-1).view("u1").data
    return ((at, data[at : at + _STAGING_BYTES]) for at in range(0, len(data), _STAGING_BYTES))


HOST = _Vulkan
