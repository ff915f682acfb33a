"""Gives a layer whose weights come at load the problem that it would have with constant ones.

Its scales and shifts are folded as in `scales.py`, but by the loader.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilestep.passes.graph.access import Access, GraphTensor, Linear, row_major
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.late import Late, LateTensor, mapped
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.rewrites.scales import affine_steps, with_bias
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.formula import Step, identity
from tilestep.schedules.sizes import is_open

LateLookup = Callable[[GraphTensor], Late | None]


def pack_at_load(graph: Graph) -> Graph:
    return graph.with_layers(partial(_packed, graph.flow.late.get))


def _along(late_of: LateLookup, access: Access, extents: dict[str, int]) -> Late | None:
    if access.type != "f32" or access.tables or access.is_open(extents):
        return None
    if access.is_constant:
        return Late.known(access.along(extents))
    return (late := late_of(access.value)) and late.along(access, extents)


def _access(late: Late, axes: str, scales: Late) -> Access:
    tensor = LateTensor(-1, late.shape, "f32", row_major(late.shape), False, late, scales)
    dims = (Linear.of(a) if n > 1 else Linear() for a, n in zip(axes, late.shape, strict=True))
    return Access(tensor, "f32", tuple(dims))


def _packed(late_of: LateLookup, node: Convolution) -> Convolution:
    problem, sizes = node.problem, {axis: node.extents[axis] for axis in WEIGHT_AXES}
    if not node.weights or node.weights.is_constant or problem.widen_weights != identity("f32"):
        return node
    if is_open(*sizes.values()) or (weights := _along(late_of, node.weights, sizes)) is None:
        return node
    filters = sizes["g"], sizes["k"]
    node = replace(node, problem=replace(problem, constant_weights=True))
    last, scale, shift = None, Late.known(1), Late.known(0)
    for position, op, other in affine_steps(node, partial(_per_filter, late_of, node)):
        last, shift = position, mapped(op, shift, other)
        scale = mapped(op, scale, other) if op in ("arith.mulf", "arith.divf") else scale
    whole = weights.broadcast(tuple(sizes.values()))
    node = replace(node, weights=_access(whole, WEIGHT_AXES, scale.broadcast(filters)))
    if last is None:
        return node
    return with_bias(node, last, _access(shift.broadcast(filters), "gk", Late.known(1)))


def _per_filter(late_of: LateLookup, node: Convolution, step: Step) -> Late | None:
    if step.op == "const":
        return Late.known(step.number) if abs(step.number) < float("inf") else None
    if step.op != "input" or step.literal == "0":
        return None
    extents = dict.fromkeys("gk", 1) | node.extents
    values = _along(late_of, node.extras[int(step.literal) - 1], extents)
    is_per_filter = values and values.size == values.shape[0] * values.shape[1]
    return values.reshaped(values.shape[:2]) if values and is_per_filter else None
