"""Makes an export treat NaN and infinities as PyTorch does.

Where PyTorch has a rule, a node is respelled. Elsewhere its result is an accident of its kernels,
such as the blocks of keys that an attention skips. The model then watches what such a node reads,
and says in one more output whether PyTorch must run the call.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper

IS_FINITE = "is_finite"  # the name of that output
_MOST_SQUARES = 1e30  # so that no product of two values overflows, or outweighs a mask
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE
_PRODUCTS = "MatMul", "Gemm", "Einsum"
_VIEWS = "Cast", "Expand", "Flatten", "Reshape", "Split", "Squeeze", "Transpose", "Unsqueeze"


def mend_specials(model: onnx.ModelProto, finite: Collection[str], results: int) -> None:
    """The `finite` inputs are weights. Its outputs after so many `results` are only watched."""
    graph, fragile = _Graph(model, finite), [x.name for x in model.graph.output[results:]]
    del model.graph.output[results:]
    fragile += [name for node in graph.own for name in _fragile(graph, node)]
    watched = {x for x in map(graph.source_of, fragile) if graph.changes(x) and graph.is_float(x)}
    covered = set[str]()  # a NaN or an infinity in one of these reaches a later watch
    for node in reversed(graph.own):
        if (node.output[0] in watched or node.output[0] in covered) and _spreads(graph, node):
            covered.update(node.input)
    for node in graph.own:
        is_float = graph.changes(node.output[0]) and graph.is_float(node.input[0])
        respell = _RESPELLED.get(node.op_type) if is_float else None
        graph.nodes.append(respell(graph, node) if respell else node)
    if sums := [_squares(graph, x) for x in sorted(watched - covered)]:
        bound = graph.add("Constant", value_float=_MOST_SQUARES)
        graph.nodes.append(helper.make_node("Less", [graph.add("Sum", *sums), bound], [IS_FINITE]))
        model.graph.output.append(helper.make_tensor_value_info(IS_FINITE, TensorProto.BOOL, []))
    model.graph.ClearField("node")
    model.graph.node.extend(graph.nodes)


class _Graph:
    def __init__(self, model: onnx.ModelProto, finite: Collection[str]) -> None:
        typed = onnx.shape_inference.infer_shapes(model).graph
        self.own, self.nodes = list(typed.node), list[NodeProto]()
        self.producers = {name: node for node in self.own for name in node.output}
        self.read = {x.name for x in typed.output}.union(*(node.input for node in self.own))
        values = *typed.input, *typed.value_info, *typed.output
        self._types = {x.name: x.type.tensor_type.elem_type for x in values}
        self._changing = {x.name for x in typed.input if x.name not in finite}
        for node in self.own:
            if node.op_type not in ("Shape", "Size") and any(map(self.changes, node.input)):
                self._changing.update(filter(None, node.output))

    def changes(self, name: str) -> bool:
        return name in self._changing

    def is_float(self, name: str) -> bool:
        return (self._types.get(name) or TensorProto.FLOAT) in _FLOATS

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"special{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def upstream(self, name: str, passes: Callable[[str], bool]) -> Iterator[NodeProto]:
        """The nearest nodes of another kind than those that it passes."""
        names = [name]
        for each in names:
            if (node := self.producers.get(each)) and passes(node.op_type):
                names += [x for x in node.input if self.changes(x) and x not in names]
            elif node:
                yield node

    def source_of(self, name: str) -> str:
        """A kernel reads through views and scales, but not if they have a second reader."""
        while (node := self.producers.get(name)) and node.op_type in (*_VIEWS, "Mul"):
            sources = [x for x in node.input if self.changes(x)]
            if len(sources) != 1 or self._types.get(sources[0]) != self._types.get(name):
                break
            (name,) = sources
        return name


def _fragile(graph: _Graph, node: NodeProto) -> Sequence[str]:
    """The values that must be finite for the node to agree with PyTorch."""
    match node.op_type:
        case "Conv" | "ConvTranspose" | "BatchNormalization" | "PRelu":
            return node.input[1:]
        case "Gelu":  # on some CPUs, PyTorch's makes a NaN of an infinity
            return node.output[:]
        case "GridSample":
            return node.input[:]
        case "Resize" if _attributes(node).get("mode", b"nearest") != b"nearest":
            return node.input[:1]
        case "MaxPool" if graph.read.intersection(node.output[1:]):
            return node.input[:1]
        case kind if kind in _PRODUCTS:
            return list(_of_attention(graph, node))
    return ()


def _spreads(graph: _Graph, node: NodeProto) -> bool:
    """Whether its result is finite only if all that it reads is."""
    if node.op_type in ("Conv", "Gemm", "MatMul"):
        own = _attributes(node)
        steps = *own.get("strides", ()), *own.get("dilations", ())
        return set(steps) <= {1} and not graph.changes(node.input[1])
    return node.op_type in ("Add", "Gelu", "LayerNormalization", "Mul", "Reshape", "Transpose")


def _of_attention(graph: _Graph, mixing: NodeProto) -> Iterator[str]:
    """The queries, keys and values, if one factor comes from a softmax."""
    for shares in mixing.input:
        for node in graph.upstream(shares, (*_VIEWS, "Where").__contains__):
            if node.op_type == "Softmax":
                yield from (x for x in mixing.input if x != shares)
                for scoring in graph.upstream(node.input[0], lambda kind: kind not in _PRODUCTS):
                    yield from scoring.input[:2]


def _squares(graph: _Graph, name: str) -> str:
    """Row by row first, which threads can share."""
    wide, last = (
        graph.add("Cast", name, to=TensorProto.FLOAT),
        graph.add("Constant", value_ints=[-1]),
    )
    return graph.add("ReduceSum", graph.add("ReduceSumSquare", wide, last), keepdims=0)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _sign(graph: _Graph, node: NodeProto) -> NodeProto:
    """That of a NaN is zero."""
    (x,) = node.input
    zero = graph.add("CastLike", graph.add("Constant", value_float=0.0), x)
    return helper.make_node(
        "Where", [graph.add("IsNaN", x), zero, graph.add("Sign", x)], node.output
    )


def _clip(graph: _Graph, node: NodeProto) -> NodeProto:
    """A bound that is NaN wins."""
    x, *bounds = node.input
    if not any(map(graph.changes, bounds)):
        return node
    for kind, bound in zip(("Max", "Min"), bounds, strict=False):
        x = graph.add(kind, x, bound) if bound else x
    return helper.make_node("Identity", [x], node.output)


def _position(graph: _Graph, node: NodeProto) -> NodeProto:
    """The first NaN is both the largest and the least."""
    (x,), own = node.input, _attributes(node)
    axes = graph.add("Constant", value_ints=[own.get("axis", 0)])
    has_nan = graph.add("IsNaN", graph.add("ReduceMax", x, axes))
    marks = graph.add("CastLike", graph.add("IsNaN", x), x)
    marks = graph.add("Neg", marks) if node.op_type == "ArgMin" else marks
    return helper.make_node(
        node.op_type, [graph.add("Where", has_nan, marks, x)], node.output, **own
    )


_RESPELLED = {"Sign": _sign, "Clip": _clip, "ArgMax": _position, "ArgMin": _position}
