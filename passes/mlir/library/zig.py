"""Zig's C compiler and linker, which come as a Python package."""

import tempfile
from collections.abc import Callable
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from tilestep.passes.measure.children import run_child
from tilestep.passes.mlir.cache import cache_folder, cached_code
from tilestep.schedules.errors import TilestepError

ZIG = str(files("ziglang") / "zig")
_OLDEST_GLIBC = "2.17"


def target_flags(architecture: str) -> list[str]:
    return ["-target", f"{architecture}-linux-gnu.{_OLDEST_GLIBC}"]


def zig_cc(architecture: str) -> list[str]:
    return [ZIG, "cc", *target_flags(architecture), "-O2", "-g0"]


def run_tool(command: list[str], folder: Path) -> None:
    """Zig keeps what it builds of the C library in our cache, and all else in `folder`."""
    own = folder.absolute() / "zig"
    caches = {
        "ZIG_GLOBAL_CACHE_DIR": str(cache_folder("zig") or own),
        "ZIG_LOCAL_CACHE_DIR": str(own),
    }
    size = sum(file.stat().st_size for file in folder.iterdir())  # weights may take gigabytes
    done = run_child(command, 300 + size // 5_000_000, folder=folder, variables=caches)
    if done.returncode:
        raise TilestepError(f"linking failed: {' '.join(done.stderr.strip().splitlines()[:3])}")


def built_once(recipe: object, build: Callable[[Path], Path]) -> bytes:
    """The file that `build` makes in an empty folder. `recipe` is all that it depends on."""

    def content() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return build(Path(folder)).read_bytes()

    return cached_code("runtime", (recipe, version("ziglang")), content)
