"""A hash of every byte of a module's weights, on whose values Dynamo does not guard.

Nothing cheaper is sure. PyTorch counts no write through `.data` or NumPy, and the kernel does not
tell which shared pages another process wrote.
"""

import ctypes
import os
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

import torch

from tilestep.passes.loader.model import Model
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library.zig import built_once, run_tool, zig_cc

_BLOCK = 1024  # words
_LEAST_SHARE = 64  # blocks that are worth a thread
_KEYS = os.urandom(2 * 4 * _BLOCK)


class Digester:
    """For tensors of f32 with the sizes and strides of these, on which Dynamo does guard."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        spans = [
            1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
            for x in weights
        ]
        self._words = array("q", spans).tobytes()
        self._blocks = sum(-(-span // _BLOCK) for span in spans)

    def __call__(self, weights: Sequence[torch.Tensor], model: Model | None = None) -> bytes:
        """It runs on the model's threads, which would spin beside any others."""
        if not weights:
            return b""
        starts = array("q", map(torch.Tensor.data_ptr, weights))
        if 0 in starts:
            raise RuntimeError("the memory of a weight has been freed")
        sums = ctypes.create_string_buffer(16 * self._blocks)
        threads, fork = (model.threads or 1, model._entries.fork) if model else (1, None)
        threads = min(threads, 1 + self._blocks // _LEAST_SHARE)
        _routine()(_KEYS, starts.tobytes(), self._words, sums, self._blocks, threads, fork)
        return sums.raw


def watching(weights: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Tells whether they are as they were, where no guard of Dynamo's has passed them."""

    def forms(tensors: Sequence[torch.Tensor | None]) -> list[object]:
        return [x is not None and (x.shape, x.stride(), x.dtype, x.is_cpu) for x in tensors]

    def are_unchanged() -> bool:
        now = [each() for each in held]
        return forms(now) == first and digester(now) == digest

    held, first, digester = [*map(weakref.ref, weights)], forms(weights), Digester(weights)
    digest = digester(weights)
    return are_unchanged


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
