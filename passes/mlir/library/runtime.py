"""The code that generated code calls: the thread pool, and the calls with their memory.

Its C is in `c/`. A saved library has its own copy. All code that is loaded into this process
shares one.
"""

import ctypes
import os
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path

from tilestep.passes.loader import signature
from tilestep.passes.measure.cores import pinned_cores
from tilestep.passes.mlir import llvm
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library.zig import built_once, run_tool, zig_cc
from tilestep.schedules.cpu.target import InstructionSet

CALLS = "calls", "workspace", "profile"  # the parts that every program needs
_OF_CALLS = (
    *(f"tilestep_{name}" for name in ("as_call", "fail", "threads", "times", "span", "trim")),
    *(f"tilestep_{name}" for name in ("result", "deliver", "mark", "next_key", "entropy")),
    *("tilestep_weights", "tilestep_set_weights", "tilestep_share"),
    *("_mlir_memref_to_llvm_aligned_alloc", "_mlir_memref_to_llvm_free"),
)
_OF_POOL = "tilestep_fork", "tilestep_in_parallel", "tilestep_in_pieces"
_CONSTANTS = (
    *("CALL_MARK", "MOST_THREADS", "WHY_BYTES"),
    *("OUT_OF_MEMORY", "BAD_SHAPE", "RESULT_TOO_LARGE", "BAD_WEIGHTS"),
)
# Without a linker, nothing would supply the helpers that these otherwise call.
_FLAGS = "-fPIC", "-fno-stack-protector", "-fno-sanitize=all"


@cache
def part(name: str, architecture: str, *flags: str) -> bytes:
    """The object of one C file."""
    needed = f"{name}.c", "runtime.h", "loading.h"
    sources = {each: (files(__package__) / "c" / each).read_text() for each in needed}
    command = [*zig_cc(architecture), *_FLAGS, *flags, "-c", f"{name}.c", "-o", "part.o"]
    command += [f"-D{each}={getattr(signature, each)}" for each in _CONSTANTS]

    def build(folder: Path) -> Path:
        for each, text in sources.items():
            (folder / each).write_text(text)
        run_tool(command, folder)
        return folder / "part.o"

    return built_once((command[1:], sources), build)


def loading_parts(isa: InstructionSet) -> dict[str, bytes]:
    """What loads external weights on any CPU that has this instruction set, by name."""
    wide = ["-mcpu=baseline+avx2+fma"] * (isa.architecture == "x86_64" and isa.vector_bytes > 16)
    flags = {"loading": [], "safetensors": [], "packing": ["-fno-math-errno", *wide]}
    return {name: part(name, isa.architecture, *own) for name, own in flags.items()}


def symbols_for(objects: Iterable[bytes]) -> dict[str, int]:
    """The addresses in this process of the parts that these objects call."""
    symbols: dict[str, int] = {}
    for code in objects:
        symbols |= {name: _pool().address(name) for name in _OF_POOL if name.encode() in code}
        if b"tilestep_as_call" in code:
            symbols |= {name: _calls().address(name) for name in _OF_CALLS}
    return symbols


def failure_address() -> int:
    return _calls().address("tilestep_failure")


def tally_address() -> int:
    return _calls().address("tilestep_tally")


def loader_addresses() -> tuple[int, int]:
    return _loader().address("tilestep_load_weights"), _calls().address("tilestep_set_weights")


def trim() -> None:
    _procedure(_calls(), "tilestep_trim")()


@cache
def _calls() -> llvm.LoadedObjects:
    calls = _load_for_good(*CALLS)
    _procedure(calls, "tilestep_open")()
    return calls


@cache
def _loader() -> llvm.LoadedObjects:
    symbols = {"tilestep_set_weights": _calls().address("tilestep_set_weights")}
    loaded = llvm.LoadedObjects(loading_parts(host_target().isa).values(), symbols)
    loaded.unload.detach()
    return loaded


@cache
def _pool() -> llvm.LoadedObjects:
    pool = _load_for_good("pool", "shares")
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


def _load_for_good(*names: str) -> llvm.LoadedObjects:
    """Threads may still run this code while the interpreter takes its modules apart."""
    loaded = llvm.LoadedObjects([part(name, host_target().isa.architecture) for name in names], {})
    loaded.unload.detach()
    return loaded


def _procedure(loaded: llvm.LoadedObjects, name: str, *types: type) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *types)(loaded.address(name))
