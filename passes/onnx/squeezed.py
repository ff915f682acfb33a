"""Squeeze without axes removes a dynamic size that turns out to be 1, but our ranks are fixed.

Such an axis stays, marked as `doubtful`. Operators whose values are the same with and without it
hand the mark on. Any other fails the call if the size is 1.
"""

from collections.abc import Sequence
from copy import copy

from tilestep.passes.onnx.language.scalars import Size, equal
from tilestep.passes.onnx.language.tensors import Tensor, require
from tilestep.passes.onnx.node import OnnxNode, Value
from tilestep.passes.onnx.operators.activations import ACTIVATIONS
from tilestep.passes.onnx.operators.arithmetic import FUNCTIONS

_BROADCASTING = {*FUNCTIONS, *ACTIVATIONS, "Div", "Pow", "Mod", "PRelu", "Clip", "Gelu", "Cast"}
_BROADCASTING |= {"Identity", "Dropout"}
_ALONG_AN_AXIS = {"Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "TopK", "Split"}
_ALONG_AN_AXIS |= {"LayerNormalization", "RMSNormalization", "LpNormalization"}


def settle(values: Sequence[Value]) -> None:
    """For readers to whom the rank matters."""
    for x in _doubtful(values):
        for axis in x.doubtful:
            complaint = "its input lost an axis, as a Squeeze without axes met a dynamic size of 1"
            require(~equal(x.shape[axis], 1), complaint)


def handed_on(node: OnnxNode, inputs: Sequence[Value], outputs: Sequence[Value]) -> Sequence[Value]:
    """The node's outputs, with the marks that follow from those of its inputs."""
    marked, axes = _doubtful(inputs), tuple[int, ...]()
    if node.kind == "Squeeze" and not node.sizes("axes", 1) and isinstance(y := outputs[0], Tensor):
        axes = tuple(axis for axis, size in enumerate(y.shape) if not isinstance(size, int))
    elif not marked:
        return outputs
    elif node.kind == "Gather" and marked == [inputs[1]]:
        axes = tuple(node.axis(node[0].rank, 0) + axis for axis in marked[0].doubtful)
    elif _keeps_axes(node, inputs):
        axes = marked[0].doubtful
    elif not _ignores_axes(node):
        settle(marked)
    return [_marked(y, axes) if isinstance(y, Tensor) else y for y in outputs]


def _doubtful(values: Sequence[Value]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and x.doubtful]


def _marked(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    result = copy(x)
    result.doubtful = axes
    return result


def _ignores_axes(node: OnnxNode) -> bool:
    if node.kind == "Reshape":
        return bool(node.get("allowzero", 0)) or 0 not in (node.sizes("shape", 1) or [])
    if node.kind.startswith("Reduce") and not node.get("noop_with_empty_axes", 0):
        return not node.sizes("axes", 1) and not node.get("keepdims", 1)
    return node.kind == "Size"


def _keeps_axes(node: OnnxNode, inputs: Sequence[Value]) -> bool:
    """Neither the operator nor its other inputs may reach past the last axes, which are sure."""
    first, *rest = marked = _doubtful(inputs)
    sure = first.rank - 1 - first.doubtful[-1]
    others = max((x.rank for x in inputs if isinstance(x, Tensor) and x not in marked), default=0)
    if node.kind in _BROADCASTING:
        are_alike = all((x.shape, x.doubtful) == (first.shape, first.doubtful) for x in rest)
        return are_alike and others <= sure
    if marked != [inputs[0]]:
        return False
    if node.kind in ("QuantizeLinear", "DequantizeLinear"):
        return node[1].size == 1
    if node.kind == "MatMul":
        return others == 2 and sure >= 1
    axes = _axes_of(node)
    sure += len(axes) * (node.kind == "Unsqueeze")
    return bool(axes) and all(axis in range(-sure, 0) for axis in axes) and others <= sure


def _axes_of(node: OnnxNode) -> Sequence[Size]:
    if node.kind.startswith(("Reduce", "Squeeze", "Unsqueeze")):
        return node.sizes("axes", 1) or []
    if node.kind not in _ALONG_AN_AXIS:
        return []
    starts_first = node.kind in ("ArgMax", "ArgMin", "Split") or node.opset < 13
    return [node.get("axis", 0 if starts_first else -1)]
