"""Makes an export treat NaN and infinities as PyTorch does.

Where PyTorch has a rule, a node is respelled. Elsewhere its result is an accident of its kernels,
such as the blocks of keys that an attention skips. The model then watches what such a node reads,
and says in one more output whether PyTorch must run the call.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from tilestep.schedules.elements import Array

_WATCH = "watch"  # how the name of such an output starts
_MOST_SQUARES = 1e30  # so that no product of two values overflows, or outweighs a mask
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE
_PRODUCTS = "MatMul", "Gemm", "Einsum"
_VIEWS = "Cast", "Expand", "Flatten", "Reshape", "Split", "Squeeze", "Transpose", "Unsqueeze"
_TAME = *_VIEWS, "Add", "Concat", "Gelu", "Mul", "Neg", "Slice"  # moderate values stay finite


def is_trusted(results: Mapping[str, Array]) -> bool:
    watches = (x for name, x in results.items() if name.startswith(_WATCH))
    return all(x if x.dtype == bool else np.vdot(x, x) < _MOST_SQUARES for x in watches)


def mend_specials(
    model: onnx.ModelProto, finite: Collection[str], results: int, *, can_sum: bool
) -> None:
    """The `finite` inputs are weights. Its outputs after so many `results` are only watched.

    Unless it `can_sum`, as on a GPU, it gives the watched values themselves.
    """
    graph, fragile = _Graph(model, finite), [x.name for x in model.graph.output[results:]]
    del model.graph.output[results:]
    fragile += [name for node in graph.own for name in _fragile(graph, node)]
    watched = {x for name in fragile for x in _sources(graph, name) if graph.is_changing_float(x)}
    covered = set[str]()  # a NaN or an infinity in one of these reaches a later watch
    for node in reversed(graph.own):
        if (node.output[0] in watched or node.output[0] in covered) and _spreads(graph, node):
            covered.update(node.input)
    for node in graph.own:
        is_odd = node.op_type in _RESPELLED and any(map(graph.is_changing_float, node.input))
        graph.nodes.append(_RESPELLED[node.op_type](graph, node) if is_odd else node)
    watches = sorted(watched - covered)
    if watches and can_sum:
        total = graph.add("Sum", *[_squares(graph, x) for x in watches])
        watches = [graph.add("Less", total, graph.add("Constant", value_float=_MOST_SQUARES))]
    for number, x in enumerate(watches):
        graph.nodes.append(helper.make_node("Identity", [x], [name := f"{_WATCH}{number}"]))
        kind = TensorProto.BOOL if can_sum else TensorProto.FLOAT
        model.graph.output.append(
            helper.make_tensor_value_info(name, kind, [] if can_sum else None)
        )
    model.graph.ClearField("node")
    model.graph.node.extend(graph.nodes)


class _Graph:
    def __init__(self, model: onnx.ModelProto, finite: Collection[str]) -> None:
        typed = onnx.shape_inference.infer_shapes(model).graph
        self.own, self.nodes = list(typed.node), list[NodeProto]()
        self.producers = {name: node for node in self.own for name in node.output}
        self.read = {x.name for x in typed.output}.union(*(node.input for node in self.own))
        values = *typed.input, *typed.value_info, *typed.output
        self.types = {x.name: x.type.tensor_type.elem_type for x in values}
        self._changing = {x.name for x in typed.input if x.name not in finite}
        for node in self.own:
            if node.op_type not in ("Shape", "Size") and any(map(self.changes, node.input)):
                self._changing.update(filter(None, node.output))

    def changes(self, name: str) -> bool:
        return name in self._changing

    def is_changing_float(self, name: str) -> bool:
        return self.changes(name) and (self.types.get(name) or TensorProto.FLOAT) in _FLOATS

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"special{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def upstream(self, name: str, passes: Callable[[str], bool]) -> Iterator[tuple[str, NodeProto]]:
        """The nearest values from other kinds of nodes than it passes. An input's node is blank."""
        names = [name]
        for each in names:
            if (node := self.producers.get(each)) and passes(node.op_type):
                names += [x for x in node.input if self.changes(x) and x not in names]
            else:
                yield each, node or NodeProto()


def _fragile(graph: _Graph, node: NodeProto) -> list[str]:
    """The values that must be finite for the node to agree with PyTorch."""
    inputs = list(node.input)
    match node.op_type:
        case "Conv" | "ConvTranspose" | "BatchNormalization" | "PRelu":
            return inputs[1:]
        case "Gelu":  # on some CPUs, PyTorch's makes a NaN of an infinity
            return list(node.output)
        case "GridSample":
            return inputs
        case "Resize" if _attributes(node).get("mode", b"nearest") != b"nearest":
            return inputs[:1]
        case "MaxPool" if graph.read.intersection(node.output[1:]):
            return inputs[:1]
    return list(_of_attention(graph, node)) if node.op_type in _PRODUCTS else []


def _sources(graph: _Graph, name: str) -> list[str]:
    """What to watch in its place, as a second reader would keep a view or a scale from fusing."""

    def origins(name: str, *kinds: str) -> dict[str, NodeProto]:
        found = dict(graph.upstream(name, kinds.__contains__))
        is_wide = {graph.types.get(x) for x in (name, *found)} == {TensorProto.FLOAT}
        return found if is_wide else {}  # as any step may overflow in f16

    # Queries, keys and values mostly come from one input of their layers.
    sources: list[str] = []
    for x, node in origins(name, *_TAME).items():
        if node.op_type in _PRODUCTS and _spreads(graph, node):
            sources += origins(node.input[0], "Reshape") or node.input[:1]
        elif node.op_type in ("", "Cos", "Sin"):
            sources.append(x)
        else:
            near = list(origins(name, *_VIEWS, "Mul"))
            return near if len(near) == 1 else [name]
    return sources or [name]


def _spreads(graph: _Graph, node: NodeProto) -> bool:
    """Whether its result is finite only if all that it reads is."""
    if node.op_type in ("Conv", "Gemm", "MatMul") or node.op_type.endswith("Normalization"):
        own = _attributes(node)
        steps = *own.get("strides", ()), *own.get("dilations", ())
        return set(steps) <= {1} and not any(map(graph.changes, node.input[1:]))
    return node.op_type in ("Add", "Gelu", "Mul", "Reshape", "Transpose")


def _of_attention(graph: _Graph, mixing: NodeProto) -> Iterator[str]:
    """The queries, keys and values, if one factor comes from a softmax."""
    for shares in mixing.input:
        for _, node in graph.upstream(shares, (*_VIEWS, "Where").__contains__):
            if node.op_type == "Softmax":
                yield from (x for x in mixing.input if x != shares)
                for _, scoring in graph.upstream(node.input[0], lambda kind: kind not in _PRODUCTS):
                    yield from scoring.input[:2]


def _squares(graph: _Graph, name: str) -> str:
    """Row by row first, which threads can share."""
    last, node = graph.add("Constant", value_ints=[-1]), graph.producers.get(name)
    if node and node.op_type == "LayerNormalization" and _spreads(graph, node):
        name = graph.add("Gather", name, last, axis=-1)  # a row is spoiled wholly or not at all
    wide = graph.add("Cast", name, to=TensorProto.FLOAT)
    rows = graph.add("Expand", wide, graph.add("Constant", value_ints=[1]))  # also of a scalar
    return graph.add("ReduceSum", graph.add("ReduceSumSquare", rows, last), keepdims=0)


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
