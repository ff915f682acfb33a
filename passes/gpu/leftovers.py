"""The ops that no node took. A whole model can still run those that only move elements."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilestep.passes.mlir.graph.access import (
    Unsupported,
    element_of,
    producer,
    row_major,
    shape_of,
)
from tilestep.passes.mlir.graph.graph import Graph
from tilestep.passes.mlir.graph.structured import is_structured
from tilestep.schedules.evaluate import VECTOR_OPS
from tilestep.schedules.sizes import is_open

# Their result is their first operand's memory.
RESHAPES = "tensor.collapse_shape", "tensor.expand_shape", "tensor.cast", "tensor.reshape"
_WITHOUT_EFFECTS = "arith.", "math.", "affine.apply", "tensor.", "linalg.", "func.return"


@dataclass(frozen=True)
class Box:
    """Some elements of a tensor that lies row by row."""

    value: Any
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Move:
    sizes: tuple[int, ...]
    source: Box
    target: Box


def moves_of(op: Any, graph: Graph) -> list[Move]:
    """The copies that make its result, in order. Raises Unsupported."""
    if op.name not in ("tensor.extract_slice", "tensor.insert_slice", "tensor.pad", "tensor.empty"):
        raise Unsupported(_describe(op))
    result = op.result
    if element_of(result) != "f32":
        raise Unsupported(f"it works on {element_of(result)}")
    shape = shape_of(result)
    if op.name == "tensor.empty":
        return []
    source = op.operands[0]
    if op.name == "tensor.pad":
        return _padding(op, graph, shape)
    cuts = graph.dimensions.slice(op)
    if is_open(*shape, *(number for cut in cuts for number in cut)):
        raise Unsupported("it has a dynamic size")
    sizes = tuple(size for _, size, _ in cuts)
    if op.name == "tensor.extract_slice":
        return [Move(sizes, _cut(source, cuts), Box(result, row_major(sizes)))]
    whole = Move(shape, Box(op.operands[1], row_major(shape)), Box(result, row_major(shape)))
    return [whole, Move(sizes, Box(source, row_major(sizes)), _cut(result, cuts))]


def _padding(op: Any, graph: Graph, shape: tuple[int, ...]) -> list[Move]:
    body, source = op.regions[0].blocks[0].operations, op.operands[0]
    filler, before = body[len(body) - 1].operands[0], list(op.attributes["static_low"])
    if len(op.operands) > 1 or min(before) < 0 or graph.constants(filler) is None:
        raise Unsupported("its padding is not constant")
    inner = shape_of(source)
    cuts = [(start, size, 1) for start, size in zip(before, inner, strict=True)]
    return [
        Move(shape, Box(filler, (0,) * len(shape)), Box(op.result, row_major(shape))),
        Move(inner, Box(source, row_major(inner)), _cut(op.result, cuts)),
    ]


def _cut(value: Any, cuts: Any) -> Box:
    pairs = list(zip(cuts, row_major(shape_of(value)), strict=True))
    strides = tuple(step * stride for (_, _, step), stride in pairs)
    return Box(value, strides, sum(start * stride for (start, _, _), stride in pairs))


def _describe(op: Any) -> str:
    kinds = [str(getattr(x.type, "element_type", x.type)) for x in (*op.operands, *op.results)]
    if is_structured(op) and (other := next((kind for kind in kinds if kind != "f32"), None)):
        return f"it works on {other}"
    body = op.regions[0].blocks[0].operations if is_structured(op) else []
    usual = *VECTOR_OPS, "arith.constant", "linalg.yield"
    name = next((each.operation.name for each in body if each.operation.name not in usual), op.name)
    return f"there is no GPU kernel for this {name}"


def refusals(function: Any, graph: Graph) -> Iterator[tuple[Any, str]]:
    """Each op that keeps the function from running whole on a device, with the reason."""
    ops = [op.operation for op in function.entry_block.operations]
    for op in ops:
        on_memory = any(str(value.type).startswith("memref") for value in op.operands)
        if op not in graph.obsolete and (on_memory or not op.name.startswith(_WITHOUT_EFFECTS)):
            yield op, _describe(op)
    own = [node for node in graph.nodes if node.ops[-1].block == function.entry_block]
    needed = [*ops[-1].operands, *(a.value for n in own for a in n.reads if not a.is_constant)]
    seen = {node.result.value for node in own}
    while needed:
        value = needed.pop()
        if value in seen or (op := producer(value)) is None or graph.constants(value) is not None:
            continue
        seen.add(value)
        try:
            is_reshape = op.name in RESHAPES
            needed += (
                [op.operands[0]] if is_reshape else [m.source.value for m in moves_of(op, graph)]
            )
        except Unsupported as reason:
            yield op, str(reason)
