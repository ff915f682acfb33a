"""Opens a library as a model of its functions. No compiler is imported here."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from tilestep.passes.gpu.program import is_gpu_file, read_program
from tilestep.passes.loader.elf import check_whole
from tilestep.passes.loader.entries import (
    Entries,
    FirstFormatEntries,
)
from tilestep.passes.loader.function import CompiledFunction, Shape
from tilestep.passes.loader.profile import OpTime, Profiler
from tilestep.passes.loader.signature import (
    FORMAT_VERSION,
    MOST_THREADS,
    MOST_WORDS,
    Function,
    Manifest,
)
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.gpu.apis import parse_device


class Model:
    """Call it for its only function or for `main`; `model["name"]` gives any of them."""

    def __init__(self, functions: Sequence[Function], entries: Entries):
        self._entries = entries
        self.functions = {
            function.name: CompiledFunction(function, number, entries)
            for number, function in enumerate(functions)
        }
        is_alone = len(functions) == 1
        self._default = self.functions.get(functions[0].name if is_alone else "main")

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        return self._main()(*arrays, **named)

    def __getitem__(self, name: str) -> CompiledFunction:
        return self.functions[name]

    def run(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Like a call, but it gives the results by name."""
        return self._main().run(*arrays, **named)

    def result_shapes(self, /, *shapes: Sequence[int], **named: Sequence[int]) -> dict[str, Shape]:
        """For inputs of these shapes, by name. Nothing is computed."""
        return self._main().result_shapes(*shapes, **named)

    def profile(self, /, *arrays: Any, **named: Any) -> list[OpTime]:
        """The time of each op on these inputs. The keyword `seconds` says how long to run."""
        return self._main().profile(*arrays, **named)

    def seed(self, number: int) -> None:
        """Makes the random operators of later calls repeatable."""
        if not isinstance(number, Integral) or not 0 <= int(number) < 1 << 64:
            raise InputError(f"a seed is a whole number from 0 to 2**64 - 1, not {number!r}")
        self._entries.seed(int(number))

    @property
    def threads(self) -> int | None:
        """How many each call uses. None on a GPU, and for a library of format 1."""
        return self._entries.threads

    @threads.setter
    def threads(self, count: int) -> None:
        if self._entries.threads is None:
            raise InputError("this library's thread count is built in; build it again to choose")
        is_whole = isinstance(count, Integral) and not isinstance(count, bool)
        if not is_whole or not 1 <= count <= MOST_THREADS:
            raise InputError(
                f"threads must be a whole number from 1 to {MOST_THREADS}, not {count!r}"
            )
        self._entries.threads = int(count)

    def _main(self) -> CompiledFunction:
        if self._default is None:
            raise TypeError(f"choose a function with model[name]: {', '.join(self.functions)}")
        return self._default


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
        return read_program(Path(path), device).load()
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
