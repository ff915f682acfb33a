"""Memory that NumPy did not allocate, as arrays: a DLPack tensor's, or a result's."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilestep.schedules.elements import Array, dtype_of

free = ctypes.CDLL(None).free
free.argtypes = (ctypes.c_void_p,)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_VERSIONED = struct.Struct("I20xQ")  # the major version and the flags, before the tensor
_TENSOR = struct.Struct("Qi4xiBBHQQQ")
_READ_ONLY, _COPIED = 1, 2
_HOST_DEVICES = 1, 3, 11  # a CPU, and its pinned memory for CUDA and ROCm
_KINDS, _BFLOAT = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}, 4


class _Borrowed:
    """NumPy keeps it for as long as any view lives."""

    __slots__ = "__array_interface__", "owner"
    __array_interface__: dict[str, Any]
    owner: object


class _Allocated(ctypes.c_uint8 * (1 << 56)):  # type: ignore[misc]
    """A result's memory. A type of its own length would take long to make."""

    def __del__(self, free: Any = free) -> None:
        free(self)


def adopted(address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """A result that a call allocated."""
    return np.ndarray(shape, dtype, _Allocated.from_address(address) if address else None)


def from_dlpack(tensor: Any) -> Array:
    """Unlike NumPy's, it takes bf16, and can write to a tensor of DLPack before version 1.

    Raises BufferError. The capsule is kept unconsumed, so that its own destructor lets go.
    """
    keeper = _Borrowed()
    try:
        keeper.owner = capsule = tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        keeper.owner = capsule = tensor.__dlpack__()
    name, version, flags = _capsule_name(capsule), 1, 0
    start = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        version, flags = _VERSIONED.unpack(ctypes.string_at(start, _VERSIONED.size))
        start += _VERSIONED.size
    if version != 1 or name not in (b"dltensor", b"dltensor_versioned"):
        raise BufferError("its version of DLPack is unknown")
    fields = _TENSOR.unpack(ctypes.string_at(start, _TENSOR.size))
    address, device, rank, kind, bits, lanes, sizes, steps, offset = fields
    if device not in _HOST_DEVICES:
        raise BufferError("it is not in the CPU's memory")
    if lanes != 1 or bits % 8 or (kind not in _KINDS and (kind, bits) != (_BFLOAT, 16)):
        raise BufferError("NumPy has no such element type")
    dtype = dtype_of("bf16") if kind == _BFLOAT else np.dtype(f"{_KINDS[kind]}{bits // 8}")
    if 0 in (shape := _words_at(sizes, rank)):
        return np.empty(shape, dtype)
    strides = tuple(n * dtype.itemsize for n in _words_at(steps, rank)) if steps else None
    data = address + offset, bool(flags & (_READ_ONLY | _COPIED))
    layout = {"data": data, "shape": shape, "strides": strides, "typestr": dtype.str, "version": 3}
    keeper.__array_interface__ = layout
    return np.asarray(keeper).view(dtype)


def _words_at(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"{count}q", ctypes.string_at(address, 8 * count)) if count else ()
