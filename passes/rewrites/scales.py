"""Moves constant scales and shifts of each filter, as of a batch norm, into weights and bias.

(conv(x, w) - mean) × scale + shift    →    conv(x, w × scale) + bias
"""

from dataclasses import replace

import numpy as np

from tilestep.passes.graph.access import constant_access
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import FormulaBuilder, Step, inputs_of


def fold_scales(graph: Graph) -> Graph:
    return graph.with_layers(_folded)


def _folded(node: Convolution) -> Convolution:
    if not (node.weights and node.problem.constant_weights and node.weights.type in ("f32", "f64")):
        return node
    formula, compute = node.problem.epilogue, node.problem.compute
    filters = {axis: node.extents[axis] for axis in "gk"}

    def per_filter(step: Step) -> Array | None:
        if step.op == "const":
            return np.full((1, 1), step.number)
        extra = (
            node.extras[int(step.literal) - 1]
            if step.op == "input" and step.literal != "0"
            else None
        )
        if extra is None or not extra.is_constant:
            return None
        values = extra.along(filters | node.extents)
        is_per_filter = values.size == values.shape[0] * values.shape[1]
        return values.reshape(values.shape[:2]).astype(np.float64) if is_per_filter else None

    if 0 not in inputs_of(formula) or node.origin.is_in_loop:
        return node
    current = formula.index(Step("input", compute, literal="0"))
    scale, shift, folded = np.ones((1, 1)), np.zeros((1, 1)), 0
    while len(users := [i for i, step in enumerate(formula) if current in step.args]) == 1:
        step = formula[users[0]]
        is_first = step.args[0] == current
        other = per_filter(formula[step.args[is_first]]) if len(step.args) == 2 else None
        if other is None or not np.isfinite(other).all():
            break
        if step.op == "arith.addf" or (step.op == "arith.subf" and is_first):
            shift = shift + (other if step.op == "arith.addf" else -other)
        elif step.op == "arith.mulf" or (step.op == "arith.divf" and is_first and other.all()):
            factor = other if step.op == "arith.mulf" else 1 / other
            scale, shift = scale * factor, shift * factor
        else:
            break
        current, folded = users[0], folded + 1
    if not folded:
        return node
    weights = node.weights.value
    if (scale != 1).any():
        with np.errstate(over="ignore"):
            weights = weights * scale.astype(weights.dtype)[:, :, None, None, None, None]
        if not np.isfinite(weights).all():
            return node
    bias = np.broadcast_to(shift, tuple(filters.values())).astype(weights.dtype)
    extras = [*node.extras, constant_access(bias, compute, "gk")]
    steps = FormulaBuilder()
    sums = steps.input(compute, 0)
    biased = steps.add("arith.addf", compute, sums, steps.input(compute, len(extras)))
    placed: list[int] = []
    for position, step in enumerate(formula):
        args = (placed[arg] for arg in step.args)
        placed.append(
            biased
            if position == current
            else steps.add(step.op, step.type, *args, literal=step.literal)
        )
    scaled = replace(node, weights=constant_access(weights, compute, WEIGHT_AXES))
    return scaled.with_epilogue(steps.finish(placed[-1]), extras)
