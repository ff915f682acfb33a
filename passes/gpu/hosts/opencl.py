"""OpenCL, through PyOpenCL."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import pyopencl as cl

from tilestep.passes.gpu.hosts.base import DeviceError, Dispatch, Held, Replayer, Unavailable
from tilestep.passes.gpu.program import KERNEL_NAME, Code
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.target import HARDWARE, SOFTWARE, Gpu


def discover() -> list[tuple[Gpu, cl.Device]]:
    devices: list[cl.Device] = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    if not devices:
        raise Unavailable(
            "no OpenCL driver offers a device; install your GPU's driver, or pocl-opencl-icd "
            "for one that runs on the CPU"
        )
    return [(_gpu_of(device), device) for device in devices]


def _gpu_of(device: cl.Device) -> Gpu:
    chip = SOFTWARE if device.type & cl.device_type.CPU else HARDWARE
    threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
    units, shared = device.max_compute_units, device.local_mem_size
    gpu = Gpu.of("opencl", device.name, chip, units, threads, shared)
    return replace(gpu, most_buffer_bytes=device.max_mem_alloc_size)


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"OpenCL: {' '.join(str(error).split())[:400]}") from None


class _OpenCl:
    @_checked()
    def __init__(self, gpu: Gpu, device: cl.Device) -> None:
        self.gpu, self._context = gpu, cl.Context([device])
        timed = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._context, properties=timed)

    @_checked()
    def allocate(self, size: int) -> Held:
        return Held(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size))

    @_checked()
    def write(self, buffer: Held, array: Array) -> None:
        cl.enqueue_copy(self._queue, buffer.handle, array)

    @_checked()
    def read(self, buffer: Held, array: Array) -> None:
        cl.enqueue_copy(self._queue, array, buffer.handle)

    @_checked()
    def load(self, code: Code) -> Held:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return Held(cl.Program(self._context, code.binary.decode()).build(cache_dir=False))

    @_checked()
    def record(self, dispatches: Sequence[Dispatch]) -> Replayer:
        kernels = [cl.Kernel(each.kernel.handle, KERNEL_NAME) for each in dispatches]
        for kernel, each in zip(kernels, dispatches, strict=True):
            for position, buffer in enumerate(each.buffers):
                kernel.set_arg(position, buffer.handle)

        @_checked()
        def run(calls: int) -> float:
            events = [
                cl.enqueue_nd_range_kernel(
                    self._queue, kernel, each.grid, (each.threads, 1), g_times_l=True
                )
                for _ in range(calls)
                for kernel, each in zip(kernels, dispatches, strict=True)
            ]
            cl.wait_for_events(events)
            # Not from the first to the last: the gaps between them are Python's.
            return float(1e-9 * sum(event.profile.end - event.profile.start for event in events))

        return run


HOST = _OpenCl
