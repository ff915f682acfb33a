"""The random operators, defined by a generator that follows a key and keeps no state.

Each call has a new key. A node, a function's call and a loop's trip each add a number of their own
to it, and an element's random number is a hash of that sum and its position. The key is a pair: a
node with a `seed` attribute takes the first, which leaves out the call's entropy.

`keyed` hands the key to every random node, and `definition` spells such a node by others. For a
check, `with_our_generator` also spells the hash by standard operators.
"""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, inliner, numpy_helper, shape_inference, version_converter

from tilestep.passes.onnx.file import Body, node_name, nodes_in, subgraphs_of
from tilestep.passes.onnx.language.elements import F32
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import Scalar, apply, cast, flat_position, lift
from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.passes.onnx.node import OnnxNode, operator, sizes_in

DOMAIN = "tilestep"  # of the nodes that have been given a key
KEY = "tilestep/key"
_RANDOM = "Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"  # and their forms with Like
_SQUARES_KEY = 0xC8E4FD154CE32F6D
_U64 = np.dtype(np.uint64)
_BITS = 23  # of a uniform number, whose midpoints are then exact in f32
_OPSET, _CAST_LIKE_OPSET = 11, 15


@operator("Uniform", domain=DOMAIN)
def uniform(node: OnnxNode) -> Tensor:
    """Between 0 and 1, from Widynski's counter-based generator "Squares" (arXiv:2004.06278)."""
    shape, start = sizes_in(node[0]), node[1].only()

    def element(*place: Scalar) -> Scalar:
        key, position = lift(_SQUARES_KEY, _U64), flat_position(place, shape)
        x = y = (cast(start, _U64) + cast(position, _U64)) * key
        for addend in (y, y + key, y):
            x = x * x + addend
            x = apply("shift_right", x, 32) | apply("shift_left", x, 32)
        step = apply("shift_right", x * x + y + key, 64 - _BITS)
        return (cast(step, F32) + 0.5) * 2.0**-_BITS

    return compute(shape, element, F32)


class _Nodes(list[onnx.NodeProto]):
    """Calling it adds a node. An input that is no name becomes a constant."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers

    def name(self) -> str:
        return f"tilestep/{next(self._numbers)}"

    def __call__(self, kind: str, *inputs: ArrayLike, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.append(helper.make_node(kind, names, [name := self.name()], **attributes))
        return name

    def constant(self, value: ArrayLike) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return self("Constant", value=numpy_helper.from_array(array))

    def uniform(self, shape: str, start: str) -> str:
        return self("Uniform", shape, start, domain=DOMAIN)

    def cast_like(self, value: str, like: str) -> str:
        return self("CastLike", value, like)


class _StandardNodes(_Nodes):
    """For other programs to run. `types` stands in for CastLike in an opset that lacks it."""

    def __init__(self, numbers: Iterator[int], types: Mapping[str, int] | None) -> None:
        super().__init__(numbers)
        self._types = types

    def uniform(self, shape: str, start: str) -> str:
        def shifted(x: str, bits: int, direction: str) -> str:
            unsigned = self("Cast", x, to=TensorProto.UINT64)
            moved = self("BitShift", unsigned, np.uint64(bits), direction=direction)
            return self("Cast", moved, to=TensorProto.INT64)

        positions = self("Range", 0, self("ReduceProd", shape, keepdims=0), 1)
        key = _SQUARES_KEY - 2**64
        x = y = self("Mul", self("Add", positions, start), key)
        z = self("Add", y, key)
        for addend in (y, z, y):
            x = self("Add", self("Mul", x, x), addend)
            x = self("Add", shifted(x, 32, "RIGHT"), shifted(x, 32, "LEFT"))
        step = shifted(self("Add", self("Mul", x, x), z), 64 - _BITS, "RIGHT")
        middle = self("Add", self("Cast", step, to=TensorProto.FLOAT), 0.5)
        return self("Reshape", self("Mul", middle, 2.0**-_BITS), shape)

    def cast_like(self, value: str, like: str) -> str:
        if self._types is None:
            return super().cast_like(value, like)
        return self("Cast", value, to=self._types.get(like) or TensorProto.FLOAT)


def _salt(*identity: object) -> int:
    return int.from_bytes(sha256(repr(identity).encode()).digest()[:8], "little", signed=True) | 1


def _draw(add: _Nodes, node: onnx.NodeProto) -> list[str]:
    """Adds the nodes that compute a keyed node, and returns their outputs."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    kind, inputs = node.op_type, list(node.input) + [""] * 3
    key, x, ratio, is_training = inputs[:4]
    salt = _salt(float(given["seed"])) if "seed" in given else given["salt"]
    start = add("Add", add("Gather", key, int("seed" not in given)), salt)
    if kind == "Multinomial":  # the class whose logit is largest with Gumbel's noise
        samples = np.array([given.get("sample_size", 1)], np.int64)
        unit = add.uniform(add("Concat", samples, add("Shape", x), axis=0), start)
        logits = add("Cast", add("LogSoftmax", x, axis=1), to=TensorProto.FLOAT)
        scores = add("Sub", logits, add("Log", add("Neg", add("Log", unit))))
        classes = add("Transpose", add("ArgMax", scores, axis=2, keepdims=0))
        return [add("Cast", classes, to=given.get("dtype", TensorProto.INT32))]
    shape = add("Shape", x) if x else add.constant(np.array(given["shape"], np.int64))
    result = add.uniform(shape, start)
    if kind == "Dropout":
        dropped = add("Where", is_training, add("Cast", ratio or 0.5, to=TensorProto.FLOAT), 0.0)
        mask = add("Greater", result, dropped)
        scale = add("Where", mask, add("Reciprocal", add("Sub", 1.0, dropped)), 0.0)
        return [add("Mul", x, add.cast_like(scale, x)), mask]
    if kind == "Bernoulli":
        result = add("Less", result, add("Cast", x, to=TensorProto.FLOAT))
    elif "Normal" in kind:  # by Box and Muller
        angle = add("Mul", add.uniform(shape, add("Add", start, _salt("angle"))), 2 * np.pi)
        unit = add("Mul", add("Sqrt", add("Mul", add("Log", result), -2.0)), add("Cos", angle))
        result = add("Add", add("Mul", unit, given.get("scale", 1.0)), given.get("mean", 0.0))
    else:
        low = given.get("low", 0.0)
        result = add("Add", add("Mul", result, given.get("high", 1.0) - low), low)
    if x and "dtype" not in given:
        return [add.cast_like(result, x)]
    return [add("Cast", result, to=given.get("dtype", TensorProto.FLOAT))]


