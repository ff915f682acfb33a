"""The pipelines in docs/passes.md give the right result, and free all that they allocate."""

import ctypes
import re

import numpy as np
import pytest
from mlir import ir, runtime
from mlir.execution_engine import ExecutionEngine
from mlir.passmanager import PassManager
from support import MLIR_HOME, ROOT, parse, random_arguments

import tilestep

FREEING, PLAIN = re.findall(
    r"```\n(builtin\.module\(canonicalize.*?)```",
    (ROOT / "docs" / "passes.md").read_text(),
    re.DOTALL,
)
X, W, Y = "1x6x6x4xi8", "3x3x4x8xi8", "1x4x4x8xi32"
ON_MEMREFS = f"""linalg.conv_2d_nhwc_hwcf_q ins(%copy, %w, %zero, %zero : memref<{X}>, memref<{W}>, i32, i32)
  outs(%y : memref<{Y}>)"""
ON_TENSORS = f"""%a = bufferization.to_tensor %copy restrict : memref<{X}> to tensor<{X}>
  %b = bufferization.to_tensor %w restrict : memref<{W}> to tensor<{W}>
  %c = bufferization.to_tensor %y restrict : memref<{Y}> to tensor<{Y}>
  %d = linalg.conv_2d_nhwc_hwcf_q ins(%a, %b, %zero, %zero : tensor<{X}>, tensor<{W}>, i32, i32)
    outs(%c : tensor<{Y}>) -> tensor<{Y}>
  bufferization.materialize_in_destination %d in writable %y : (tensor<{Y}>, memref<{Y}>) -> ()"""
MANUAL = "{bufferization.manual_deallocation}"


def module_of(body, frees, mark=""):
    """Its zero point is known only at run time, so that the kernel needs a buffer for it."""
    return f"""func.func @main(%x: memref<{X}>, %w: memref<{W}>, %y: memref<{Y}>, %z: memref<1xi32>)
        attributes {{llvm.emit_c_interface}} {{
      %first = arith.constant 0 : index
      %zero = memref.load %z[%first] : memref<1xi32>
      %copy = memref.alloc() {mark} : memref<{X}>
      memref.copy %x, %copy : memref<{X}> to memref<{X}>
      {body}
      {f"memref.dealloc %copy {mark} : memref<{X}>" * frees}
      return
    }}"""


def run_counting(text, pipeline, arrays):
    """The addresses that were allocated, and those that were freed."""
    blocks, freed = [], []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def allocate(size):
        blocks.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(blocks[-1])

    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(freed.append)
    with ir.Context():
        module = ir.Module.parse(text)
        PassManager.parse(" ".join(pipeline.split())).run(module.operation)
        module = ir.Module.parse(re.sub(r"@(malloc|free)\b", r"@counted_\1", str(module)))
        engine = ExecutionEngine(module, 0, [str(MLIR_HOME / "lib" / "libmlir_c_runner_utils.so")])
    for name, function in (("counted_malloc", allocate), ("counted_free", free)):
        engine.raw_register_runtime(name, ctypes.cast(function, ctypes.c_void_p))
    descriptors = map(runtime.get_ranked_memref_descriptor, arrays)
    engine.invoke("main", *(ctypes.pointer(ctypes.pointer(each)) for each in descriptors))
    return sorted(map(ctypes.addressof, blocks)), sorted(freed)


@pytest.mark.parametrize(
    ("text", "pipeline"),
    [
        (module_of(ON_TENSORS, frees=False), FREEING),
        (module_of(ON_MEMREFS, frees=False), FREEING),
        (module_of(ON_MEMREFS, frees=True), PLAIN),
        (module_of(ON_TENSORS, frees=True, mark=MANUAL), FREEING),
    ],
    ids=["tensors", "memrefs", "memrefs that it frees", "tensors and memrefs that it frees"],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_pipeline_of_the_manual(text, pipeline, threads):
    x, w, y, zero = arrays = random_arguments(text)
    windows = np.lib.stride_tricks.sliding_window_view(x - zero, (3, 3), (1, 2))
    expected = y + np.einsum("nhwcrs,rsck->nhwk", windows, w - zero)
    lowered = tilestep.apply(parse(text), threads=threads).ir
    assert "vector." in lowered
    allocated, freed = run_counting(lowered, pipeline, arrays)
    np.testing.assert_array_equal(y, expected)
    assert allocated == freed != []
