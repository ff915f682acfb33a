"""The libraries that tilestep is measured against, each as a call on fixed buffers."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

from tilestep.passes.loader.aligned import aligned_empty
from tilestep.passes.measure.cores import pinned_cores
from tilestep.passes.measure.onnx_runtime import convolution_model

PEERS = Path(__file__).parents[1] / ".peers"
_PATIENCE = 600  # seconds, for a conversion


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


def aligned(array):
    copy, _ = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def onnx_runtime(path, feeds, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    output = aligned(session.run(None, feeds)[0])
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    name = session.get_outputs()[0].name
    binding.bind_output(name, "cpu", 0, output.dtype, output.shape, output.ctypes.data)

    def run():
        session.run_with_iobinding(binding)
        return output

    return run


def openvino(path, feeds, threads, precision="f32"):
    """On a CPU with bf16 it would otherwise lower the precision by itself."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    core = openvino.Core()
    model = core.read_model(str(path))
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def _narrowed(array):
    """Neither ncnn nor MNN has 64-bit integers."""
    return array.astype(np.int32) if array.dtype == np.int64 else array


def ncnn(path, feeds, threads):
    """In f32, at a batch of 1. It keeps no batch axis."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for narrow in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{narrow}", False)
    # The package itself would import PyTorch, only to run this program.
    pnnx = Path(find_spec("pnnx").origin).with_name("pnnx")
    shapes = (f"{list(a.shape)}{'i64' * (a.dtype == np.int64)}" for a in feeds.values())
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(path, Path(folder, "model.onnx"))
        command = [pnnx, "model.onnx", f"inputshape={','.join(shapes)}".replace(" ", ""), "fp16=0"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=_PATIENCE)
        stem = f"{folder}/model.ncnn"
        if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
            raise RuntimeError("it lacks a layer of this model")
    arrays = [_narrowed(array[0]) for array in feeds.values()]
    inputs = [ncnn.Mat(array).clone() for array in arrays]

    def run():
        with net.create_extractor() as extractor:
            for number, each in enumerate(inputs):
                extractor.input(f"in{number}", each)
            status, output = extractor.extract("out0")
            if status:
                raise RuntimeError(f"it failed with status {status}")
            return np.array(output)

    return run


def mnn(path, feeds, threads):
    """In f32. Its command-line wrapper logs usage, so the converter is called directly."""
    import _mnncengine as engine

    with tempfile.TemporaryDirectory() as folder:
        converted = f"{folder}/model.mnn"
        code = "import sys, _tools; _tools.mnnconvert(sys.argv)"
        options = "-f", "ONNX", "--modelFile", path, "--MNNModel", converted
        command = [sys.executable, "-c", code, *options]
        subprocess.run(command, check=True, capture_output=True, timeout=_PATIENCE)
        interpreter = engine.Interpreter(converted)
    session = interpreter.createSession({"numThread": threads, "precision": "high"})
    tensors = {name: interpreter.getSessionInput(session, name) for name in feeds}
    for name, array in feeds.items():
        interpreter.resizeTensor(tensors[name], array.shape)
    interpreter.resizeSession(session)
    output = interpreter.getSessionOutput(session, first_result(path))

    def on_host(array):
        kind = engine.Halide_Type_Float if array.dtype == np.float32 else engine.Halide_Type_Int
        return engine.Tensor(array.shape, kind, array, engine.Tensor_DimensionType_Caffe)

    arrays = {name: _narrowed(array) for name, array in feeds.items()}
    inputs = {name: on_host(array) for name, array in arrays.items()}
    result = on_host(blank := np.zeros(output.getShape(), np.float32))

    def run(buffers=(arrays, blank)):
        for name, tensor in tensors.items():
            tensor.copyFrom(inputs[name])
        interpreter.runSession(session)
        output.copyToHostTensor(result)
        return result.getNumpyData()

    return run


def first_result(path):
    return onnx.load(path, load_external_data=False).graph.output[0].name


# Each takes a model's file, its inputs by name and a count of threads, and gives the first result.
OF_MODELS = {"ORT": onnx_runtime, "OpenVINO": openvino, "ncnn": ncnn, "MNN": mnn}
