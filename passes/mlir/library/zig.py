"""Zig's C compiler and linker, which come as a Python package, and a cache of what they build."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from platformdirs import user_cache_path

from tilestep.passes.measure.children import run_child
from tilestep.schedules.errors import TilestepError

ZIG = str(files("ziglang") / "zig")
_OLDEST_GLIBC = "2.17"
_DIGEST_BYTES = 32


def target_flags(architecture: str) -> list[str]:
    return ["-target", f"{architecture}-linux-gnu.{_OLDEST_GLIBC}"]


def zig_cc(architecture: str) -> list[str]:
    return [ZIG, "cc", *target_flags(architecture), "-O2", "-g0"]


def run_tool(command: list[str], folder: Path) -> None:
    """Zig keeps what it builds of the C library in our cache, and all else in `folder`."""
    own = folder.absolute() / "zig"
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(_cache() or own), "ZIG_LOCAL_CACHE_DIR": str(own)}
    size = sum(file.stat().st_size for file in folder.iterdir())  # weights may take gigabytes
    done = run_child(command, 300 + size // 5_000_000, folder=folder, variables=caches)
    if done.returncode:
        raise TilestepError(f"linking failed: {' '.join(done.stderr.strip().splitlines()[:3])}")


def built_once(recipe: object, build: Callable[[Path], Path]) -> bytes:
    """The file that `build` makes in an empty folder. `recipe` is all that it depends on."""
    name = hashlib.sha256(repr((recipe, version("ziglang"))).encode()).hexdigest()
    cache = _cache()
    if cache:
        with suppress(OSError):
            kept = (cache / name).read_bytes()
            if kept[:_DIGEST_BYTES] == hashlib.sha256(kept[_DIGEST_BYTES:]).digest():
                return kept[_DIGEST_BYTES:]
    with tempfile.TemporaryDirectory() as folder:
        content = build(Path(folder)).read_bytes()
    if cache:
        with suppress(OSError), tempfile.TemporaryDirectory(dir=cache) as folder:
            (draft := Path(folder, name)).write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(cache / name)
    return content


def _cache() -> Path | None:
    """None if it cannot be written. That costs only time."""
    folder = (user_cache_path("tilestep") / "zig").absolute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else None
