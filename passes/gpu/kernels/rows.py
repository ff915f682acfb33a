"""Softmax and the norms. Some threads share each row, and add their parts in workgroup memory."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from math import prod

from tilestep.passes.gpu.kernels.calls import KernelCalls, unravel
from tilestep.passes.gpu.kernels.formulas import COMBINE, emit_formula, number, reduction
from tilestep.passes.gpu.kernels.grid import GridAxis
from tilestep.passes.gpu.kernels.maps import innermost_first
from tilestep.passes.gpu.kernels.teams import LaneTeam
from tilestep.passes.gpu.kernels.tensors import GpuTensor
from tilestep.passes.graph.reductions import NEUTRALS
from tilestep.passes.mlir.kernels.arithmetic import select
from tilestep.passes.mlir.kernels.builder import Ix, Value, Values, both, loop, when
from tilestep.passes.mlir.kernels.rows import Rows
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.gpu.defaults import power_over

_THREADS, _LEAST_TRIPS = 256, 4
_SIDE_BY_SIDE = 32  # rows, where their elements and not a row's own are neighbours in memory


def rows(
    calls: KernelCalls,
    kernel: Rows,
    extents: Mapping[str, int],
    result: GpuTensor,
    sources: Sequence[GpuTensor],
) -> None:
    order = innermost_first(extents, max([*sources, result], key=lambda x: len(x.strides)))
    inner, outer = ([a for a in order if (a in kernel.reduced) == own] for own in (True, False))
    length, count = (prod(extents[a] for a in axes) for axes in (inner, outer))
    threads = min(_THREADS, power_over(calls.gpu.most_threads + 1) // 2)
    is_along = order[0] in inner
    widest = threads if is_along else threads // min(threads, _SIDE_BY_SIDE, power_over(count))
    lanes = min(widest, power_over(ceil_div(length, _LEAST_TRIPS)))
    together, trips = min(threads // lanes, count), ceil_div(length, lanes)
    workgroups, formula = ceil_div(count, together), kernel.formula
    all_rows, elements = GridAxis(count, workgroups * together), GridAxis(length, trips * lanes)

    with calls.kernel(lanes * together, workgroups) as (workgroup, thread):
        turn = 1 if is_along else -1
        lane, own = unravel(thread, [lanes, together][::turn])[::turn]
        row, totals = workgroup * together + own, dict[int, Value]()
        fixed = unravel(all_rows.clamp(row), [extents[a] for a in outer])
        team = LaneTeam(thread, lane, lanes, 1 if is_along else together, lanes * together)

        def position_of(trip: Ix) -> dict[str, Ix]:
            moving = unravel(elements.clamp(trip * lanes + lane), [extents[a] for a in inner])
            return dict(zip([*outer, *inner], [*fixed, *moving], strict=True))

        def value_of(step: int, trip: Ix) -> Value:
            position = position_of(trip)
            read = cache(lambda i: sources[i].load(position)[0])
            return emit_formula(formula, read, step, totals)

        def take_in(kind: str, term: int, trip: Ix, carried: Values) -> Values:
            more = COMBINE[kind](carried[0], value_of(term, trip))
            return [select(elements.holds(trip * lanes + lane), more, carried[0])]

        for at, step in enumerate(formula):
            if step.op in NEUTRALS:
                kind, start = step.op.removeprefix("reduce."), [number(NEUTRALS[step.op])]
                parts = reduction(kind, trips, 1, start, partial(take_in, kind, step.args[0]))
                (totals[at],) = team.totals(kind, parts)
        for trip in loop(0, trips):
            for _ in when(both(all_rows.holds(row), elements.holds(trip * lanes + lane))):
                result.store(position_of(trip), "", [value_of(len(formula) - 1, trip)])
