"""The calls of CUDA's driver interface that a host needs, with the rules that they enforce."""

import ctypes
import fcntl
import os
import re
import threading
import time
import traceback
from ctypes import c_char_p, c_float, c_int
from ctypes import c_size_t as word
from functools import partial
from itertools import count

from emulated_cuda.ptx import Kernel, Memory

_LAUNCH_FAILED, _ERROR_NAME = 719, ctypes.create_string_buffer(b"CUDA_ERROR_LAUNCH_FAILED")
_VERSION = int(os.environ.get("EMULATED_CUDA_VERSION", 12000))
# The versions from which these have the forms that are offered here. The others are as of 4.0.
_SINCE = {"cuStreamBeginCapture": 10010, "cuStreamEndCapture": 10000, "cuGraphUpload": 11010}
_SINCE |= {"cuGraphInstantiateWithFlags": 11040, "cuDevicePrimaryCtxRetain": 7000}
_SINCE |= {"cuDriverGetVersion": 2020, "cuGetErrorName": 6000}
# By the numbers of CUdevice_attribute. It is a small card of the Hopper generation.
_ATTRIBUTES = {1: 1024, 8: 48 << 10, 16: 2, 75: 9, 76: 0}
_memory, _objects, _handles = Memory(), {}, count(1)
_contexts, _captures, _functions = threading.local(), {}, {}


def address_of(name, version):
    """A driver knows no form of a function that is newer than itself."""
    function = _functions.get(name) if _SINCE.get(name, 4000) <= version <= _VERSION else None
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _offer(name, body, *kinds, needs_context=True):
    def checked(*arguments):
        try:
            assert not needs_context or getattr(_contexts, "depth", 0), "no context is current"
            body(*arguments)
        except Exception:
            traceback.print_exc()
            return _LAUNCH_FAILED
        return 0

    _functions[name] = ctypes.CFUNCTYPE(c_int, *kinds)(checked)


def _put(address, value, kind=word):
    kind.from_address(address).value = value


def _new(address, thing):
    _objects[handle := next(_handles)] = thing
    _put(address, handle)


def _retain(address, device):
    if path := os.environ.get("EMULATED_CUDA_EXCLUSIVE"):
        fcntl.lockf(os.open(path, os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    _new(address, device)


def _load(address, text):
    """PTX 8.x came with CUDA 12.x."""
    major, minor = map(int, re.search(rb"\.version (\d+)\.(\d+)", text).groups())
    assert 1000 * (major + 4) + 10 * minor <= _VERSION, "the PTX is newer than the driver"
    _new(address, Kernel(text.decode()))


def _enter(change):
    _contexts.depth = getattr(_contexts, "depth", 0) + change


def _launch(function, *rest):
    *sizes, shared, stream, parameters, extra = rest
    kernel = _objects[function]()
    assert not shared and not extra and max(sizes[1:3]) < 1 << 16
    pointers = (word * kernel.parameters).from_address(parameters)
    values = [word.from_address(pointer).value for pointer in pointers]
    run = partial(kernel.run, _memory, sizes[:3], sizes[3:], values)
    _captures[stream].append(run) if stream in _captures else run()


def _function(address, module, name):
    assert name.decode() == _objects[module].name
    _new(address, lambda: _objects[module])


def _copy(target, source, size, stream):
    assert stream not in _captures
    ctypes.memmove(target, source, size)


_free = partial(_offer, needs_context=False)
_free("cuDriverGetVersion", lambda at: _put(at, _VERSION, c_int), word)
_free("cuGetErrorName", lambda status, at: _put(at, ctypes.addressof(_ERROR_NAME)), c_int, word)
_free("cuInit", lambda flags: None, c_int)
_free("cuDeviceGetCount", lambda at: _put(at, 1, c_int), word)
_free("cuDeviceGet", lambda at, number: _put(at, [0][number], c_int), word, c_int)
_free("cuDeviceGetName", lambda at, *_: ctypes.memmove(at, b"Emulated\0", 9), word, c_int, c_int)
_free("cuDeviceGetAttribute", lambda at, i, _: _put(at, _ATTRIBUTES[i], c_int), word, c_int, c_int)
_free("cuDevicePrimaryCtxRetain", _retain, word, c_int)
_free("cuCtxPushCurrent", lambda context: _enter(1), word)
_offer("cuCtxPopCurrent", lambda at: _enter(-1), word)
_offer("cuStreamCreate", _new, word, c_int)
_offer("cuStreamSynchronize", _objects.__getitem__, word)
_offer("cuEventCreate", lambda at, flags: _new(at, None), word, c_int)
_offer("cuEventRecord", lambda event, _: _objects.update({event: time.perf_counter()}), word, word)
_offer(
    "cuEventElapsedTime",
    lambda at, start, end: _put(at, 1e3 * (_objects[end] - _objects[start]), c_float),
    *[word] * 3,
)
_offer("cuMemAlloc", lambda at, size: _put(at, _memory.allocate(size)), word, word)
_offer("cuMemFree", _memory.free, word)
_offer(
    "cuMemcpyHtoDAsync",
    lambda to, source, size, stream: _copy(_memory.on_host(to, size), source, size, stream),
    *[word] * 4,
)
_offer(
    "cuMemcpyDtoHAsync",
    lambda to, source, size, stream: _copy(to, _memory.on_host(source, size), size, stream),
    *[word] * 4,
)
_offer("cuModuleLoadData", _load, word, c_char_p)
_offer("cuModuleGetFunction", _function, word, word, c_char_p)
_offer("cuLaunchKernel", _launch, word, *[ctypes.c_uint] * 7, word, word, word)
_offer("cuStreamBeginCapture", lambda stream, mode: _captures.update({stream: []}), word, c_int)
_offer("cuStreamEndCapture", lambda stream, at: _new(at, _captures.pop(stream)), word, word)
_offer(
    "cuGraphInstantiateWithFlags", lambda at, graph, flags: _new(at, _objects[graph]), *[word] * 3
)
_offer("cuGraphUpload", lambda graph, stream: _objects[graph], word, word)
_offer("cuGraphLaunch", lambda graph, stream: [run() for run in _objects[graph]], word, word)
for _name in ("cuModuleUnload", "cuGraphDestroy", "cuGraphExecDestroy"):
    _offer(_name, _objects.pop, word)
