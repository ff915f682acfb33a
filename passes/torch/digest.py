"""A hash of every byte of a module's weights, on whose values Dynamo does not guard.

Nothing cheaper is sure. PyTorch counts no write through `.data` or NumPy, and the kernel does not
tell which shared pages another process wrote.
"""

import ctypes
import os
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import torch

from tilestep.passes.loader.model import Model
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library.zig import built_once, run_tool, zig_cc

_BLOCK = 1024  # words
_LEAST_SHARE = 64  # blocks that are worth a thread
_KEYS = os.urandom(2 * 4 * _BLOCK)
_Form = tuple[Sequence[int], Sequence[int], torch.dtype, bool] | None


def digest_of(weights: Sequence[torch.Tensor | None], model: Model | None = None) -> object:
    """It runs on the model's threads, which would spin beside any others."""
    # Dynamo's guards on these can be turned off, and wrong ones would lead outside the memory.
    forms = tuple([x if x is None else (x.shape, x.stride(), x.dtype, x.is_cpu) for x in weights])
    words, blocks = _extents(forms)
    if not blocks or 0 in (starts := array("q", map(torch.Tensor.data_ptr, weights))):
        return forms
    sums = ctypes.create_string_buffer(16 * blocks)
    threads, fork = (model.threads or 1, model._entries.fork) if model else (1, None)
    threads = min(threads, 1 + blocks // _LEAST_SHARE)
    _routine()(_KEYS, starts.tobytes(), words, sums, blocks, threads, fork)
    return forms, sums.raw


def watching(weights: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Tells whether they are as they were, and does not keep them alive."""
    held, first = [*map(weakref.ref, weights)], digest_of(weights)
    return lambda: digest_of([each() for each in held]) == first


@lru_cache(1024)
def _extents(forms: tuple[_Form, ...]) -> tuple[bytes, int]:
    """The words that each spans, and the blocks of all. No block if one is no weight any more."""
    spans = []
    for form in forms:
        if form is None or form[2:] != (torch.float32, True) or 0 in form[0]:
            return b"", 0
        spans.append(1 + sum((n - 1) * step for n, step in zip(*form[:2], strict=True)))
    return array("q", spans).tobytes(), sum(-(-span // _BLOCK) for span in spans)


@cache
def _routine() -> Callable[..., None]:
    isa, source = host_target().isa, (files(__package__) / "digest.c").read_text()
    command = [*zig_cc(isa.architecture), f"-DBLOCK={_BLOCK}", "-shared", "digest.c", "-o", "a.so"]
    command += ["-mcpu=baseline+avx2"] * ("avx2" in isa.features)

    def build(folder: Path) -> Path:
        (folder / "digest.c").write_text(source)
        run_tool(command, folder)
        return folder / "a.so"

    # It is never closed, since the system knows the library by this name.
    path = Path(f"/proc/self/fd/{os.memfd_create('tilestep')}")
    path.write_bytes(built_once((command[1:], source), build))
    routine = ctypes.CDLL(str(path)).digest
    routine.argtypes = *[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
    return routine
