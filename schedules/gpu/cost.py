"""A one-shot model of a GPU plan's time. It orders the first trials; measurement corrects it."""

from dataclasses import dataclass
from math import prod

from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.gpu.legality import REGISTERS_A_UNIT
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.protocols import Cost


@dataclass(frozen=True)
class _Pace:
    """Of one unit. Slots are issued `lanes` a cycle; the other costs are in cycles."""

    cycle: float  # seconds
    lanes: int
    subgroup: int  # threads that run in step
    busy: int  # threads that it needs to issue in every cycle
    most_resident: int  # workgroups
    value_slots: float  # for each value that is loaded
    barrier_slots: float  # for each register that lives across a barrier
    shared_value: float
    cached_value: float
    far_value: float  # from the cache that all units share
    memory_value: float
    latency: float  # of a load from there
    launch: float  # seconds


# From the vendors' published figures for recent cards. No real GPU has been timed against it.
_HARDWARE = _Pace(1 / 1.6e9, 128, 32, 256, 16, 0, 0, 1 / 64, 1 / 20, 1 / 8, 1 / 3, 400, 2.5e-6)
# A CPU runs a subgroup in one vector. It gathers each value, and saves its registers at a barrier.
_SOFTWARE = _Pace(1 / 2e9, 4, 8, 8, 1, 14, 3, 0, 0, 1 / 8, 1 / 2, 0, 2e-5)
_BARRIER, _LOOP, _EPILOGUE = 8, 3, 4  # slots


def resident_workgroups(plan: GpuPlan) -> int:
    """How many one unit can hold at a time."""
    gpu, threads = plan.nest.gpu, round_up(plan.threads, 32)
    by_memory = 2 * gpu.l1 // max(plan.shared_bytes, 1)
    by_registers = REGISTERS_A_UNIT // (threads * plan.registers)
    return max(1, min(_pace_of(gpu).most_resident, 2048 // threads, by_memory, by_registers))


def estimate(plan: GpuPlan) -> Cost:
    nest, work, pace = plan.nest, plan.work, _pace_of(plan.nest.gpu)
    units, threads = nest.gpu.units, round_up(plan.threads, pace.subgroup)
    own = ceil_div(plan.workgroups, units)
    together = min(own, resident_workgroups(plan))
    barriers = bool(plan.staged) * 2 // plan.buffers
    slots = work.products + work.loads + work.addressing + work.shared_accesses
    slots += pace.value_slots * (work.loaded + work.shared_values)
    slots += barriers * (_BARRIER + pace.barrier_slots * plan.registers)
    slots += _LOOP * plan.step // plan.unroll
    outputs = plan.rows * plan.columns
    ends = 40 + outputs * (_EPILOGUE + pace.value_slots) + 12 * plan.rows
    lanes = pace.lanes * min(1, together * threads / pace.busy)
    products = own * threads * (plan.steps * slots + ends) / lanes

    near = work.shared_values * pace.shared_value + work.loaded * pace.cached_value
    # A load of one value takes the cache as long as one of two.
    near += max(0, 2 * work.loads - work.loaded) * pace.cached_value
    block = min(work.loaded * plan.threads, (plan.block_rows + plan.block_columns) * plan.step)
    far = own * (plan.steps * block + outputs * plan.threads) * pace.far_value
    once = sum(operand.span(extents) for operand, extents in nest.problem.operands)
    waits = ceil_div(own, together) * (1 + plan.steps / plan.buffers**2) * pace.latency / together

    passed_on = sum(plan.temporaries.values())
    if nest.temporaries:
        passed_on += prod(nest.task.problem.output_extents.values())
    each_value = pace.memory_value + (6 + pace.value_slots) / pace.lanes
    others = passed_on * each_value / units + len(plan.temporaries) * 2 * pace.latency
    cycles = [products, others, own * threads * plan.steps * near, far]
    cycles += [once * pace.memory_value / units / 2, waits + 0.1 * far]
    seconds = [count * pace.cycle for count in cycles]
    seconds[1] += pace.launch * (1 + len(plan.temporaries))
    return Cost(*seconds)


def map_seconds(gpu: Gpu, operations: float, values: float) -> float:
    """Of a kernel that has no schedule, and moves so many values."""
    pace = _pace_of(gpu)
    cycles = (operations + values * pace.value_slots) / pace.lanes + values * pace.memory_value
    return pace.launch + cycles * pace.cycle / gpu.units


def _pace_of(gpu: Gpu) -> _Pace:
    return _SOFTWARE if gpu.is_software else _HARDWARE
