"""Times each op of a compiled function, by the marks that its code passes."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tilestep.passes.loader.signature import FIRST_OP_MARK, Op

_FEWEST_RUNS, _MOST_RUNS = 3, 1000
_AROUND = Op("(call)", "checks, memory and copies of results")
_one_at_a_time = threading.Lock()  # a library has one tally


@dataclass(frozen=True)
class OpTime:
    name: str  # of the ONNX node, or the op's place in its file
    kernel: str  # what runs it, with the sizes that it was built for
    seconds: float  # in one call: the median of the runs
    share: float  # of the whole call


class TimesOps(Protocol):
    def time(self, call: Callable[[], object], seconds: float) -> list[OpTime]: ...


@dataclass(frozen=True)
class Profiler:
    ops: Sequence[Op]
    address: int  # of `tilestep_tally`

    def time(self, call: Callable[[], object], seconds: float) -> list[OpTime]:
        """The ops that the call runs, in the program's order."""
        tally_in = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self.address)
        call()  # which pays for fresh pages and threads
        runs: list[np.typing.NDArray[np.int64]] = []
        deadline = time.perf_counter() + seconds
        while len(runs) < (_MOST_RUNS if time.perf_counter() < deadline else _FEWEST_RUNS):
            runs.append(tally := np.zeros(FIRST_OP_MARK + len(self.ops), np.int64))
            with _one_at_a_time:
                try:
                    tally_in(tally.ctypes.data, tally.size)
                    call()
                finally:
                    tally_in(None, 0)
        _, around, *each = (np.median(runs, axis=0) / 1e9).tolist()
        timed = zip([*self.ops, _AROUND], [*each, around], strict=True)
        total = around + sum(each)
        return [OpTime(op.name, op.kernel, spent, spent / total) for op, spent in timed if spent]
