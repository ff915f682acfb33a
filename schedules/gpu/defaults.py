"""Fills in what a GPU schedule leaves open, and spells a plan out again."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd

from tilestep.schedules.conv.decisions import Algorithm, PerAxis, RegisterTile, Unroll
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.gpu.decisions import Buffers, Split, Staging, Step, Vector, Workgroup
from tilestep.schedules.gpu.legality import plan_fault
from tilestep.schedules.gpu.plan import GpuNest, GpuPlan
from tilestep.schedules.schedule import Schedule

_NUMBERS = {Vector: "vector", Buffers: "buffers", Step: "step", Split: "split"}
_PAIRS = {RegisterTile: ("rows", "columns"), Workgroup: ("threads_p", "threads_k")}
_THREADS = 128
# A reduction is split until each unit has so many threads, but not into shorter runs than this.
_BUSY_UNIT, _SHORTEST_RUN = 256, 64


def fill_in(nest: GpuNest, schedule: Schedule) -> GpuPlan:
    """The first legal completion. Raises IllegalDecision with the fault of the most modest one."""
    decided, staging = _numbers_of(schedule), schedule.first(Staging)
    for plan in _completions(nest, decided, staging):
        if (fault := plan_fault(plan)) is None:
            return plan
    raise IllegalDecision(f"{schedule}: {fault}")


def spell_out(plan: GpuPlan) -> Schedule:
    return Schedule().then(
        plan.nest.algorithm,
        Vector(plan.vector),
        RegisterTile(p=plan.rows, k=plan.columns),
        Workgroup(p=plan.threads_p, k=plan.threads_k),
        Staging(plan.staging),
        Buffers(plan.buffers),
        Step(plan.step),
        Unroll("c", plan.unroll),
        Split(plan.split),
    )


def power_over(number: int) -> int:
    """The least power of two that is not less."""
    return 1 << (number - 1).bit_length()


def _numbers_of(schedule: Schedule) -> dict[str, int]:
    numbers: dict[str, int] = {}
    kinds = [Algorithm if isinstance(x, Algorithm) else type(x) for x in schedule]
    for kind, decision in zip(kinds, schedule, strict=True):
        if kinds.count(kind) > 1:
            raise IllegalDecision(f"{decision}: this is decided twice")
        if isinstance(decision, PerAxis) and kind in _PAIRS:
            if not (sizes := dict(decision.sizes)).keys() <= {*"pk"}:
                raise IllegalDecision(f"{decision}: on a GPU the axes are p and k")
            numbers |= zip(_PAIRS[kind], (sizes.get(axis, 1) for axis in "pk"), strict=True)
        elif isinstance(decision, Unroll):
            if decision.axis != "c":
                raise IllegalDecision(f"{decision}: on a GPU the whole reduction is the axis c")
            numbers["unroll"] = decision.factor
        elif isinstance(decision, Vector | Buffers | Step | Split):
            numbers[_NUMBERS[type(decision)]] = decision.value
        if min(numbers.values(), default=1) < 1:
            raise IllegalDecision(f"{decision}: a size is at least 1")
    return numbers


def _completions(
    nest: GpuNest, decided: dict[str, int], staging: Staging | None
) -> Iterator[GpuPlan]:
    """The usual one first, and then ever more modest ones."""
    get, gpu, extents = decided.get, nest.gpu, nest.extents
    is_shared = nest.may_stage and extents["p"] >= 8 and not gpu.is_software
    is_wanted = get("buffers", 1) > 1 or get("unroll", 0) < get("step", 0) * ("unroll" in decided)
    stagings = [staging.operands] if staging else ["both"] * (is_shared or is_wanted) + ["none"]
    for side, threads, operands in product((4, 1), (_THREADS, 32), stagings):
        rows = get("rows", min(side, power_over(extents["p"])))
        columns = get("columns", min(side, power_over(extents["k"])))
        threads = min(threads, gpu.most_threads)
        along_p = power_over(nest.pixel_tiles(rows))
        across = min(power_over(-(-extents["k"] // columns)), max(16, threads // along_p), threads)
        group = get("threads_p", min(along_p, threads // across)), get("threads_k", across)
        is_staged, vector = operands != "none", get("vector", 4)
        usual_step = 16 if is_staged else vector if nest.may_stage else 1
        for step in dict.fromkeys(min(usual_step, n) for n in (power_over(nest.depth), 4, 1)):
            step = get("step", max(step, get("unroll", 1)) if is_staged else get("unroll", step))
            unroll = get("unroll", gcd(step, 8) if is_staged else step)
            for buffers in (2, 1) if is_staged else (1,):
                rest = get("buffers", buffers), step, unroll, get("split", 1)
                plan = GpuPlan(nest, vector, rows, columns, group[0], group[1], operands, *rest)
                if "split" not in decided and (split := _usual_split(plan)) > 1:
                    yield replace(plan, split=split)
                yield plan


def _usual_split(plan: GpuPlan) -> int:
    nest, split = plan.nest, 1
    wanted = nest.gpu.units * (1 if nest.gpu.is_software else _BUSY_UNIT / plan.threads)
    while nest.may_split and split < min(wanted / plan.workgroups, nest.depth // _SHORTEST_RUN, 64):
        split *= 2
    return split
