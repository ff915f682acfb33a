"""How far a tensor reaches above and below zero: in a pass, unless its maker has noted that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import inf, prod

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Values,
    are_positive,
    constant,
    current_frame,
    either,
    fold,
    least,
    op,
    run_time,
    type_of,
)
from tilestep.passes.mlir.kernels.elementwise import merge_axes, workers_for
from tilestep.passes.mlir.kernels.routine import in_parallel, routine
from tilestep.passes.mlir.kernels.shares import share_of, unravelled
from tilestep.passes.mlir.kernels.view import View, shuffle
from tilestep.passes.mlir.kernels.watched import distances, no_ends, wider
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.cpu.target import InstructionSet

_STRETCH, _CHAINS, _LINE = 4096, 4, 16


@dataclass(frozen=True)
class Reach:
    side: str  # the axis of the two results
    is_noted: bool = False  # then its source is the `ends` of a `Watched` view

    def describe(self, extents: Mapping[str, int]) -> str:
        return "noted range" if self.is_noted else f"range of {prod(extents.values()) // 2}"

    def operations(self, extents: Mapping[str, int]) -> float:
        return prod(extents.values())

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        return threads * _LINE

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None:
        (source,), parts = sources, scratch.laid_out({"worker": _LINE, self.side: 1})
        sizes = merge_axes({a: n for a, n in extents.items() if a != self.side}, source, [])
        if self.is_noted:
            _finish(1, sizes, source, result, self.side)
            return
        workers = workers_for(prod(sizes.values()), threads)
        in_parallel(workers, _search, workers, sizes, source, parts, self.side)
        _finish(workers, sizes, parts, result, self.side)


def _search(
    worker: Ix, workers: Ix, sizes: dict[str, int], source: View, parts: View, side: str
) -> None:
    *_, (inner, length) = sizes.items()
    lanes, counts = (
        current_frame().isa.vector_bytes // 4,
        sizes | {inner: ceil_div(length, _STRETCH)},
    )

    def widened(view: View, valid: Ix, ends: Values) -> Values:
        return wider(ends, view.load(inner, lanes, valid))

    def stretch(number: Ix, ends: Values) -> Values:
        position = unravelled(number, counts)
        first, step = position[inner] * _STRETCH, lanes * _CHAINS
        view = source.at({**position, inner: first})
        count = run_time(least(_STRETCH, run_time(length) - first))

        def whole(at: Ix, ends: Values) -> Values:
            views = (view.at({inner: at + i * lanes}) for i in range(_CHAINS))
            return [x for i, v in enumerate(views) for x in widened(v, lanes, ends[2 * i :][:2])]

        def short(at: Ix, ends: Values) -> Values:
            return widened(view.at({inner: at}), least(lanes, count - at), ends[:2]) + ends[2:]

        rest = count // step * step
        return fold(rest, count, lanes, fold(0, rest, step, ends, whole), short)

    share = share_of(worker, workers, prod(counts.values()))
    chains = fold(*share, 1, no_ends(lanes) * _CHAINS, stretch)
    for i, bits in enumerate(distances(reduce(wider, chains[2:], chains[:2]))):
        size = arithmetic.in_every_lane(bits, partial(op, "arith.maxsi", bits.type))
        size = op("arith.bitcast", type_of("f32", lanes), size)
        parts.at({"worker": worker, side: i}).store(size, side, 1)


@routine
def _finish(workers: Ix, sizes: dict[str, int], parts: View, result: View, side: str) -> None:
    def widened(worker: Ix, ends: Values) -> Values:
        own = op("arith.bitcast", ends[0].type, parts.at(worker=worker).load(side, 2, 2))
        return [arithmetic.extreme("max", own, *ends)]

    ends = [constant(-inf, "f32", 2)]
    (both,) = either(
        are_positive(*sizes.values()), lambda: fold(0, workers, 1, ends, widened), ends
    )
    other = shuffle(both, both, [1, 0])
    is_nan = arithmetic.compare(arithmetic.Test.UNORDERED, other, other)
    result.store(arithmetic.select(is_nan, other, both), side, 2)
