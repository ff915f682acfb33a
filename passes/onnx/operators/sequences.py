"""Sequences and optionals inside a graph, whose length and presence are known at import."""

from tilestep.passes.onnx.language.elements import BOOL, I64, Refusal
from tilestep.passes.onnx.language.scalars import Size, cast
from tilestep.passes.onnx.language.tensors import Tensor, constant
from tilestep.passes.onnx.language.views import concatenate, replaced, reshape, stack
from tilestep.passes.onnx.node import OnnxNode, Value, known_integer, operator, sizes_in
from tilestep.passes.onnx.operators.slices import split_by

_LONGEST = 10_000


def _position(node: OnnxNode, at: int, default: int) -> int:
    given, length = node.optional(at), len(node.sequence(0))
    index = default if given is None else known_integer(cast(given.only(), I64), "position")
    if not -length <= index <= max(default, length - 1):
        raise Refusal(f"its position {index} is out of range for {length} tensors")
    return index + length if index < 0 else index


@operator("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode) -> list[Tensor]:
    node.ignore("dtype")
    return node.tensors()


@operator("SequenceAt")
def item(node: OnnxNode) -> Tensor:
    return node.sequence(0)[_position(node, 1, 0)]


@operator("SequenceInsert")
def with_item(node: OnnxNode) -> list[Tensor]:
    items = node.sequence(0)
    index = _position(node, 2, len(items))
    return [*items[:index], node[1], *items[index:]]


@operator("SequenceErase")
def without_item(node: OnnxNode) -> list[Tensor]:
    items, index = node.sequence(0), _position(node, 1, -1)
    return [*items[:index], *items[index + 1 :]]


@operator("SequenceLength")
def length_of(node: OnnxNode) -> Tensor:
    return constant(len(node.sequence(0)), I64)


@operator("SplitToSequence")
def split_up(node: OnnxNode) -> list[Tensor]:
    x, given, keeps_axis = node[0], node.optional(1), node.get("keepdims", 1)
    axis = node.axis(x.rank, 0)
    if given is not None and given.rank:
        return split_by(x, axis, sizes_in(given))
    size = known_integer(x.shape[axis], "number of parts")
    each = 1 if given is None else known_integer(sizes_in(given)[0], "split")
    if size > each * _LONGEST:
        raise Refusal(f"it makes more parts than the limit of {_LONGEST:,}")
    sizes: list[Size] = [min(each, size - start) for start in range(0, size, each)]
    parts = split_by(x, axis, sizes)
    return parts if given or keeps_axis else [reshape(p, replaced(p.shape, axis)) for p in parts]


@operator("ConcatFromSequence")
def join(node: OnnxNode) -> Tensor:
    items, adds_axis = node.sequence(0), node.choice("new_axis", 0, 1)
    return (stack if adds_axis else concatenate)(items, node.axis(items[0].rank + adds_axis))


@operator("Optional", "OptionalGetElement")
def optional_value(node: OnnxNode) -> Value:
    node.ignore("type")
    return node.inputs[0] if node.inputs else None


@operator("OptionalHasElement")
def is_present(node: OnnxNode) -> Tensor:
    return constant(optional_value(node) is not None, BOOL)
