"""The libraries that tilestep is measured against, each as a call on fixed buffers."""

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np

from tilestep.passes.measure.cores import pinned_cores
from tilestep.passes.measure.onnx_runtime import convolution_model

PEERS = Path(__file__).parents[1] / ".peers"


def onednn(layer, layout, image, weights, output, threads):
    """`weights` is OIHW."""
    if cores := pinned_cores():  # so that its threads are pinned as tilestep's are
        os.environ["GOMP_CPU_AFFINITY"] = " ".join(map(str, cores))
    harness = ctypes.CDLL(str(PEERS / "onednn_harness.so"))
    harness.omp_set_num_threads(threads)
    harness.convolution_create.restype = ctypes.c_void_p
    rows, columns = layer.windows
    sizes = [layer.batch, layer.groups, layer.in_channels, layer.out_channels]
    sizes += [rows.size, columns.size, rows.out, columns.out, rows.kernel, rows.stride, rows.pad]
    arrays = np.array([*sizes, layout == "nhwc"], np.int64), image, weights, output
    handle = ctypes.c_void_p(
        harness.convolution_create(*(ctypes.c_void_p(a.ctypes.data) for a in arrays))
    )
    if not handle:
        raise RuntimeError(f"oneDNN refused {layer.name}")

    def run():
        harness.convolution_run(handle)

    weakref.finalize(run, harness.convolution_destroy, handle)
    return run


def layer_as_onnx(layer, layout, weights):
    image, _, output = layer.shapes(layout)
    return convolution_model(layer.windows, layer.groups, weights, image, output, layout == "nhwc")


def openvino(path, image, threads):
    """In f32: on a CPU with bf16 it would otherwise lower the precision by itself."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda: request.infer([image], share_inputs=True, share_outputs=True)[0]
