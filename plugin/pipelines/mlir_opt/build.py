"""Builds the plugin for one mlir-opt, once."""

import hashlib
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from tilestep.passes.measure.children import run_child
from tilestep.passes.mlir.library.link import compiler_command
from tilestep.plugin.files import staging
from tilestep.schedules.errors import InputError, TilestepError

_SOURCES = Path(__file__).parent
_COMPILE_SECONDS = 900
_FLAGS = ("-std=c++17", "-fPIC", "-shared", "-fno-rtti", "-fno-exceptions", "-w", "-s")


def _package(name: str) -> Path:
    spec = find_spec(name)
    assert spec is not None
    return Path(next(iter(spec.submodule_search_locations or ())))


def bundled_tool() -> Path:
    return (_package("mlir") / "bin" / "mlir-opt").resolve()


def plugin_path(mlir_opt: str | None = None) -> Path:
    """The plugin runs this interpreter. It is cached by that, the tool's file and its source."""
    found = bundled_tool() if mlir_opt is None else shutil.which(mlir_opt)
    if found is None:
        raise InputError(f"{mlir_opt}: no such program")
    tool = Path(found).resolve()
    status = tool.stat()
    identity = [str(tool), status.st_size, int(status.st_mtime), sys.executable]
    identity += [(_SOURCES / name).read_text() for name in ("loader.cpp", "passes.cpp")]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    folder = user_cache_path("tilestep") / "plugins" / digest[:16]
    plugin = folder / "tilestep.so"
    if not plugin.exists():
        includes = _include_flags(tool)
        compiler = compiler_command("CXX", "c++", "the plugin", "use tilestep-opt")
        folder.mkdir(parents=True, exist_ok=True)
        texts = {"kTool": tool, "kPython": sys.executable, "kPasses": folder / "passes.so"}
        settings = [
            f"static const char {name}[] = {_c_string(text)};" for name, text in texts.items()
        ]
        settings.append(
            f"static const long kToolSize = {status.st_size}, kToolTime = {int(status.st_mtime)};\n"
        )
        with staging(plugin) as work:
            (work / "settings.h").write_text("\n".join(settings))
            # The loader comes last: once it exists, the plugin is whole.
            for source, built in (("passes.cpp", folder / "passes.so"), ("loader.cpp", plugin)):
                words = [*compiler, *_FLAGS, *includes, f"-I{work}", str(_SOURCES / source)]
                done = run_child([*words, "-o", str(work / "built.so"), "-ldl"], _COMPILE_SECONDS)
                if done.returncode:
                    errors = (line for line in done.stderr.splitlines() if "error" in line)
                    raise TilestepError(
                        f"the plugin does not compile for {tool}: {next(errors, done.stderr)}"
                    )
                (work / "built.so").replace(built)
    return plugin


def _include_flags(tool: Path) -> list[str]:
    is_bundled = tool == bundled_tool()
    roots = [_package("mlir"), _package("llvm")] if is_bundled else [tool.parent.parent]
    folders = [root / "include" for root in roots]
    for header in ("mlir/Pass/Pass.h", "llvm/Support/Program.h"):
        if not any((folder / header).exists() for folder in folders):
            remedy = (
                "install tilestep with its extra `mlir-opt` (1.5 GB), or use tilestep-opt"
                if is_bundled
                else "install that build's headers (on Debian, libmlir-22-dev and llvm-22-dev)"
            )
            raise TilestepError(f"the plugin for {tool} needs the header {header}: {remedy}")
    return [f"-I{folder}" for folder in folders]


def _c_string(text: object) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(str(text))) + '"'
