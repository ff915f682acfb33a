"""Builds one convolution for the worker, through TVM."""

import ctypes
import os
from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np
import tvm

from tilestep.passes.measure.backend import Compiler
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.mlir.build import analysed_loop
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.machine_code import computes_in_vectors
from tilestep.passes.mlir.microbenchmarks import measure_bandwidths, measure_peak
from tilestep.passes.tvm import compute, rules
from tilestep.passes.tvm.decisions import scheduled_function
from tilestep.schedules.backend import InnerLoop
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.schedule import Schedule

# Raise this whenever a schedule comes to mean other code: records of other versions are not used.
GENERATOR_VERSION = 1


def tvm_target(target: Target, threads: int) -> tvm.target.Target:
    """Without `mcpu`, TVM builds for the oldest CPU of the architecture."""
    is_host = target == host_target()
    return tvm.target.Target(
        {
            "kind": "llvm",
            "mtriple": f"{target.isa.architecture}-linux-gnu",
            "mcpu": tvm.target.codegen.llvm_get_system_cpu() if is_host else target.isa.baseline,
            "num-cores": threads,
        }
    )


def size_thread_pool(threads: int) -> None:
    """Before the first parallel call. The pool then stays on the cores that this process has."""
    os.environ.update(TVM_NUM_THREADS=str(threads), TVM_BIND_THREADS="0")


def build_kernel(task: Task, schedule: Schedule) -> Kernel:
    plan = rules.resolve(task, schedule)
    function, shapes = _compiled(task, schedule)["main"], compute.argument_shapes(plan)

    def run(calls: int, addresses: Sequence[int]) -> None:
        image, weights, output, *extras, _ = addresses
        ordered = [image, *([weights] if task.problem.weights else []), *extras, output]
        tensors = [_tensor_at(a, tuple(shape)) for a, shape in zip(ordered, shapes, strict=True)]
        for _ in range(calls):
            function(*tensors)

    packed_size = prod(shapes[1]) if task.problem.constant_weights else 0
    return Kernel(run, 0, lambda weights: compute.prepack(plan, weights).reshape(-1), packed_size)


def is_vectorised(task: Task, schedule: Schedule) -> bool:
    return computes_in_vectors(_compiled(task, schedule).inspect_source("asm"))


def inner_loop(task: Task, schedule: Schedule) -> InnerLoop:
    return analysed_loop(_compiled(task, schedule).inspect_source("asm"), task)


def _compiled(task: Task, schedule: Schedule) -> tvm.runtime.Module:
    size_thread_pool(len(os.sched_getaffinity(0)))
    function = scheduled_function(rules.resolve(task, schedule))
    # That pass takes seconds on an unrolled tile, and LLVM does its work again.
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        return tvm.tirx.build(function, target=tvm_target(task.target, task.threads))


@lru_cache(maxsize=512)
def _tensor_at(address: int, shape: tuple[int, ...]) -> tvm.runtime.Tensor:
    pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))
    return tvm.runtime.from_dlpack(np.ctypeslib.as_array(pointer, shape))


TVM = Compiler(
    "tvm",
    GENERATOR_VERSION,
    build_kernel,
    is_vectorised,
    measure_peak,
    rules.resolve,
    inner_loop,
    measure_bandwidths,
)
