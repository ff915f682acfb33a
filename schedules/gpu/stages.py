"""The order of a GPU's decisions, and the options of each that are worth a trial."""

from collections.abc import Iterator
from itertools import product

from tilestep.schedules.conv.decisions import Algorithm, RegisterTile, Unroll
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.gpu import decisions as d
from tilestep.schedules.gpu.defaults import power_over
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.protocols import Option, Stage

_SUBGROUP, _MOST_THREADS = 32, 512


def _powers(most: int) -> list[int]:
    return [1 << i for i in range(power_over(most).bit_length())]


def _vectors(plan: GpuPlan) -> Iterator[Option]:
    return ((d.Vector(width),) for width in (4, 2, 1))


def _register_tiles(plan: GpuPlan) -> Iterator[Option]:
    pixels, filters = plan.nest.extents["p"], plan.nest.extents["k"]
    # Images of 7, 14, 28 and so on are common, and a power of two would leave much over.
    rows = {*_powers(min(pixels, 16)), *(n for n in (3, 5, 6, 7) if pixels % n == 0)}
    for p, k in product(sorted(rows), _powers(min(filters, 16))):
        yield (RegisterTile(p=p, k=k),)


def _workgroups(plan: GpuPlan) -> Iterator[Option]:
    along_p = _powers(plan.nest.pixel_tiles(plan.rows))
    along_k = _powers(ceil_div(plan.nest.extents["k"], plan.columns))
    least = min(8 if plan.nest.gpu.is_software else _SUBGROUP, along_p[-1] * along_k[-1])
    for p, k in product(along_p, along_k):
        if least <= p * k <= _MOST_THREADS:
            yield (d.Workgroup(p=p, k=k),)


def _stagings(plan: GpuPlan) -> Iterator[Option]:
    return ((d.Staging(name),) for name in d.STAGINGS if plan.nest.may_stage or name == "none")


def _buffers(plan: GpuPlan) -> Iterator[Option]:
    return ((d.Buffers(count),) for count in (1, 2)[: 1 + bool(plan.staged)])


def _steps(plan: GpuPlan) -> Iterator[Option]:
    depth, most = plan.nest.depth, 64 if plan.staged else 16
    steps = {*_powers(min(depth, most)), *([depth] * (depth < 10))}
    return ((d.Step(step),) for step in sorted(steps) if step >= min(depth, 4) or not plan.staged)


def _unrollings(plan: GpuPlan) -> Iterator[Option]:
    factors = {plan.step, *(_powers(plan.step) if plan.staged else ())}
    return ((Unroll("c", factor),) for factor in sorted(factors))


def _splits(plan: GpuPlan) -> Iterator[Option]:
    most = ceil_div(plan.nest.depth, 2 * plan.step) if plan.nest.may_split else 1
    crowded = ceil_div(16 * plan.nest.gpu.units * plan.split, plan.workgroups)
    return ((d.Split(count),) for count in _powers(min(most, crowded, 64)))


STAGES = (
    Stage("algorithm", (Algorithm,), surprise=0.3),
    Stage("vector", (d.Vector,), _vectors, surprise=0.1),
    Stage("registers", (RegisterTile,), _register_tiles, surprise=0.2, attention=2),
    Stage("workgroup", (d.Workgroup,), _workgroups, surprise=0.15, attention=2),
    Stage("staging", (d.Staging,), _stagings, surprise=0.2),
    Stage("buffers", (d.Buffers,), _buffers, surprise=0.1),
    Stage("step", (d.Step,), _steps, surprise=0.1),
    Stage("unroll", (Unroll,), _unrollings, surprise=0.05),
    Stage("split", (d.Split,), _splits, surprise=0.1),
)
REGISTER_STAGE = 2
