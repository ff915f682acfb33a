"""Calls compiled functions on NumPy arrays. No compiler is imported here."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tilestep.passes.loader.elf import check_whole
from tilestep.passes.loader.signature import (
    BAD_SHAPE,
    FORMAT_VERSION,
    MOST_WORDS,
    Function,
    Manifest,
    Parameter,
)
from tilestep.schedules.elements import Array, dtype_of
from tilestep.schedules.errors import InputError, TilestepError

_LINE = 64
_free = ctypes.CDLL(None).free
_free.argtypes = (ctypes.c_void_p,)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
    """An array that starts on a cache line, and its address."""
    raw = np.empty(prod(shape) * dtype.itemsize + _LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    skip = -address % _LINE
    return np.ndarray(shape, dtype, raw, skip), address + skip


def aligned_copy(arrays: list[Array]) -> list[Array]:
    """Flat arrays, one after another in one block, which NumPy backs with huge pages."""
    block, _ = aligned_empty(
        (sum(a.nbytes + -a.nbytes % _LINE for a in arrays),), np.dtype(np.uint8)
    )
    copies, offset = [], 0
    for array in arrays:
        copies.append(block[offset : offset + array.nbytes].view(array.dtype))
        copies[-1][:] = array
        offset += array.nbytes + -array.nbytes % _LINE
    return copies


def _dtype_of(parameter: Parameter) -> np.dtype[Any]:
    dtype = dtype_of(parameter.type)
    return np.dtype(f"u{dtype.itemsize}") if parameter.unsigned else dtype


def _caller(signature: Function, address: int) -> Callable[..., int]:
    if not signature.is_wide:
        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * signature.words)(address)
    packed = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address)
    return lambda *words: int(packed((ctypes.c_int64 * len(words))(*words)))


class CompiledFunction:
    """Returns one result as an array, several as a tuple, and writes memrefs in place."""

    def __init__(self, signature: Function, address: int, owner: object) -> None:
        self.name, self.inputs, self.results = signature.name, signature.inputs, signature.results
        self._owner = owner
        self._entry = _caller(signature, address)
        # What lets an argument through with no further look.
        self._usual = [
            (p.shape, _dtype_of(p)) if p.kind == "tensor" and p.is_static else None
            for p in self.inputs
        ]
        self._outputs = [(p.shape, _dtype_of(p)) if p.is_static else None for p in self.results]

    def __call__(self, *arrays: Any, **named: Any) -> Any:
        if named or len(arrays) != len(self.inputs):
            arrays = self._bind(arrays, named)
        words: list[int] = []
        held, written_back = [], []
        for given, usual, parameter in zip(arrays, self._usual, self.inputs, strict=True):
            if (
                type(given) is np.ndarray
                and (given.shape, given.dtype) == usual
                and given.flags.carray
            ):
                words.append(
                    ctypes.addressof(ctypes.c_char.from_buffer(given.data))
                    if given.size and given.dtype.kind != "V"
                    else address_of(given)
                )
                continue
            array = self._checked(given, parameter)
            placed = _laid_out(array, parameter)
            held.append(placed)
            if parameter.kind == "memref" and placed is not array and array.flags.writeable:
                written_back.append((array, placed))
            words.append(address_of(placed))
            words += [
                n for n, size in zip(placed.shape, parameter.shape, strict=True) if size is None
            ]
            strides = zip(placed.strides, parameter.strides or (), strict=False)
            words += [n // placed.itemsize for n, stride in strides if stride is None]
        before = [placed.copy() for _, placed in written_back]

        results = []
        for output, parameter in zip(self._outputs, self.results, strict=True):
            shape, dtype = output or ((1 + len(parameter.shape),), np.dtype(np.int64))
            result, address = aligned_empty(shape, dtype)  # type: ignore[arg-type]
            results.append(result)
            words += (address,) if output else (address, address + 8)
        if status := self._entry(*words):
            if status == BAD_SHAPE:
                shapes = ", ".join("x".join(map(str, np.shape(a))) or "()" for a in arrays[:8])
                raise InputError(
                    f"{self.name}: the model cannot take inputs of the shapes {shapes}, or an "
                    "index among their values is out of range"
                )
            raise MemoryError(f"{self.name}: its working memory could not be allocated")

        for (array, placed), old in zip(written_back, before, strict=True):
            if placed.tobytes() != old.tobytes():
                array[...] = placed
        if None in self._outputs:
            pairs = zip(results, self.results, strict=True)
            results = [result if p.is_static else _adopt(result, p) for result, p in pairs]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _bind(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = [parameter.name for parameter in self.inputs[len(arrays) :]]
        if len(arrays) > len(self.inputs) or set(named) != set(rest):
            wanted = ", ".join(f"{p.name}: {p}" for p in self.inputs[:8])
            raise TypeError(f"{self.name} takes {len(self.inputs)} inputs ({wanted})")
        return (*arrays, *(named[name] for name in rest))

    def _checked(self, given: Any, parameter: Parameter) -> Array:
        dtype = _dtype_of(parameter)
        is_number = parameter.kind == "scalar" and isinstance(given, int | float)
        array = np.asarray(given, dtype if is_number else None)
        if parameter.kind == "memref" and not isinstance(given, np.ndarray):
            raise TypeError(f"{self.name}: {parameter.name} is a memref, so it needs a NumPy array")
        # MLIR's integers have no sign: the ops decide how to read them.
        if array.dtype.kind in "iu" and dtype.kind in "iu" and array.itemsize == dtype.itemsize:
            array = array.view(dtype)
        if array.dtype != dtype:
            raise TypeError(f"{self.name}: {parameter.name} must be {dtype}, not {array.dtype}")
        sizes = zip(array.shape, parameter.shape, strict=True)
        if array.ndim != len(parameter.shape) or any(size not in (None, n) for n, size in sizes):
            raise ValueError(
                f"{self.name}: {parameter.name} must be {parameter}, not of shape {array.shape}"
            )
        return array


def _laid_out(array: Array, parameter: Parameter) -> Array:
    """The array itself if the function can use it where it is, else a copy."""
    is_usable = array.flags.aligned and (parameter.kind != "memref" or array.flags.writeable)
    if parameter.strides is None:
        return array if is_usable and array.flags.c_contiguous else array.copy()
    wanted = zip(array.shape, array.strides, parameter.strides, strict=True)
    if is_usable and all(
        n == 1 or s is None or s * array.itemsize == have for n, have, s in wanted
    ):
        return array
    strides = [s or 0 for s in parameter.strides]
    for dim in reversed(range(array.ndim)):
        if parameter.strides[dim] is None:
            strides[dim] = 1 + sum(s * (n - 1) for s, n in zip(strides, array.shape, strict=True))
    flat = np.zeros(
        1 + sum(s * (n - 1) for s, n in zip(strides, array.shape, strict=True)), array.dtype
    )
    copy: Array = np.ndarray(
        array.shape, array.dtype, flat, 0, [s * array.itemsize for s in strides]
    )
    copy[...] = array
    return copy


def _adopt(record: Array, parameter: Parameter) -> Array:
    """A result that the call allocated. `record` holds its address and its shape."""
    address, *shape = map(int, record)
    dtype = _dtype_of(parameter)
    memory = (ctypes.c_char * (prod(shape) * dtype.itemsize)).from_address(address)
    weakref.finalize(memory, _free, address)
    return np.frombuffer(memoryview(memory).cast("B") if len(memory) else b"", dtype).reshape(shape)


class Model:
    """Call it for its only function or for `main`; `model["name"]` gives any of them."""

    def __init__(
        self, functions: Sequence[Function], entries: Sequence[int], trim: int, owner: object
    ):
        self.functions = {
            function.name: CompiledFunction(function, entry, _Memory(trim, owner))
            for function, entry in zip(functions, entries, strict=True)
        }
        is_alone = len(functions) == 1
        self._default = self.functions.get(functions[0].name if is_alone else "main")

    def __call__(self, *arrays: Any, **named: Any) -> Any:
        if self._default is None:
            raise TypeError(f"choose a function with model[name]: {', '.join(self.functions)}")
        return self._default(*arrays, **named)

    def __getitem__(self, name: str) -> CompiledFunction:
        return self.functions[name]


class _Memory:
    """Keeps the code alive, and frees its idle arenas before it goes."""

    def __init__(self, trim: int, owner: object) -> None:
        weakref.finalize(self, lambda _: ctypes.CFUNCTYPE(None)(trim)(), owner).atexit = False


def load(path: str | os.PathLike[str]) -> Model:
    """Open a library that tilestep saved. Like any library it is code: load only what you trust."""
    try:
        status = Path(path).stat()
        check_whole(Path(path))
        library = _open(os.fspath(path), status.st_dev, status.st_ino)
        text = ctypes.string_at(
            ctypes.addressof(ctypes.c_char.in_dll(library, "tilestep_manifest"))
        )
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, ValueError) as error:
        cause = str(error).split(": ", 1)[-1]
        raise InputError(
            f"{path}: this is no library that tilestep saved for this machine ({cause})"
        ) from None
    version = msgspec.json.decode(text)["format"]
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: it has format {version}, and needs a newer tilestep")
    manifest = msgspec.json.decode(text, type=Manifest)
    if not library[f"{manifest.prefix}_is_supported"]():
        raise TilestepError(
            f"{path}: it was built for {manifest.instruction_set}, and this CPU lacks one of "
            f"{', '.join(manifest.features)}; build it again on this machine"
        )
    if any(function.is_wide for function in manifest.functions):
        raise InputError(f"{path}: Python cannot pass over {MOST_WORDS} parameters; call it from C")
    trim, *entries = (
        ctypes.cast(library[name], ctypes.c_void_p).value or 0
        for name in (f"{manifest.prefix}_trim", *manifest.symbols)
    )
    return Model(manifest.functions, entries, trim, library)


@cache
def _open(path: str, device: int, inode: int) -> ctypes.CDLL:
    """The loader knows libraries by name, and would answer a rebuilt file with its old code."""
    return ctypes.CDLL(f"/proc/self/fd/{os.open(path, os.O_RDONLY)}")
