"""Builds one convolution for the worker: a linalg op, its script, and upstream's own passes."""

import ctypes
from collections.abc import Sequence

import numpy as np
from mlir import ir
from mlir.dialects import llvm as llvm_dialect

from tilestep.passes.measure.backend import Compiler
from tilestep.passes.measure.kernel import Kernel
from tilestep.passes.mlir import llvm, objects
from tilestep.passes.mlir.build import analysed_loop
from tilestep.passes.mlir.machine_code import computes_in_vectors
from tilestep.passes.mlir.microbenchmarks import measure_bandwidths, measure_peak
from tilestep.passes.transform import rules
from tilestep.passes.transform.recipe import Spelling
from tilestep.passes.transform.script import Pattern, apply_script, script_for
from tilestep.schedules.backend import InnerLoop
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF, Extents, Problem, Task
from tilestep.schedules.schedule import Schedule

# Raise this whenever a schedule comes to mean other code: records of other versions are not used.
GENERATOR_VERSION = 1
OPTIMISER = "default<O2>"
# As the manual tells users to lower a module, but for the way in which it is called.
_STOCK_PASSES = (
    "canonicalize,one-shot-bufferize,buffer-deallocation-pipeline,convert-bufferization-to-memref,"
    "convert-linalg-to-loops,convert-vector-to-scf,expand-strided-metadata,lower-affine,"
    "convert-scf-to-cf,convert-vector-to-llvm,convert-func-to-llvm{use-bare-ptr-memref-call-conv},"
    "convert-to-llvm,reconcile-unrealized-casts"
)
_PAYLOAD = """
func.func @layer(%image: memref<{x}>, %weights: memref<{w}>, %output: memref<{y}>) {{
  %given = bufferization.to_tensor %image restrict : memref<{x}> to tensor<{x}>
  %w = bufferization.to_tensor %weights restrict : memref<{w}> to tensor<{w}>
  %old = bufferization.to_tensor %output restrict writable : memref<{y}> to tensor<{y}>
  %zero = arith.constant 0.0 : {element}
  %zeros = linalg.fill ins(%zero : {element}) outs(%old : tensor<{y}>) -> tensor<{y}>
  %padded = tensor.pad %given low{low} high{high} {{
  ^bb0({indices}):
    tensor.yield %zero : {element}
  }} : tensor<{x}> to tensor<{padded}>
  %read = tensor.extract_slice %padded{zeros} {reaches} {ones} : tensor<{padded}> to tensor<{read}>
  %y = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
      ins(%read, %w : tensor<{read}>, tensor<{w}>) outs({init} : tensor<{y}>) {{
  ^bb0(%pixel: {element}, %weight: {element}, %sum: {element}):
    %product = arith.mulf %pixel, %weight : {element}
    %next = arith.addf %sum, %product : {element}
    linalg.yield %next : {element}
  }} -> tensor<{y}>
  bufferization.materialize_in_destination %y in writable %output : (tensor<{y}>, memref<{y}>) -> ()
  return
}}
"""


def build_kernel(task: Task, schedule: Schedule) -> Kernel:
    return load_kernel(task, schedule, compile_kernel(task, schedule))


def compile_kernel(task: Task, schedule: Schedule) -> bytes:
    return llvm.compile_ir(_llvm_ir(task, schedule), task.target, OPTIMISER)


def load_kernel(task: Task, schedule: Schedule, code: bytes) -> Kernel:
    loaded = llvm.LoadedObjects([code], {})
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(loaded.address("layer"))
    function.keeps_alive = loaded  # type: ignore[attr-defined]

    def run(calls: int, addresses: Sequence[int]) -> None:
        for _ in range(calls):
            function(*addresses[:3])

    return Kernel(run, 0, np.asarray, 0)


def is_vectorised(task: Task, schedule: Schedule) -> bool:
    return computes_in_vectors(_assembly(task, schedule))


def inner_loop(task: Task, schedule: Schedule) -> InnerLoop:
    return analysed_loop(_assembly(task, schedule), task)


def _assembly(task: Task, schedule: Schedule) -> str:
    return llvm.compile_ir(_llvm_ir(task, schedule), task.target, OPTIMISER, assembly=True).decode()


def _llvm_ir(task: Task, schedule: Schedule) -> str:
    problem = task.problem
    loops = "".join(axis for axis, extent in problem.extents.items() if extent > 1)
    extents = tuple(problem.extents[axis] for axis in loops)
    pattern = Pattern('ops{["linalg.generic"]}', extents, Spelling(loops))
    module = ir.Module.parse(_payload(problem, loops), objects.new_context()).operation
    objects.run_passes(module, "canonicalize")  # which drops a padding or a slice of nothing
    module = apply_script(module, script_for([(pattern, task, schedule)]))
    objects.run_passes(module, _STOCK_PASSES)
    text: str = llvm_dialect.translate_module_to_llvmir(module)
    return text


def _payload(problem: Problem, loops: str) -> str:
    """The problem as one op, whose operands have no dimension of length 1."""

    def shape(dims: Sequence[str], extents: Extents) -> str:
        return "".join(f"{extents[axis]}x" for axis in dims) + problem.compute

    def position(axis: str) -> str:
        window = problem.window(axis)
        terms = (axis, window.stride), (TAP_OF[axis], window.dilation)
        return " + ".join(f"{loop} * {factor}" for loop, factor in terms if loop in loops) or "0"

    x, w, y = (operand.order for operand, _ in problem.operands)
    windows = dict(zip(SPATIAL_AXES, problem.windows, strict=True))
    x += "".join(axis for axis in SPATIAL_AXES if axis not in x and windows[axis].is_padded)
    sizes = problem.image_extents
    padded = sizes | {axis: max(own.reach, own.pad + own.size) for axis, own in windows.items()}
    read = sizes | {axis: own.reach for axis, own in windows.items()}
    low = [windows[axis].pad if axis in windows else 0 for axis in x]
    indices = [position(axis) if axis in windows else axis for axis in x], w, y
    return _PAYLOAD.format(
        element=problem.compute,
        x=shape(x, sizes),
        w=shape(w, problem.extents),
        y=shape(y, problem.extents),
        padded=shape(x, padded),
        low=low,
        high=[padded[axis] - sizes[axis] - before for axis, before in zip(x, low, strict=True)],
        indices=", ".join(f"%{axis}_at: index" for axis in x),
        read=shape(x, read),
        zeros=[0] * len(x),
        reaches=[read[axis] for axis in x],
        ones=[1] * len(x),
        init="%old" if problem.accumulate else "%zeros",
        maps=", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(i)})>" for i in indices),
        kinds=", ".join('"parallel"' if axis in y else '"reduction"' for axis in loops),
    )


TRANSFORM = Compiler(
    "transform",
    GENERATOR_VERSION,
    build_kernel,
    is_vectorised,
    measure_peak,
    rules.resolve,
    inner_loop,
    measure_bandwidths,
    halves=(compile_kernel, load_kernel),
)
