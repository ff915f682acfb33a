"""Picks a layer's kernel in each call, among those that read one packing of its weights."""

from dataclasses import dataclass, fields

from tilestep.passes.mlir.kernels.builder import (
    Ix,
    as_size,
    both,
    choose,
    is_less,
    most,
    run_time,
    when,
)
from tilestep.passes.mlir.kernels.convolution import convolution, scratch_parts
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.few_rows import few_rows, takes_few_rows
from tilestep.passes.mlir.kernels.guarded_tiles import Guarded
from tilestep.passes.mlir.kernels.outliers import NARROW_PIXEL
from tilestep.passes.mlir.kernels.packing import blocked_strides
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.team import team_of
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.winograd import WinogradEmitter
from tilestep.schedules.conv.other_sizes import (
    PROMPT_ROWS,
    TOKEN_ROWS,
    Smaller,
    for_few_pixels,
    on_single_vectors,
    pixels_of,
    with_rows,
)
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.conv.steering import SteeredPlan
from tilestep.schedules.conv.stepped import SteppedNest
from tilestep.schedules.sizes import is_open, typical, unknown

PIXELS = "all_pixels"
_FEWER_PASSES = 3  # the prefetches that are compiled keep up with so many times fewer passes


@dataclass(frozen=True)
class _Counted(Plan):
    trips: dict[str, int]

    def inner_trips(self, axis: str) -> int:
        return self.trips.get(axis) or super().inner_trips(axis)


def scratch_for_any_size(tuned: Plan, plan: Plan) -> int:
    """`plan` is `tuned`, opened."""
    (smaller, usual), pixels = plans_by_size(tuned, plan), _named_pixels(plan)
    own = sum(scratch_parts(usual).values())
    needed: Ix = own
    for other, limit in reversed(smaller):
        needed = choose(is_less(pixels, limit + 1), sum(scratch_parts(other).values()), needed)
    return as_size(needed, "scratch", typical(own))


def convolve_by_size(tuned: Plan, plan: Plan, buffers: list[View]) -> None:
    (smaller, usual), pixels, served = plans_by_size(tuned, plan), _named_pixels(plan), 0
    if takes_few_rows(plan):
        for _ in when(both(is_less(0, pixels), is_less(pixels, (served := TOKEN_ROWS) + 1))):
            routine(few_rows)(plan, buffers)
    for other, limit in (each for each in smaller if each.most_pixels > served):
        for _ in when(both(is_less(served, pixels), is_less(pixels, limit + 1))):
            routine(convolution)(_paced(other, tuned, may_pass_once=True), buffers)
        served = limit
    for _ in when(not served or is_less(served, pixels)):
        routine(convolution)(_paced(usual, tuned, may_pass_once=False), buffers)


def plans_by_size(tuned: Plan, plan: Plan) -> tuple[list[Smaller], Plan]:
    """Those for few pixels, the fewest first, and the plan for all others."""
    problem, threads = plan.nest.task.problem, plan.nest.task.threads
    if isinstance(emitter := emitter_of(plan), Guarded):  # its packing starts with plain weights
        may_share = type(emitter) is WinogradEmitter and problem.channels > NARROW_PIXEL
        found = for_few_pixels(tuned, plan, may_share_points=may_share)
        return [x for x in found if blocked_strides(x.plan) == blocked_strides(plan)], plan
    is_stepped = isinstance(plan.nest, SteppedNest)
    if not (is_stepped or takes_few_rows(plan)) or not with_rows(problem, 1):
        return [], plan

    def plan_for(rows: int) -> Plan:
        sized = with_rows(problem, rows)
        assert sized
        return on_single_vectors(tuned, sized, threads)

    if typical(_pixels(plan)) <= TOKEN_ROWS:
        # Fewer typical rows give shorter last tiles, which pay where it does not wait for memory.
        plan = plan_for(unknown(PIXELS, PROMPT_ROWS // 2 if is_stepped else PROMPT_ROWS))
    if is_stepped:
        return [Smaller(plan_for(rows), rows) for rows in range(1, TOKEN_ROWS + 1)], plan
    passes = (plan.inner_trips("t") - 1) // _FEWER_PASSES  # that would fetch too little
    return [Smaller(plan, passes * plan.covers["t"].size)] * (passes > 0), plan


def _named_pixels(plan: Plan) -> int:
    """A prompt's plan knows its rows by this name."""
    if is_open(pixels := _pixels(plan)):
        as_size(run_time(pixels), PIXELS, PROMPT_ROWS)
    return pixels


def _pixels(plan: Plan) -> int:
    return pixels_of(plan.problem)


def _paced(plan: Plan, tuned: Plan, *, may_pass_once: bool) -> Plan:
    """Each pass over a panel of weights fetches its share of the next, so the call counts them."""
    axes = [axis for axis in plan.covers if axis not in "gk" and plan.is_open(axis)]
    if not axes or not plan.dials["fetches_weights"]:
        return plan
    parts, trips = team_of(plan).parts, {}
    for axis in axes:
        count = most(1, run_time(plan.covers[axis].count) // parts.get(axis, 1))
        for step in (plan.tile_step(tile) for tile in plan.tiles if tile.axis == axis):
            count = count // ((count - 1) // run_time(most(1, step)) + 1)  # as they are evened
        fewest = 1 if may_pass_once else ceil_div(max(1, plan.inner_trips(axis)), _FEWER_PASSES)
        trips[axis] = as_size(count, f"trips_{axis}", fewest)
    own = {field.name: getattr(plan, field.name) for field in fields(Plan)}
    counted = {k: n for k, n in _Counted(**own, trips=trips).dials.items() if k.startswith("pass")}
    if typical(_pixels(plan)) == 1 and "weights" not in tuned.prefetches:
        # One row reads a plain stream, which the CPU fetches better when it is left alone.
        is_on = choose(is_less(1, _pixels(plan)), 1, 0)
        counted["fetches_weights"] = as_size(is_on, "fetches_weights", 1)
    return SteeredPlan(
        **own, dials=plan.dials | counted, filters_follow_channels=plan.filters_follow_channels
    )
