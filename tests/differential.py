"""Sends random pairs of problem and schedule against the reference: differential.py [--steered] [COUNT [FIRST]]"""

import sys
from contextlib import closing
from dataclasses import replace
from random import Random

from generators import in_random_blocks, random_schedule, task_of_seed

from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.steering import steer
from tilestep.schedules.measurement import Failed


def build_steered(task, schedule):
    """The kernel that runs bands, led through the whole op."""
    return steer(task, schedule).whole


STEERED = replace(MLIR, build=build_steered, halves=None)


def mismatches(seeds, blocked_share=0.25, quantised_share=0.15, compiler=MLIR):
    """Each runs in the worker, on buffers that fault when they are overrun."""
    with closing(LocalBackend(compiler, 1)) as backend:
        for seed in seeds:
            random = Random(seed)
            task = task_of_seed(seed, random, quantised_share)
            if Random(-seed).random() < blocked_share:
                task = in_random_blocks(Random(-seed), task)
            schedule = random_schedule(random, task)
            if isinstance(outcome := backend.verify(task, schedule), Failed):
                yield f"seed {seed}: {task.problem} on {task.target.isa.name}, {schedule}: {outcome}"


if __name__ == "__main__":
    import differential  # so that the worker finds `build_steered` by that name

    numbers = [int(word) for word in sys.argv[1:] if word != "--steered"]
    count, first = [*numbers, *(5000, 0)[len(numbers) :]]
    compiler = differential.STEERED if "--steered" in sys.argv else MLIR
    lines = mismatches(range(first, first + count), compiler=compiler)
    failed = sum(print(line, flush=True) is None for line in lines)
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(failed > 0)
