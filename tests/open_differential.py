"""Kernels that are compiled once and run at random sizes: open_differential.py [COUNT [FIRST]]

Each runs between unreadable pages, at sizes down to one pixel and on any count of threads.
With `--picked`, a call picks its kernel by its sizes, as in a library, whether that pays or not.
"""

import sys
from dataclasses import replace
from functools import partial
from math import inf
from random import Random

from generators import random_schedule, task_of_seed

from tilestep.passes.measure.isolation import isolated
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.measure.trials import new_bench
from tilestep.passes.mlir import objects
from tilestep.passes.mlir.kernels import by_size, packing
from tilestep.passes.mlir.kernels.builder import Index, loop
from tilestep.passes.mlir.kernels.convolution import buffer_types, scratch_parts
from tilestep.passes.mlir.kernels.routine import describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.standalone import entry
from tilestep.schedules.conv import other_sizes
from tilestep.schedules.conv.opening import at_typical_sizes, opened
from tilestep.schedules.conv.problem import WEIGHT_AXES, Operand, Task, Window
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.measurement import Failed
from tilestep.schedules.rules import resolve
from tilestep.schedules.sizes import Size, unknown

SIZES_EACH = 5


def resized(problem, sizes):
    """With the sizes that are named. Each operand keeps the order of its axes."""

    def window(axis, old):
        size, pad = sizes.get(axis, old.size), sizes.get(f"pad_{axis}", old.pad)
        if f"whole_{axis}" in sizes:
            return Window(sizes[f"whole_{axis}"], 1, sizes[f"whole_{axis}"])
        after = max(0, old.reach - old.pad - (old.size - 1) * old.spread - 1)
        room = pad + (size - 1) * old.spread + after - (old.kernel - 1) * old.dilation
        return replace(old, size=size, pad=pad, out=room // old.stride + 1)

    new = replace(
        problem,
        batch=sizes.get("n", problem.batch),
        groups=sizes.get("g", problem.groups),
        channels=sizes.get("c", problem.channels),
        filters=sizes.get("k", problem.filters),
        windows=tuple(map(window, "dhw", problem.windows)),
    )

    def relaid(operand, extents, is_whole=True):
        order = "".join(sorted(extents, key=lambda axis: -operand.stride(axis) or -1e18))
        live = {a: n if is_whole or operand.stride(a) else 1 for a, n in extents.items()}
        return Operand.dense(operand.type, live, order)

    weights = problem.weights and relaid(problem.weights, new.weight_extents)
    if problem.constant_weights:
        weights = Operand.dense(problem.weights.type, new.weight_extents, WEIGHT_AXES)
    return replace(
        new,
        image=relaid(problem.image, new.image_extents),
        weights=weights,
        output=relaid(problem.output, new.output_extents),
        extras=tuple(relaid(x, new.output_extents, False) for x in problem.extras),
    )


def open_names(random, problem):
    """What is left open, each with its typical value."""
    names = {"n": problem.batch}
    for axis, window in zip("dhw", problem.windows, strict=True):
        if window != Window() and not problem.constant_weights and random.random() < 0.1:
            names[f"whole_{axis}"] = window.size
        elif window != Window():
            names[axis] = window.size
            if window.spread == 1 and random.random() < 0.15:
                names[f"pad_{axis}"] = window.pad
    if not problem.constant_weights:
        counts = {"g": problem.groups, "c": problem.channels, "k": problem.filters}
        names |= {
            a: counts[a] for a in ("gck" if problem.weights else "g") if random.random() < 0.4
        }
    return {name: usual for name, usual in names.items() if random.random() < 0.8}


def picked(calls, tuned, plan, buffers):
    for _ in loop(0, calls):
        by_size.convolve_by_size(tuned, plan, buffers)


def fault(seed, quantised_share, picks):
    random = Random(seed)
    task = task_of_seed(seed, random, quantised_share)
    names = open_names(random, task.problem)
    problem = resized(task.problem, {name: unknown(name, n) for name, n in names.items()})
    tuned = replace(task, problem=at_typical_sizes(problem))
    if min(tuned.problem.extents.values()) < 1:
        return None
    schedule = random_schedule(random, tuned)
    fixed = resolve(tuned, schedule)
    plan = opened(fixed, problem, unknown("threads", task.threads))
    routine, plans = entry(plan), [plan]
    if picks:
        other_sizes._CLEAR_GAIN = inf
        buffers = [View(None, element) for element in buffer_types(plan)]
        routine = describe(picked, (Index(None), fixed, plan, buffers), [])
        smaller, usual = by_size.plans_by_size(fixed, plan)
        plans = [usual, *(each.plan for each in smaller)]
    run = objects.load_repeated(routine, task.target)
    for _ in range(SIZES_EACH):
        sizes = {
            name: random.choice([least, usual, *[random.randint(least, 2 * usual + 3)] * 3])
            for name, usual in names.items()
            for least in [int("pad" not in name)]
        }
        actual = resized(task.problem, sizes)
        if min(actual.extents.values()) < 1:
            continue
        sizes["threads"] = random.choice([1, task.threads, 2, 5])
        sizes[by_size.PIXELS] = other_sizes.pixels_of(actual)

        def value(size, sizes=sizes):
            return size.value(lambda each: sizes[each.name]) if isinstance(size, Size) else size

        kernel = Kernel(
            partial(run, unknowns=[sizes[name] for name in routine.unknowns]),
            max(value(sum(scratch_parts(own).values())) for own in plans),
            partial(packing.packed_for_kernel, plan),
            packing.packed_size(plan) if problem.constant_weights else 0,
        )
        if isinstance(outcome := new_bench(Task(actual, task.target)).check(kernel), Failed):
            return f"{tuned.problem} on {task.target.isa.name}, {schedule}, at {sizes}: {outcome}"
    return None


def mismatches(seeds, quantised_share=0.15, picks=False):
    for seed in seeds:
        try:
            (found,) = isolated([partial(fault, seed, quantised_share, picks)], "the kernel", 300)
        except TilestepError as error:
            found = error
        if found:
            yield f"seed {seed}: {found}"


if __name__ == "__main__":
    numbers = [int(word) for word in sys.argv[1:] if word != "--picked"]
    count, first = [*numbers, *(2000, 0)[len(numbers) :]]
    lines = mismatches(range(first, first + count), picks="--picked" in sys.argv)
    failed = sum(print(line, flush=True) is None for line in lines)
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(failed > 0)
