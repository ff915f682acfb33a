"""Compiled code on disk, by a hash of all that it was made from. Losing it costs only time."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

_DIGEST_BYTES = 32
_MOST_BYTES = 256 << 20


def cache_folder(name: str) -> Path | None:
    """None if it cannot be written."""
    folder = (user_cache_path("tilestep") / name).absolute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else None


def cached_code(shelf: str, recipe: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, which must depend on nothing but `recipe`."""
    name, folder = hashlib.sha256(repr(recipe).encode()).hexdigest(), cache_folder(shelf)
    if folder is None:
        return build()
    with suppress(OSError):
        kept = (folder / name).read_bytes()
        if kept[:_DIGEST_BYTES] == hashlib.sha256(kept[_DIGEST_BYTES:]).digest():
            (folder / name).touch()
            return kept[_DIGEST_BYTES:]
    code = build()
    with suppress(OSError):  # a draft that is left behind goes with the oldest files
        (draft := folder / uuid4().hex).write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(folder / name)
    if name.startswith("00"):  # often enough, and a look at every file takes long
        trim(folder, _MOST_BYTES)
    return code


def trim(folder: Path, most_bytes: int) -> None:
    """Keep those that were used last."""
    with suppress(OSError):  # another process is at it too
        files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.is_file()]
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (most_bytes := most_bytes - status.st_size) < 0:
                os.unlink(path)
