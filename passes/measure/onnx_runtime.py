"""ONNX Runtime as a peer, on fixed buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tilestep.passes.loader.aligned import aligned_empty
from tilestep.passes.measure.contest import Entrant
from tilestep.schedules.conv.problem import Operand, Task, Window
from tilestep.schedules.elements import Array

_MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class OnnxRuntime:
    channels_last: bool

    def __call__(self, task: Task, image: Array, weights: Array) -> Entrant:
        problem = task.problem
        windows = problem.windows[problem.windows[0] == Window() :]
        planes = [
            image.reshape(problem.batch, -1, *(w.size for w in windows)),
            np.zeros((problem.batch, problem.groups * problem.filters, *(w.out for w in windows))),
        ]
        source, output = (
            aligned(np.moveaxis(x, 1, -1) if self.channels_last else x) for x in planes
        )
        filters = weights.reshape(-1, problem.channels, *(w.kernel for w in windows))
        model = convolution_model(
            windows, problem.groups, filters, source.shape, output.shape, self.channels_last
        )
        order = "ndhwgk" if self.channels_last else "ngkdhw"
        layout = Operand.dense("f32", problem.output_extents, order)
        return Entrant(bound_run(model, source, output, task.threads), lambda: output, layout)


@dataclass(frozen=True)
class OnnxRuntimeOfBytes:
    """Its fastest form: unsigned bytes with their channels last."""

    scale: float  # of the sums
    zero: int  # of the result

    def __call__(self, task: Task, image: Array, weights: Array) -> Entrant:
        problem = task.problem
        windows = problem.windows[problem.windows[0] == Window() :]
        planes = image.view(np.uint8).reshape(problem.batch, -1, *(w.size for w in windows))
        source = aligned(np.moveaxis(planes, 1, -1), np.uint8)
        shape = problem.batch, *(w.out for w in windows), problem.groups * problem.filters
        output = aligned(np.zeros(shape), np.uint8)
        filters = weights.reshape(-1, problem.channels, *(w.kernel for w in windows))
        one, scale = np.float32(1), np.float32(self.scale)
        given = one, np.uint8(0), filters, scale, np.int8(0), one, np.uint8(self.zero)
        constants = [numpy_helper.from_array(np.asarray(x), f"c{i}") for i, x in enumerate(given)]
        attributes: dict[str, Any] = {"group": problem.groups, "channels_last": 1}
        attributes |= _sliding(windows)
        names = ["x", *(each.name for each in constants)]
        node = helper.make_node("QLinearConv", names, ["y"], domain=_MICROSOFT, **attributes)
        x, y = (
            helper.make_tensor_value_info(name, TensorProto.UINT8, array.shape)
            for name, array in (("x", source), ("y", output))
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_MICROSOFT, 1)]
        graph = helper.make_graph([node], "layer", [x], [y], constants)
        model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
        layout = Operand.dense("i8", problem.output_extents, "ndhwgk")
        run = bound_run(model, source, output, task.threads)
        return Entrant(run, lambda: output.view(np.int8), layout)


def _sliding(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
        "pads": [w.pad for w in windows] + [max(0, w.reach - w.pad - w.size) for w in windows],
    }


def aligned(array: Array, dtype: type = np.float32) -> Array:
    copy, _ = aligned_empty(array.shape, np.dtype(dtype))
    copy[...] = array
    return copy


def convolution_model(
    windows: Sequence[Window],
    groups: int,
    weights: Array,
    image_shape: Sequence[int],
    output_shape: Sequence[int],
    channels_last: bool,
) -> ModelProto:
    """`weights` is OIHW. ONNX has no channels-last convolution, so that one is transposed."""
    ends, spatial = ("planes", "sums") if channels_last else ("x", "y"), range(len(windows))
    convolution = helper.make_node(
        "Conv",
        [ends[0], "w"],
        [ends[1]],
        group=groups,
        **_sliding(windows),
    )
    there, back = (
        [0, len(windows) + 1, *(i + 1 for i in spatial)],
        [0, *(i + 2 for i in spatial), 1],
    )
    transposed = [
        helper.make_node("Transpose", ["x"], ["planes"], perm=there),
        convolution,
        helper.make_node("Transpose", ["sums"], ["y"], perm=back),
    ]
    graph = helper.make_graph(
        transposed if channels_last else [convolution],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, image_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(weights, "w")],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def bound_run(model: ModelProto, image: Array, output: Array, threads: int) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    binding.bind_cpu_input(session.get_inputs()[0].name, image)
    name = session.get_outputs()[0].name
    binding.bind_output(name, "cpu", 0, output.dtype.type, output.shape, output.ctypes.data)
    return lambda buffers=(image, output): session.run_with_iobinding(binding)  # type: ignore[misc]
