"""How Python reaches compiled functions. `mlir/library/entry.py` says what their words are."""

import ctypes
import struct
import weakref
from collections.abc import Callable, Sequence
from math import prod

from tilestep.passes.loader.profile import TimesOps
from tilestep.passes.loader.signature import RESULT_TOO_LARGE, SHAPE_NEEDS_DATA, Function
from tilestep.schedules.elements import size_of

EntryPoint = Callable[[list[int], int], int]  # from the words and the thread count to a status
RECORD_HEAD = 2  # the words of a dynamic result's record before its sizes
ALLOCATE = -1  # in a record, for the bytes of its memory

free = ctypes.CDLL(None).free
free.argtypes = (ctypes.c_void_p,)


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
    ) -> None:
        """`threads` is the default count, or None if the code has its own built in.

        `failure` is the address of `tilestep_failure`, which libraries have from format 3 on.
        """
        self._failure = ctypes.CFUNCTYPE(ctypes.c_char_p)(failure) if failure else None
        self._generator = (ctypes.c_uint64 * 3)()  # as `mlir/library/c/calls.c` describes it
        self._addresses, self.threads, self.profiler = addresses, threads, profiler
        weakref.finalize(self, lambda _: trim(), owner).atexit = False

    def run(self, number: int, function: Function) -> EntryPoint:
        return self._entry_at(self._addresses[2 * number])

    def shapes(self, number: int) -> EntryPoint:
        return self._entry_at(self._addresses[2 * number + 1])

    def seed(self, number: int) -> None:
        self._generator[:] = [number, 1, 0]

    def failure(self) -> str | None:
        """Where and why this thread's last call failed, if the code tells."""
        return None if self._failure is None else str(self._failure().decode(errors="replace"))

    def _entry_at(self, address: int) -> EntryPoint:
        """An entry of format 2 ignores the generator."""
        kinds = ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p
        entry, generator = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(address), self._generator
        return lambda words, threads: entry(
            struct.pack(f"{len(words)}q", *words), threads, generator
        )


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