def definition(node: onnx.NodeProto) -> onnx.FunctionProto:
    """Of a keyed node, as a function."""
    outputs = _draw(nodes := _Nodes(count(-1, -1)), node)
    opsets = [helper.make_opsetid("", _CAST_LIKE_OPSET)]
    return onnx.FunctionProto(input=node.input, output=outputs, node=nodes, opset_import=opsets)


def _false_constants(body: Body) -> set[str]:
    tensors = [(each.name, each) for each in getattr(body, "initializer", ())]
    tensors += [
        (n.output[0], a.t) for n in body.node if n.op_type == "Constant" for a in n.attribute
    ]
    return {
        name
        for name, tensor in tensors
        if tensor.data_type == TensorProto.BOOL and not tensor.external_data
        if not (any(tensor.raw_data) or any(tensor.int32_data))
    }


def _may_draw(node: onnx.NodeProto) -> bool:
    has_mode = node.op_type == "Dropout" and any(node.input[2:])
    return node.domain in ("", "ai.onnx") and (node.op_type.startswith(_RANDOM) or has_mode)


class _Keying:
    def __init__(self, functions: Sequence[onnx.FunctionProto]) -> None:
        self.numbers = count()
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._draws: dict[tuple[str, str, str], bool] = {}  # of the functions that have been keyed

    def hand_down(
        self, body: Body, key: str, off: set[str], first: Sequence[onnx.NodeProto] = ()
    ) -> bool:
        """Changes a graph or a function, if it draws. The `first` nodes compute the key.

        `off` are the names of constants that turn a Dropout off.
        """
        nodes, draws, off = list(first), False, off | _false_constants(body)
        for number, node in enumerate(body.node):
            node.name, add = node_name(number, node), _Nodes(self.numbers)
            if self._give_key(node, key, off, add):
                nodes, draws = nodes + add, True
            nodes.append(node)
        if draws:
            _set_nodes(body, nodes)
        return draws

    def _give_key(self, node: onnx.NodeProto, key: str, off: set[str], add: _Nodes) -> bool:
        salt = _salt(node.op_type, *node.output)
        if _may_draw(node) and off.isdisjoint(node.input[2:]):
            node.domain = DOMAIN
            node.input.insert(0, key)
            node.attribute.append(helper.make_attribute("salt", salt))
            return True
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            if draws := self._function_draws(function):
                node.input.insert(0, add("Add", key, salt))
            return draws
        inner = [self._graph_draws(node, graph, key, off, add) for graph in subgraphs_of(node)]
        return any(inner)

    def _function_draws(self, function: onnx.FunctionProto) -> bool:
        name = function.domain, function.name, function.overload
        if name not in self._draws:
            self._draws[name] = False  # in case it calls itself
            if self.hand_down(function, KEY, set()):
                self._draws[name] = True
                function.input.insert(0, KEY)
        return self._draws[name]

    def _graph_draws(
        self, node: onnx.NodeProto, graph: onnx.GraphProto, key: str, off: set[str], add: _Nodes
    ) -> bool:
        first, trip, salt = _Nodes(self.numbers), add.name(), _salt(node.op_type, *node.output)
        own = first("Add", key, salt)
        if node.op_type == "Loop" and graph.input:
            trip = graph.input[0].name
        if node.op_type in ("Loop", "Scan"):
            own = first("Add", own, first("Mul", trip, salt))
        following = first("Add", trip, 1) if node.op_type == "Scan" else ""
        if (draws := self.hand_down(graph, own, off, first)) and following:
            # A Scan tells its body no trip, so a new state counts them.
            for values, name in ((graph.input, trip), (graph.output, following)):
                values.insert(0, helper.make_tensor_value_info(name, TensorProto.INT64, []))
            node.input.insert(0, add.constant(0))
            node.output.insert(0, add.name())
        return draws


