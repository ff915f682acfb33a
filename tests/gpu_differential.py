"""Random problems and schedules on a GPU, against the reference: gpu_differential.py API [COUNT [FIRST]]"""

import sys
from contextlib import closing, suppress
from dataclasses import replace
from random import Random

from generators import random_operand, random_task

from tilestep import Winograd
from tilestep.passes.gpu.backend import GpuBackend
from tilestep.plugin.gpus import gpu_to_measure
from tilestep.plugin.options import Options
from tilestep.schedules.conv.decisions import RegisterTile, Unroll
from tilestep.schedules.conv.problem import Task, Window
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.gpu import decisions as d
from tilestep.schedules.gpu.depthwise import Depthwise
from tilestep.schedules.gpu.products import ImplicitGemm, Pointwise
from tilestep.schedules.measurement import Failed
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule


def random_gpu_task(random, gpu):
    while True:
        problem = random_task(random, [("f32", "f32")]).problem
        is_plain = problem.constant_weights and problem.groups == 1 and not problem.extras
        if is_plain and problem.windows[0] == Window():
            # Few random windows would suit Winograd.
            sides = ((random.randint(3, 12), random.choice([1, 2, 3, 3, 3])) for _ in "hw")
            windows = Window(), *(Window(n, n, taps, pad=taps // 2) for n, taps in sides)
            problem = replace(problem, windows=windows)
            problem = replace(
                problem,
                image=random_operand(random, "f32", problem.image_extents, ["ndhwgc"]),
                weights=problem.weights.dense("f32", problem.weight_extents, "gkcqrs"),
                output=random_operand(random, "f32", problem.output_extents, ["ndhwgk"]),
            )
        if problem.flops < 3e7:
            return Task(problem, gpu)


def random_gpu_schedule(random, task):
    """Any legal decisions, with sizes that the search would never offer."""

    def size(most):
        return random.choice([random.randint(1, most), 1 << random.randrange(most.bit_length())])

    tile = (random.randint(1, 4) if w.kernel > 1 else 1 for w in task.problem.windows[1:])
    algorithms = [Winograd(*tile), Pointwise(), ImplicitGemm(), Depthwise()]
    decisions = [
        d.Vector(random.choice([1, 2, 4, 4])),
        RegisterTile(p=size(6), k=size(8)),
        d.Workgroup(p=size(8), k=size(16)),
        d.Staging(random.choice(list(d.STAGINGS))),
        d.Buffers(random.choice([1, 2])),
        d.Step(size(16)),
        Unroll("c", size(8)),
        d.Split(size(5)),
    ]
    schedule = Schedule()
    for decision in (*(a for a in algorithms[:-1] if random.random() < 0.8), algorithms[-1]):
        with suppress(IllegalDecision):
            resolve(task, schedule.then(decision))
            schedule = schedule.then(decision)
    for decision in (each for each in decisions if random.random() < 0.85):
        with suppress(IllegalDecision):
            resolve(task, schedule.then(decision))
            schedule = schedule.then(decision)
    return schedule


def random_pairs(gpu, seeds):
    for seed in seeds:
        task = random_gpu_task(random := Random(seed), gpu)
        yield seed, task, random_gpu_schedule(random, task)


def mismatches(api, seeds):
    with closing(GpuBackend()) as backend:
        for seed, task, schedule in random_pairs(gpu_to_measure(Options.of(device=api)), seeds):
            if isinstance(outcome := backend.verify(task, schedule), Failed):
                yield f"seed {seed}: {task.problem}, {schedule}: {outcome}"


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[2:]), *(500, 0)[len(sys.argv) - 2 :]]
    lines = mismatches(sys.argv[1], range(first, first + count))
    failed = sum(print(line, flush=True) is None for line in lines)
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(failed > 0)
