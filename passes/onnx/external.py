"""Which tensors of an ONNX model go to a file of weights, and which of those may be replaced."""

from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256

import numpy as np
import onnx

from tilestep.passes.graph.late import ExternalWeights
from tilestep.passes.onnx.file import OnnxFile, names_read, nodes_in, subgraphs_of, tensors_in

# The first input of each that settles sizes or bounds, and that the importer must therefore know.
_SETTINGS = {"Resize": 1, "Upsample": 1, "Range": 0, "Clip": 1, "Pad": 1, "Pow": 1, "OneHot": 1}
_SETTINGS |= {"NonMaxSuppression": 2, "Dropout": 1}
_QUANTISED = "Quant", "quant", "QLinear", "QGemm", "QAttention", "Integer", "NBits"
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


def external_weights(file: OnnxFile) -> ExternalWeights:
    """The file holds every initialiser, and each `Constant` node that looks like a weight."""
    graph, settings = file.model.graph, _settings(file)
    stored = {x.name: x for x in graph.initializer if x.data_type != x.STRING}
    weights = {
        name: tensor
        for name, tensor in (*stored.items(), *_constant_nodes(graph))
        if tensor.data_type in _FLOATS and tensor.dims and all(tensor.dims)
        if name not in settings
    }
    tensors = {name: file.array(tensor) for name, tensor in (stored | weights).items()}
    replaceable = frozenset(name for name in weights if np.isfinite(tensors[name]).all())
    return ExternalWeights(tensors, replaceable, _structure(file, set(tensors)))


def without(file: OnnxFile, names: frozenset[str]) -> OnnxFile:
    """Nothing in it defines these names. Its other nodes keep their numbers."""
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    for place in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[place].name in names:
            del model.graph.initializer[place]
    for node in model.graph.node:
        if names.intersection(node.output):
            node.output[0] = ""
            del node.attribute[:]
    return replace(file, data=model.SerializeToString())


def _constant_nodes(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for node in graph.node:
        if node.op_type == "Constant" and node.output and not node.domain:
            yield from ((node.output[0], each.t) for each in node.attribute if each.HasField("t"))


def _read_as_settings(node: onnx.NodeProto) -> list[str]:
    is_quantised = any(word in node.op_type for word in _QUANTISED)
    leaves_floats = any(each.name == "to" and each.i not in _FLOATS for each in node.attribute)
    first = 0 if is_quantised or leaves_floats else _SETTINGS.get(node.op_type, len(node.input))
    return [name for name in node.input[first:] if name]


def _settings(file: OnnxFile) -> set[str]:
    """The values from which, with the inputs' sizes alone, some node's setting is computed."""
    nodes = file.model.graph.node
    reads = [[] if node.op_type in ("Shape", "Size") else names_read(node) for node in nodes]
    readers: dict[str, list[str]] = {}
    sources: dict[str, list[str]] = {}
    for node, names in zip(nodes, reads, strict=True):
        sources |= dict.fromkeys(node.output, names)
        for name in names:
            readers.setdefault(name, []).extend(filter(None, node.output))
    data = _reached([each.name for each in file.inputs], readers)
    starts = (name for node in nodes_in(file.model.graph) for name in _read_as_settings(node))
    return _reached([name for name in starts if name not in data], sources)


def _reached(pending: list[str], links: dict[str, list[str]]) -> set[str]:
    found: set[str] = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += links.get(name, [])
    return found


def _structure(file: OnnxFile, stored: set[str]) -> str:
    """Of all that a file of weights does not hold. The names of nodes and results do not count."""
    graph, digest = file.model.graph, sha256()
    numbers = {each.name: number for number, each in enumerate(file.inputs)}
    for node in (each for each in graph.node if not stored.intersection(each.output)):
        inputs = [numbers.get(name, name) for name in node.input]
        numbers |= {name: len(numbers) + i for i, name in enumerate(node.output) if name}
        digest.update(repr((node.domain, node.op_type, inputs)).encode())
        for attribute in sorted(node.attribute, key=lambda each: each.name):
            if attribute.HasField("t") and attribute.t.data_type != attribute.t.STRING:
                array = file.array(attribute.t)
                digest.update(f"{attribute.name}{array.dtype}{array.shape}".encode())
                digest.update(array.tobytes())
            else:
                digest.update(attribute.SerializeToString())
        for tensor in (x for inner in subgraphs_of(node) for x in tensors_in(inner)):
            digest.update(file.bytes_of(tensor) if tensor.external_data else b"")
    digest.update(repr([numbers.get(each.name, each.name) for each in graph.output]).encode())
    for part in (*file.model.functions, *graph.sparse_initializer, *file.model.opset_import):
        digest.update(part.SerializeToString())
    return digest.hexdigest()[:32]
