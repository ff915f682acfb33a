"""Appends rows to a cache. If the result lies where the past does, that is not copied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    as_size,
    both,
    choose,
    is_equal,
    is_less,
    least,
    loop,
    most,
    negated,
    op,
    run_time,
    type_of,
    when,
)
from tilestep.passes.mlir.kernels.elementwise import elementwise, workers_for
from tilestep.passes.mlir.kernels.fused import under_common_names
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.shares import share_of
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.rewrites.fusion.appending import CHANNEL, HEAD, NEW, PAST, ROW, SAMPLE
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import constant, identity

_USUAL_ROWS = 64


@dataclass(frozen=True)
class Append:
    """Its sources are the row at which each sample's new rows start, the past, and those rows."""

    keeps_rest: bool  # of the past, after the new rows. Else zeros follow them

    def describe(self, extents: Mapping[str, int]) -> str:
        return f"append {extents[NEW]} to {extents[PAST]} rows"

    def operations(self, extents: Mapping[str, int]) -> float:
        return 2 * extents[SAMPLE] * extents[HEAD] * extents[ROW] * extents[CHANNEL]

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        return 0

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None:
        sizes, views = under_common_names(extents, [result, *sources])
        is_shared = both(is_equal(_address(result), _address(sources[1])), is_less(0, sizes[PAST]))
        is_kept = both(is_shared, is_equal(sizes[ROW], sizes[PAST]))
        for _ in when(both(is_shared, negated(is_kept))):
            _spread(sizes, views[0], views[2])
        rows = choose(is_shared, sizes[NEW], sizes[ROW])
        elements = as_size(rows * sizes[SAMPLE] * sizes[HEAD] * sizes[CHANNEL], "appended", 1)
        workers = workers_for(elements, threads)
        copies = choose(is_shared, 0, 1)
        in_parallel(workers, _append, workers, copies, self.keeps_rest, sizes, views)


def _address(view: View) -> Ix:
    start = op("memref.extract_aligned_pointer_as_index", type_of("index"), view.buffer)
    return Index(start) + view.offset * size_of(view.type)


def _spread(extents: dict[str, int], result: View, past: View) -> None:
    """The cache grows in its own memory, so its heads move apart, from the last row back."""
    counts = [run_time(extents[axis]) for axis in (SAMPLE, HEAD, PAST)]
    for number in loop(0, (counts[0] * counts[1] - 1) * counts[2]):
        left = counts[0] * counts[1] * counts[2] - 1 - number
        head, row = left // counts[2], left % counts[2]
        place = {SAMPLE: head // counts[1], HEAD: head % counts[1], ROW: row, PAST: row}
        sizes = {CHANNEL: extents[CHANNEL]}
        elementwise(sizes, result.at(place), identity(past.type), [past.at(place)])


def _append(
    worker: Ix,
    workers: Ix,
    copies: Ix,
    keeps_rest: bool,
    extents: dict[str, int],
    views: list[View],
) -> None:
    """Each worker takes its share of every run of rows."""
    for sample in loop(0, extents[SAMPLE]):
        result, starts, past, new = (view.at({SAMPLE: sample}) for view in views)
        given = Index(op("arith.index_cast", type_of("index"), starts.scalar()))
        # The importer has checked the start, but a rehearsal runs on any numbers.
        start = most(0, least(given, least(extents[PAST], extents[ROW] - extents[NEW])))
        end, copy, zero = start + extents[NEW], identity(result.type), constant(result.type, 0)
        rest = (copy, past.at({PAST: end}), PAST) if keeps_rest else (zero, new, "")
        runs = (
            (0, start * copies, copy, past, PAST),
            (start, least(extents[NEW], extents[ROW]), copy, new, NEW),
            (end, most(0, run_time(extents[ROW]) - end) * copies, *rest),
        )
        for at, count, formula, source, axis in runs:
            first, stop = share_of(worker, workers, run_time(count))
            rows = as_size(run_time(stop) - first, "rows", _USUAL_ROWS)
            sizes = {HEAD: extents[HEAD], ROW: rows, CHANNEL: extents[CHANNEL]}
            turned = source.laid_out({**source.strides, ROW: source.stride(axis)})
            elementwise(sizes, result.at({ROW: at + first}), formula, [turned.at({ROW: first})])
