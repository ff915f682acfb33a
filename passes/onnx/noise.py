"""The random operators, as ONNX functions that hash each element's position.

A library keeps no state, so it draws the same numbers in every call. The check puts these
functions into the model that it compares with, whose own generator no other program can follow.
"""

from typing import Any
from zlib import crc32

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from tilestep.passes.onnx.file import node_name, subgraphs_of

NOISES = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PRIME = 2**31 - 1  # whose square fits 64 bits
_STEPS = 2**23  # of a uniform number: its midpoints are exact in f32
_ROUNDS = 4
OPSET = 11


def is_noisy(graph: Any) -> bool:
    return any(n.op_type in NOISES or any(map(is_noisy, subgraphs_of(n))) for n in graph.node)


def noise_function(node: Any, name: str, like: Any) -> Any:
    """`like` is the type of the node's input, if that is known."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    seeds = np.random.default_rng(crc32(f"{given.get('seed', name)}".encode()))
    nodes: list[Any] = []

    def add(kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [
            each if isinstance(each, str) else add("Constant", value=numpy_helper.from_array(each))
            for each in (each if isinstance(each, str) else np.asarray(each) for each in inputs)
        ]
        nodes.append(helper.make_node(kind, names, [f"noise{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    is_like = node.op_type.endswith("Like")
    shape = add("Shape", "like") if is_like else add("Identity", np.array(given["shape"], np.int64))
    count = add("ReduceProd", shape, keepdims=0)
    positions = add("Reshape", add("Range", 0, count, 1), shape)

    def uniform() -> str:
        state = add("Mod", add("Mul", positions, seeds.integers(1, _PRIME)), _PRIME)
        for offset in seeds.integers(1, _PRIME, _ROUNDS):
            state = add("Mod", add("Add", add("Mul", state, state), offset), _PRIME)
        step = add("Cast", add("Mod", state, _STEPS), to=TensorProto.FLOAT)
        return add("Div", add("Add", step, np.float32(0.5)), np.float32(_STEPS))

    if "Normal" in node.op_type:  # by Box and Muller
        radius = add("Sqrt", add("Mul", add("Log", uniform()), np.float32(-2)))
        unit = add("Mul", radius, add("Cos", add("Mul", uniform(), np.float32(2 * np.pi))))
        start, scale = given.get("mean", 0), given.get("scale", 1)
    else:
        unit, start = uniform(), given.get("low", 0)
        scale = given.get("high", 1) - start
    result = add("Add", add("Mul", unit, np.float32(scale)), np.float32(start))
    result = add(
        "Cast", result, to=given.get("dtype", like.tensor_type.elem_type or TensorProto.FLOAT)
    )
    return onnx.FunctionProto(
        input=["like"] * is_like,
        output=[result],
        node=nodes,
        opset_import=[helper.make_opsetid("", OPSET)],
    )


def with_our_generator(model: Any) -> Any:
    """The model itself, or a copy in standard operators that draws as we do after `seed(0)`."""
    if not is_noisy(model.graph):
        return model
    model = onnx.ModelProto.FromString(model.SerializeToString())
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < OPSET:
        model = version_converter.convert_version(model, OPSET)
    _replace_noise(model.graph)
    return model


def _replace_noise(graph: Any) -> None:
    for number, node in reversed(list(enumerate(graph.node))):
        for inner in subgraphs_of(node):
            _replace_noise(inner)
        if node.op_type in NOISES:
            function = noise_function(node, node_name(number, node), onnx.TypeProto())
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
