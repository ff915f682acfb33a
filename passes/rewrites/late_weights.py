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
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.formula import FormulaBuilder, Step, identity
from tilestep.schedules.sizes import is_open

LateLookup = Callable[[GraphTensor], Late | None]
_SUMS = Step("input", "f32", literal="0")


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
    last, scale, shift = _scales_and_shifts(late_of, node)
    whole = weights.broadcast(tuple(sizes.values()))
    node = replace(node, weights=_access(whole, WEIGHT_AXES, scale.broadcast(filters)))
    if last is None:
        return node
    extras = [*node.extras, _access(shift.broadcast(filters), "gk", Late.known(1))]
    steps = FormulaBuilder()
    biased = steps.add("arith.addf", "f32", steps.input("f32", 0), steps.input("f32", len(extras)))
    placed: list[int] = []
    for position, step in enumerate(problem.epilogue):
        args = (placed[arg] for arg in step.args)
        own = position != last and steps.add(step.op, step.type, *args, literal=step.literal)
        placed.append(biased if position == last else own)
    return node.with_epilogue(steps.finish(placed[-1]), extras)


def _scales_and_shifts(late_of: LateLookup, node: Convolution) -> tuple[int | None, Late, Late]:
    """The last step of the epilogue that is the sums times a scale plus a shift, and those two."""
    formula, extents = node.problem.epilogue, dict.fromkeys("gk", 1) | node.extents

    def per_filter(step: Step) -> Late | None:
        if step.op == "const":
            return Late.known(step.number) if abs(step.number) < float("inf") else None
        if step.op != "input" or step == _SUMS:
            return None
        values = _along(late_of, node.extras[int(step.literal) - 1], extents)
        is_per_filter = values and values.size == values.shape[0] * values.shape[1]
        return values.reshaped(values.shape[:2]) if values and is_per_filter else None

    last, scale, shift = None, Late.known(1), Late.known(0)
    if _SUMS not in formula or node.origin.is_in_loop:
        return last, scale, shift
    current = formula.index(_SUMS)
    while len(users := [i for i, step in enumerate(formula) if current in step.args]) == 1:
        step = formula[users[0]]
        is_first = step.args[0] == current
        other = per_filter(formula[step.args[is_first]]) if len(step.args) == 2 else None
        allowed = "arith.addf", "arith.mulf", *(("arith.subf", "arith.divf") if is_first else ())
        if other is None or step.op not in allowed:
            break
        shift = mapped(step.op, shift, other)
        if step.op in ("arith.mulf", "arith.divf"):
            scale = mapped(step.op, scale, other)
        last = current = users[0]
    return last, scale, shift
