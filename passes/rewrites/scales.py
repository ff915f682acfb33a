"""Moves constant scales and shifts of each filter, as of a batch norm, into weights and bias.

(conv(x, w) - mean) × scale + shift    →    conv(x, w × scale) + bias
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from tilestep.passes.graph.access import Access, constant_access
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import FormulaBuilder, Step

_Values = TypeVar("_Values")


def fold_scales(graph: Graph) -> Graph:
    return graph.with_layers(_folded)


def affine_steps(
    node: Convolution, per_filter: Callable[[Step], _Values | None]
) -> Iterator[tuple[int, str, _Values]]:
    """While the epilogue only scales and shifts the sums: each step's place, op and operand."""
    formula, sums = node.problem.epilogue, Step("input", node.problem.compute, literal="0")
    if sums not in formula or node.origin.is_in_loop:
        return
    current = formula.index(sums)
    while len(users := [i for i, step in enumerate(formula) if current in step.args]) == 1:
        step = formula[users[0]]
        is_first = step.args[0] == current
        allowed = "arith.addf", "arith.mulf", *(("arith.subf", "arith.divf") if is_first else ())
        if step.op not in allowed or (other := per_filter(formula[step.args[is_first]])) is None:
            return
        current = users[0]
        yield current, step.op, other


def with_bias(node: Convolution, last: int, bias: Access) -> Convolution:
    """The sums plus the bias take the place of this step of the epilogue."""
    steps, compute, extras = FormulaBuilder(), node.problem.compute, [*node.extras, bias]
    inputs = steps.input(compute, 0), steps.input(compute, len(extras))
    biased, placed = steps.add("arith.addf", compute, *inputs), list[int]()
    for position, step in enumerate(node.problem.epilogue):
        args = (placed[arg] for arg in step.args)
        own = position != last and steps.add(step.op, step.type, *args, literal=step.literal)
        placed.append(biased if position == last else own)
    return node.with_epilogue(steps.finish(placed[-1]), extras)


def constant_per_filter(node: Convolution, step: Step) -> Array | None:
    """The values of a step of the epilogue along g and k, if they vary along nothing else."""
    if step.op == "const":
        return np.full((1, 1), float(step.number))
    is_extra = step.op == "input" and step.literal != "0"
    if not (is_extra and (extra := node.extras[int(step.literal) - 1]).is_constant):
        return None
    values = extra.along(dict.fromkeys("gk", 1) | node.extents)
    is_per_filter = values.size == values.shape[0] * values.shape[1]
    return values.reshape(values.shape[:2]).astype(np.float64) if is_per_filter else None


def _folded(node: Convolution) -> Convolution:
    if not (node.weights and node.problem.constant_weights and node.weights.type in ("f32", "f64")):
        return node
    last, scale, shift = None, np.ones((1, 1)), np.zeros((1, 1))
    for position, op, other in affine_steps(node, partial(constant_per_filter, node)):
        if not np.isfinite(other).all() or (op == "arith.divf" and not other.all()):
            break
        if op in ("arith.addf", "arith.subf"):
            shift = shift + (other if op == "arith.addf" else -other)
        else:
            factor = other if op == "arith.mulf" else 1 / other
            scale, shift = scale * factor, shift * factor
        last = position
    if last is None:
        return node
    weights, compute = node.weights.value, node.problem.compute
    if (scale != 1).any():
        with np.errstate(over="ignore"):
            weights = weights * scale.astype(weights.dtype)[:, :, None, None, None, None]
        if not np.isfinite(weights).all():
            return node
    bias = np.broadcast_to(shift, (node.extents["g"], node.extents["k"])).astype(weights.dtype)
    scaled = replace(node, weights=constant_access(weights, compute, WEIGHT_AXES))
    return with_bias(scaled, last, constant_access(bias, compute, "gk"))
