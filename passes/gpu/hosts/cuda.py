"""CUDA's driver interface, through NVIDIA's bindings. Launches are replayed as graphs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from tilestep.passes.gpu.hosts.base import DeviceError, Dispatch, Held, Recording, Unavailable
from tilestep.passes.gpu.program import KERNEL_NAME, Code
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.target import Gpu

_FACTS = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_THREADS_PER_BLOCK",
    "MAX_SHARED_MEMORY_PER_BLOCK",
)


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA: {function.__name__} failed with {status.name}")
    return results[0] if results else None


def discover() -> list[tuple[Gpu, Any]]:
    try:
        _call(driver.cuInit, 0)
        devices = [_call(driver.cuDeviceGet, i) for i in range(_call(driver.cuDeviceGetCount))]
    except DeviceError as error:
        raise Unavailable(f"NVIDIA's driver offers no device ({error})") from None
    except RuntimeError:
        raise Unavailable("libcuda.so.1 is missing; install NVIDIA's driver") from None
    return [(_gpu_of(device), device) for device in devices]


def _gpu_of(device: Any) -> Gpu:
    names = (getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{n}") for n in _FACTS)
    major, minor, *limits = (_call(driver.cuDeviceGetAttribute, name, device) for name in names)
    model = _call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
    return Gpu.of("cuda", model, f"sm_{major}{minor}", *limits)


class _Cuda:
    def __init__(self, gpu: Gpu, device: Any) -> None:
        self.gpu, self._lock = gpu, threading.RLock()
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        self._released: list[tuple[Callable[[Any], Any], Any]] = []
        with self._current():
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self._stream = _call(driver.cuStreamCreate, flags)
            self._start, self._end = (_call(driver.cuEventCreate, 0) for _ in range(2))

    def allocate(self, size: int) -> Held:
        with self._current():
            return self._held(_call(driver.cuMemAlloc, size), driver.cuMemFree)

    def write(self, buffer: Held, array: Array) -> None:
        self._copy(driver.cuMemcpyHtoDAsync, buffer.handle, array.ctypes.data, array.nbytes)

    def read(self, buffer: Held, array: Array) -> None:
        self._copy(driver.cuMemcpyDtoHAsync, array.ctypes.data, buffer.handle, array.nbytes)

    def load(self, code: Code) -> Held:
        text = np.frombuffer(code.binary + b"\0", np.uint8)
        with self._current():
            module = self._held(
                _call(driver.cuModuleLoadData, text.ctypes.data), driver.cuModuleUnload
            )
            function = _call(driver.cuModuleGetFunction, module.handle, KERNEL_NAME.encode())
        return Held(function, lambda: None, module)

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        @lru_cache(maxsize=4)
        def graph_of(calls: int) -> Held:
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            _call(driver.cuStreamBeginCapture, self._stream, mode)
            try:
                for each in [*dispatches] * calls:
                    self._launch(each)
            finally:
                graph = self._held(
                    _call(driver.cuStreamEndCapture, self._stream), driver.cuGraphDestroy
                )
            ready = _call(driver.cuGraphInstantiate, graph.handle, 0)
            _call(
                driver.cuGraphUpload, ready, self._stream
            )  # or its first run would be timed with it
            return self._held(ready, driver.cuGraphExecDestroy)

        def run(calls: int) -> float:
            with self._current():
                graph = graph_of(calls)
                _call(driver.cuEventRecord, self._start, self._stream)
                _call(driver.cuGraphLaunch, graph.handle, self._stream)
                _call(driver.cuEventRecord, self._end, self._stream)
                _call(driver.cuStreamSynchronize, self._stream)
                return float(1e-3 * _call(driver.cuEventElapsedTime, self._start, self._end))

        return run

    def _launch(self, each: Dispatch) -> None:
        addresses = np.array([int(buffer.handle) for buffer in each.buffers], np.uint64)
        pointers = addresses.ctypes.data + 8 * np.arange(len(addresses), dtype=np.uint64)
        sizes = *each.grid, 1, each.threads, 1, 1
        rest = 0, self._stream, pointers.ctypes.data, 0
        _call(driver.cuLaunchKernel, each.kernel.handle, *sizes, *rest)

    def _copy(self, function: Callable[..., Any], *arguments: object) -> None:
        with self._current():
            _call(function, *arguments, self._stream)
            _call(driver.cuStreamSynchronize, self._stream)

    def _held(self, handle: Any, release: Callable[[Any], Any]) -> Held:
        """The next call frees it: a finaliser may run in any thread, even during a capture."""
        return Held(handle, lambda: self._released.append((release, handle)))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The caller's own context, such as PyTorch's, is current again afterwards."""
        with self._lock:
            _call(driver.cuCtxPushCurrent, self._context)
            try:
                while self._released:
                    _call(*self._released.pop())
                yield
            finally:
                driver.cuCtxPopCurrent()


HOST = _Cuda
