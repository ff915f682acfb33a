"""Puts a plan's decisions through TVM's schedule primitives."""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from tvm import IRModule, s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from tilestep.passes.tvm.compute import REDUCTION_AXES, prepack, tiled_function
from tilestep.passes.tvm.nan import keeping_nan
from tilestep.passes.tvm.rules import resolve
from tilestep.schedules.conv.defaults import spell_out
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Task, ceil_div
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.schedule import Schedule


@dataclass(frozen=True)
class TvmKernel:
    plan: Plan
    function: tirx.PrimFunc

    def prepack(self, weights: Array) -> Array:
        """Constant weights, from OIHW to the blocks that the function takes."""
        return prepack(self.plan, weights.reshape(list(self.plan.problem.weight_extents.values())))


def kernels_of(schedules: Iterable[tuple[Task, Schedule]]) -> dict[str, TvmKernel]:
    """Named by their position. One that TVM cannot express is left out, with a warning."""
    kernels, refusals = {}, []
    for number, (task, schedule) in enumerate(schedules):
        try:
            plan, name = resolve(task, schedule), f"layer{number}"
        except IllegalDecision as refusal:
            refusals.append(f"{task.problem}: {refusal}")
            continue
        notes = {"tilestep.problem": str(task.problem), "tilestep.schedule": str(spell_out(plan))}
        function = scheduled_function(plan).with_attr({"global_symbol": name, **notes})
        kernels[name] = TvmKernel(plan, function)
    if refusals and not kernels:
        raise IllegalDecision(f"{refusals[0]}; tune with --backend tvm")
    for refusal_text in refusals:
        warnings.warn(f"left out: {refusal_text}", stacklevel=1)
    return kernels


def script_of(kernels: Mapping[str, TvmKernel]) -> str:
    """A Python file whose `Module` is an IRModule."""
    script = IRModule({name: kernel.function for name, kernel in kernels.items()}).script()
    return re.sub(r"(?m)^# (?=from |import )", "", script) + "\n"


def scheduled_function(plan: Plan) -> tirx.PrimFunc:
    """A `PrimFunc` of the image, the weights, the epilogue's operands and the output."""
    schedule = s_tir.Schedule(tiled_function(plan))
    sums = schedule.get_sblock("sums")
    if is_padded_in_passing := _pads_in_passing(plan):
        schedule.compute_inline(schedule.get_sblock("packed_image"))
    axes = plan.packed_order("output") + REDUCTION_AXES
    loops = dict(zip(axes, schedule.get_loops(sums), strict=True))
    tile = {}
    for axis, cover in plan.covers.items():
        loops[axis], tile[axis] = schedule.split(loops[axis], [None, cover.size])
    trips = {axis: cover.count for axis, cover in plan.covers.items()}
    shares, cache_tiles = [], []
    for axis, count in plan.shares.items():
        trips[axis] = ceil_div(trips[axis], count)
        share, loops[axis] = schedule.split(loops[axis], [None, trips[axis]])
        shares.append(share)
    for decision in plan.tiles:
        axis = decision.axis
        trips[axis] = min(trips[axis], plan.tile_step(decision))
        outer, loops[axis] = schedule.split(loops[axis], [None, trips[axis]])
        cache_tiles.append(outer)
    unrolled = []
    for axis in (axis for axis in REDUCTION_AXES if plan.unroll.get(axis, 1) > 1):
        loops[axis], steps = schedule.split(loops[axis], [None, plan.unroll[axis]])
        unrolled.append(steps)
    vectors, lanes = _vectors(schedule, tile.pop(plan.vector), plan)
    unrolled += [*tile.values(), vectors]
    walk, reductions = ([loops[a] for a in axes] for axes in (plan.order, REDUCTION_AXES))
    schedule.reorder(*shares, *cache_tiles, *walk, *reductions, *unrolled, lanes)

    schedule.set_scope(sums, 0, "local")
    _store_tile(schedule, plan, walk[-1])
    if plan.workers > 1:
        schedule.parallel(schedule.fuse(*shares) if len(shares) > 1 else shares[0])
    for loop in unrolled:
        schedule.unroll(loop)
    schedule.vectorize(lanes)
    schedule.decompose_reduction(sums, reductions[0])

    copies = {
        "packed_image": plan.packs_image and not is_padded_in_passing,
        "packed_weights": plan.packs_weights and not plan.problem.constant_weights,
        "output": plan.packs_output,
    }
    for name in (name for name, is_made in copies.items() if is_made):
        _schedule_copy(schedule, name, plan)
    return keeping_nan(schedule.mod["main"]).with_attr("tirx.is_scheduled", True)


def _pads_in_passing(plan: Plan) -> bool:
    """A max pool's padded copy takes longer than the pool, so whole vectors are read in place."""
    problem, is_whole = plan.problem, plan.vector == "g" and not plan.covers["g"].short
    is_in_place = is_whole and problem.image.stride("g") == 1
    return problem.combine != "sum" and plan.packs_image and is_in_place


def _vectors(schedule: s_tir.Schedule, loop: LoopRV, plan: Plan) -> list[LoopRV]:
    """A tile that holds a whole awkward extent is one wide vector, which LLVM divides."""
    size = plan.covers[plan.vector].size
    return list(schedule.split(loop, [None, size if size % plan.lanes else plan.lanes]))


def _store_tile(schedule: s_tir.Schedule, plan: Plan, at: LoopRV) -> None:
    """Each tile leaves its registers as soon as it is summed."""
    block = schedule.get_sblock("packed_output" if plan.packs_output else "output")
    order = plan.packed_order("output") if plan.packs_output else plan.problem.output.order
    schedule.reverse_compute_at(block, at, preserve_unit_loops=True)
    loops = dict(zip(order or "w", schedule.get_loops(block)[-len(order or "w") :], strict=True))
    for axis, loop in loops.items():
        if not hasattr(schedule.get(loop).extent, "value"):
            continue
        if axis == plan.vector and axis == list(loops)[-1]:
            loop, lanes = _vectors(schedule, loop, plan)
            schedule.vectorize(lanes)
        schedule.unroll(loop)


def _schedule_copy(schedule: s_tir.Schedule, name: str, plan: Plan) -> None:
    loops = list(schedule.get_loops(schedule.get_sblock(name)))
    extents = [int(schedule.get(loop).extent) for loop in loops]
    row = max((i for i, extent in enumerate(extents) if extent > 1), default=0)
    widest = plan.nest.task.target.lanes("f32")
    width = max(n for n in range(1, widest + 1) if extents[row] % n == 0)
    schedule.vectorize(schedule.split(loops[row], [None, width])[1])
    if plan.workers > 1 and row:
        enough = next((i for i in range(1, row) if prod(extents[:i]) >= 4 * plan.workers), row)
        schedule.parallel(schedule.fuse(*loops[:enough]) if enough > 1 else loops[0])
