"""NVIDIA's driver, as of CUDA 12.0.

Every function is asked for in its form of that version, which all later drivers keep. NVIDIA's
own bindings ask for the newest forms, and so fail on drivers that are older than they are.
"""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from tilestep.passes.gpu.hosts.base import DeviceError, Unavailable

_VERSION = 12000
_REMEDY = "tilestep needs CUDA 12.0, which NVIDIA's drivers have from r525 on; install a newer one"


def call(name: str, *arguments: object) -> None:
    """Plain integers are passed as whole words."""
    words = (c_size_t(each) if isinstance(each, int) else each for each in arguments)
    if status := _function(name)(*words):
        _function("cuGetErrorName")(status, byref(text := c_char_p()))
        raise DeviceError(f"CUDA: {name} failed with {(text.value or b'%d' % status).decode()}")


def result_of(name: str, *arguments: object) -> int:
    """Of a function whose first parameter receives a handle, an address or a count."""
    call(name, byref(result := c_size_t()), *arguments)
    return result.value


def check_version() -> None:
    _function("cuDriverGetVersion", 2020)(byref(version := c_int()))
    if version.value < _VERSION:
        major, minor = divmod(version.value // 10, 100)
        raise Unavailable(f"the driver has CUDA {major}.{minor}, and {_REMEDY}")


@cache
def _function(name: str, version: int = _VERSION) -> Callable[..., int]:
    _finder()(name.encode(), byref(address := c_void_p()), version, c_size_t(0), None)
    if not address.value:
        raise Unavailable(f"the driver lacks {name}, and {_REMEDY}")
    return ctypes.CFUNCTYPE(c_int)(address.value)


@cache
def _finder() -> Callable[..., int]:
    try:
        return ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
    except OSError:
        raise Unavailable("libcuda.so.1 is missing; install NVIDIA's driver") from None
    except AttributeError:
        raise Unavailable(f"the driver is too old: {_REMEDY}") from None
