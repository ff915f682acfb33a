"""The programs that run an ONNX model for comparison. They share no code with our importer."""

from collections.abc import Callable, Mapping
from typing import cast

import onnx
import onnxruntime

from tilestep.passes.onnx.file import OnnxFile, weight_locations
from tilestep.schedules.elements import Array

PeerRun = Callable[[Mapping[str, Array]], list[Array]]  # a sequence passes through as a list
RUNTIME, REFERENCE = f"ONNX Runtime {onnxruntime.__version__}", f"onnx.reference {onnx.__version__}"


def open_runtime(model: onnx.ModelProto, file: OnnxFile) -> PeerRun:
    """`file` has the model's external weights."""
    session, buffers = runtime_session(model, file)
    return lambda inputs, held=buffers: list(session.run(None, dict(inputs)))  # type: ignore[misc]


def runtime_session(
    model: onnx.ModelProto, file: OnnxFile
) -> tuple[onnxruntime.InferenceSession, object]:
    """And the weights that it reads in place, which must outlive it."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False  # it trusts the file's notes on shapes, which may be stale
    options.enable_cpu_mem_arena = False  # each of the referee's sessions would keep its own
    # With these two it makes no copy of the weights.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    names = weight_locations(model.graph)
    buffers = list(map(file.bytes_at, names))
    if names:  # by itself it would refuse links
        options.add_external_initializers_from_files_in_memory(
            names, buffers, list(map(len, buffers))
        )
    data = file.data if model is file.model else model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return session, buffers


def open_reference(model: onnx.ModelProto) -> PeerRun:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return lambda inputs: cast(list[Array], evaluator.run(None, dict(inputs)))
