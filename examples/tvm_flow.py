"""Builds a small Relax network with tuned convolutions: python examples/tvm_flow.py net.so"""

import sys

import numpy as np
import tvm
from tvm import relax

from tilestep.plugin.tvm import pipeline

rng = np.random.default_rng(0)
builder = relax.BlockBuilder()
image = relax.Var("image", relax.TensorType((1, 16, 28, 28), "float32"))
with builder.function("main", [image]):
    with builder.dataflow():
        x = image
        for _ in range(2):
            weights = relax.const(rng.normal(0, 0.1, (16, 16, 3, 3)).astype(np.float32))
            x = builder.emit(relax.op.nn.relu(relax.op.nn.conv2d(x, weights, padding=1)))
        result = builder.emit_output(relax.op.nn.softmax(x, axis=1))
    builder.emit_func_output(result)

target = tvm.target.Target.from_device(tvm.cpu())
tvm.compile(builder.get(), target, relax_pipeline=pipeline(trials=5)).export_library(sys.argv[1])

# From here on, tilestep is not needed.
machine = relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
output = machine["main"](tvm.runtime.tensor(np.ones((1, 16, 28, 28), np.float32))).numpy()
print(f"the probabilities of a pixel add up to {output[0, :, 0, 0].sum():.3f}")
