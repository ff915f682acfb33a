"""Counts what a model's functions and subgraphs expand to, without expanding them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx
from onnx import AttributeProto

from tilestep.passes.onnx.language.elements import Refusal
from tilestep.schedules.limits import MOST_GRAPH_NESTING, MOST_ONNX_NODES

_TOO_MANY = f"it has more nodes than the limit of {MOST_ONNX_NODES:,}, with its functions expanded"
TOO_DEEP = f"graphs and functions nest deeper than the limit of {MOST_GRAPH_NESTING}"


@dataclass
class _Extent:
    nodes: int = 0
    depth: int = 0
    # How often it runs each graph that its function is given as an attribute.
    uses: Counter[str] = field(default_factory=Counter)

    def include(self, inner: "_Extent", times: int) -> None:
        self.nodes += times * inner.nodes
        self.depth = max(self.depth, 1 + inner.depth)
        self.uses.update({name: times * count for name, count in inner.uses.items()})


def check_expansion(model: onnx.ModelProto) -> None:
    """Raises a Refusal for a model past the limits. Each function is read once."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    known: dict[tuple[str, str, str], _Extent] = {}

    def extent_of(nodes: Sequence[onnx.NodeProto], depth: int) -> _Extent:
        extent = _Extent(len(nodes))
        for node in nodes:
            if depth + extent.depth > MOST_GRAPH_NESTING or extent.nodes > MOST_ONNX_NODES:
                break
            attributes, called = {each.name: each for each in node.attribute}, None
            if function := functions.get(key := (node.domain, node.op_type, node.overload)):
                called = known[key] = known.get(key) or extent_of(function.node, depth + 1)
                extent.include(_Extent(called.nodes, called.depth), 1)
                attributes = {each.name: each for each in function.attribute_proto} | attributes
            for name, attribute in attributes.items():
                times = 1 if called is None else called.uses[name]
                if attribute.ref_attr_name:
                    extent.uses[attribute.ref_attr_name] += times
                elif attribute.type == AttributeProto.GRAPH and times:
                    extent.include(extent_of(attribute.g.node, depth + 1), times)
        if depth + extent.depth > MOST_GRAPH_NESTING:
            raise Refusal(TOO_DEEP)
        if extent.nodes > MOST_ONNX_NODES:
            raise Refusal(_TOO_MANY)
        return extent

    extent_of(model.graph.node, 0)
