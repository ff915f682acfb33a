"""A plain schedule for the ops that stay with TVM, which would otherwise be scalar loops."""

from contextlib import suppress

import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_equal


def schedule_the_rest(module: tvm.IRModule, lanes: int, threads: int) -> tvm.IRModule:
    for name, function in list(module.functions_items()):
        if isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled"):
            # A function that TVM refuses to schedule, such as an opaque one, stays as it is.
            with suppress(s_tir.ScheduleError, ValueError):
                module[name] = _scheduled(function, lanes, threads)
    return module


def _scheduled(function: tirx.PrimFunc, lanes: int, threads: int) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(function)
    _pad_in_passing(schedule)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        loops = list(schedule.get_loops(block))
        kinds = [variable.iter_type for variable in schedule.get(block).iter_vars]
        if len(loops) != len(kinds):
            continue
        spatial = [
            loop for loop, kind in zip(loops, kinds, strict=True) if kind == tirx.IterVar.DataPar
        ]
        reductions = [loop for loop in loops if loop not in spatial]
        if not spatial:
            continue
        *outer, row = spatial
        extent = getattr(schedule.get(row).extent, "value", 1)
        width = max(n for n in range(1, 4 * lanes + 1) if extent % n == 0)
        strips, vector = schedule.split(row, [None, width])
        schedule.reorder(*outer, strips, *reductions, vector)
        if threads > 1:
            schedule.parallel(schedule.fuse(*outer, strips))
        if width > 1:
            schedule.vectorize(vector)
        if reductions and schedule.get(block).init is not None:
            schedule.decompose_reduction(block, reductions[0])
    scheduled = schedule.mod["main"]
    is_public = "global_symbol" in function.attrs
    return scheduled if is_public else scheduled.without_attr("global_symbol")


def _pad_in_passing(schedule: s_tir.Schedule) -> None:
    """A max pool's padded copy takes longer than the pool. It stays if its rows are padded."""
    blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
    if [schedule.get(block).name_hint for block in blocks] == ["pad_temp", "pool_max"]:
        copy = schedule.get(blocks[0])
        (image,), (padded,) = copy.reads, copy.writes
        if structural_equal(image.source.shape[-1], padded.source.shape[-1]):
            schedule.compute_inline(blocks[0])
