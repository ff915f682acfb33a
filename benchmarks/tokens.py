"""One token's product with 4-bit weights that come from memory, against the memory's bandwidth."""

import argparse

import numpy as np
import onnx
from onnx import helper, numpy_helper
from racing import race

import tilestep
from tilestep.passes.mlir import objects
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.kernels.builder import Index
from tilestep.passes.mlir.kernels.routine import describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.library.pages import on_huge_pages
from tilestep.passes.mlir.microbenchmarks import _add_up

DEPTH, BLOCK = 4096, 32


def model_of(filters, level):
    """And the bytes of its weights and scales."""
    rng, blocks = np.random.default_rng(0), DEPTH // BLOCK
    steps = rng.integers(256, size=(filters, blocks, BLOCK // 2), dtype=np.uint8)
    scales = rng.random((filters, blocks), np.float32)
    sizes = {"K": DEPTH, "N": filters, "bits": 4, "block_size": BLOCK, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size])
        for name, size in (("x", DEPTH), ("y", filters))
    )
    weights = [numpy_helper.from_array(steps, "w"), numpy_helper.from_array(scales, "s")]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "token", [x], [y], weights)
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=10
    ), steps.nbytes + scales.nbytes


def reader_of(size, target):
    """Reads as many bytes, and does nothing else."""
    memory, arguments = on_huge_pages(size), (Index(None), View(None, "f32"), target.lanes("f32"))
    memory[:] = 0
    run = objects.load_repeated(describe(_add_up, (*arguments, size // 4), []), target)
    return lambda: run(1, [memory.ctypes.data])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filters", type=int, default=65536, help="enough to pass the caches")
    filters, target = parser.parse_args().filters, host_target()
    x = np.random.default_rng(1).standard_normal((1, DEPTH), np.float32)
    print(target.key)
    for level in (4, 0):
        model, size = model_of(filters, level)
        run = tilestep.apply(model).compile()
        # The bandwidth of a shared machine drifts, so the two take turns.
        times = race({"token": lambda run=run: run(x), "memory": reader_of(size, target)}, 1, 2)
        speed, share = size / times["token"], times["memory"] / times["token"]
        print(f"accuracy_level {level}: {speed / 1e9:.1f} GB/s, {share:.0%} of the bandwidth")


if __name__ == "__main__":
    main()
