"""ResNet-18 through `tvm.compile` with our pipeline, beside ONNX Runtime."""

import argparse
import tempfile
from pathlib import Path

import networks
import numpy as np
import tvm
from racing import race
from tvm.relax.frontend.onnx import from_onnx

from tilestep.passes.measure.onnx_runtime import bound_run
from tilestep.plugin.tvm import pipeline


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=120, help="seconds of tuning")
    parser.add_argument("--backend", choices=("mlir", "tvm"), default="mlir")
    arguments = parser.parse_args()
    model = networks.pretrained_resnet(18)
    with tempfile.TemporaryDirectory() as folder:
        flow = pipeline(
            time=arguments.time, backend=arguments.backend, db=Path(folder, "records.db")
        )
        target = tvm.target.Target.from_device(tvm.cpu())
        executable = tvm.compile(from_onnx(model), target, relax_pipeline=flow)
    function = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    tensor, expected = tvm.runtime.tensor(image), np.empty((1, 1000), np.float32)
    runners = {
        "TVM": lambda: function(tensor),
        "ORT": bound_run(model, image, expected, 1),
    }
    times = race(runners, 1, 5)
    print(
        f"{times['TVM'] * 1e3:.2f} ms against ONNX Runtime's {times['ORT'] * 1e3:.2f}: "
        f"{times['ORT'] / times['TVM']:.2f}, "
        f"largest logit error {np.abs(function(tensor).numpy() - expected).max():.0e}"
    )


if __name__ == "__main__":
    main()
