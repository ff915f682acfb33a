"""Gives constant bounds to a rounding to bytes whose zero point comes at run time.

    int(round(clamp(x, 0 - z, 255 - z))) + z    →    int(clamp(round(x) + z, 0, 255))

Both give the same byte for every x, and a kernel has single instructions for such bounds.
"""

from dataclasses import replace

from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Node, Pointwise
from tilestep.schedules.formula import FormulaBuilder

_ORDERED_GREATER = 2


def with_constant_bounds(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(map(_bounded, graph.nodes)))


def _bounded(node: Node) -> Node:
    if not isinstance(node, Pointwise) or node.result.type != "i8":
        return node
    steps, formula = FormulaBuilder(), node.formula
    placed = [steps.add(x.op, x.type, *x.args, literal=x.literal) for x in formula]
    zeros = [
        x.args[0] for x in formula if x.op == "arith.uitofp" and formula[x.args[0]].type == "i8"
    ]
    values = [step.args[0] for step in formula if step.op == "arith.cmpf"]
    if not (zeros and values) or placed != list(range(len(formula))):
        return node
    x, zero = values[-1], steps.add("arith.uitofp", "f32", zeros[-1])
    ends = [steps.add("const", "f32", literal=end) for end in (0.0, 255.0)]

    def whole(value: int, low: int, high: int) -> int:
        """A NaN becomes the lowest."""
        is_above = steps.add("arith.cmpf", "i1", value, low, literal=_ORDERED_GREATER)
        value = steps.add("arith.select", "f32", is_above, value, low)
        value = steps.add("math.roundeven", "f32", steps.add("arith.minimumf", "f32", value, high))
        return steps.add("arith.fptosi", "i32", value)

    # A builder holds each step once, so building the slow form again finds it if it is there.
    centred = whole(x, *(steps.add("arith.subf", "f32", end, zero) for end in ends))
    slow = steps.add("arith.addi", "i32", centred, steps.add("arith.extui", "i32", zeros[-1]))
    if steps.cast(slow, "i8") != placed[-1]:
        return node
    moved = steps.add("arith.addf", "f32", steps.add("math.roundeven", "f32", x), zero)
    return replace(node, formula=steps.finish(steps.cast(whole(moved, *ends), "i8")))
