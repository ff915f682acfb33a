"""Calls one compiled function on NumPy arrays."""

from array import array as word_array
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilestep.passes.loader.aligned import address_of, aligned_empty
from tilestep.passes.loader.entries import ALLOCATE, RECORD_HEAD, Entries, EntryPoint
from tilestep.passes.loader.foreign import adopted, free, from_dlpack
from tilestep.passes.loader.profile import OpTime
from tilestep.passes.loader.signature import (
    BAD_SHAPE,
    RESULT_TOO_LARGE,
    SHAPE_NEEDS_DATA,
    Function,
    Parameter,
)
from tilestep.passes.loader.usual_calls import IN_ROWS_AND_ALIGNED, WRITABLE, usual_call
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError

_PROFILE_SECONDS = 1.0
_ANY_FAILURE = "a size, an index or a divisor is out of range"  # for a library before format 3
Shape = tuple[int, ...]
CLOSED = "the model is closed"
_COLLECTIONS = tuple, list, Mapping
_NOT_EXPORTED = BufferError, RuntimeError, TypeError, ValueError


class _Code(NamedTuple):
    """A call holds it, so that closing the model unloads nothing under that call."""

    entries: Entries
    run: EntryPoint
    shapes: EntryPoint


class _Form:
    """What tells quickly that an array can stand for a parameter as it is."""

    def __init__(self, parameter: Parameter) -> None:
        self.parameter, self.dtype, self.shape = parameter, parameter.dtype, parameter.shape
        self.is_tensor, self.rank = parameter.kind == "tensor", len(self.shape)
        self.dynamic = [axis for axis, size in enumerate(self.shape) if size is None]
        static = [axis for axis, size in enumerate(self.shape) if size is not None]
        self._static_sizes: Callable[[Any], object] = itemgetter(*static) if static else len
        self._wanted = self._static_sizes(self.shape)
        self.record = word_array("q", [0, ALLOCATE, *[0] * self.rank])

    def fits(self, shape: Shape) -> bool:
        return len(shape) == self.rank and self._static_sizes(shape) == self._wanted


