"""Opens a library or a GPU file as a model of its functions. No compiler is imported here."""

import ctypes
import os
import re
import weakref
from functools import partial
from pathlib import Path

import msgspec

from tilestep.passes.gpu.program import is_gpu_file, read_program
from tilestep.passes.loader.elf import check_whole
from tilestep.passes.loader.entries import Entries, FirstFormatEntries, WeightLoader
from tilestep.passes.loader.model import Model, SeenFile, WeightSource, picklable
from tilestep.passes.loader.profile import Profiler
from tilestep.passes.loader.safetensors import SUFFIX
from tilestep.passes.loader.signature import FORMAT_VERSION, MOST_WORDS, Manifest
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.gpu.apis import parse_device

_dlclose = ctypes.CDLL(None).dlclose
_dlclose.argtypes = (ctypes.c_void_p,)


class _Library:
    """Loaded for as long as it lives.

    The system knows libraries by name, and would answer a rebuilt file with its old code. So each
    gets the name of a descriptor, which is not used again while that name may be known.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            self.symbols = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError:
            os.close(descriptor)
            raise
        self.unload = weakref.finalize(self, self._unload, self.symbols._handle, descriptor)
        self.unload.atexit = False

    @staticmethod
    def _unload(handle: int, descriptor: int) -> None:
        _dlclose(handle)
        try:  # another part of the program may have loaded it too
            _dlclose(ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_NOLOAD)._handle)
        except OSError:
            os.close(descriptor)

    def address(self, name: str) -> int:
        return ctypes.cast(self.symbols[name], ctypes.c_void_p).value or 0


_loaded = weakref.WeakValueDictionary[tuple[int, int], _Library]()  # by device and inode
_for_good: set[_Library] = set()


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    device: str | None = None,
    weights: WeightSource | None = None,
) -> Model:
    """Open a library or a GPU model that tilestep saved. It is code: load only what you trust.

    `threads` is for this model alone, and by default the count that it was tuned for. `device`,
    such as `vulkan:1`, chooses among several GPUs. External `weights` are by default those in the
    safetensors file beside the library.
    """
    seen, model = SeenFile.of(path), _opened(path, threads, device)
    if weights is not None:
        model.load_weights(weights)
    elif model._entries.loader:
        stem = re.sub(r"(.*)\.so(\..*)?$", r"\1", Path(path).name, flags=re.IGNORECASE)
        model.load_weights(Path(path).with_name(stem + SUFFIX))
    return picklable(model, partial(_reopened, seen, device), has_own=False)


def _reopened(library: SeenFile, device: str | None, weights: str | None) -> Model:
    return load(library.unchanged(), device=device, weights=weights)


def _opened(path: str | os.PathLike[str], threads: int | None, device: str | None) -> Model:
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
        key = status.st_dev, status.st_ino
        library = _loaded[key] = _loaded.get(key) or _Library(path)
        start = ctypes.c_char.in_dll(library.symbols, "tilestep_manifest")
        text = ctypes.string_at(ctypes.addressof(start))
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
    if version == 1:  # it may use libgomp, which does not survive being unloaded
        _for_good.add(library)
    if not library.symbols[f"{manifest.prefix}_is_supported"]():
        raise TilestepError(
            f"{path}: it was built for {manifest.instruction_set}, and this CPU lacks one of "
            f"{', '.join(manifest.features)}; build it again on this machine"
        )
    if version == 1 and any(function.words > MOST_WORDS for function in manifest.functions):
        raise InputError(f"{path}: Python cannot pass over {MOST_WORDS} parameters; build it again")
    model = Model(manifest.functions, _entries_of(library, manifest), manifest.metadata)
    if threads is not None:
        model.threads = threads
    return model


def _entries_of(library: _Library, manifest: Manifest) -> Entries:
    trim, address = library.symbols[f"{manifest.prefix}_trim"], library.address

    def pointer_from(name: str) -> int:
        return int(ctypes.CFUNCTYPE(ctypes.c_void_p)(address(name))())

    if manifest.format == 1:
        return FirstFormatEntries(list(map(address, manifest.symbols)), None, trim, library)
    table = ctypes.c_int64 * (2 * len(manifest.functions))
    addresses = list(table.from_address(pointer_from("tilestep_entries")))
    profiler = None if manifest.ops is None else Profiler(manifest.ops, address("tilestep_tally"))
    failure, loader = address("tilestep_failure") if manifest.format > 2 else None, None
    if manifest.weights is not None:
        functions = address("tilestep_load_weights"), address("tilestep_set_weights")
        loader = WeightLoader(manifest.weights, pointer_from("tilestep_chosen_recipe"), *functions)
    entries = Entries(addresses, manifest.threads, trim, library, profiler, failure, loader)
    entries.fork = address("tilestep_fork") if hasattr(library.symbols, "tilestep_fork") else None
    return entries
