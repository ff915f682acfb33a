"""Threads of one workgroup that add up their parts in its memory."""

from tilestep.passes.gpu.kernels.calls import barrier, shared_memory
from tilestep.passes.gpu.kernels.formulas import COMBINE
from tilestep.passes.gpu.kernels.tensors import load_vector, store_vector
from tilestep.passes.mlir.kernels.builder import Ix, Values, is_less, when


class LaneTeam:
    """Its `lanes` lie `gap` apart among the workgroup's `threads`. Each has `count` parts."""

    def __init__(
        self, thread: Ix, lane: Ix, lanes: int, gap: int, threads: int, count: int = 1
    ) -> None:
        self._lane, self._lanes, self._gap = lane, lanes, gap
        self._places = [thread + i * threads for i in range(count)]
        self._memory = shared_memory(count * threads, 1) if lanes > 1 else None

    def totals(self, kind: str, parts: Values) -> Values:
        if self._memory is None:
            return parts
        self._store(parts)
        barrier()
        for half in (self._lanes >> level for level in range(1, self._lanes.bit_length())):
            for _ in when(is_less(self._lane, half)):
                self._store(list(map(COMBINE[kind], self._load(0), self._load(half))))
            barrier()
        totals = self._load(0 - self._lane)
        barrier()  # before the next reduction writes over them
        return totals

    def _load(self, lanes_on: Ix) -> Values:
        return [load_vector(self._memory, at + lanes_on * self._gap)[0] for at in self._places]

    def _store(self, values: Values) -> None:
        for place, value in zip(self._places, values, strict=True):
            store_vector(self._memory, place, [value])
