"""How Python reaches compiled functions. `mlir/library/entry.py` says what their words are."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

from tilestep.passes.loader.foreign import free
from tilestep.passes.loader.profile import TimesOps
from tilestep.passes.loader.signature import (
    OUT_OF_MEMORY,
    RESULT_TOO_LARGE,
    SHAPE_NEEDS_DATA,
    WHY_BYTES,
    Function,
)
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import InputError

EntryPoint = Callable[[list[int], int], int]  # from the words and the thread count to a status
RECORD_HEAD = 2  # the words of a dynamic result's record before its sizes
ALLOCATE = -1  # in a record, for the bytes of its memory

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
_LOAD = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_void_p)
_SET = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


@dataclass(frozen=True)
class WeightLoader:
    """The addresses of a model's recipe, `tilestep_load_weights` and `tilestep_set_weights`."""

    names: Sequence[str]  # of the tensors that can be replaced
    recipe: int
    load: int
    set: int


class Entries:
    """Keeps `owner` and so the code alive, and frees its idle memory before it goes."""

    def __init__(
        self,
        addresses: Sequence[int],
        threads: int | None,
        trim: Callable[[], None],
        owner: object,
        profiler: TimesOps | None = None,
        failure: int | None = None,
        loader: WeightLoader | None = None,
    ) -> None:
        """`threads` is the default count, or None if the code has its own built in.

        `failure` is the address of `tilestep_failure`, which libraries have from format 3 on.
        """
        self._failure = ctypes.CFUNCTYPE(ctypes.c_char_p)(failure) if failure else None
        self._state = state = (ctypes.c_uint64 * 4)()  # the ModelState of `c/runtime.h`
        self._addresses, self.threads, self.profiler = addresses, threads, profiler
        self.loader = loader
        self.fork: int | None = None  # the address of `tilestep_fork`, if a library exports it

        def release(_: object) -> None:
            if loader:
                _SET(loader.set)(state, None)
            trim()

        weakref.finalize(self, release, owner).atexit = False

    def run(self, number: int, function: Function) -> EntryPoint:
        return self._entry_at(self._addresses[2 * number])

    def shapes(self, number: int) -> EntryPoint:
        return self._entry_at(self._addresses[2 * number + 1])

    @property
    def generator(self) -> list[int]:
        """The seed, whether there is one, and the draws since."""
        return self._state[:3]

    @generator.setter
    def generator(self, words: list[int]) -> None:
        self._state[0], self._state[1], self._state[2] = words

    def load_weights(self, path: str, subject: str, *, needs_built_in: bool) -> None:
        assert self.loader is not None
        why, load = ctypes.create_string_buffer(WHY_BYTES), _LOAD(self.loader.load)
        if status := load(self._state, self.loader.recipe, os.fsencode(path), needs_built_in, why):
            message = f"{subject}: {why.value.decode(errors='replace')}"
            raise MemoryError(message) if status == OUT_OF_MEMORY else InputError(message)

    def failure(self) -> str | None:
        """Where and why this thread's last call failed, if the code tells."""
        return None if self._failure is None else str(self._failure().decode(errors="replace"))

    def _entry_at(self, address: int) -> EntryPoint:
        """It keeps the code loaded. An entry of format 2 ignores the state."""
        entry = _ENTRY(address)
        return lambda words, threads: entry(_packer(len(words))(*words), threads, self._state)


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}q").pack


class FirstFormatEntries(Entries):
    """A library of format 1 has only its C functions, which allocate every dynamic result."""

    def run(self, number: int, function: Function) -> EntryPoint:
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * function.words)
        entry = signature(self._addresses[number])

        def run(words: list[int], _: int) -> int:
            first = len(words) - len(function.results)
            arguments, lent = words[:first], []
            for word, result in zip(words[first:], function.results, strict=True):
                arguments.append(word)
                if not result.is_static:
                    arguments.append(word + 8 * RECORD_HEAD)
                    record = (ctypes.c_int64 * (RECORD_HEAD + len(result.shape))).from_address(word)
                    if record[1] != ALLOCATE:
                        lent.append((record, record[0], size_of(result.type)))
            if status := entry(*arguments):
                return int(status)
            for record, memory, element in lent:
                if (size := element * prod(record[RECORD_HEAD:])) <= record[1]:
                    ctypes.memmove(memory, record[0], size)
                else:
                    status = RESULT_TOO_LARGE
                free(record[0])
            return int(status)

        return run

    def shapes(self, number: int) -> EntryPoint:
        return lambda words, threads: SHAPE_NEEDS_DATA
