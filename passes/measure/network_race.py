"""Times finalists inside their network, on the caches that the layer before has left."""

import time
from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from tilestep.passes.measure.bench import weight_pool
from tilestep.passes.measure.buffers import Fenced
from tilestep.passes.measure.kernel import Builder
from tilestep.schedules.conv.problem import Extents, Operand, Task, round_up
from tilestep.schedules.elements import size_of
from tilestep.schedules.schedule import Schedule

_LEAST_ROUNDS = 3


def race(
    builder: Builder,
    network: Sequence[Task],
    finalists: Mapping[Task, Sequence[Schedule]],
    seconds: float,
) -> dict[Task, list[float]]:
    """Pass i runs each task's finalist i. Each layer reads the buffer that the last one wrote."""
    kernels = {task: [builder(task, s) for s in schedules] for task, schedules in finalists.items()}

    def weight_bytes(task: Task) -> int:
        problem = task.problem
        packed = max(kernel.packed_size for kernel in kernels[task]) * size_of(problem.compute)
        return round_up(
            packed or _bytes(problem.weights or problem.image, problem.weight_extents), 4096
        )

    largest = max(
        max(
            _bytes(task.problem.image, task.problem.image_extents),
            *(
                _bytes(x, task.problem.output_extents)
                for x in (task.problem.output, *task.problem.extras)
            ),
            *(kernel.scratch * size_of(task.problem.compute) for kernel in kernels[task]),
        )
        for task in kernels
    )
    first, second, extra, scratch = buffers = [
        Fenced(largest // 4 + 1024 * i, "f32") for i in range(1, 5)
    ]
    for buffer in buffers:
        buffer.array[:] = 0
    weight_pool.reserve(sum(map(weight_bytes, network)), blank=True)
    starts = weight_pool.address + np.cumsum([0, *map(weight_bytes, network)])
    calls = []
    for task, weights in zip(network, starts.tolist(), strict=False):
        extras = [extra.address] * len(task.problem.extras)
        calls.append((task, [first.address, weights, second.address, *extras, scratch.address]))
        first, second = second, first

    # For each round, the time of each finalist of each task.
    rounds: list[dict[Task, list[list[float]]]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) <= _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append({task: [[] for _ in each] for task, each in kernels.items()})
        for turn in range(max(map(len, kernels.values()))):
            for task, addresses in calls:
                choice = (turn + len(rounds)) % len(kernels[task])
                run, samples = kernels[task][choice].run, rounds[-1][task][choice]
                started = time.perf_counter()
                run(1, addresses)
                samples.append(time.perf_counter() - started)
    times = {}
    for task in kernels:
        table = np.array([[median(samples) for samples in each[task]] for each in rounds[1:]])
        paces = np.median(table, axis=1, keepdims=True)
        times[task] = (np.median(table / paces, axis=0) * np.median(paces)).tolist()
    return times


def _bytes(operand: Operand, extents: Extents) -> int:
    return operand.span(extents) * size_of(operand.type)
