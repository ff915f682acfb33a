"""CUDA's driver interface. Launches are replayed as graphs."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from tilestep.passes.gpu.hosts.base import DeviceError, Dispatch, Held, Replayer, Unavailable
from tilestep.passes.gpu.hosts.cuda_driver import call, check_version, result_of
from tilestep.passes.gpu.program import KERNEL_NAME, Code
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.target import Gpu

# The numbers of the chip's major and minor version, its units, and a workgroup's threads and bytes.
_ATTRIBUTES = 75, 76, 16, 1, 8
_NON_BLOCKING, _RELAXED_CAPTURE = 1, 2


def discover() -> list[tuple[Gpu, int]]:
    check_version()
    try:
        call("cuInit", 0)
        devices = [result_of("cuDeviceGet", i) for i in range(result_of("cuDeviceGetCount"))]
    except DeviceError as error:
        raise Unavailable(f"NVIDIA's driver offers no device ({error})") from None
    return [(_gpu_of(device), device) for device in devices]


def _gpu_of(device: int) -> Gpu:
    major, minor, *limits = (result_of("cuDeviceGetAttribute", n, device) for n in _ATTRIBUTES)
    call("cuDeviceGetName", model := ctypes.create_string_buffer(256), len(model), device)
    return Gpu.of("cuda", model.value.decode(), f"sm_{major}{minor}", *limits)


class _Cuda:
    def __init__(self, gpu: Gpu, device: int) -> None:
        self.gpu, self._lock = gpu, threading.RLock()
        self._context = result_of("cuDevicePrimaryCtxRetain", device)
        self._released: list[tuple[str, int]] = []
        with self._current():
            self._stream = result_of("cuStreamCreate", _NON_BLOCKING)
            self._start, self._end = (result_of("cuEventCreate", 0) for _ in range(2))

    def allocate(self, size: int) -> Held:
        with self._current():
            return self._held(result_of("cuMemAlloc", size), "cuMemFree")

    def write(self, buffer: Held, array: Array) -> None:
        self._copy("cuMemcpyHtoDAsync", buffer.handle, array.ctypes.data, array.nbytes)

    def read(self, buffer: Held, array: Array) -> None:
        self._copy("cuMemcpyDtoHAsync", array.ctypes.data, buffer.handle, array.nbytes)

    def load(self, code: Code) -> Held:
        with self._current():
            module = self._held(result_of("cuModuleLoadData", code.binary), "cuModuleUnload")
            function = result_of("cuModuleGetFunction", module.handle, KERNEL_NAME.encode())
        return Held(function, None, module)

    def record(self, dispatches: Sequence[Dispatch]) -> Replayer:
        @lru_cache(maxsize=4)
        def graph_of(calls: int) -> Held:
            call("cuStreamBeginCapture", self._stream, _RELAXED_CAPTURE)
            try:
                self._launch(dispatches, calls)
            finally:
                call("cuStreamEndCapture", self._stream, ctypes.byref(found := ctypes.c_size_t()))
                graph = self._held(found.value, "cuGraphDestroy")
            ready = result_of("cuGraphInstantiateWithFlags", graph.handle, 0)
            call("cuGraphUpload", ready, self._stream)  # or its first run would be timed with it
            return self._held(ready, "cuGraphExecDestroy")

        def run(calls: int) -> float:
            with self._current():
                graph, milliseconds = graph_of(calls), ctypes.c_float()
                call("cuEventRecord", self._start, self._stream)
                call("cuGraphLaunch", graph.handle, self._stream)
                call("cuEventRecord", self._end, self._stream)
                call("cuStreamSynchronize", self._stream)
                call("cuEventElapsedTime", ctypes.byref(milliseconds), self._start, self._end)
                return 1e-3 * milliseconds.value

        return run

    def _launch(self, dispatches: Sequence[Dispatch], calls: int) -> None:
        addresses = [np.array([b.handle for b in each.buffers], np.uint64) for each in dispatches]
        pointers = [own.ctypes.data + 8 * np.arange(len(own)) for own in addresses]
        for each, parameters in [*zip(dispatches, pointers, strict=True)] * calls:
            sizes = *each.grid, 1, each.threads, 1, 1
            rest = 0, self._stream, parameters.ctypes.data, 0
            call("cuLaunchKernel", each.kernel.handle, *sizes, *rest)

    def _copy(self, function: str, *arguments: int) -> None:
        with self._current():
            call(function, *arguments, self._stream)
            call("cuStreamSynchronize", self._stream)

    def _held(self, handle: int, release: str) -> Held:
        """The next call frees it: a finaliser may run in any thread, even during a capture."""
        return Held(handle, lambda: self._released.append((release, handle)))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The caller's own context, such as PyTorch's, is current again afterwards."""
        with self._lock:
            call("cuCtxPushCurrent", self._context)
            try:
                while self._released:
                    call(*self._released.pop())
                yield
            finally:
                result_of("cuCtxPopCurrent")


HOST = _Cuda
