"""The programs that run an ONNX model for comparison. They share no code with our importer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, version_converter

from tilestep.passes.onnx import noise
from tilestep.passes.onnx.file import OnnxFile, needed_in_order, node_name, subgraphs_of, tensors_in
from tilestep.schedules.elements import Array

Run = Callable[[Mapping[str, Array]], list[Array]]

# For each: the positions of its operands of bytes, and those of their zero points.
INTEGER_PRODUCTS = {
    **{name: {0: 2, 3: 5} for name in ("QLinearConv", "QLinearMatMul", "QGemm")},
    **{name: {0: 2, 1: 3} for name in ("ConvInteger", "MatMulInteger")},
    "MatMulIntegerToFloat": {0: 4, 1: 5},
    "DynamicQuantizeMatMul": {1: 3},
}


@dataclass(frozen=True)
class Peer:
    name: Callable[[], str]
    open: Callable[[Any, OnnxFile], Run]  # from a model, and the file that has its weights


def _runtime_name() -> str:
    import onnxruntime

    return f"ONNX Runtime {onnxruntime.__version__}"


def _open_runtime(model: Any, file: OnnxFile) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False  # it trusts the file's notes on shapes, which may be stale
    external = filter(external_data_helper.uses_external_data, tensors_in(model.graph))
    names = list({external_data_helper.ExternalDataInfo(tensor).location for tensor in external})
    buffers = [np.memmap(file.weight_file(name), mode="r") for name in names]
    if names:  # by itself it would refuse links
        options.add_external_initializers_from_files_in_memory(
            names, buffers, list(map(len, buffers))
        )
    data = file.data if model is file.model else model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return lambda inputs, held=buffers: list(session.run(None, dict(inputs)))  # type: ignore[misc]


def _open_reference(model: Any, file: OnnxFile) -> Run:
    from onnx.reference import ReferenceEvaluator

    plain = _copy(model)
    for tensor in filter(external_data_helper.uses_external_data, tensors_in(plain.graph)):
        tensor.raw_data, tensor.data_location = file.bytes_of(tensor), onnx.TensorProto.DEFAULT
    del plain.graph.node[:]
    ordered = needed_in_order(model.graph.node, [value.name for value in model.graph.output])
    plain.graph.node.extend(node for _, node in ordered)
    evaluator = ReferenceEvaluator(plain)

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(each) for each in evaluator.run(None, dict(inputs))]

    return run


PEERS = (
    Peer(_runtime_name, _open_runtime),
    Peer(lambda: f"onnx.reference {onnx.__version__}", _open_reference),
)


def _copy(model: Any) -> Any:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def comparable_model(file: OnnxFile) -> Any:
    """The file's own model, unless it has random operators: those are given our generator."""
    if not noise.is_noisy(file.model.graph):
        return file.model
    model = _copy(file.model)
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < noise.OPSET:
        model = version_converter.convert_version(model, noise.OPSET)
    _replace_noise(model.graph)
    return model


def _replace_noise(graph: Any) -> None:
    for number, node in reversed(list(enumerate(graph.node))):
        for inner in subgraphs_of(node):
            _replace_noise(inner)
        if node.op_type in noise.NOISES:
            function = noise.noise_function(node, node_name(number, node), onnx.TypeProto())
            outside = dict(
                zip([*function.input, *function.output], [*node.input, *node.output], strict=True)
            )
            stem = node.output[0]
            for part in function.node:
                for names in (part.input, part.output):
                    names[:] = [outside.get(name, f"{stem}/{name}") for name in names]
            # The last part takes the node's place, so that the others keep their numbers.
            *before, last = function.node
            last.name = node_name(number, node)
            node.CopyFrom(last)
            graph.node.extend(before)


def fed_model(model: Any, ours: Mapping[str, Array], inputs: Mapping[str, Array]) -> Any:
    """Each node reads our values, not its neighbours', and its own become the outputs, in order."""
    fed = _copy(model)
    graph = fed.graph
    for node in graph.node:
        node.output[:] = [_theirs(name) if name in ours else name for name in node.output]
    kept = [_copy_value(value) for value in graph.input if value.name not in inputs]
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    graph.input.extend(kept)
    graph.input.extend(_infos({**inputs, **ours}))
    graph.output.extend(onnx.ValueInfoProto(name=_theirs(name)) for name in ours)
    return fed


def unsigned_result(node: Any, values: Mapping[str, Array], file: OnnxFile) -> Array | None:
    """ONNX Runtime's result for a product of bytes, with signed ones moved up by 128.

    That changes no sum. Without VNNI, its sums of unsigned times signed bytes saturate.
    """
    weights = {each.name: each for each in file.model.graph.initializer}
    if not all(name in values or name in weights for name in filter(None, node.input)):
        return None
    given = {
        position: values[name] if name in values else file.array(weights[name])
        for position, name in enumerate(node.input)
        if name
    }
    for operand, zero in INTEGER_PRODUCTS[node.op_type].items():
        given.setdefault(zero, np.zeros((), given[operand].dtype))
    inputs = {
        f"input{position}": np.asarray(x.view(np.uint8) ^ 128) if x.dtype == np.int8 else x
        for position, x in given.items()
    }
    alone = onnx.NodeProto.FromString(node.SerializeToString())
    alone.input[:] = [f"input{i}" * (i in given) for i in range(max(given) + 1)]
    graph = helper.make_graph(
        [alone], "node", _infos(inputs), [onnx.ValueInfoProto(name=node.output[0])]
    )
    model = helper.make_model(
        graph, opset_imports=file.model.opset_import, ir_version=file.model.ir_version
    )
    (result,) = _open_runtime(model, file)(inputs)
    return (result ^ 128).view(np.int8) if values[node.output[0]].dtype == np.int8 else result


def _infos(arrays: Mapping[str, Array]) -> list[Any]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]


def _copy_value(value: Any) -> Any:
    return onnx.ValueInfoProto.FromString(value.SerializeToString())


def _theirs(name: str) -> str:
    return f"{name}/by the peer"
