"""Lowers a graph node by node. Functions, the model's and the standard's, are expanded in place."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from tilestep.passes.onnx import halves, noise, operators, squeezed  # noqa: F401  (it fills the table)
from tilestep.passes.onnx.file import OnnxFile, needed_in_order, node_name, type_proto
from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.onnx.language.tensors import Tensor, constant
from tilestep.passes.onnx.language.writer import current_writer
from tilestep.passes.onnx.node import OPERATORS, OnnxNode, Value
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_ONNX_NODES

# What an operator's code raises on inputs of the wrong number, rank or kind.
MALFORMED = (LookupError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError)


class UnsupportedNode(InputError):
    """The importer cannot take a node, which another runtime may still run."""


@dataclass(frozen=True)
class Scope:
    values: MutableMapping[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]  # of the node whose function this is
    caller: str = ""  # the name of that node, if the function is not the model's own
    depth: int = 0


class Lowerer:
    def __init__(self, file: OnnxFile, model: onnx.ModelProto) -> None:
        """`model` has the nodes, and the file their weights."""
        self._file, self._model = file, model
        self._arrays: dict[int, tuple[onnx.TensorProto, Array]] = {}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._count = 0

    def lower(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        """Every value of the main graph that its outputs need, by name."""
        scope = Scope(dict(inputs), _opsets(self._model.opset_import), {})
        self._graph(self._model.graph, self._file.model.graph, scope)
        return dict(scope.values)

    def _graph(self, graph: onnx.GraphProto, weights: onnx.GraphProto, scope: Scope) -> list[Value]:
        for tensor in weights.initializer:
            scope.values[tensor.name] = constant(self._array(tensor))
        for sparse in weights.sparse_initializer:
            scope.values[sparse.values.name] = constant(self._dense(sparse))
        return self._nodes(graph.node, [value.name for value in graph.output], scope)

    def _subgraph(
        self, graph: onnx.GraphProto, around: Scope, inputs: Sequence[Value]
    ) -> list[Value]:
        own = dict(zip((value.name for value in graph.input), inputs, strict=False))
        scope = replace(around, values=ChainMap(own, around.values), depth=around.depth + 1)
        squeezed.settle(outputs := self._graph(graph, graph, scope))
        return outputs

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], results: Sequence[str], scope: Scope
    ) -> list[Value]:
        writer = current_writer()
        around = writer.location
        for number, proto in needed_in_order(nodes, results):
            name = writer.location = scope.caller or node_name(number, proto)
            try:
                scope.values.update(zip(proto.output, self._node(proto, scope), strict=False))
            except InputError:
                raise
            except (Refusal, *MALFORMED) as error:
                cause = str(error) if isinstance(error, Refusal) else f"it is malformed ({error!r})"
                if scope.caller:
                    raise Refusal(cause) from error
                raise UnsupportedNode(
                    f"{self._file.name}: cannot import the operator {proto.op_type} of node "
                    f"{name!r}: {cause}"
                ) from error
        writer.location = around
        return [_look_up(name, scope) if name else None for name in results]

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> Sequence[Value]:
        # The file's own count cannot know how often a loop's body is lowered again.
        self._count += not scope.caller
        if self._count > MOST_ONNX_NODES:
            raise Refusal(f"the model has more nodes than the limit of {MOST_ONNX_NODES:,}")
        domain = _domain(proto.domain)
        inputs = [_look_up(name, scope) if name else None for name in proto.input]
        attributes = dict(_bound_attributes(proto.attribute, scope))
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, inputs, defaults | attributes, scope, scope.caller)
        opset = scope.opsets.get(domain, 1)
        if not domain and opset > onnx.defs.onnx_opset_version():
            raise Refusal(f"its opset {opset} is newer than the installed onnx package knows")
        schema = _schema(proto.op_type, opset, domain)
        defaults = _defaults(proto.op_type, opset, domain)
        if (domain, proto.op_type) not in OPERATORS:
            bound = helper.make_node(proto.op_type, proto.input, proto.output, domain=domain)
            bound.attribute.extend(attributes.values())
            function = _standard_function(bound, schema, opset, inputs)
            location = current_writer().location
            return self._call(function, inputs, defaults | attributes, scope, location)
        values = {name: self._attribute(each, scope) for name, each in attributes.items()}
        operands = halves.unrounded(proto.op_type, inputs, schema)
        node = OnnxNode(proto.op_type, opset, operands, values, proto.output)
        result = OPERATORS[domain, proto.op_type](node)
        for name in values.keys() - node.read - {"consumed_inputs"}:
            if name not in defaults or values[name] != self._attribute(defaults[name], scope):
                raise Refusal(f"its attribute {name} = {values[name]!r:.60} is not supported")
        outputs = result if isinstance(result, tuple) else (result,)
        if any(proto.output[len(outputs) :]):
            raise Refusal(f"only its first {len(outputs)} outputs are supported")
        rounded = [halves.rounded(value, i, inputs, schema) for i, value in enumerate(outputs)]
        return squeezed.handed_on(node, inputs, rounded)

    def _call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value],
        attributes: Mapping[str, AttributeProto],
        around: Scope,
        caller: str,
    ) -> list[Value]:
        values: dict[str, Value] = dict.fromkeys(function.input)
        values.update(zip(function.input, inputs, strict=False))
        opsets = {**around.opsets, **_opsets(function.opset_import)}
        scope = Scope(values, opsets, attributes, caller, around.depth + 1)
        made = {*function.input, *(name for node in function.node for name in node.output)}
        return self._nodes(function.node, [n if n in made else "" for n in function.output], scope)

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> object:
        """A graph becomes a function from its inputs to its outputs."""
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
            case AttributeProto.TENSOR:
                return self._array(value)
            case AttributeProto.SPARSE_TENSOR:
                return self._dense(value)
            case AttributeProto.GRAPH:
                return partial(self._subgraph, value, scope)
        return value

    def _array(self, tensor: onnx.TensorProto) -> Array:
        if id(tensor) not in self._arrays:
            self._arrays[id(tensor)] = tensor, self._file.array(tensor)  # held, so its id stays
        return self._arrays[id(tensor)][1]

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self._array(sparse.values), self._array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        places = np.unravel_index(indices, dense.shape) if indices.ndim == 1 else (*indices.T,)
        dense[places] = values
        return dense


def _look_up(name: str, scope: Scope) -> Value:
    if name not in scope.values:
        raise Refusal(f"nothing defines the value {name!r}")
    return scope.values[name]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _bound_attributes(
    attributes: Iterable[AttributeProto], scope: Scope
) -> Iterable[tuple[str, AttributeProto]]:
    for attribute in attributes:
        if not attribute.ref_attr_name:
            yield attribute.name, attribute
        elif attribute.ref_attr_name in scope.attributes:
            renamed = AttributeProto()
            renamed.CopyFrom(scope.attributes[attribute.ref_attr_name])
            renamed.name = attribute.name
            yield attribute.name, renamed


@cache
def _schema(kind: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(kind, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def _defaults(kind: str, opset: int, domain: str) -> dict[str, AttributeProto]:
    schema = _schema(kind, opset, domain)
    attributes = schema.attributes.items() if schema else ()
    return {name: each.default_value for name, each in attributes if each.default_value.type}


def _standard_function(
    proto: onnx.NodeProto, schema: Any, opset: int, inputs: Sequence[Value]
) -> onnx.FunctionProto:
    """The definition of an operator by others, for the types at hand."""
    if proto.domain == noise.DOMAIN:
        return noise.definition(proto)
    text = b""
    if schema and schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        types = [
            type_proto(x.dtype, x.shape).SerializeToString() if isinstance(x, Tensor) else b""
            for x in inputs
        ]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, proto.SerializeToString(), types
            )
        except RuntimeError as error:
            raise Refusal(str(error)) from None
    elif schema and schema.has_function:
        version = _nearest(schema.function_opset_versions, opset)
        text = schema.get_function_with_opset_version(version)
    if not text:
        raise Refusal(f"this operator{f' of {proto.domain}' * bool(proto.domain)} is not supported")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
