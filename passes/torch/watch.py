"""Notices that a module's weights have changed, on which Dynamo does not guard."""

import ctypes
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch

_SAMPLES = 8  # of each tensor
_WORD = 4
_address, _version = torch.Tensor.data_ptr, attrgetter("_version")


class Watch:
    """A write through `.data` or NumPy counts no version, so a few values are compared too."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._held = [each.untyped_storage() for each in weights]  # so no other gets its address
        self._addresses, self._versions = [*map(_address, weights)], [*map(_version, weights)]
        spans = [
            sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)) for x in weights
        ]
        # One array over all of them lets one call gather the samples.
        start = min(self._addresses, default=_WORD)
        firsts = (np.array(self._addresses, np.int64) - start) // _WORD
        self._places = (firsts + np.linspace(0, spans, _SAMPLES).astype(np.int64)).T.ravel()
        words = ctypes.c_uint32 * int(self._places.max(initial=-1) + 1)
        self._memory = np.frombuffer(memoryview(words.from_address(start)), np.uint32)
        self._values = self._samples()

    def _samples(self) -> bytes:
        return bytes(self._memory[self._places].data)

    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            [*map(_address, weights)] != self._addresses
            or [*map(_version, weights)] != self._versions
            or self._samples() != self._values
        )
