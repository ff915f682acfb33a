"""Kernels with one thread for each piece of their result: elementwise ops, copies and gathers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod

from tilestep.passes.gpu.kernels.calls import KernelCalls, unravel
from tilestep.passes.gpu.kernels.formulas import emit_lanes
from tilestep.passes.gpu.kernels.tensors import GpuTensor, Position
from tilestep.passes.mlir.kernels.builder import Index, Ix, Values, is_less, op, type_of, when
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.formula import Formula, inputs_of

_THREADS = 128


@dataclass(frozen=True)
class OffsetTable:
    """Integers along one axis. Each, times the scale, is an offset in elements."""

    tensor: GpuTensor
    axis: str
    scale: int


@dataclass(frozen=True)
class TensorLookup:
    """A source that may be read through tables, as resizing is."""

    tensor: GpuTensor
    tables: Sequence[OffsetTable] = ()

    def load(self, position: Position, axis: str, count: int) -> Values:
        if count > 1 and self.tables:
            lanes = ({**position, axis: position[axis] * count + lane} for lane in range(count))
            return [self.load(lane, axis, 1)[0] for lane in lanes]
        pieces = self.tensor.along(axis, count)
        distance = pieces.distance(position)
        for table in self.tables:
            (entry,) = table.tensor.load(position, axis)
            distance += Index(op("arith.index_cast", type_of("index"), entry)) * table.scale
        return pieces.load(distance)


def innermost_first(extents: Mapping[str, int], like: GpuTensor) -> list[str]:
    return sorted(extents, key=lambda axis: (extents[axis] == 1, like.strides.get(axis, 0)))


def each_piece(
    calls: KernelCalls, extents: Mapping[str, int], like: GpuTensor, width: int = 4
) -> Iterator[tuple[dict[str, Ix], str, int]]:
    """Emits one kernel. Gives a thread's position, the axis of its piece, and the piece's size."""
    order = innermost_first(extents, like)
    axis = order[0] if order else ""
    count = gcd(width, extents.get(axis, 1))
    sizes = [extents[a] // (count if a == axis else 1) for a in order]
    threads = min(_THREADS, calls.gpu.most_threads, total := prod(sizes))
    with calls.kernel(threads, ceil_div(total, threads)) as (workgroup, thread):
        number = workgroup * threads + thread
        for _ in when(total % threads == 0 or is_less(number, total)):
            yield dict(zip(order, unravel(number, sizes), strict=True)), axis, count


def elementwise(
    calls: KernelCalls,
    extents: Mapping[str, int],
    result: GpuTensor,
    formula: Formula,
    sources: Sequence[TensorLookup],
) -> None:
    for position, axis, count in each_piece(calls, extents, result):
        loaded = {i: sources[i].load(position, axis, count) for i in inputs_of(formula)}
        result.store(position, axis, emit_lanes(formula, loaded, count))
