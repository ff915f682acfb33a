"""Long sums of equal terms in TVM builds, where plain f32 addition drifts most."""

import numpy as np
import pytest
import tvm
from tvm import relax

from tilestep.plugin.tvm import pipeline

SIDE, DEPTH = 1000, 100_000


@pytest.mark.parametrize("backend", ["mlir", "tvm"])
def test_long_sums_keep_the_bound_of_f32(backend):
    builder, op = relax.BlockBuilder(), relax.op
    shapes = {"flat": (1, 1, SIDE, SIDE), "deep": (1, DEPTH, 1, 2)}
    flat, deep = (relax.Var(n, relax.TensorType(shape, "float32")) for n, shape in shapes.items())
    cases = [
        (op.mean(flat), 0.7),
        (op.sum(flat, [2, 3]), 0.7 * SIDE**2),
        (op.nn.adaptive_avg_pool2d(flat, (1, 1)), 0.7),
        (op.nn.conv2d(deep, relax.const(np.ones((8, DEPTH, 1, 1), "f4"))), 0.7 * DEPTH),
        (op.nn.softmax(deep, 1), 1 / DEPTH),
    ]
    with builder.function("main", [flat, deep]):
        with builder.dataflow():
            results = builder.emit_output(tuple(builder.emit(call) for call, _ in cases))
        builder.emit_func_output(results)
    flow, target = pipeline(backend=backend, measure=False), tvm.target.Target.from_device("cpu")
    built = relax.VirtualMachine(tvm.compile(builder.get(), target, relax_pipeline=flow), tvm.cpu())
    actual = built["main"](*(tvm.runtime.tensor(np.full(x, 0.7, "f4")) for x in shapes.values()))
    for ours, (_, right) in zip(actual, cases, strict=True):
        np.testing.assert_allclose(ours.numpy(), right, rtol=1e-4)
