"""Simulates a kernel's cache misses under valgrind."""

import os
import shutil
import tempfile
from pathlib import Path

from tilestep.passes.measure.children import run_child
from tilestep.passes.mlir.build import compile_kernel
from tilestep.passes.mlir.kernels.convolution import scratch_parts
from tilestep.passes.mlir.kernels.packing import packed_weight_count
from tilestep.passes.mlir.library import runtime
from tilestep.passes.mlir.library.link import c_compiler
from tilestep.passes.mlir.library.zig import run_tool
from tilestep.passes.mlir.standalone import entry
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.measurement import Misses
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

# A run hangs if it takes this long, plus the time of its calls at a crawl.
_PATIENCE, _CRAWL = 120, 1e6
_DRIVER = """
#include <stdlib.h>
#include <string.h>
void {name}(long calls{parameters});
static void *buffer(long size) {{ return memset(aligned_alloc(64, size + 64), 0, size + 64); }}
int main(int count, char **words) {{ {name}(atol(words[1]){arguments}); return 0; }}
"""


def simulated_misses(task: Task, schedule: Schedule) -> Misses:
    """Of a call that follows another, in 8-way caches of the target's sizes, with no prefetcher."""
    if shutil.which("valgrind") is None:
        raise TilestepError("simulating the caches needs valgrind, which was not found")
    if task.target.isa.name == "avx512" or task.threads > 1:
        raise InputError("valgrind simulates one thread, and no AVX-512")
    plan, problem = resolve(task, schedule), task.problem
    element = size_of(problem.compute)
    weights = (
        packed_weight_count(plan) * element if problem.constant_weights else problem.weight_bytes
    )
    sizes = [problem.image.span(problem.image_extents) * size_of(problem.image.type), weights]
    sizes += [
        x.span(problem.output_extents) * size_of(x.type) for x in (problem.output, *problem.extras)
    ]
    sizes.append(sum(scratch_parts(plan).values()) * element)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "driver.c").write_text(
            _DRIVER.format(
                name=entry(plan).name,
                parameters=", void *, long" * len(sizes),
                arguments="".join(f", buffer({size}), 0" for size in sizes),
            )
        )
        rounding = runtime.part("old_glibc", task.target.isa.architecture)
        for number, code in enumerate([*compile_kernel(task, schedule), rounding]):
            (folder / f"{number}.o").write_bytes(code)
        run_tool([*c_compiler(), *os.listdir(folder), "-o", "driver", "-lm"], folder)
        once, twice = (_totals(folder, task, calls) for calls in (1, 2))
    l1, l2 = (max(0, sum(twice[e] - once[e] for e in (f"D{n}mr", f"D{n}mw"))) for n in "1L")
    return Misses(l1, l2, "simulation")


def _totals(folder: Path, task: Task, calls: int) -> dict[str, int]:
    # Its sets must be a power of two, so the ways take up an odd size.
    caches = [
        f"--{name}={size},{8 * size >> size.bit_length() - 1},{CACHE_LINE}"
        for name, size in (("D1", task.target.l1), ("LL", task.target.l2))
    ]
    command = ["valgrind", "--tool=cachegrind", "--cache-sim=yes", "--cachegrind-out-file=counts"]
    limit = _PATIENCE + calls * task.problem.flops // _CRAWL
    done = run_child([*command, *caches, "./driver", str(calls)], limit, folder=folder)
    if done.returncode:
        raise TilestepError(f"cachegrind failed: {done.stderr.strip().splitlines()[-1]}")
    lines = dict(
        line.split(":", 1) for line in (folder / "counts").read_text().splitlines() if ":" in line
    )
    return dict(zip(lines["events"].split(), map(int, lines["summary"].split()), strict=True))
