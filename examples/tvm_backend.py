"""Tunes one layer through TVM's schedule primitives, then builds and calls the winner in TVM."""

import numpy as np
import tvm

import tilestep

result = tilestep.tune("mb1ic16ih14oc32kh3ph1", backend="tvm", trials=3)
kernel = result.tvm_kernels()["layer0"]

library = tvm.tirx.build(kernel.function, target=tvm.target.Target.from_device(tvm.cpu()))
image = tvm.runtime.tensor(np.ones((14, 14, 16), np.float32))
weights = tvm.runtime.tensor(kernel.prepack(np.ones((32, 16, 3, 3), np.float32)))
output = tvm.runtime.empty((14, 14, 32), "float32")
library["layer0"](image, weights, output)
print(f"corner {output.numpy()[0, 0, 0]}, centre {output.numpy()[7, 7, 0]}")
