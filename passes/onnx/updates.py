"""Which results of a model may be given the memory of one of its inputs."""

from collections import Counter

import onnx

from tilestep.passes.onnx.file import names_read
from tilestep.passes.onnx.node import MICROSOFT

# For each operator that appends to caches: the position of each one's result, and of its input.
_CACHES = {
    ("", "Attention"): ((1, 4), (2, 5)),
    ("", "TensorScatter"): ((0, 0),),
    (MICROSOFT, "GroupQueryAttention"): ((1, 3), (2, 4)),
    (MICROSOFT, "MultiHeadAttention"): ((1, 6), (2, 7)),
    (MICROSOFT, "Attention"): ((1, 4),),
    (MICROSOFT, "QAttention"): ((1, 8),),
}


def updated_inputs(graph: onnx.GraphProto) -> dict[str, str]:
    """By the names of their results. Nothing else may need what such an input held before."""
    inputs, outputs = ([value.name for value in own] for own in (graph.input, graph.output))
    readers = (node for node in graph.node if node.domain or node.op_type != "Shape")
    reads = Counter([*outputs, *(name for node in readers for name in set(names_read(node)))])
    return {
        node.output[result]: past
        for node in graph.node
        for result, given in _CACHES.get((node.domain, node.op_type), ())
        if result < len(node.output) and given < len(node.input)
        if (past := node.input[given]) in inputs
        and reads[past] == list(node.input).count(past) == 1
    }
