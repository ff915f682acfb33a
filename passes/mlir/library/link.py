"""Links a program into a shared library with a plain C header."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from tilestep.passes.measure.children import run_child
from tilestep.passes.mlir.library import runtime
from tilestep.passes.mlir.library.entry import entry_names
from tilestep.passes.mlir.library.interface import Interface, variant_symbol
from tilestep.passes.mlir.library.program import Program
from tilestep.schedules.errors import TilestepError

_OBJCOPY = str(files("llvm") / "bin" / "llvm-objcopy")


def compiler_command(variable: str, default: str, needed_by: str, otherwise: str) -> list[str]:
    """The compiler that an environment variable names, or else the default one."""
    command = shlex.split(os.environ.get(variable) or default)
    if shutil.which(command[0]) is None:
        raise TilestepError(
            f"{needed_by} needs the compiler {command[0]!r}, which was not found; "
            f"install it, set {variable}, or {otherwise}"
        )
    return command


def c_compiler(architecture: str | None = None) -> list[str]:
    is_foreign = architecture not in (None, os.uname().machine)
    default = f"{architecture}-linux-gnu-gcc" if is_foreign else "cc"
    return compiler_command("CC", default, "linking a library", "write .mlir")


def link(
    program: Program, stem: str, folder: Path, narrower: Sequence[Program] = (), suffix: str = ".so"
) -> tuple[Path, Path]:
    """Build the library and its header in `folder`. Their C names start with `stem`.

    `narrower` are builds of the same module for CPUs that cannot run `program`, the widest first.
    """
    inputs, exported = _write_sources([program, *narrower], stem, folder)
    architecture = program.target.isa.architecture
    (folder / "pool.o").write_bytes(runtime.pool_object(architecture))
    (folder / "pool.c").write_text((files(__package__) / "pool_lifetime.c").read_text())
    names = "; ".join(["tilestep_manifest", "tilestep_entries", "tilestep_tally", *exported])
    (folder / "exports").write_text(f"{{ global: {names}; local: *; }};\n")
    flags = ["-O2", "-fPIC", "-shared", "-s", "-pthread", "-Xlinker", f"-soname={stem}{suffix}"]
    flags.append("-Wl,--version-script=exports,-Bsymbolic,-z,defs,-z,now")
    inputs += ["pool.o", "pool.c", "-lm"]
    run_tool([*c_compiler(architecture), *flags, *inputs, "-o", "library.so"], folder)
    return folder / "library.so", folder / "library.h"


def link_object(program: Program, stem: str, folder: Path, threading: str) -> Path:
    """One object for another build to link. `threading` is C that defines `tilestep_fork`."""
    inputs, exported = _write_sources([program], stem, folder)
    (folder / "threading.c").write_text(threading)
    flags = ["-O2", "-fPIC", "-r", "-nostdlib"]
    run_tool([*c_compiler(), *flags, *inputs, "threading.c", "-o", "library.o"], folder)
    kept = (f"--keep-global-symbol={symbol}" for symbol in exported)
    run_tool([_OBJCOPY, *kept, "library.o"], folder)
    return folder / "library.o"


def run_tool(command: list[str], folder: Path) -> None:
    # Gigabytes of weights pass through the assembler and the linker.
    size = sum(file.stat().st_size for file in folder.iterdir())
    done = run_child(command, 120 + size // 5_000_000, folder=folder)
    if done.returncode:
        raise TilestepError(f"linking failed: {' '.join(done.stderr.strip().splitlines()[:3])}")


def _write_sources(
    programs: Sequence[Program], stem: str, folder: Path
) -> tuple[list[str], list[str]]:
    """The files to link, and the functions that the header declares."""
    first, sets = programs[0], [program.target.isa for program in programs]
    interface = Interface(stem, first.functions, sets, first.threads, first.ops)
    (folder / "library.h").write_text(interface.header)
    (folder / "interface.c").write_text(interface.source)
    (folder / "calls.o").write_bytes(runtime.calls_object(sets[0].architecture))
    _write_data(programs, folder)
    variants = [_write_variant(program, folder) for program in programs]
    return ["interface.c", "calls.o", "data.s", *variants], interface.symbols


def _write_variant(program: Program, folder: Path) -> str:
    """One object, whose names cannot meet those of the code for another instruction set."""
    isa, entries = program.target.isa, entry_names(len(program.functions))
    parts = [f"{number}.o" for number in range(len(program.objects))]
    for name, code in zip(parts, program.objects, strict=True):
        (folder / name).write_bytes(code)
    whole = f"{isa.name}.o"
    run_tool([*c_compiler(isa.architecture), "-r", "-nostdlib", *parts, "-o", whole], folder)
    (folder / "kept").write_text("\n".join(entries))
    (folder / "renamed").write_text(
        "".join(f"{name} {variant_symbol(name, isa)}\n" for name in (*entries, *program.data))
    )
    run_tool([_OBJCOPY, "--keep-global-symbols=kept", "--redefine-syms=renamed", whole], folder)
    return whole


def _write_data(programs: Sequence[Program], folder: Path) -> None:
    """Equal constants are stored once, whichever programs they belong to."""
    lines = [".section .rodata", ".balign 64", "data:", '.incbin "data.bin"']
    offsets: dict[bytes, int] = {}
    with (folder / "data.bin").open("wb") as file:
        for program in programs:
            for name, values in program.data.items():
                raw, symbol = values.view(np.uint8).data, variant_symbol(name, program.target.isa)
                if (digest := hashlib.sha256(raw).digest()) not in offsets:
                    offsets[digest] = file.tell()
                    file.writelines([raw, bytes(-values.nbytes % 64)])
                lines += [f".globl {symbol}", f".set {symbol}, data + {offsets[digest]}"]
    stack = '.section .note.GNU-stack,"",%progbits'
    (folder / "data.s").write_text("\n".join([*lines, stack, ""]))
