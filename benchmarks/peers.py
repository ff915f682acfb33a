"""The libraries that tilestep is measured against, each as a call on fixed buffers."""

import ctypes
import weakref
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tilestep.passes.runtime.model import aligned_empty

PEERS = Path(__file__).parents[1] / ".peers"


def aligned(array):
    copy, _ = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def onednn(layer, layout, image, weights, output, threads):
    """`weights` is OIHW."""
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
    rows = layer.windows[0]
    window = {"strides": [rows.stride] * 2, "pads": [rows.pad] * 4, "group": layer.groups}
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"], **window)]
    if layout == "nhwc":
        nodes = [
            helper.make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
            helper.make_node("Conv", ["planes", "w"], ["sums"], **window),
            helper.make_node("Transpose", ["sums"], ["y"], perm=[0, 2, 3, 1]),
        ]
    image, _, output = layer.shapes(layout)
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
        for n, s in (("x", image), ("y", output))
    )
    graph = helper.make_graph(nodes, "layer", [x], [y], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def onnx_session(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime(model, image, output, threads):
    session = onnx_session(model.SerializeToString(), threads)
    binding = session.io_binding()
    binding.bind_cpu_input(session.get_inputs()[0].name, image)
    name = session.get_outputs()[0].name
    binding.bind_output(name, "cpu", 0, np.float32, output.shape, output.ctypes.data)
    return lambda: session.run_with_iobinding(binding)


def openvino(path, image, threads):
    """In f32: on a CPU with bf16 it would otherwise lower the precision by itself."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda: request.infer([image], share_inputs=True, share_outputs=True)[0]
