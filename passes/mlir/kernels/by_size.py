"""Picks a layer's kernel in each call, among those that read one packing of its weights."""

from dataclasses import dataclass, fields
from math import prod

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    as_size,
    both,
    choose,
    is_less,
    most,
    negated,
    run_time,
    when,
)
from tilestep.passes.mlir.kernels.convolution import convolution, scratch_parts
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.few_rows import MOST_ROWS, few_rows, takes_few_rows
from tilestep.passes.mlir.kernels.guarded_tiles import Guarded
from tilestep.passes.mlir.kernels.packing import blocked_strides
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.team import team_of
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.opening import for_few_pixels
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.conv.steering import SteeredPlan
from tilestep.schedules.sizes import typical

_FEWER_PASSES = 3  # the prefetches that are compiled keep up with so many times fewer passes


@dataclass(frozen=True)
class _Counted(Plan):
    trips: dict[str, int]

    def inner_trips(self, axis: str) -> int:
        return self.trips.get(axis) or super().inner_trips(axis)


def scratch_for_any_size(tuned: Plan, plan: Plan) -> int:
    """`plan` is `tuned`, opened."""
    own = sum(scratch_parts(plan).values())
    if (found := _on_plain_weights(tuned, plan)) is None:
        return own
    plain = choose(is_less(_pixels(plan), found[1] + 1), sum(scratch_parts(found[0]).values()), own)
    return as_size(plain, "scratch", typical(own))


def convolve_by_size(tuned: Plan, plan: Plan, buffers: list[View]) -> None:
    pixels = _pixels(plan)
    are_few: Condition = False
    if takes_few_rows(plan):
        for _ in when(are_few := both(is_less(0, pixels), is_less(pixels, MOST_ROWS + 1))):
            routine(few_rows)(plan, buffers)
    elif found := _on_plain_weights(tuned, plan):
        for _ in when(are_few := is_less(pixels, found[1] + 1)):
            routine(convolution)(_paced(found[0], tuned), buffers)
    for _ in when(negated(are_few)):
        routine(convolution)(_paced(plan, tuned), buffers)


def _pixels(plan: Plan) -> int:
    return prod(plan.problem.output_extents[axis] for axis in "ndhw")


def _paced(plan: Plan, tuned: Plan) -> Plan:
    """Each pass over a panel of weights fetches its share of the next, so the call counts them."""
    axes = [axis for axis in plan.covers if axis not in "gk" and plan.is_open(axis)]
    if not axes or not plan.dials["fetches_weights"]:
        return plan
    parts, trips = team_of(plan).parts, {}
    for axis in axes:
        count = most(1, run_time(plan.covers[axis].count) // parts.get(axis, 1))
        for step in (plan.tile_step(tile) for tile in plan.tiles if tile.axis == axis):
            count = count // ((count - 1) // run_time(most(1, step)) + 1)  # as they are evened
        fewest = ceil_div(max(1, plan.inner_trips(axis)), _FEWER_PASSES)
        trips[axis] = as_size(count, f"trips_{axis}", fewest)
    own = {field.name: getattr(plan, field.name) for field in fields(Plan)}
    counted = {k: n for k, n in _Counted(**own, trips=trips).dials.items() if k.startswith("pass")}
    if tuned.nest.extents[tuned.nest.row_axis] == 1 and "weights" not in tuned.prefetches:
        # One row reads a plain stream, which the CPU fetches better when it is left alone.
        is_on = choose(is_less(1, _pixels(plan)), 1, 0)
        counted["fetches_weights"] = as_size(is_on, "fetches_weights", 1)
    return SteeredPlan(
        **own, dials=plan.dials | counted, filters_follow_channels=plan.filters_follow_channels
    )


def _on_plain_weights(tuned: Plan, plan: Plan) -> tuple[Plan, int] | None:
    """Winograd's packing starts with them, for its uneven tiles."""
    found = isinstance(emitter_of(plan), Guarded) and for_few_pixels(tuned, plan)
    return found if found and blocked_strides(found[0]) == blocked_strides(plan) else None
