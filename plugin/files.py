"""Writes outputs so that a failed run leaves the old ones as they were."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tilestep.schedules.errors import InputError, TilestepError

OUTPUT_SUFFIXES = (".mlir", ".mlirbc", ".so", ".py")


def check_output(path: Path, suffixes: tuple[str, ...] = OUTPUT_SUFFIXES) -> None:
    """Refuse now what could only fail after minutes of tuning."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(
            f"{path}: the output must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}"
        )
    if path.is_dir():
        raise InputError(f"{path}: this is a folder")
    if not path.parent.is_dir():
        raise InputError(f"{path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: the folder {path.parent} cannot be written")


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A folder beside `path`, from which a finished file moves into place in one step."""
    try:
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".tilestep-") as folder:
            yield Path(folder)
    except OSError as error:
        raise TilestepError(f"{path}: cannot be written: {error.strerror}") from None


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    def write(destination: Path) -> None:
        with destination.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)

    if path.exists() and not path.is_file():
        write(path)  # a pipe or a device must not be replaced
        return
    with staging(path) as folder:
        write(folder / "output")
        (folder / "output").replace(path.resolve())
