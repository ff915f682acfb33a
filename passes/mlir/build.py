"""Builds one convolution for the worker, from the objects that a library would hold."""

from collections.abc import Iterator
from functools import cache

from tilestep.passes.measure.backend import Compiler
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.mlir import lone_attention, machine_code, objects, standalone
from tilestep.passes.mlir.kernels.convolution import GENERATOR_VERSION
from tilestep.passes.mlir.kernels.routine import Routine
from tilestep.passes.mlir.microbenchmarks import measure_bandwidths, measure_peak, peak_routine
from tilestep.passes.mlir.steering import compile_steered, steer
from tilestep.schedules.backend import InnerLoop
from tilestep.schedules.conv.pieces import plan_of_piece
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.protocols import FamilyPlan, Piece
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

# For each kind of workload, the module that makes a kernel of it alone.
_ALONE = {"convolution": standalone, "stepped convolution": standalone, "attention": lone_attention}


def entry(plan: FamilyPlan) -> Routine:
    routine: Routine = _ALONE[plan.nest.task.problem.kind].entry(plan)
    return routine


def build_kernel(task: Task, schedule: Schedule) -> Kernel:
    return load_kernel(task, schedule, compile_kernel(task, schedule))


def compile_kernel(task: Task, schedule: Schedule) -> list[bytes]:
    return list(objects.compile_routines([entry(resolve(task, schedule))], task.target).values())


def load_kernel(task: Task, schedule: Schedule, code: list[bytes]) -> Kernel:
    plan = resolve(task, schedule)
    run = objects.load_repeated(entry(plan), task.target, code)
    kernel: Kernel = _ALONE[task.problem.kind].as_kernel(plan, run)
    return kernel


def build_piece(piece: Piece) -> Kernel:
    plan = plan_of_piece(piece)
    return standalone.as_kernel(plan, objects.load_repeated(entry(plan), piece.task.target))


def tile_assemblies(task: Task, schedule: Schedule) -> Iterator[str]:
    """The machine code of each register tile. The target need not be this machine."""
    pending, seen = [entry(resolve(task, schedule))], set()
    while pending:
        if (routine := pending.pop()) not in seen:
            seen.add(routine)
            text, callees = objects.to_llvm_ir(routine, task.target)
            pending += callees
            if routine.body.__name__.startswith("register_tile"):
                yield objects.assembly_from(text, task.target)


def is_vectorised(task: Task, schedule: Schedule) -> bool:
    return any(map(machine_code.computes_in_vectors, tile_assemblies(task, schedule)))


def inner_loop(task: Task, schedule: Schedule) -> InnerLoop:
    return analysed_loop("\n".join(tile_assemblies(task, schedule)), task)


def analysed_loop(assembly: str, task: Task) -> InnerLoop:
    instructions = machine_code.inner_loop(assembly)
    operations = max(1, machine_code.vector_operations(instructions))
    cycles = machine_code.cycles_a_trip(instructions, task.target)
    share = operations / cycles / peak_operations_a_cycle(task.target)
    return InnerLoop(tuple(instructions), operations, cycles, share)


@cache
def peak_operations_a_cycle(target: Target) -> float:
    peak = machine_code.inner_loop(objects.assembly_of(peak_routine(target, "f32"), target))
    return machine_code.vector_operations(peak) / machine_code.cycles_a_trip(peak, target)


MLIR = Compiler(
    "mlir",
    GENERATOR_VERSION,
    build_kernel,
    is_vectorised,
    measure_peak,
    inner_loop=inner_loop,
    measure_bandwidths=measure_bandwidths,
    halves=(compile_kernel, load_kernel),
    steering=(compile_steered, steer),
    build_piece=build_piece,
)