def _set_nodes(body: Body, nodes: Sequence[onnx.NodeProto]) -> None:
    copy = onnx.GraphProto(node=nodes)
    del body.node[:]
    body.node.extend(copy.node)


def keyed(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if nothing in it draws. Else its nodes and functions, which now read the value KEY."""
    if not any(_may_draw(n) for body in (model.graph, *model.functions) for n in nodes_in(body)):
        return None
    graph = onnx.GraphProto(node=model.graph.node, output=model.graph.output)
    copy = onnx.ModelProto(graph=graph, functions=model.functions, opset_import=model.opset_import)
    copy.ir_version = model.ir_version
    draws = _Keying(copy.functions).hand_down(copy.graph, KEY, _false_constants(model.graph))
    return copy if draws else None


def with_our_generator(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy in standard operators that draws as we do after `seed(0)`."""
    if (bare := keyed(model)) is None:
        return model
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < _OPSET:
        return with_our_generator(version_converter.convert_version(model, _OPSET))
    types = None
    if opset < _CAST_LIKE_OPSET:
        types = dict(_types_in(shape_inference.infer_shapes(model).graph))
    if bare.functions:
        bare = inliner.inline_local_functions(bare)
    _spell_out(bare.graph, count(-1, -1), types)
    key = helper.make_node("Constant", [], [KEY], value=numpy_helper.from_array(np.zeros(2, "i8")))
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _set_nodes(copy.graph, [key, *bare.graph.node])
    del copy.functions[:], copy.opset_import[:]
    copy.functions.extend(bare.functions)
    copy.opset_import.extend(bare.opset_import)
    return copy


def _types_in(graph: onnx.GraphProto) -> Iterator[tuple[str, int]]:
    for each in (graph, *(inner for node in nodes_in(graph) for inner in subgraphs_of(node))):
        yield from ((tensor.name, tensor.data_type) for tensor in each.initializer)
        for value in (*each.input, *each.value_info, *each.output):
            yield value.name, value.type.tensor_type.elem_type


def _spell_out(
    graph: onnx.GraphProto, numbers: Iterator[int], types: Mapping[str, int] | None
) -> None:
    nodes = _StandardNodes(numbers, types)
    for node in graph.node:
        for inner in subgraphs_of(node):
            _spell_out(inner, numbers, types)
        if node.domain == DOMAIN:
            pairs = zip(_draw(nodes, node), node.output, strict=False)
            nodes += [helper.make_node("Identity", [own], [name]) for own, name in pairs if name]
        else:
            nodes.append(node)
    _set_nodes(graph, nodes)