class CompiledFunction:
    """Returns one result as an array, several as a tuple, and writes memrefs in place.

    The keyword `out` gives arrays for the results: one, a sequence, or a mapping by name.
    """

    def __init__(self, signature: Function, number: int, entries: Entries) -> None:
        self.name, self.inputs, self.results = signature.name, signature.inputs, signature.results
        self._code: _Code | None
        self._code = _Code(entries, entries.run(number, signature), entries.shapes(number))
        self._inputs, self._results = (list(map(_Form, x)) for x in (self.inputs, self.results))
        self._input_names, self._names = ([p.name for p in x] for x in (self.inputs, self.results))
        self._none_lent = [None] * len(self.results)
        self._dynamic = [(i, form) for i, form in enumerate(self._results) if form.dynamic]
        self._usual, self._usual_lent = (usual_call(signature, is_lent=x) for x in (False, True))

    def close(self) -> None:
        self._code = None

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        results = self._call(arrays, named)
        return results[0] if len(results) == 1 else tuple(results) or None

    def run(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Like a call, but it gives the results by name."""
        return dict(zip(self._names, self._call(arrays, named)))  # noqa: B905, for speed

    def result_shapes(self, /, *shapes: Sequence[int], **named: Sequence[int]) -> dict[str, Shape]:
        """For inputs of these shapes, by name. Nothing is computed."""
        given, words = [tuple(shape) for shape in self._bind(shapes, named)], []
        entries, _, find_shapes = self._open_code()
        for shape, form in zip(given, self._inputs, strict=True):
            self._check_shape(shape, form)
            words += [shape[axis] for axis in form.dynamic]
        if not all(isinstance(n, Integral) and 0 <= int(n) < 1 << 63 for n in words):
            self._refuse(given, "a size is negative, too large or no whole number")
        found = [np.array([size or 0 for size in p.shape], np.int64) for p in self.results]
        pairs = list(zip(self.results, found, strict=True))
        places = [address_of(shape) for p, shape in pairs if not p.is_static]
        if places and (status := find_shapes(words + places, 1)):
            self._fail(status, entries, given)
        return {p.name: tuple(shape.tolist()) for p, shape in pairs}

    def profile(self, /, *arrays: Any, **named: Any) -> list[OpTime]:
        """The time of each op on these inputs. The keyword `seconds` says how long to run."""
        entries = self._open_code().entries
        if entries.profiler is None:
            raise InputError("this library cannot be profiled; build it again")
        is_input = any(p.name == "seconds" for p in self.inputs[len(arrays) :])
        seconds = _PROFILE_SECONDS if is_input else named.pop("seconds", _PROFILE_SECONDS)
        return entries.profiler.time(lambda: self._call(arrays, dict(named)), seconds)

    def _open_code(self) -> _Code:
        if (code := self._code) is None:
            raise InputError(CLOSED)
        return code

    def _call(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        """Every step of a usual call counts here, as a small model takes microseconds."""
        entries, run, _ = self._code or self._open_code()
        outs: Sequence[Any] = ()
        usual = self._usual
        if named or len(arrays) != len(self._inputs):
            # An input that is itself named `out` comes first.
            has_out = "out" in named and "out" not in self._input_names[len(arrays) :]
            if has_out and (out := named.pop("out")) is not None:
                outs, usual = self._listed(out), self._usual_lent
            if named or len(arrays) != len(self._inputs):
                arrays = self._bind(arrays, named)
        answer = usual(run, entries.threads or 1, arrays, outs)
        if type(answer) is list:
            return answer
        if answer is None:
            return self._call_with_any(entries, run, arrays, outs)
        status, results = answer
        if status and status != RESULT_TOO_LARGE:
            self._fail(status, entries, [array.shape for array in arrays])
        return self._from_records(status, results, outs or self._none_lent, outs)

    def _call_with_any(
        self, entries: Entries, run: EntryPoint, arrays: Sequence[Any], outs: Sequence[Any]
    ) -> list[Any]:
        words: list[int] = []
        held, placed_ones, written_back = [], [], []
        for i, form in enumerate(self._inputs):
            given = arrays[i]
            if (
                type(given) is np.ndarray
                and form.is_tensor
                and given.dtype == form.dtype
                and (given.shape == form.shape or form.fits(given.shape))
                and given.flags.num & IN_ROWS_AND_ALIGNED == IN_ROWS_AND_ALIGNED
            ):
                placed = given
            else:
                given = self._checked(given, form)
                placed_ones.append(placed := _laid_out(given, form.parameter))
                is_copy = form.parameter.kind == "memref" and placed is not given
                if is_copy and given.flags.writeable:
                    written_back.append((given, placed, placed.copy()))
            held.append(given)
            words.append(address_of(placed))
            for axis in form.dynamic:
                words.append(placed.shape[axis])
            if form.parameter.strides:
                strides = zip(placed.strides, form.parameter.strides, strict=True)
                words += [n // placed.itemsize for n, stride in strides if stride is None]

        lent = self._lent(outs, held) if outs else self._none_lent
        results: list[Any] = []
        for i, form in enumerate(self._results):
            own = lent[i]
            if form.dynamic:
                result: Any = form.record[:]
                if own is not None:
                    result[0], result[1] = address_of(own), own.nbytes
                address = result.buffer_info()[0]
            elif own is None:
                result, address = aligned_empty(form.shape, form.dtype)  # type: ignore[arg-type]
            else:
                result, address = outs[i], address_of(own)
            results.append(result)
            words.append(address)
        status = run(words, entries.threads or 1)
        if status and status != RESULT_TOO_LARGE:
            self._fail(status, entries, [array.shape for array in held])

        for array, placed, old in written_back:
            if placed.tobytes() != old.tobytes():
                array[...] = placed
        return self._from_records(status, results, lent, outs)

    def _from_records(
        self, status: int, results: list[Any], lent: Sequence[Array | None], outs: Sequence[Any]
    ) -> list[Any]:
        """Each dynamic result takes the place of its record."""
        complaint = ""
        for i, form in self._dynamic:
            record, own = results[i], lent[i]
            shape = tuple(record[RECORD_HEAD:])
            if own is not None:
                results[i] = outs[i]
                if own.shape != shape:
                    complaint = f"{form.parameter.name} has the shape {shape}, not {own.shape}"
            elif status:
                free(record[0])
            else:
                results[i] = adopted(record[0], shape, form.dtype)
        if complaint:
            raise InputError(f"{self.name}: out does not fit, as {complaint}")
        return results

    def _fail(self, status: int, entries: Entries, shapes: Sequence[Shape]) -> NoReturn:
        if status == BAD_SHAPE:
            self._refuse(shapes, entries.failure() or _ANY_FAILURE)
        if status == SHAPE_NEEDS_DATA:
            raise TilestepError(f"{self.name}: the shapes of its results are known only by a run")
        raise MemoryError(f"{self.name}: its working memory could not be allocated")

    def _refuse(self, shapes: Sequence[Shape], cause: str) -> NoReturn:
        listed = ", ".join("x".join(map(str, shape)) or "()" for shape in shapes[:8])
        raise InputError(f"{cause}; {self.name} cannot take these inputs, of the shapes {listed}")

    def _listed(self, out: Any) -> Sequence[Any]:
        """The caller's tensor for each result, if it gave one."""
        names = self._names
        if type(out) is np.ndarray or not isinstance(out, _COLLECTIONS):
            out = [out]
        elif type(out) is not tuple and isinstance(out, Mapping):
            out = [out.get(name) for name in names] if set(out) <= set(names) else None
        if out is None or len(out) != len(names):
            raise TypeError(f"{self.name}: out must match its results ({', '.join(names[:8])})")
        return out  # type: ignore[no-any-return]

    def _lent(self, outs: Sequence[Any], inputs: list[Array]) -> Sequence[Array | None]:
        lent: list[Array | None] = []
        others, wanted = inputs[:], IN_ROWS_AND_ALIGNED | WRITABLE
        for i, form in enumerate(self._results):
            array = outs[i]
            if array is not None and not isinstance(array, np.ndarray):
                array = self._viewed(array, f"out for {form.parameter.name}")
            lent.append(array)
            if array is None:
                continue
            if array.dtype != form.dtype:
                raise TypeError(self._about_out(form, f"must be an array of {form.dtype}"))
            if array.shape != form.shape and not form.fits(array.shape):
                cause = f"must be {form.parameter}, not of shape {array.shape}"
                raise InputError(self._about_out(form, cause))
            if array.flags.num & wanted != wanted:
                cause = "must be writable, aligned and C-contiguous"
                raise InputError(self._about_out(form, cause))
            for other in others:
                if np.may_share_memory(array, other) and not self._updates(
                    form, array, other, inputs
                ):
                    raise InputError(self._about_out(form, "overlaps an input or another result"))
            others.append(array)
        return lent

    def _updates(self, form: _Form, out: Array, other: Array, inputs: list[Array]) -> bool:
        """Whether the result is written over the very input that it may replace, and no other."""
        names = [p.name for p, x in zip(self.inputs, inputs, strict=True) if x is other]
        return address_of(out) == address_of(other) and names == [form.parameter.updates]

    def _about_out(self, form: _Form, cause: str) -> str:
        return f"{self.name}: out for {form.parameter.name} {cause}"

    def _viewed(self, tensor: Any, subject: str) -> Array:
        """What is written to must be the caller's own memory."""
        if not hasattr(tensor, "__dlpack__"):
            raise TypeError(f"{self.name}: {subject} must be a NumPy array or a DLPack tensor")
        try:
            return from_dlpack(tensor)
        except _NOT_EXPORTED as error:
            raise TypeError(f"{self.name}: {subject} cannot be used: {error}") from None

    def _bind(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        if not arrays and [*named] == self._input_names:
            return (*named.values(),)
        rest = self._input_names[len(arrays) :]
        if len(arrays) + len(named) == len(self.inputs):
            try:
                return (*arrays, *map(named.__getitem__, rest))
            except KeyError:
                pass
        wanted = ", ".join(f"{p.name}: {p}" for p in self.inputs[:8])
        raise TypeError(f"{self.name} takes {len(self.inputs)} inputs ({wanted})")

    def _checked(self, given: Any, form: _Form) -> Array:
        parameter, dtype = form.parameter, form.dtype
        if parameter.kind == "memref" and not isinstance(given, np.ndarray):
            given = self._viewed(given, f"{parameter.name} is a memref, so it")
        elif not isinstance(given, np.ndarray) and hasattr(given, "__dlpack__"):
            try:
                given = from_dlpack(given)
            except _NOT_EXPORTED as error:
                if not hasattr(given, "__array__"):  # which may still give a copy
                    raise TypeError(
                        f"{self.name}: {parameter.name} cannot be used: {error}"
                    ) from None
        is_number = parameter.kind == "scalar" and isinstance(given, int | float)
        array = np.asarray(given, dtype if is_number else None)
        is_signless = parameter.signless and dtype.kind == "i"  # the ops decide how to read it
        if is_signless and array.dtype == np.dtype(f"u{dtype.itemsize}"):
            array = array.view(dtype)
        if array.dtype != dtype:
            raise TypeError(f"{self.name}: {parameter.name} must be {dtype}, not {array.dtype}")
        self._check_shape(array.shape, form)
        return array

    def _check_shape(self, shape: Shape, form: _Form) -> None:
        if not form.fits(shape):
            parameter = form.parameter
            raise InputError(
                f"{self.name}: {parameter.name} must be {parameter}, not of shape {shape}"
            )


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
