"""What guards cost: Winograd's, that of paired products on sparse data, and prefetches' bounds."""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

import numpy as np

from tilestep import Schedule
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.measure.buffers import Fenced
from tilestep.passes.measure.timing import alternate, timer_of
from tilestep.passes.mlir import objects
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.mlir.kernels import emitter
from tilestep.passes.mlir.kernels.winograd import BareWinogradEmitter
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of, recorded_choices

TABLES = Path(__file__).parent / "tables"
PREFETCHED = "winograd(4,4) vectorize(k,8) registers(k=32,t=3) unroll(c,4) tile(t,12)"
PLAIN_AND_PAIRED = "matmul reorder(k,w) prefetch(weights)", "paired prefetch(weights)"


def tasks_of(given, options):
    sites = network_of(read_input(given, options), options, True).sites
    return [replace(site.task, cold=False) for site in sites]


def seconds_of(task, kernels, seconds):
    bench = ConvBench(task)
    return alternate([bench.timer(kernel) for kernel in kernels], seconds)


def without_guard(task, schedule):
    objects._compile.cache_clear()  # its routines have the same names
    with patch.object(emitter, "_emitter_named", lambda family: BareWinogradEmitter):
        kernel = build_kernel(task, schedule)
    objects._compile.cache_clear()
    return kernel


def on_real_values(task, kernel, image, weights):
    """The bench's own image is dense."""
    sizes = kernel.packed_size, len(image) * len(weights), kernel.scratch
    buffers = [Fenced(size, "f32") for size in sizes]
    buffers[0].array[:] = kernel.prepack(weights.reshape(*task.problem.weight_extents.values()))
    return timer_of(lambda: kernel.run(1, [image.ctypes.data, *(x.address for x in buffers)]))


def race_sparse_pixels(options, seconds):
    (task,), rng = tasks_of("mb1ic2048ih11oc512kh1", options), np.random.default_rng(0)
    assert task.problem.image.stride("c") == 1
    kernels = [build_kernel(task, Schedule.parse(text)) for text in PLAIN_AND_PAIRED]
    weights = rng.standard_normal((512, 2048), "f")
    for density in (0.01, 0.04, 0.08, 0.15, 0.3, 0.4, 0.5):
        image = rng.random((121, 2048), "f") * (rng.random((121, 2048)) < density)
        timers = [on_real_values(task, kernel, image, weights) for kernel in kernels]
        plain, paired = alternate(timers, seconds)
        print(f"With {density:.0%} of the inputs not zero, plain ÷ paired is {plain / paired:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["resnet18", "yolo9000"])
    parser.add_argument("--time", type=float, default=1.5, help="seconds of each race")
    arguments, options, ratios = parser.parse_args(), Options.of(), []
    tasks = [t for name in arguments.tables for t in tasks_of(TABLES / f"{name}.csv", options)]
    for task, choice in recorded_choices(tasks, options).items():
        if (schedule := choice.schedule).algorithm.family == "winograd":
            kernels = build_kernel(task, schedule), without_guard(task, schedule)
            guarded, bare = seconds_of(task, kernels, arguments.time)
            ratios.append(guarded / bare)
            print(
                f"{task.problem!s:<44}{schedule.algorithm!s:<16}{ratios[-1] - 1:+.1%}", flush=True
            )
    print(f"The guard costs {geometric_mean(ratios) - 1:.1%}, and {max(ratios) - 1:.1%} at most")

    race_sparse_pixels(options, arguments.time)

    (task,) = tasks_of("mb1ic128ih28oc128kh3ph1", options)
    added = "", "prefetch(image)", "prefetch(weights)", "prefetch(output)"
    kernels = [build_kernel(task, Schedule.parse(f"{PREFETCHED} {each}")) for each in added]
    for each, seconds in zip(added, seconds_of(task, kernels, arguments.time), strict=True):
        print(f"{PREFETCHED} {each:<20}{1e3 * seconds:.2f} ms")


if __name__ == "__main__":
    main()
