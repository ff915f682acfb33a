"""The parts of an op's time on a simulated CPU, before they are corrected."""

import re
from dataclasses import dataclass
from math import log, log2
from typing import NamedTuple

from tilestep.passes.mlir.build import inner_loop, peak_operations_a_cycle
from tilestep.passes.mlir.machine_code import issue_width
from tilestep.schedules.backend import InnerLoop
from tilestep.schedules.conv.plan import Plan, vectors_in
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.machine import SimulatedCpu
from tilestep.schedules.cpu.registers import tile_cost
from tilestep.schedules.cpu.target import KNOWN_CPUS, Target
from tilestep.schedules.formula import instructions_of
from tilestep.schedules.protocols import Candidate

_LOAD = re.compile(r"^(?!lea|prefetch).*\(.*\).*,|^ld")
_LOADS_A_CYCLE, _FMA_CYCLES = 2, 4
# llvm-mca lets a core fill its whole issue width in every cycle. Real ones sustain this share.
_SUSTAINED = 0.75
_CALL, _FORK = 0.5e-6, 2e-6
_SCALAR_CYCLES = 3  # for each element of an op that stays in loops
_PRODUCT = re.compile(r"^(v?fn?m(add|sub)|v?mul[ps]|fmla|fmul|v(pdp|dpbf16|pmadd)|[su]dot|bfdot)")
_SCALAR_SUM = re.compile(r"^(v?(add|max|min)s[sd]|f(add|max|min)\w* [sd]\d)")


class Terms(NamedTuple):
    """Seconds on the busiest core, as in `Cost`, except for the last three."""

    products: float = 0
    transforms: float = 0
    near: float = 0
    far: float = 0
    weights: float = 0
    exposed: float = 0
    elementwise: float = 0  # in an epilogue, or in an op that has no schedule
    fixed: float = _CALL
    stalls: float = 0  # on subnormal numbers, as measured
    slides: float = 0  # 1 if it reuses nothing across channels, as a depthwise layer
    opinion: float = 0  # of the prior: the logarithm of its factor on the one-shot model
    doublings: float = 0  # of the cores that share it


@dataclass(frozen=True)
class Chore:
    """The work of an op that has no schedule."""

    operations: float  # for single elements
    moved: float  # bytes
    is_scalar: bool = False


# By all that a register tile's code depends on. Machines that differ in nothing else share it.
Loops = dict[object, InnerLoop]


def layer_terms(candidate: Candidate, score: float, loops: Loops) -> Terms:
    """`score` is the prior's."""
    plan, cost = candidate.plan, candidate.cost
    problem, cpu = plan.problem, plan.nest.task.target
    assert isinstance(cpu, SimulatedCpu)
    tile = plan.nest, plan.vector, plan.lanes, plan.registers
    products = cost.products * tile_cost(*tile, _slots_a_sum(plan, cpu, loops)) / tile_cost(*tile)
    outputs = problem.output.span(problem.output_extents) / plan.lanes / plan.workers
    finishing = outputs * (instructions_of(problem.epilogue) - 1) * cpu.pace.slot(cpu)
    traffic = cost.near, cost.far, cost.weights, cost.exposed
    traits = problem.channels == 1, score - log(candidate.estimate), log2(plan.workers)
    return Terms(products, cost.transforms, *traffic, finishing, _CALL, 0, *traits)


def chore_terms(chore: Chore, cpu: SimulatedCpu) -> Terms:
    assert cpu.machine is not None
    if chore.is_scalar:
        return Terms(fixed=_CALL + chore.operations * _SCALAR_CYCLES * 1e-9 / cpu.machine.clock)
    pace, cores = cpu.pace, cpu.machine.cores
    work = chore.operations / cpu.lanes("f32") * pace.slot(cpu) / cores
    moved = chore.moved / cores
    source = pace.memory * cores**0.6 if chore.moved > cpu.l3 / 2 else pace.l3
    far = moved * source * (moved > 0.75 * cpu.l2)
    fixed = _CALL + _FORK * (cores > 1)
    return Terms(
        near=moved * pace.l2, far=far, elementwise=work, fixed=fixed, doublings=log2(cores)
    )


def _slots_a_sum(plan: Plan, cpu: SimulatedCpu, loops: Loops) -> float:
    """Of the inner loop, in the time that all FMA units together take for one instruction.

    llvm-mca knows the core that the machine is like. Fewer units than that has bound the loop
    sooner. With more, the core is taken to issue as much more, but to load no faster.
    """
    assert cpu.machine is not None
    part = plan.family.part(plan, "tile")
    real = Target(cpu.cpu, cpu.isa, extensions=cpu.extensions)
    if (key := (real, part.task.problem, part.schedule)) not in loops:
        loops[key] = inner_loop(Task(part.task.problem, real, part.task.threads), part.schedule)
    loop, units = loops[key], cpu.machine.fma
    is_wide = plan.lanes == cpu.lanes(plan.problem.compute)
    own_units = round(peak_operations_a_cycle(_with_fma(real))) if is_wide else 2
    units = units if is_wide else round(1e-9 / cpu.machine.clock / cpu.pace.narrow_slot)
    products, adds = (
        sum(map(bool, map(x.match, loop.instructions))) for x in (_PRODUCT, _SCALAR_SUM)
    )
    operations = max(loop.operations, products + adds)  # the loop's own count is of vectors
    products = products or operations
    own_cycles = max(loop.cycles, len(loop.instructions) / issue_width(real) / _SUSTAINED)
    if units <= own_units:
        arithmetic = operations / units if units < own_units else 0
        cycles = max(own_cycles, arithmetic)
    else:
        loads = sum(bool(_LOAD.match(each)) for each in loop.instructions) / _LOADS_A_CYCLE
        sums = vectors_in(plan.registers, "gkhwt", plan.vector, plan.lanes)
        floor = min(own_cycles, max(loads, _FMA_CYCLES * products / sums))
        cycles = max(own_cycles * own_units / units, floor)
    return float(cycles * units / products)


def _with_fma(cpu: Target) -> Target:
    """SSE2 has no FMA, and multiplies on the units that AVX2 has for it."""
    return Target(cpu.cpu, KNOWN_CPUS["avx2"].isa) if cpu.isa.name == "sse2" else cpu
