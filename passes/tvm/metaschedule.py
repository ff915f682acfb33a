"""TVM's own tuner on one convolution, on its best footing. All of this runs in a worker."""

import logging
import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import numpy as np
import tvm
from tvm import relax, s_tir, tirx
from tvm.s_tir import meta_schedule

from tilestep.passes.measure.contest import Entrant, in_memory_order
from tilestep.passes.tvm.build import size_thread_pool, tvm_target
from tilestep.passes.tvm.compute import plain_function
from tilestep.schedules.conv.problem import Operand, Problem, Task
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import TilestepError

_BATCH, _POPULATION = 64, 512  # MetaSchedule's own defaults
# Seconds to build or run a candidate. They include a process's start, which a busy machine drags.
_PATIENCE = 300


@dataclass(frozen=True)
class Tuned:
    module: str  # an IRModule as JSON
    seconds: float  # of tuning

    def __call__(self, task: Task, image: Array, weights: Array) -> Entrant:
        """The copy that repacks the weights runs once, ahead of the race."""
        problem, target = with_filters_last(task.problem), tvm_target(task.target, task.threads)
        assert problem.weights is not None
        size_thread_pool(task.threads)
        *prepacks, function = _split(tvm.ir.load_json(self.module)["main"])
        packed = tvm.runtime.tensor(in_memory_order(weights, problem.weights, "gkcqrs"))
        for prepack in prepacks:
            source, packed = packed, _empty_result(prepack)
            tvm.tirx.build(prepack, target=target)["main"](source, packed)
        source = tvm.runtime.tensor(in_memory_order(image, problem.image, "ngcdhw"))
        output, run = _empty_result(function), tvm.tirx.build(function, target=target)["main"]
        return Entrant(lambda: run(source, packed, output), output.numpy, problem.output)


def tune(task: Task, trials: int, seed: int) -> Tuned:
    """With the right `mcpu`, every core, and leave to choose the weights' layout."""
    _load_cpu_intrinsics()
    size_thread_pool(task.threads)
    logging.disable(logging.INFO)
    function = plain_function(with_filters_last(task.problem))
    if not task.problem.constant_weights:
        function = function.without_attr("layout_free_buffers")
    target, cores = tvm_target(task.target, task.threads), len(os.sched_getaffinity(0))
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        database = meta_schedule.tune_tir(
            function,
            target,
            folder,
            trials,
            num_trials_per_iter=min(_BATCH, trials),
            builder=meta_schedule.builder.LocalBuilder(
                max_workers=cores, timeout_sec=_PATIENCE, f_build=_build
            ),
            runner=meta_schedule.runner.LocalRunner(timeout_sec=_PATIENCE),
            # A whole population takes half a minute to breed, too long for a handful of trials.
            strategy=meta_schedule.search_strategy.EvolutionarySearch(
                population_size=min(_POPULATION, 8 * trials), init_min_unmeasured=min(50, trials)
            ),
            num_tuning_cores=cores,
            seed=seed + 1,
        )
        best = meta_schedule.tir_integration.compile_tir(database, function, target)
    if best is None:
        raise TilestepError(f"none of MetaSchedule's {trials} candidates ran")
    return Tuned(tvm.ir.save_json(best.mod), time.perf_counter() - started)


def _load_cpu_intrinsics() -> None:
    """The package defines those of every GPU too, which takes half a minute."""
    package = "tvm.s_tir.tensor_intrin"
    if package not in sys.modules and (spec := find_spec(package)):
        sys.modules[package] = module_from_spec(spec)
        import_module(f"{package}.{'x86' if os.uname().machine == 'x86_64' else 'arm_cpu'}")


def _build(module: tvm.IRModule, target: tvm.target.Target, _: object) -> tvm.runtime.Module:
    """The default builder, without its import of those intrinsics."""
    unpacked = s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    return tvm.tirx.build(unpacked, target=target)


def with_filters_last(problem: Problem) -> Problem:
    """HWIO beside channels last, as TVM's own operators have it."""
    order = "qrscgk" if problem.output.stride("w") > 1 else "gkcqrs"
    return replace(problem, weights=Operand.dense("f32", problem.weight_extents, order))


def _shapes(function: tirx.PrimFunc) -> list[list[int]]:
    return [[int(size) for size in p.ty.shape] for p in function.params]


def _empty_result(function: tirx.PrimFunc) -> tvm.runtime.Tensor:
    return tvm.runtime.tensor(np.full(_shapes(function)[-1], np.nan, np.float32))


def _split(function: tirx.PrimFunc) -> list[tirx.PrimFunc]:
    """The function that repacks the weights, if MetaSchedule made one, and then the rest."""
    builder = relax.BlockBuilder()
    *inputs, output = (relax.TensorType(shape, "float32") for shape in _shapes(function))
    arguments = [relax.Var(f"input{i}", kind) for i, kind in enumerate(inputs)]
    with builder.function("caller", arguments):
        callee = builder.add_func(function.without_attr("global_symbol"), "tuned")
        builder.emit_func_output(builder.emit(relax.call_tir(callee, arguments, output)))
    module = relax.transform.SplitLayoutRewritePreproc()(builder.get())
    calls = (binding.value for block in module["caller"].body.blocks for binding in block.bindings)
    callees = [call.args[0] for call in calls if isinstance(call, relax.Call)]
    return [module[callee].with_attr("global_symbol", "main") for callee in callees]
