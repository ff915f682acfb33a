"""Builds a small Relax network with tuned layers: python examples/tvm_flow.py net.so"""

import sys

import numpy as np
import tvm
from tvm import relax

from tilestep.plugin.tvm import pipeline

rng = np.random.default_rng(0)
builder = relax.BlockBuilder()
batch = tvm.tirx.Var("batch", "int64")
image = relax.Var("image", relax.TensorType((batch, 16, 28, 28), "float32"))
with builder.function("main", [image]):
    with builder.dataflow():
        x = image
        for _ in range(2):
            weights = relax.const(rng.normal(0, 0.1, (16, 16, 3, 3)).astype(np.float32))
            x = builder.emit(relax.op.nn.relu(relax.op.nn.conv2d(x, weights, padding=1)))
        result = builder.emit_output(relax.op.nn.softmax(x, axis=1))
    builder.emit_func_output(result)

target = tvm.target.Target.from_device(tvm.cpu())
flow = pipeline(trials=5, shapes="image=1x16x28x28")
tvm.compile(builder.get(), target, relax_pipeline=flow).export_library(sys.argv[1])

# From here on, tilestep is not needed.
machine = relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
output = machine["main"](tvm.runtime.tensor(np.ones((3, 16, 28, 28), np.float32))).numpy()
print(f"the probabilities of a pixel add up to {output[0, :, 0, 0].sum():.3f}")
