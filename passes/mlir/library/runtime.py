"""The code that generated code calls: the thread pool, and the calls with their memory.

A saved library has its own copy. All code that is loaded into this process shares one.
"""

import ctypes
import os
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from string import Template

from tilestep.passes.loader import signature
from tilestep.passes.measure.cores import pinned_cores
from tilestep.passes.mlir import llvm
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.cpu.target import KNOWN_CPUS

# For each architecture: the instruction set that all its CPUs have, the number of the futex system
# call, and the instruction for a spinning thread. Arm's `yield` does not wait at all.
_ARCHITECTURES = {
    "x86_64": ("sse2", 202, "@llvm.x86.sse2.pause()"),
    "aarch64": ("neon", 98, "@llvm.aarch64.isb(i32 15)"),
}
_OF_CALLS = (
    *(f"tilestep_{name}" for name in ("as_call", "fail", "threads", "times", "span", "trim")),
    *("tilestep_result", "tilestep_deliver", "tilestep_mark"),
    *("_mlir_memref_to_llvm_aligned_alloc", "_mlir_memref_to_llvm_free"),
)


def pool_object(architecture: str) -> bytes:
    return _compile(architecture, "pool.ll")


def calls_object(architecture: str) -> bytes:
    return _compile(architecture, "workspace.ll", "calls.ll", "profile.ll")


@cache
def _compile(architecture: str, *sources: str) -> bytes:
    isa, futex, pause = _ARCHITECTURES[architecture]
    text = Template("".join((files(__package__) / name).read_text() for name in sources))
    filled = text.substitute(
        futex=futex,
        pause=pause,
        call_mark=signature.CALL_MARK,
        most_threads=signature.MOST_THREADS,
        out_of_memory=signature.OUT_OF_MEMORY,
        bad_shape=signature.BAD_SHAPE,
        result_too_large=signature.RESULT_TOO_LARGE,
    )
    return llvm.compile_ir(filled, KNOWN_CPUS[isa], "default<O1>")


def symbols_for(objects: Iterable[bytes]) -> dict[str, int]:
    """The addresses in this process of the parts that these objects call."""
    symbols: dict[str, int] = {}
    for code in objects:
        if b"tilestep_fork" in code:
            symbols["tilestep_fork"] = _pool().address("tilestep_fork")
        if b"tilestep_as_call" in code:
            symbols |= {name: _calls().address(name) for name in _OF_CALLS}
    return symbols


def tally_address() -> int:
    return _calls().address("tilestep_tally")


def trim() -> None:
    _procedure(_calls(), "tilestep_trim")()


@cache
def _calls() -> llvm.LoadedObjects:
    calls = _load_for_good(calls_object(host_target().isa.architecture))
    _procedure(calls, "tilestep_open")()
    return calls


@cache
def _pool() -> llvm.LoadedObjects:
    pool = _load_for_good(pool_object(host_target().isa.architecture))
    os.register_at_fork(after_in_child=_procedure(pool, "tilestep_forget_workers"))
    if cores := pinned_cores():
        _pin(_procedure(pool, "tilestep_start_workers", ctypes.c_int64), cores)
    return pool


def _pin(start_workers: Callable[[int], None], cores: list[int]) -> None:
    """Worker i gets the i-th core, by starting while this thread has that one alone."""
    os.sched_setaffinity(0, cores)
    start_workers(1)  # the pool counts its cores
    for number, core in enumerate(cores):
        os.sched_setaffinity(0, [core])
        start_workers(number + 1)
    os.sched_setaffinity(0, cores[:1])


def _load_for_good(code: bytes) -> llvm.LoadedObjects:
    """Threads may still run this code while the interpreter takes its modules apart."""
    loaded = llvm.LoadedObjects([code], {})
    loaded.unload.detach()
    return loaded


def _procedure(loaded: llvm.LoadedObjects, name: str, *types: type) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *types)(loaded.address(name))
