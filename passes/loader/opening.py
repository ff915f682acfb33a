"""Opens a library or a GPU file as a model of its functions. No compiler is imported here."""

import ctypes
import os
from functools import cache
from pathlib import Path

import msgspec

from tilestep.passes.gpu.program import is_gpu_file, read_program
from tilestep.passes.loader.elf import check_whole
from tilestep.passes.loader.entries import (
    Entries,
    FirstFormatEntries,
)
from tilestep.passes.loader.model import Model
from tilestep.passes.loader.profile import Profiler
from tilestep.passes.loader.signature import (
    FORMAT_VERSION,
    MOST_WORDS,
    Manifest,
)
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.gpu.apis import parse_device


def load(
    path: str | os.PathLike[str], threads: int | None = None, *, device: str | None = None
) -> Model:
    """Open a library or a GPU model that tilestep saved. It is code: load only what you trust.

    `threads` is for this model alone, and by default the count that it was tuned for. `device`,
    such as `vulkan:1`, chooses among several GPUs.
    """
    if Path(path).is_file() and os.access(path, os.R_OK) and is_gpu_file(Path(path)):
        if threads is not None:
            raise InputError(f"{path}: it runs on a GPU, and takes no thread count")
        from tilestep.passes.gpu.session import model_of

        return model_of(read_program(Path(path), device))
    if parse_device(device or "cpu")[0] != "cpu":
        raise InputError(f"{path}: this is no GPU model; build a .tsgpu with --device {device}")
    try:
        status = Path(path).stat()
        check_whole(Path(path))
        library = _open(os.fspath(path), status.st_dev, status.st_ino)
        text = ctypes.string_at(
            ctypes.addressof(ctypes.c_char.in_dll(library, "tilestep_manifest"))
        )
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, ValueError) as error:
        cause = str(error).split(": ", 1)[-1]
        raise InputError(
            f"{path}: this is no library that tilestep saved for this machine ({cause})"
        ) from None
    version = msgspec.json.decode(text)["format"]
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: it has format {version}, and needs a newer tilestep")
    manifest = msgspec.json.decode(text, type=Manifest)
    if not library[f"{manifest.prefix}_is_supported"]():
        raise TilestepError(
            f"{path}: it was built for {manifest.instruction_set}, and this CPU lacks one of "
            f"{', '.join(manifest.features)}; build it again on this machine"
        )
    if version == 1 and any(function.words > MOST_WORDS for function in manifest.functions):
        raise InputError(f"{path}: Python cannot pass over {MOST_WORDS} parameters; build it again")
    model = Model(manifest.functions, _entries_of(library, manifest))
    if threads is not None:
        model.threads = threads
    return model


def _entries_of(library: ctypes.CDLL, manifest: Manifest) -> Entries:
    trim = library[f"{manifest.prefix}_trim"]

    def address(name: str) -> int:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0

    if manifest.format == 1:
        return FirstFormatEntries(list(map(address, manifest.symbols)), None, trim, library)
    table = library["tilestep_entries"]
    table.restype = ctypes.POINTER(ctypes.c_int64)
    addresses = table()[: 2 * len(manifest.functions)]
    profiler = None if manifest.ops is None else Profiler(manifest.ops, address("tilestep_tally"))
    failure = address("tilestep_failure") if manifest.format > 2 else None
    return Entries(addresses, manifest.threads, trim, library, profiler, failure)


@cache
def _open(path: str, device: int, inode: int) -> ctypes.CDLL:
    """The loader knows libraries by name, and would answer a rebuilt file with its old code."""
    return ctypes.CDLL(f"/proc/self/fd/{os.open(path, os.O_RDONLY)}")
