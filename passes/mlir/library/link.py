"""Links a program into a shared library with a plain C header."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from tilestep.passes.mlir.library import runtime
from tilestep.passes.mlir.library.entry import entry_names
from tilestep.passes.mlir.library.interface import Interface, variant_symbol
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.library.weights import Weights
from tilestep.passes.mlir.library.zig import ZIG, built_once, run_tool, target_flags, zig_cc
from tilestep.schedules.errors import TilestepError

_OBJCOPY = str(files("llvm") / "bin" / "llvm-objcopy")
_FOR_PYTHON = "tilestep_manifest", "tilestep_entries", "tilestep_tally", "tilestep_failure"
_FOR_EXTERNAL = "tilestep_chosen_recipe", "tilestep_load_weights", "tilestep_set_weights"
# Code reaches its own small data by 32-bit offsets, so large weights must not lie between the two.
_LARGE_WEIGHTS = 1 << 30
_WEIGHTS_LAST = "SECTIONS { .weights ALIGN(0x10000) : { *(.weights) } } INSERT AFTER .bss;\n"
_HELPER = re.compile(rb"__[a-z]+[0-9]\0")  # such as `__truncsfhf2`, for what a CPU cannot do


class Host(NamedTuple):
    """C that ties a library to another runtime. Its `tilestep_fork` replaces our pool."""

    source: str
    exported: Sequence[str]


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
    """The one that `CC` names, or else Zig's."""
    if os.environ.get("CC", "").strip():
        return compiler_command("CC", "", "linking a library", "unset it to use tilestep's own")
    return zig_cc(architecture or os.uname().machine)


def link(
    program: Program,
    stem: str,
    folder: Path,
    narrower: Sequence[Program] = (),
    suffix: str = ".so",
    host: Host | None = None,
) -> tuple[Path, Path]:
    """Build the library and its header in `folder`. Their C names start with `stem`.

    `narrower` are builds of the same module for CPUs that cannot run `program`, the widest first.
    """
    programs = [program, *narrower]
    pool = () if host else ("pool", "pool_lifetime")
    inputs, exported = _write_sources(programs, stem, folder, *pool)
    if host:
        (folder / "host.c").write_text(host.source)
        inputs, exported = [*inputs, "host.c"], [*exported, *host.exported]
    exported = [*exported, "tilestep_fork"]  # the backend for PyTorch borrows the pool
    names = "; ".join([*_FOR_PYTHON, *_FOR_EXTERNAL * bool(program.external), *exported])
    (folder / "exports").write_text(f"{{ global: {names}; local: *; }};\n")
    compiler = c_compiler(program.target.isa.architecture)
    flags = ["-O2", "-fPIC", "-shared", "-s", "-pthread", "-Xlinker", f"-soname={stem}{suffix}"]
    flags.append("-Wl,--version-script=exports,-Bsymbolic,-z,defs,-z,now")
    is_zig = compiler[0] == ZIG
    if is_zig:
        flags.append("-rtlib=none")  # see `_helpers`
    # Another linker may put a hollow section among other data.
    weights = Weights(programs)
    inputs.append(
        weights.write_source(folder, is_hollow=(is_hollow := is_zig and weights.size > 0))
    )
    if is_hollow or weights.size > _LARGE_WEIGHTS:
        (folder / "layout").write_text(_WEIGHTS_LAST)
        # Zig's linker sees for itself that the weights are out of an offset's reach.
        flags += ["-Wl,-T,layout"] + ["-Wl,--no-relax"] * (not is_zig)
    libraries = ["-lm", *["-ldl"] * bool(program.external)]
    run_tool([*compiler, *flags, *inputs, *libraries, "-o", "library.so"], folder)
    if is_hollow:
        weights.fill(folder / "library.so")
    return folder / "library.so", folder / "library.h"


def link_object(program: Program, stem: str, folder: Path, threading: str) -> Path:
    """One object for another build to link. `threading` is C that defines `tilestep_fork`."""
    (interface, *objects), exported = _write_sources([program], stem, folder)
    (folder / "threading.c").write_text(threading)
    weights = Weights([program]).write_source(folder, is_hollow=False)
    for source in (interface, "threading.c", weights):
        run_tool([*c_compiler(), "-O2", "-fPIC", "-c", source, "-o", f"{source}.o"], folder)
        objects.append(f"{source}.o")
    _join(objects, "library.o", folder)
    kept = (f"--keep-global-symbol={symbol}" for symbol in exported)
    run_tool([_OBJCOPY, *kept, "library.o"], folder)
    return folder / "library.o"


def _join(objects: Sequence[str], whole: str, folder: Path) -> None:
    run_tool([ZIG, "ld.lld", "-r", *objects, "-o", whole], folder)


def _write_sources(
    programs: Sequence[Program], stem: str, folder: Path, *further_parts: str
) -> tuple[list[str], list[str]]:
    """The files to link, of which only the first is C, and the functions that the header has."""
    first, sets = programs[0], [program.target.isa for program in programs]
    interface = Interface(stem, first, sets)
    (folder / "library.h").write_text(interface.header)
    (folder / "interface.c").write_text(interface.source)
    architecture = sets[0].architecture
    names = *runtime.CALLS, "shares", "cpu", "old_glibc", *further_parts
    parts = {f"{name}.o": runtime.part(name, architecture) for name in names}
    if first.external:
        parts |= {f"{name}.o": code for name, code in runtime.loading_parts(sets[-1]).items()}
    if any(_HELPER.search(code) for program in programs for code in program.objects):
        parts["helpers.o"] = _helpers(architecture)
    for name, code in parts.items():
        (folder / name).write_bytes(code)
    variants = [_write_variant(program, folder) for program in programs]
    return ["interface.c", *parts, *variants], interface.symbols


def _helpers(architecture: str) -> bytes:
    """Zig's, without its `memcpy`, `expf` and the like, which would displace the C library's."""
    options = ["-OReleaseFast", "-fPIC", "-fstrip", "-ffunction-sections", "-fno-builtin", "-lc"]
    options += [*target_flags(architecture), "-femit-bin=helpers.o"]
    hiding = ["--wildcard", "--keep-global-symbol=__*[0-9]", "helpers.o"]

    def build(folder: Path) -> Path:
        source = str(files("ziglang") / "lib" / "compiler_rt.zig")
        run_tool([ZIG, "build-obj", source, *options], folder)
        run_tool([_OBJCOPY, *hiding], folder)
        return folder / "helpers.o"

    return built_once((options, hiding), build)


def _write_variant(program: Program, folder: Path) -> str:
    """One object, whose names cannot meet those of the code for another instruction set."""
    isa, entries = program.target.isa, entry_names(len(program.functions))
    parts = [f"{number}.o" for number in range(len(program.objects))]
    for name, code in zip(parts, program.objects, strict=True):
        (folder / name).write_bytes(code)
    whole = f"{isa.variant}.o"
    _join(parts, whole, folder)
    (folder / "kept").write_text("\n".join(entries))
    (folder / "renamed").write_text(
        "".join(f"{name} {variant_symbol(name, isa)}\n" for name in (*entries, *program.data))
    )
    run_tool([_OBJCOPY, "--keep-global-symbols=kept", "--redefine-syms=renamed", whole], folder)
    return whole
