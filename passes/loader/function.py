"""Calls one compiled function on NumPy arrays."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from math import prod
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from tilestep.passes.loader.aligned import address_of, aligned_empty
from tilestep.passes.loader.entries import (
    ALLOCATE,
    RECORD_HEAD,
    Entries,
    free,
)
from tilestep.passes.loader.profile import OpTime
from tilestep.passes.loader.signature import (
    BAD_SHAPE,
    RESULT_TOO_LARGE,
    SHAPE_NEEDS_DATA,
    Function,
    Parameter,
)
from tilestep.schedules.elements import Array, dtype_of
from tilestep.schedules.errors import InputError, TilestepError

_PROFILE_SECONDS = 1.0
_ANY_FAILURE = "a size, an index or a divisor is out of range"  # for a library before format 3
Shape = tuple[int, ...]


def _dtype_of(parameter: Parameter) -> np.dtype[Any]:
    dtype = dtype_of(parameter.type)
    return np.dtype(f"u{dtype.itemsize}") if parameter.unsigned else dtype


class CompiledFunction:
    """Returns one result as an array, several as a tuple, and writes memrefs in place.

    The keyword `out` gives arrays for the results: one, a sequence, or a mapping by name.
    """

    def __init__(self, signature: Function, number: int, entries: Entries) -> None:
        self.name, self.inputs, self.results = signature.name, signature.inputs, signature.results
        self._entries = entries
        self._run, self._shapes = entries.run(number, signature), entries.shapes(number)
        # What lets an argument through with no further look.
        self._usual = [
            (p.shape, _dtype_of(p)) if p.kind == "tensor" and p.is_static else None
            for p in self.inputs
        ]
        self._outputs = [(p.shape, _dtype_of(p)) if p.is_static else None for p in self.results]

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        results = self._call(arrays, named)
        return results[0] if len(results) == 1 else tuple(results) or None

    def run(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Like a call, but it gives the results by name."""
        results = self._call(arrays, named)
        return {p.name: result for p, result in zip(self.results, results, strict=True)}

    def result_shapes(self, /, *shapes: Sequence[int], **named: Sequence[int]) -> dict[str, Shape]:
        """For inputs of these shapes, by name. Nothing is computed."""
        given, words = [tuple(shape) for shape in self._bind(shapes, named)], []
        for shape, parameter in zip(given, self.inputs, strict=True):
            self._check_shape(shape, parameter)
            words += [n for n, size in zip(shape, parameter.shape, strict=True) if size is None]
        if not all(isinstance(n, Integral) and 0 <= int(n) < 1 << 63 for n in words):
            self._refuse(given, "a size is negative, too large or no whole number")
        found = [np.array([size or 0 for size in p.shape], np.int64) for p in self.results]
        pairs = list(zip(self.results, found, strict=True))
        places = [address_of(shape) for p, shape in pairs if not p.is_static]
        if places and (status := self._shapes(words + places, 1)):
            self._fail(status, given)
        return {p.name: tuple(shape.tolist()) for p, shape in pairs}

    def profile(self, /, *arrays: Any, **named: Any) -> list[OpTime]:
        """The time of each op on these inputs. The keyword `seconds` says how long to run."""
        if self._entries.profiler is None:
            raise InputError("this library cannot be profiled; build it again")
        is_input = any(p.name == "seconds" for p in self.inputs[len(arrays) :])
        seconds = _PROFILE_SECONDS if is_input else named.pop("seconds", _PROFILE_SECONDS)
        return self._entries.profiler.time(lambda: self._call(arrays, dict(named)), seconds)

    def _call(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> list[Array]:
        out = None
        if named or len(arrays) != len(self.inputs):
            # An input that is itself named `out` comes first.
            if all(p.name != "out" for p in self.inputs[len(arrays) :]):
                out = named.pop("out", None)
            arrays = self._bind(arrays, named)
        lent = [None] * len(self.results) if out is None else self._lent(out, arrays)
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
        for own, output, parameter in zip(lent, self._outputs, self.results, strict=True):
            if output is None:
                result = np.empty(RECORD_HEAD + len(parameter.shape), np.int64)
                result[:RECORD_HEAD] = (
                    (0, ALLOCATE) if own is None else (address_of(own), own.nbytes)
                )
                address = address_of(result)
            elif own is None:
                result, address = aligned_empty(*output)  # type: ignore[arg-type]
            else:
                result, address = own, address_of(own)
            results.append(result)
            words.append(address)
        status = self._run(words, self._entries.threads or 1)
        if status not in (0, RESULT_TOO_LARGE):
            self._fail(status, [np.shape(array) for array in arrays])

        for (array, placed), old in zip(written_back, before, strict=True):
            if placed.tobytes() != old.tobytes():
                array[...] = placed
        if None in self._outputs:
            self._resolve_records(results, lent, is_failed=bool(status))
        return results

    def _resolve_records(
        self, results: list[Array], lent: Sequence[Array | None], *, is_failed: bool
    ) -> None:
        """Put each result of dynamic shape in the place of its record."""
        complaint = ""
        for i, (own, parameter) in enumerate(zip(lent, self.results, strict=True)):
            if parameter.is_static:
                continue
            address, _, *shape = results[i].tolist()
            if own is not None:
                results[i] = own
                if own.shape != tuple(shape):
                    complaint = f"{parameter.name} has the shape {tuple(shape)}, not {own.shape}"
            elif is_failed:
                free(address)
            else:
                results[i] = _adopt(address, tuple(shape), parameter)
        if complaint:
            raise InputError(f"{self.name}: out does not fit, as {complaint}")

    def _fail(self, status: int, shapes: Sequence[Shape]) -> NoReturn:
        if status == BAD_SHAPE:
            self._refuse(shapes, self._entries.failure() or _ANY_FAILURE)
        if status == SHAPE_NEEDS_DATA:
            raise TilestepError(f"{self.name}: the shapes of its results are known only by a run")
        raise MemoryError(f"{self.name}: its working memory could not be allocated")

    def _refuse(self, shapes: Sequence[Shape], cause: str) -> NoReturn:
        listed = ", ".join("x".join(map(str, shape)) or "()" for shape in shapes[:8])
        raise InputError(f"{cause}; {self.name} cannot take these inputs, of the shapes {listed}")

    def _lent(self, out: Any, inputs: tuple[Any, ...]) -> Sequence[Array | None]:
        """The caller's array for each result, if it gave one."""
        names = [result.name for result in self.results]
        if isinstance(out, Mapping) and set(out) <= set(names):
            out = [out.get(name) for name in names]
        lent = list(out) if isinstance(out, list | tuple) else [out]
        if isinstance(out, Mapping) or len(lent) != len(names):
            raise TypeError(f"{self.name}: out must match its results ({', '.join(names[:8])})")
        others = [array for array in inputs if isinstance(array, np.ndarray)]
        for array, parameter in zip(lent, self.results, strict=True):
            if array is None:
                continue
            subject, dtype = f"{self.name}: out for {parameter.name}", _dtype_of(parameter)
            if not isinstance(array, np.ndarray) or array.dtype != dtype:
                raise TypeError(f"{subject} must be a NumPy array of {dtype}")
            if not _fits(array.shape, parameter):
                raise InputError(f"{subject} must be {parameter}, not of shape {array.shape}")
            if not array.flags.carray:
                raise InputError(f"{subject} must be writable, aligned and C-contiguous")
            if any(np.may_share_memory(array, other) for other in others):
                raise InputError(f"{subject} overlaps an input or another result")
            others.append(array)
        return lent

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
        is_signless = parameter.signless and dtype.kind == "i"  # the ops decide how to read it
        if is_signless and array.dtype == np.dtype(f"u{dtype.itemsize}"):
            array = array.view(dtype)
        if array.dtype != dtype:
            raise TypeError(f"{self.name}: {parameter.name} must be {dtype}, not {array.dtype}")
        self._check_shape(array.shape, parameter)
        return array

    def _check_shape(self, shape: Shape, parameter: Parameter) -> None:
        if not _fits(shape, parameter):
            raise InputError(
                f"{self.name}: {parameter.name} must be {parameter}, not of shape {shape}"
            )


def _fits(shape: Shape, parameter: Parameter) -> bool:
    sizes = zip(shape, parameter.shape, strict=True)
    return len(shape) == len(parameter.shape) and all(size in (None, n) for n, size in sizes)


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


def _adopt(address: int, shape: Shape, parameter: Parameter) -> Array:
    """A result that the call allocated."""
    dtype = _dtype_of(parameter)
    memory = (ctypes.c_char * (prod(shape) * dtype.itemsize)).from_address(address)
    weakref.finalize(memory, free, address)
    return np.frombuffer(memoryview(memory).cast("B") if len(memory) else b"", dtype).reshape(shape)
